"""Sends the records of the `tenfold` logger to the log of the run that emitted them."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ClassVar

_current_handler: ContextVar[_CallbackHandler | None] = ContextVar("current_handler", default=None)
_handlers_lock = threading.Lock()


class _CallbackHandler(logging.Handler):
    open_count: ClassVar[int] = 0
    original_propagate: ClassVar[bool] = True  # the logger's setting before the first open handler was added

    def __init__(self, write_line: Callable[[str], None]) -> None:
        super().__init__()
        self.write_line = write_line

    def emit(self, record: logging.LogRecord) -> None:
        # A thread pool does not inherit the context, so its records go to every open run.
        if _current_handler.get() in (self, None):
            self.write_line(self.format(record))


@contextmanager
def forward_log_records(write_line: Callable[[str], None]) -> Iterator[None]:
    """Pass each record to `write_line` instead of the root logger, which would print it a second time."""
    logger, handler = logging.getLogger("tenfold"), _CallbackHandler(write_line)
    with _handlers_lock:
        if not _CallbackHandler.open_count:
            _CallbackHandler.original_propagate, logger.propagate = logger.propagate, False
        _CallbackHandler.open_count += 1
        logger.addHandler(handler)
    try:
        with _current_handler.set(handler):
            yield
    finally:
        with _handlers_lock:
            logger.removeHandler(handler)
            _CallbackHandler.open_count -= 1
            if not _CallbackHandler.open_count:
                logger.propagate = _CallbackHandler.original_propagate
