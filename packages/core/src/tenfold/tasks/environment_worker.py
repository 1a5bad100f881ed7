"""The worker side of `task.environment_workers`: it holds environments, and applies the driver's operations."""

import asyncio
import pickle
import resource
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import cloudpickle

from tenfold.tasks.base import Environment, Feedback
from tenfold.tasks.failures import catch_failure, export_error
from tenfold.tasks.task_snapshot import unpickle_problem
from tenfold.types.messages import Message
from tenfold.utils.errors import CallTimeoutError, TenfoldError
from tenfold.utils.event_loop import run_coroutine
from tenfold.utils.loop_thread import LoopThread
from tenfold.utils.timeouts import call_with_timeout, get_pending_interrupt

INTERRUPT_GRACE_SECONDS = 0.5  # for a call that has timed out to end, before its thread is abandoned


class Operation(NamedTuple):
    """One call of an environment, with the attributes that the driver sets before it."""

    name: Literal["create", "start", "step", "fork", "close"]
    reply: str = ""
    seed: int = 0
    truncated: bool = False


class Observation(NamedTuple):
    """An environment's public attributes after an operation."""

    messages: list[Message]
    choices: Sequence[str]
    seed: int
    truncated: bool
    state: Hashable
    state_error: TenfoldError | None  # raised only if the driver reads `state`, which may be undefined before `start`
    feedback: Any  # the `Feedback` of `start` or `step`


class EnvironmentRequest(NamedTuple):
    """Operations to apply in order. After `fork`, they apply to the copy."""

    environment_id: int
    source_id: int  # the environment to begin with; unused if the first operation is `create`
    operations: list[Operation]
    pickled_problem: bytes
    timeout_seconds: float  # of each operation
    unreferenced_ids: Sequence[int] = ()  # environments to delete without closing them


@dataclass
class EnvironmentResult:
    """One pickled `Observation` for each operation before the first error. `close` has none."""

    pickled_observations: list[bytes] = field(default_factory=list)
    error: TenfoldError | None = None


@dataclass
class _Execution:
    """The progress of one request."""

    request: EnvironmentRequest
    objects: Sequence[Any]  # of the `TaskSnapshot`
    environment: Environment | None = None
    result: EnvironmentResult = field(default_factory=EnvironmentResult)

    async def apply_operations(self, operations: Sequence[Operation]) -> None:
        with catch_failure() as caught:
            for operation in operations:
                await call_with_timeout(
                    partial(self._apply_operation, operation), self.request.timeout_seconds, "task.timeout_seconds"
                )
        if caught.error and not self.result.error:
            self.result.error = export_error(caught.error)

    async def _apply_operation(self, operation: Operation) -> None:
        feedback: Feedback | None = None
        if operation.name == "create":
            problem = unpickle_problem(self.request.pickled_problem, self.objects)
            self.environment = problem.task.environment(problem)
        elif self.environment is None:  # its creation failed, so there is nothing to close
            return
        else:
            self.environment.seed, self.environment.truncated = operation.seed, operation.truncated
            match operation.name:
                case "start":
                    feedback = await _resolve(self.environment.start())
                case "step":
                    feedback = await self.environment.step(operation.reply)
                case "fork":
                    self.environment = await _resolve(self.environment.fork())
                case "close":
                    return await _resolve(self.environment.close())  # type: ignore[func-returns-value]
        assert self.environment is not None
        self.result.pickled_observations.append(_pickle_observation(self.environment, feedback))


async def _resolve(value: Any) -> Any:
    """`call_environment` accepts both a function and a coroutine function."""
    return await value if hasattr(value, "__await__") else value


def _pickle_observation(environment: Environment, feedback: Feedback | None) -> bytes:
    state = None
    with catch_failure() as caught:
        state = environment.state
    attributes = environment.messages, environment.choices, environment.seed, environment.truncated
    state_error = export_error(caught.error) if caught.error else None
    return cloudpickle.dumps(Observation(*attributes, state, state_error, feedback))


@dataclass
class _HostedEnvironment:
    execution: _Execution  # the latest
    thread: LoopThread
    future: Future[None]


class ThreadedEnvironmentHandler:
    """Gives each environment a thread and an event loop, which its forks share. A blocking step stalls only those."""

    def __init__(self, pickled_objects: bytes) -> None:
        self._objects = pickle.loads(pickled_objects)
        self._hosted: dict[int, _HostedEnvironment] = {}
        with suppress(ValueError, OSError):  # each event loop has three file descriptors
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def __call__(self, request: EnvironmentRequest) -> EnvironmentResult:
        for environment_id in request.unreferenced_ids:
            self._hosted.pop(environment_id, None)
        source = None if request.operations[0].name == "create" else self._hosted.get(request.source_id)
        execution = _Execution(request, self._objects, source.execution.environment if source else None)
        is_closing = request.operations[-1].name == "close"
        if source and is_closing and not source.future.done():  # its last call has timed out, or was cancelled
            source.future.cancel()
            source = None
        thread = source.thread if source else LoopThread(request.timeout_seconds)
        future, context = thread.submit(execution.apply_operations(request.operations))
        if is_closing:
            self._hosted.pop(request.environment_id, None)
        else:
            self._hosted[request.environment_id] = _HostedEnvironment(execution, thread, future)
        if error := await _wait_for_call(future, context, request.timeout_seconds):
            error = CallTimeoutError(str(error)).with_traceback(thread.capture_traceback())
            return EnvironmentResult(execution.result.pickled_observations, export_error(error))
        return execution.result


async def _wait_for_call(future: Future[None], context: Context, timeout_seconds: float) -> BaseException | None:
    """Wait for `future`. Return its timeout if it is in a system call, which no other thread can interrupt."""
    waiter, error = asyncio.wrap_future(future), None
    await asyncio.wait([waiter], timeout=timeout_seconds)
    while not waiter.done():
        if error:
            return error
        error = get_pending_interrupt(context)
        await asyncio.wait([waiter], timeout=INTERRUPT_GRACE_SECONDS)
    if not waiter.cancelled():
        waiter.result()  # raises an error that is fatal to the run
    return None


class IsolatedEnvironmentHandler:
    """Creates, runs and closes an environment within one request, on the main thread."""

    def __init__(self, pickled_objects: bytes) -> None:
        self._objects = pickle.loads(pickled_objects)

    def __call__(self, request: EnvironmentRequest) -> EnvironmentResult:
        return run_coroutine(self._apply_and_close(_Execution(request, self._objects)))

    async def _apply_and_close(self, execution: _Execution) -> EnvironmentResult:
        await execution.apply_operations(execution.request.operations)
        await execution.apply_operations([execution.request.operations[-1]._replace(name="close")])
        return execution.result
