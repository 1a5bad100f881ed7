"""The driver side of `task.environment_workers`: proxies of environments that live in worker processes.

A proxy records its operations. If its worker dies, it replays them on another, and verifies each observation.
"""

import itertools
import pickle
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from tenfold.distributed.base import ProcessHandle
from tenfold.distributed.pool import ExclusivePool, PoolSpec, PoolWorker, ProcessLostError
from tenfold.distributed.pool_process import ConcurrentPoolProcess
from tenfold.episode import Problem
from tenfold.tasks.base import Environment, Feedback
from tenfold.tasks.environment_worker import (
    EnvironmentRequest,
    EnvironmentResult,
    IsolatedEnvironmentHandler,
    Observation,
    Operation,
    ThreadedEnvironmentHandler,
)
from tenfold.tasks.task_snapshot import TaskSnapshot
from tenfold.utils.errors import CallTimeoutError, TenfoldError
from tenfold.utils.timeouts import suspend_timeout

SHARED_ATTEMPTS = 2  # of one operation on the shared workers, before it is repeated in a process of its own


class ReplayMismatchError(TenfoldError):
    """An environment's worker died, and the same operations gave other results on the next one."""


@dataclass(eq=False)
class _Host:
    """A worker, and the environments that it holds."""

    worker: PoolWorker
    environment_ids: set[int] = field(default_factory=set)
    unreferenced_ids: list[int] = field(default_factory=list)  # the next request deletes them

    def release_environment(self, environment_id: int) -> None:
        """The garbage collector calls this, in any thread, so it must not call Ray."""
        self.environment_ids.discard(environment_id)
        self.unreferenced_ids.append(environment_id)

    def pop_unreferenced_ids(self) -> list[int]:
        return [self.unreferenced_ids.pop() for _ in range(len(self.unreferenced_ids))]


class _Location(NamedTuple):
    host: _Host
    process: ProcessHandle
    environment_id: int


class EnvironmentPool:
    """`worker_count` processes that share the environments. Construction starts them, and does not wait."""

    def __init__(self, create_spec: partial[PoolSpec], snapshot: TaskSnapshot, worker_count: int) -> None:
        self.snapshot = snapshot
        self._spec = create_spec(pickled_factory=self._pickle_factory(ThreadedEnvironmentHandler))
        self._hosts = [_Host(PoolWorker(self._spec, ConcurrentPoolProcess)) for _ in range(worker_count)]
        self._environment_ids = itertools.count()

    async def create_environment(self, problem: Problem, timeout_seconds: float) -> Environment:
        """Create the environment of `problem` in the worker that has the fewest, and return its proxy."""
        proxy = EnvironmentProxy(self, self.snapshot.pickle_problem(problem), timeout_seconds)
        await proxy.apply_operation(Operation("create"))
        return proxy

    def reserve_id(self, proxy: EnvironmentProxy, host: _Host | None = None) -> tuple[_Host, int]:
        """Return a host, by default the least loaded, and an id there that is released with `proxy`."""
        host = host or min(self._hosts, key=lambda candidate: len(candidate.environment_ids))
        environment_id = next(self._environment_ids)
        host.environment_ids.add(environment_id)
        weakref.finalize(proxy, host.release_environment, environment_id)
        return host, environment_id

    @cached_property
    def isolation_pool(self) -> ExclusivePool:
        """Runs one operation at a time, so that a crash or a hang is attributed to the episode that causes it."""
        return ExclusivePool(replace(self._spec, pickled_factory=self._pickle_factory(IsolatedEnvironmentHandler)), 1)

    def _pickle_factory(self, handler_class: type) -> bytes:
        return pickle.dumps(partial(handler_class, self.snapshot.pickled_objects))


