"""Timeouts of calls that hang, in each way that Python code can."""

import asyncio
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from scripted import ScriptedSampler
from tenfold.agents.judge import Criterion, Judge, VerdictMode
from tenfold.utils import deterministic_batching, timeouts
from tenfold.utils.errors import CallTimeoutError, StoppedError
from tenfold.utils.hung_threads import DaemonThreadExecutor
from tenfold.utils.timeouts import call_with_timeout


def spin():
    while True:
        pass


def retry_blocking():
    while True:
        try:  # noqa: SIM105
            time.sleep(60)
        except:  # noqa: E722
            pass


def return_fallback():
    with suppress(BaseException):
        time.sleep(60)
    return 0.0


async def poll():
    while True:
        await asyncio.sleep(0.01)


async def retry_waiting():
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)


async def block():
    time.sleep(60)


async def block_in_child_tasks():
    await asyncio.gather(*(block() for _ in range(4)))


async def spin_in_child_tasks():
    async def spin_in_task():
        spin()

    await asyncio.gather(*(spin_in_task() for _ in range(4)))


def retry_spinning():
    while True:
        try:  # noqa: SIM105
            spin()
        except:  # noqa: E722
            pass


def poll_blocking():
    while True:
        time.sleep(0.01)


def run_on_thread(coroutine):
    """Run an event loop off the main thread. A daemon thread lets a failing test end."""
    return DaemonThreadExecutor().submit(asyncio.run, coroutine).result(timeout=30)


HANGS = {
    "sleep": partial(time.sleep, 60),
    "spin": spin,
    "spinning_child_tasks": spin_in_child_tasks,
    "spinning_bare_except": retry_spinning,
    "blocking_poll": poll_blocking,
    "regex_holding_gil": partial(re.fullmatch, r"(a+)+b", "a" * 60),
    "lock": threading.Event().wait,
    "bare_except": retry_blocking,
    "fallback_value": return_fallback,
    "await": partial(asyncio.sleep, 60),
    "poll": poll,
    "suppressed_cancellation": retry_waiting,
    "blocking_coroutine": block,
    "blocking_child_tasks": block_in_child_tasks,
    "thread": partial(asyncio.to_thread, time.sleep, 60),
}
# Off the main thread, a single C call cannot be interrupted.
C_CALL_HANGS = [
    "sleep",
    "regex_holding_gil",
    "lock",
    "bare_except",
    "fallback_value",
    "blocking_coroutine",
    "blocking_child_tasks",
]


@pytest.mark.parametrize(
    ("run_loop", "hang"),
    [(asyncio.run, hang) for hang in HANGS] + [(run_on_thread, hang) for hang in HANGS if hang not in C_CALL_HANGS],
)
def test_hang_times_out_and_leaves_the_task_usable(run_loop, hang):
    async def call_twice():
        asyncio.get_running_loop().set_default_executor(DaemonThreadExecutor())
        with pytest.raises(CallTimeoutError, match=r"reward\.timeout_seconds=0\.1"):
            await call_with_timeout(HANGS[hang], 0.1, "reward.timeout_seconds")
        assert asyncio.current_task().cancelling() == 0
        return await call_with_timeout(partial(asyncio.sleep, 0.01, "result"), 5, "key")

    start_time = time.monotonic()
    assert run_loop(call_twice()) == "result"
    assert 0.1 <= time.monotonic() - start_time < 10


def test_blocking_c_call_off_main_thread_times_out_on_return_and_runs_cleanup():
    events = []

    def sleep_with_cleanup():
        try:
            time.sleep(1.2)
            events.append("continued")
        finally:
            events.append("cleaned up")

    with pytest.raises(CallTimeoutError):
        run_on_thread(call_with_timeout(sleep_with_cleanup, 0.1, "key"))
    assert events == ["cleaned up"]


def test_timeout_on_one_thread_does_not_interrupt_other_threads():
    with ThreadPoolExecutor() as executor:
        hung = executor.submit(run_on_thread, call_with_timeout(spin, 0.1, "key"))
        slow = executor.submit(run_on_thread, call_with_timeout(partial(time.sleep, 0.6), 20, "key"))
        assert asyncio.run(call_with_timeout(partial(time.sleep, 0.6), 20, "key")) is None
    assert isinstance(hung.exception(), CallTimeoutError)
    assert slow.result() is None


@pytest.mark.parametrize("run_loop", [asyncio.run, run_on_thread])
def test_call_is_not_charged_while_another_blocks_the_loop(run_loop):
    async def call_concurrently():
        return await asyncio.gather(
            call_with_timeout(partial(asyncio.sleep, 0.01, "waiting"), 0.3, "key"),
            call_with_timeout(partial(time.sleep, 0.8), 5, "key"),
        )

    assert run_loop(call_concurrently()) == ["waiting", None]


def test_wait_for_a_batched_judge_is_not_charged():
    async def compute_batch(requests):
        await asyncio.sleep(0.6)
        return [[0.75, 0.25]] * len(requests)

    class BatchedSampler(ScriptedSampler):
        async def get_choice_probs(self, messages, answers):
            return await deterministic_batching.submit_to_batch(compute_batch, messages)

    judge = Judge(reading=VerdictMode.probabilities)
    judge.sampler = BatchedSampler([])
    calls = [partial(judge.rate, "", entry, Criterion("Good?")) for entry in "ab"]
    ratings = asyncio.run(deterministic_batching.gather(call_with_timeout(call, 0.2, "key") for call in calls))
    assert ratings == [0.75, 0.75]


def test_cancellation_by_the_caller_propagates():
    async def cancel_call():
        async with asyncio.timeout(0.05):
            await call_with_timeout(partial(asyncio.sleep, 60), 60, "key")

    with pytest.raises(TimeoutError):
        asyncio.run(cancel_call())


@pytest.mark.parametrize(
    ("run_loop", "hang"),
    [(asyncio.run, "sleep"), (asyncio.run, "await"), (run_on_thread, "spin"), (run_on_thread, "await")],
)
def test_stop_request_interrupts_all_hung_calls(run_loop, hang, monkeypatch):
    monkeypatch.setattr(timeouts, "STOP_GRACE_SECONDS", 0.2)

    def raise_stopped():
        raise StoppedError("stopped")

    async def call_many():
        timeouts.stop_check.set(raise_stopped)
        await deterministic_batching.gather(call_with_timeout(HANGS[hang], 600, "key") for _ in range(200))

    start_time = time.monotonic()
    with pytest.raises(StoppedError):
        run_loop(call_many())
    assert time.monotonic() - start_time < 10


HUNG_THREAD_POOL = """
import asyncio, time
from concurrent.futures import ThreadPoolExecutor
from tenfold.utils import errors
from tenfold.utils import hung_threads
from tenfold.utils import timeouts

def hang():
    with ThreadPoolExecutor() as executor:
        executor.submit(time.sleep, 600).result()

hung_threads.EXIT_GRACE_SECONDS = 0.1
with hung_threads.ensure_exit():
    try:
        asyncio.run(timeouts.call_with_timeout(hang, 0.1, "key"))
    except errors.CallTimeoutError:
        pass
time.sleep(0.7)
print("finished")
"""


def test_process_exits_despite_hung_thread():
    assert subprocess.check_output([sys.executable, "-c", HUNG_THREAD_POOL], text=True, timeout=30) == "finished\n"
