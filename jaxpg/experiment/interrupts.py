"""Turning Ctrl-C and SIGTERM into a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class ForcedInterrupt(KeyboardInterrupt):
    """A second Ctrl-C, which stops at once and without saving."""


@contextmanager
def defer_interrupts(stop_requested: threading.Event) -> Iterator[None]:
    """Within this block, the first Ctrl-C or SIGTERM only sets `stop_requested`."""

    def handle_signal(number: int, frame: FrameType | None) -> None:
        if stop_requested.is_set() and number == signal.SIGINT:
            raise ForcedInterrupt
        stop_requested.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
