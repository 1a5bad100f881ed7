"""Temporary signal handlers. Python allows only the main thread to install one."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


def is_main_thread() -> bool:
    """Return whether the calling thread can install signal handlers."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def handle_signal(signal_number: int, handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Install `handler` for the block, then restore the previous one. Off the main thread, do nothing."""
    if not is_main_thread():
        yield
        return
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        # None stands for a handler that native code installed, which Python cannot restore.
        signal.signal(signal_number, signal.SIG_DFL if previous_handler is None else previous_handler)
