"""Prints each implementation's largest error on each recording: `python -m tests.parity.largest_errors`."""

import argparse

import jax

from jaxpg.interop.port_check import largest_difference
from tests.parity.recordings import GOLDEN_DIR, Recording
from tests.parity.replay_jaxpg import replay_jaxpg
from tests.parity.replay_torch import replay_torch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--golden-dir", default=GOLDEN_DIR)
    directory = parser.parse_args().golden_dir
    recordings = Recording.load_directory(directory)
    if not recordings:
        parser.error(f"there are no .npz recordings in {directory}")
    print("| Recording | Arrays | torch_ref | jaxpg |\n|---|---|---|---|")
    for name, recording in recordings.items():
        differences = [
            largest_difference([replay(recording)], [recording.outputs]) for replay in (replay_torch, replay_jaxpg)
        ]
        errors = " | ".join(f"{difference.error:.1e}" if difference else "0" for difference in differences)
        print(f"| `{name}` | {len(recording.outputs)} | {errors} |", flush=True)


if __name__ == "__main__":
    with jax.enable_x64(True):
        main()
