"""Reads a recording of an original updater. `golden/README.md` lists the keys."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

GOLDEN_DIR = Path(__file__).parent / "golden"
TOLERANCE = 1e-9
EPISODE_INPUTS = ("obs", "critic_obs", "action", "reward", "old_logp", "perm")
CALL_INPUTS = ("state", "action", "reward", "next_state", "done", "draw_policy", "draw_behaviour")


def add_prefix(prefix, arrays):
    return {f"{prefix}/{key}": value for key, value in arrays.items()}


def stack_rows(rows):
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


class Recording:
    """The replays read only `hp`, `initial` and `inputs`; they must produce every key of `outputs`."""

    def __init__(self, arrays):
        self.arrays = arrays
        self.hp = SimpleNamespace(**{name: value.item() for name, value in self._select_prefix("hp").items()})
        self.initial = self._select_prefix("init")
        networks = {name.split(".")[0] for name in self.initial}
        if "step/state" in arrays:
            self.family = "recnn"
            self.variant = "top-k" if "step/lambda" in arrays else "off-policy" if "step/ratio" in arrays else "basic"
            columns = {name: array for name, array in self._select_prefix("step").items() if name in CALL_INPUTS}
            self.inputs = [{name: array[n] for name, array in columns.items()} for n in range(len(columns["state"]))]
        else:
            self.family = "uaas" if "trunk" in networks else "ppo" if "actor" in networks else "episodic"
            self.variant = "switching" if "u0/q" in arrays else "baseline" if "u0/value_loss" in arrays else "reinforce"
            updates = (
                self._select_prefix(f"u{k}") for k in range(sum(bool(re.fullmatch(r"u\d+/obs", key)) for key in arrays))
            )
            self.inputs = [
                {name: array for name, array in update.items() if name in EPISODE_INPUTS} for update in updates
            ]
        self.outputs = {
            key: value
            for key, value in arrays.items()
            if not key.startswith(("hp/", "init/")) and key.split("/", 1)[1] not in EPISODE_INPUTS + CALL_INPUTS
        }

    @classmethod
    def load_directory(cls, directory):
        return {path.stem: cls(dict(np.load(path))) for path in sorted(Path(directory).glob("*.npz"))}

    def get_widths(self, network):
        """Returns the input size and each layer's width; empty if there is no such network."""
        layer_count = sum(bool(re.fullmatch(rf"{network}\.\d+\.w", name)) for name in self.initial)
        shapes = [self.initial[f"{network}.{layer}.w"].shape for layer in range(layer_count)]
        return (shapes[0][1], *(shape[0] for shape in shapes)) if shapes else ()

    def get_hidden_widths(self, network):
        return self.get_widths(network)[1:-1]

    def make_variation(self):
        """Returns a recording of the same shapes, with other settings, reversed inputs and no outputs."""
        variation = Recording(
            self.arrays | {"hp/lr": self.arrays["hp/lr"] / 2, "hp/gamma": self.arrays["hp/gamma"] * 0.9}
        )
        variation.inputs, variation.outputs = variation.inputs[::-1], None
        return variation

    def _select_prefix(self, prefix):
        return {key.split("/", 1)[1]: value for key, value in self.arrays.items() if key.startswith(f"{prefix}/")}
