"""A call that times out can leave a thread behind, which Python cannot kill and waits for at exit."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from tenfold.utils.errors import StoppedError
from tenfold.utils.timeouts import get_interrupt_count

EXIT_GRACE_SECONDS = 10.0  # for an ordinary shutdown
POLL_SECONDS = 0.5


class DaemonThreadExecutor(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`. A hung thread blocks neither later calls nor interpreter exit."""

    def submit[Result](self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future: Future[Result] = Future()

        def run_function() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run_function, daemon=True).start()
        return future


@contextmanager
def ensure_exit() -> Iterator[None]:
    """If a call in this block is interrupted, do not let its threads block interpreter shutdown later."""
    interrupt_count, exit_status = get_interrupt_count(), 1
    try:
        yield
        exit_status = 0
    except StoppedError:
        exit_status = 143
        raise
    finally:
        if get_interrupt_count() > interrupt_count:
            threading.Thread(target=_force_exit_after_shutdown, args=[exit_status], daemon=True).start()


def _force_exit_after_shutdown(exit_status: int) -> None:
    # atexit handlers run only after threads are joined. Executors refuse new work as soon as shutdown begins.
    with suppress(RuntimeError), ThreadPoolExecutor(1) as executor:
        while True:
            executor.submit(int)
            time.sleep(POLL_SECONDS)
    time.sleep(EXIT_GRACE_SECONDS)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(exit_status)
