"""`reward.workers`: calls of synchronous reward functions in a pool of processes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from tenfold.distributed.pool import ExclusivePool
from tenfold.rl.reward_function import RewardCall, RewardFunction, load_reward_functions
from tenfold.tasks.failures import catch_failure, export_error
from tenfold.utils.errors import TenfoldError
from tenfold.utils.event_loop import run_coroutine
from tenfold.utils.object_store import is_object_key
from tenfold.utils.timeouts import call_with_timeout


class _Request(NamedTuple):
    function_name: str
    call: RewardCall
    timeout_seconds: float


class _Result(NamedTuple):
    values: list[float | None]
    error: TenfoldError | None
    metrics: list[dict[str, float]]  # per completion; logged before any error
    notes: list[dict[str, float | str]]


def pickle_reward_handler(path: str, functions: Sequence[RewardFunction]) -> bytes:
    """Return `PoolSpec.pickled_factory` for the `functions` that `reward.path` selects. Workers import a file anew."""
    if is_object_key(path):
        by_name = {function.name: function.function for function in functions}
        return cloudpickle.dumps(lambda: _RewardHandler([RewardFunction(*item) for item in by_name.items()]))
    file, names = str(Path(path).expanduser().resolve()), [function.name for function in functions]
    return cloudpickle.dumps(lambda: _RewardHandler(load_reward_functions(file, names)))


async def call_in_pool(
    pool: ExclusivePool, function: RewardFunction, call: RewardCall, timeout_seconds: float
) -> list[float | None]:
    """Return the values of `function(call)` from a worker, with the same errors, metrics and notes."""
    completions = [replace(completion, metrics={}, notes={}) for completion in call.completions]
    request = _Request(function.name, replace(call, completions=completions), timeout_seconds)
    result: _Result = await pool.send_request(request, timeout_seconds)
    for completion, metrics, notes in zip(call.completions, result.metrics, result.notes, strict=True):
        completion.metrics.update(metrics)
        completion.notes.update(notes)
    if result.error:
        raise result.error
    return result.values


@dataclass
class _RewardHandler:
    """Runs in a worker. As in the driver, the function runs on the main thread while the event loop is paused."""

    functions: list[RewardFunction]

    def __call__(self, request: _Request) -> _Result:
        return run_coroutine(self._call_function(request))

    async def _call_function(self, request: _Request) -> _Result:
        function = next(function for function in self.functions if function.name == request.function_name)
        values, completions = [], request.call.completions
        with catch_failure() as caught:
            values = await call_with_timeout(
                partial(function, request.call), request.timeout_seconds, "reward.timeout_seconds"
            )
        return _Result(
            values,
            export_error(caught.error) if caught.error else None,
            [completion.metrics for completion in completions],
            [completion.notes for completion in completions],
        )