class EnvironmentProxy(Environment):
    """Forwards calls to an environment in a worker. `fork` and `close` are async: use `call_environment`."""

    def __init__(self, pool: EnvironmentPool, pickled_problem: bytes, timeout_seconds: float) -> None:
        super().__init__([])
        self._pool, self._pickled_problem, self._timeout_seconds = pool, pickled_problem, timeout_seconds
        self._history: list[tuple[Operation, bytes]] = []  # each with its pickled observation
        self._location: _Location | None = None

    @property
    def state(self) -> Hashable:
        if self._observation.state_error:
            raise self._observation.state_error
        return self._observation.state

    async def start(self) -> Feedback:
        return await self.apply_operation(Operation("start", "", self.seed, self.truncated))

    async def step(self, reply: str) -> Feedback:
        return await self.apply_operation(Operation("step", reply, self.seed, self.truncated))

    async def fork(self) -> EnvironmentProxy:  # type: ignore[override]
        clone = EnvironmentProxy(self._pool, self._pickled_problem, self._timeout_seconds)
        clone._history, clone._location = list(self._history), self._location
        await clone.apply_operation(Operation("fork", "", self.seed, self.truncated))
        return clone

    async def close(self) -> None:  # type: ignore[override]
        if not (location := self._get_live_location()):
            return
        try:
            operation = Operation("close", "", self.seed, self.truncated)
            result = await self._send_operations(location, location.environment_id, [operation])
        except ProcessLostError:  # the episode is complete, and its resources have ended with the process
            return
        finally:
            self._location = None
            location.host.environment_ids.discard(location.environment_id)
        if result.error:
            raise result.error

    async def apply_operation(self, operation: Operation) -> Any:
        """Apply `operation`, update the attributes, and return its feedback."""
        with suspend_timeout():  # the worker enforces it, without the time of queues and replays
            result = await self._apply_with_retries(operation)
        if result.error:
            raise result.error
        self._history.append((operation, result.pickled_observations[-1]))
        self._observation: Observation = pickle.loads(result.pickled_observations[-1])
        self.messages, self.choices = self._observation.messages, self._observation.choices
        self.seed, self.truncated = self._observation.seed, self._observation.truncated
        return self._observation.feedback

    async def _apply_with_retries(self, operation: Operation) -> EnvironmentResult:
        for _ in range(SHARED_ATTEMPTS):
            try:
                return await self._apply_in_shared_worker(operation)
            except ProcessLostError:
                continue
            except CallTimeoutError:  # some environment in that process held the GIL, perhaps not this one
                break
        self._location = None
        operations = self._list_replay_operations(operation)
        request = EnvironmentRequest(0, 0, operations, self._pickled_problem, self._timeout_seconds)
        result = await self._pool.isolation_pool.send_request(request, self._timeout_seconds * len(operations))
        return self._verify_replay(result)

    async def _apply_in_shared_worker(self, operation: Operation) -> EnvironmentResult:
        if source := self._get_live_location():
            if operation.name == "fork":
                self._location = source._replace(environment_id=self._pool.reserve_id(self, source.host)[1])
            return await self._send_operations(self._location or source, source.environment_id, [operation])
        host, environment_id = self._pool.reserve_id(self)
        self._location = _Location(host, await host.worker.wait_for_process(), environment_id)
        operations = self._list_replay_operations(operation)
        return self._verify_replay(await self._send_operations(self._location, environment_id, operations))

    def _get_live_location(self) -> _Location | None:
        location = self._location
        return location if location and location.process is location.host.worker.process else None

    async def _send_operations(
        self, location: _Location, source_id: int, operations: list[Operation]
    ) -> EnvironmentResult:
        host, process, environment_id = location
        pickled_problem = self._pickled_problem if operations[0].name == "create" else b""
        request = EnvironmentRequest(
            environment_id, source_id, operations, pickled_problem, self._timeout_seconds, host.pop_unreferenced_ids()
        )
        return await host.worker.send_request(process, request, self._timeout_seconds, operations[0].name == "close")

    def _list_replay_operations(self, operation: Operation) -> list[Operation]:
        return [*(recorded for recorded, _ in self._history), operation]

    def _verify_replay(self, result: EnvironmentResult) -> EnvironmentResult:
        replayed = result.pickled_observations[: len(self._history)]
        if list(map(_get_outcome, replayed)) != [_get_outcome(recorded) for _, recorded in self._history]:
            cause = f"failed with {result.error}" if len(replayed) < len(self._history) else "gave other results"
            raise ReplayMismatchError(f"the loss of its worker process. A replay of the episode {cause}.")
        return result


def _get_outcome(pickled_observation: bytes) -> tuple:
    """Return what the policy sees or is rewarded for. Metrics and notes may hold timings, so they are left out."""
    observation: Observation = pickle.loads(pickled_observation)
    feedback = observation.feedback or Feedback()
    return observation.messages, list(observation.choices), feedback.done, feedback.reward, feedback.shaping
