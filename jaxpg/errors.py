"""The exception for invalid input, and helpers that compose its messages."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Invalid input that the user can correct. A command prints the message without a traceback and exits with 2."""


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for an unknown name, which suggests the closest valid name or else lists them all.

    Args:
        kind: What the name denotes, such as "environment".
        name: The name that the user gave.
        known: The valid names.
    """
    by_lower_case = {choice.lower(): choice for choice in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.55)
    if matches:
        return UserError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[matches[0]]!r}?")
    return UserError(f"Unknown {kind} {name!r}. Choose from: {', '.join(by_lower_case.values()) or 'there are none'}.")


def summarize_exception(error: BaseException) -> str:
    """Returns the type of `error` and the first line of its message, for quoting in another message."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}".rstrip(": ")
