"""What all commands share: the argument parser, and the translation of exceptions into exit statuses."""

import argparse
import os
import select
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.imports import search_working_directory

EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141
_STDOUT_DESCRIPTOR = 1


class Parser(argparse.ArgumentParser):
    """The parser of `python -m jaxpg.NAME`. It raises UserError instead of exiting."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(f"python -m jaxpg.{name}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")

    def add_trust_code_flag(self) -> None:
        """Adds `--trust-code`, for a command that opens a run directory."""
        self.add_argument("--trust-code", action="store_true", help="import the modules that the stored run names")

    def add_checkpoint_flag(self) -> None:
        """Adds `--checkpoint`, whose value is None if it is not given."""
        self.add_argument("--checkpoint", choices=("best", "last"), help="which weights to use; default: best")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parses `arguments`, accepting underscores in flags and suggesting the closest flag for an unknown one."""
        known_flags = self._option_string_actions
        normalized_arguments = []
        for argument in arguments:
            flag, separator, value = argument.partition("=")
            if flag.startswith("--") and flag != "--":
                flag = flag.replace("_", "-")
                if flag not in known_flags:
                    raise make_unknown_name_error("flag", flag, known_flags)
            normalized_arguments.append(flag + separator + value)
        return self.parse_args(normalized_arguments)


def _is_stdout_closed() -> bool:
    """Whether the reader of stdout has exited, as `head` does."""
    if sys.platform == "win32":
        return not os.isatty(_STDOUT_DESCRIPTOR)
    poller = select.poll()
    poller.register(_STDOUT_DESCRIPTOR, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def _print_error(message: str, error: BaseException) -> None:
    print(message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)


def make_command(run: Callable[[list[str]], int]) -> Callable[..., int]:
    """Wraps `run(arguments)` as `main(arguments=None)`, which returns the exit status.

    Invalid input, an interrupt and a closed stdout end without a traceback. Any other exception, such as one from the
    user's environment, propagates unchanged.
    """

    def main(arguments: Sequence[str] | None = None) -> int:
        try:
            # The user's module may import its siblings inside a function, after `import_reference` has returned.
            with search_working_directory(first=False):
                return run(list(sys.argv[1:] if arguments is None else arguments))
        except UserError as error:
            _print_error(f"Error: {error}", error)
            return EXIT_USAGE_ERROR
        except KeyboardInterrupt as interrupt:
            _print_error(str(interrupt) or "Stopped.", interrupt)
            return EXIT_INTERRUPTED
        except BrokenPipeError:
            if not _is_stdout_closed():
                raise  # from another pipe or socket, such as a simulator's
            # Otherwise Python reports the error again when it flushes stdout on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_DESCRIPTOR)
            return EXIT_BROKEN_PIPE

    return main
