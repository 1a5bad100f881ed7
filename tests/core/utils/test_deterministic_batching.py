import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenfold.utils import deterministic_batching


class Doubler:
    def __init__(self):
        self.batches = []

    async def handle_batch(self, items):
        self.batches.append(items)
        await asyncio.sleep(0)
        return [item * 2 for item in items]

    async def submit_items(self, *items, delay=0):
        results = []
        for item in items:
            await yield_to_loop(delay)
            results.append(await deterministic_batching.submit_to_batch(self.handle_batch, item))
        return results


async def yield_to_loop(iteration_count):
    for _ in range(iteration_count):
        await asyncio.sleep(0)


async def raise_error(delay=0):
    await yield_to_loop(delay)
    raise KeyError("broken")


def run_with_timeout(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 5))


def compute_expected_batches(plan, path=()):
    """Return the paths in each batch. A plan is a list of steps: None submits, and a list of plans is gathered."""
    batches = []
    for step in plan:
        if step is None:
            batches.append([path])
            continue
        children = [compute_expected_batches(child, (*path, index)) for index, child in enumerate(step)]
        for batch_index in range(max(map(len, children), default=0)):
            batches.append([item for child in children if batch_index < len(child) for item in child[batch_index]])
    return batches


plans = st.recursive(
    st.lists(st.none(), max_size=3), lambda plan: st.lists(st.none() | st.lists(plan, max_size=3), max_size=3)
)


@given(plans, st.integers(0, 99))
def test_batches_depend_on_nesting_and_not_on_timing(plan, seed):
    doubler, rng = Doubler(), random.Random(seed)

    async def execute_plan(plan, path):
        for step in plan:
            await yield_to_loop(rng.randrange(12))
            if step is None:
                assert await deterministic_batching.submit_to_batch(doubler.handle_batch, path) == path * 2
            else:
                paths = [(*path, index) for index in range(len(step))]
                assert await deterministic_batching.gather(map(execute_plan, step, paths, strict=True)) == paths
        await yield_to_loop(rng.randrange(12))
        return path

    run_with_timeout(execute_plan(plan, ()))
    assert doubler.batches == compute_expected_batches(plan)


def test_items_are_batched_per_handler():
    first, second = Doubler(), Doubler()
    assert run_with_timeout(
        deterministic_batching.gather([first.submit_items(1, delay=9), second.submit_items(2), first.submit_items(3)])
    ) == [[2], [4], [6]]
    assert (first.batches, second.batches) == ([[1, 3]], [[2]])


def test_handler_can_submit_to_nested_batch():
    inner = Doubler()

    async def handle_outer_batch(items):
        return await deterministic_batching.gather(inner.submit_items(item, delay=9 - item) for item in items)

    submissions = [deterministic_batching.submit_to_batch(handle_outer_batch, item) for item in (1, 2, 3)]
    assert run_with_timeout(deterministic_batching.gather(submissions)) == [[2], [4], [6]]
    assert inner.batches == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("outcome", "expected_error"),
    [(KeyError(), KeyError), ([], ValueError), (asyncio.CancelledError(), asyncio.CancelledError)],
)
def test_handler_failure_propagates_to_all_callers(outcome, expected_error):
    async def handle_batch(items):
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    with pytest.raises(expected_error):
        run_with_timeout(
            deterministic_batching.gather(
                deterministic_batching.submit_to_batch(handle_batch, item) for item in range(3)
            )
        )


def test_first_error_cancels_pending_items():
    doubler = Doubler()

    async def find_leaked_tasks():
        before = asyncio.all_tasks()
        with pytest.raises(KeyError):
            await deterministic_batching.gather(
                [deterministic_batching.gather([doubler.submit_items(1), doubler.submit_items(2)]), raise_error(9)]
            )
        return asyncio.all_tasks() - before

    assert run_with_timeout(find_leaked_tasks()) == set()
    assert doubler.batches == []


@pytest.mark.parametrize("error_delay", [0, 1, 20])
@pytest.mark.parametrize("other_delay", [0, 50])
def test_batches_stay_aligned_after_caught_error(error_delay, other_delay):
    doubler = Doubler()

    async def submit_nested():
        return await deterministic_batching.gather(
            [doubler.submit_items("cancelled"), doubler.submit_items("cancelled")]
        )

    async def recover_from_error():
        with pytest.raises(KeyError):
            await deterministic_batching.gather(
                [raise_error(error_delay), doubler.submit_items("cancelled"), submit_nested()]
            )
        return await doubler.submit_items("a", "b", delay=7)

    run_with_timeout(
        deterministic_batching.gather([recover_from_error(), doubler.submit_items("c", "d", delay=other_delay)])
    )
    assert doubler.batches == [["a", "c"], ["b", "d"]]
