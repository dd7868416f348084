"""`jaxpg COMMAND ...` is `python -m jaxpg.COMMAND ...`."""

import importlib
import sys

from jaxpg.cli.commands import make_command
from jaxpg.errors import make_unknown_name_error

COMMANDS = {
    "train": "train policies, or resume a run",
    "evaluate": "score a run's policies on new episodes, or a recommender on a log",
    "report": "write an HTML page about one or many runs",
    "export": "write a policy as a PyTorch or ONNX file",
    "recommend": "list the best items for users",
}


@make_command
def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: jaxpg COMMAND [--help]\n", *(f"  {name:<10} {text}" for name, text in COMMANDS.items()), sep="\n")
        return 0
    if arguments[0] not in COMMANDS:
        raise make_unknown_name_error("command", arguments[0], COMMANDS)
    return importlib.import_module(f"jaxpg.{arguments[0]}").main(arguments[1:])


if __name__ == "__main__":
    sys.exit(main())
