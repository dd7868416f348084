"""Write a run's greedy policy as a file that needs only PyTorch, or only an ONNX runtime.

The exported model takes a batch of the environment's raw observations and returns its actions.
"""

import argparse
import sys
from pathlib import Path

from jaxpg.cli.commands import Parser, make_command
from jaxpg.cli.outputs import require_output_file
from jaxpg.config.files import OBJECT_PREFIX, to_plain_value
from jaxpg.config.value_types import BUILT_IN_NETWORKS
from jaxpg.errors import UserError
from jaxpg.interop.extras import require_extra
from jaxpg.storage.atomic import write_atomically
from jaxpg.storage.outputs import get_signature
from jaxpg.storage.run_directory import read_stored_config

# The valid suffixes of each format, the usual one first.
SUFFIXES = {"torch": (".pt2", ".pt", ".pth"), "onnx": (".onnx",)}


def _make_parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_argument("run_directory", metavar="RUN", type=Path, help="a run directory")
    parser.add_argument("--format", choices=SUFFIXES, help="default: onnx if --out ends in .onnx, else torch")
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: policy.pt2 or policy.onnx")
    parser.add_argument("--run", metavar="I", type=int, help="the index of the run; default: the best")
    parser.add_checkpoint_flag()
    parser.add_trust_code_flag()
    return parser


def _format_load_expression(path: Path, file_format: str) -> str:
    if file_format == "onnx":
        return f"onnxruntime.InferenceSession({str(path)!r})"
    # torch.export.load warns about any other suffix, unless it is given an open file.
    source = repr(str(path)) if path.suffix == ".pt2" else f"open({str(path)!r}, 'rb')"
    return f"torch.export.load({source}).module()"


def _export_run(parsed: argparse.Namespace, output_path: Path, file_format: str) -> None:
    from jaxpg.experiment.loading import load
    from jaxpg.interop.exporting import export_policy
    from jaxpg.interop.layouts import make_custom_network_error

    result = load(parsed.run_directory, trust_code=parsed.trust_code)
    index = result.locate_run(parsed.run).run
    if (network := result.get_run_config(index).network) not in BUILT_IN_NETWORKS:
        raise make_custom_network_error(str(to_plain_value(network)).removeprefix(OBJECT_PREFIX))
    checkpoint = parsed.checkpoint or "best"
    policy = result.policy(index, checkpoint=checkpoint)
    module = policy.model.module(policy.params)
    exported = export_policy(module, policy.spaces, policy.normalizer, file_format, get_signature("export"))
    write_atomically(output_path, exported.content)
    run = result.runs[index]
    print(
        f"Wrote the {checkpoint} weights of run {index} (seed {run['seed']}, {run['steps']:,} steps) to {output_path}."
    )
    for direction, tensors in (("in ", exported.inputs), ("out", exported.outputs)):
        for name, description in tensors.items():
            print(f"  {direction}  {name}: {description}")
    print(f"Load it with {_format_load_expression(output_path, file_format)}")


@make_command
def main(arguments: list[str]) -> int:
    parsed = _make_parser().parse(arguments)
    file_format = parsed.format or ("onnx" if parsed.out and parsed.out.suffix.lower() in SUFFIXES["onnx"] else "torch")
    output_path = parsed.out or Path("policy").with_suffix(SUFFIXES[file_format][0])
    if read_stored_config(parsed.run_directory).algorithm.batch == "log":
        raise UserError("A recommender cannot be exported. Write its lists with python -m jaxpg.recommend RUN --all.")
    require_extra(file_format, f"--format {file_format}")
    require_output_file(output_path, "export", "--out", SUFFIXES[file_format])
    _export_run(parsed, output_path, file_format)
    return 0


if __name__ == "__main__":
    sys.exit(main())
