"""Calls into a task's environment, each with a timeout and with its failure confined to one episode."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tenfold.episode import Problem
from tenfold.tasks.base import Environment
from tenfold.tasks.environment_pool import EnvironmentPool
from tenfold.tasks.failures import catch_failure, describe_error
from tenfold.tasks.outages import EnvironmentMonitor
from tenfold.types.messages import Message
from tenfold.utils.errors import EnvironmentFailedError
from tenfold.utils.timeouts import DEFAULT_TIMEOUT_SECONDS, call_with_timeout


@dataclass
class EnvironmentContext:
    """The state that all environments of one run share."""

    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS  # also of the tasks that the run's task wraps, such as a suite's
    pool: EnvironmentPool | None = None  # with `task.environment_workers`
    monitors: dict[str, EnvironmentMonitor] = field(default_factory=lambda: defaultdict(EnvironmentMonitor))

    def get_timeout_seconds(self, problem: Problem) -> float:
        """Return the timeout of the problem's own task if that sets one, and else the run's."""
        timeout_seconds = getattr(problem.task, "timeout_seconds", DEFAULT_TIMEOUT_SECONDS)
        return self.timeout_seconds if timeout_seconds == DEFAULT_TIMEOUT_SECONDS else timeout_seconds


environment_context: ContextVar[EnvironmentContext | None] = ContextVar("environment_context", default=None)


async def call_environment(problem: Problem, operation: str, function: Callable[[], Any]) -> Any:
    """Call `function` under `task.timeout_seconds`. An exception or a timeout raises EnvironmentFailedError.

    If `operation` fails for many problems in a row, it raises PersistentFailureError.
    """
    context = environment_context.get() or EnvironmentContext()
    timeout_seconds = context.get_timeout_seconds(problem)
    with context.monitors[operation].track_call(problem.id):
        with catch_failure() as caught:
            return await call_with_timeout(function, timeout_seconds, "task.timeout_seconds", operation == "close")
        assert caught.error
        raise EnvironmentFailedError(f"The environment failed with {describe_error(caught.error)}") from caught.error


async def create_environment(problem: Problem) -> Environment:
    """Create the environment of `problem`, with the error handling of `call_environment`.

    With `task.environment_workers` it is a proxy, unless a stage created the problem's task during the run.
    """
    context = environment_context.get()
    if context and context.pool and context.pool.snapshot.has_task(problem.task):
        create_proxy = partial(context.pool.create_environment, problem, context.get_timeout_seconds(problem))
        return await call_environment(problem, "create", create_proxy)
    return await call_environment(problem, "create", lambda: problem.task.environment(problem))


def read_first_prompt(problem: Problem) -> list[Message]:
    """Return the first prompt, for checks before a run. It is empty if the environment fails."""
    call = call_environment(problem, "create", lambda: problem.build_prompt(problem.task.environment(problem).messages))
    try:
        call.send(None)  # the coroutine never suspends, so this runs it to completion
    except StopIteration as stop:
        return stop.value
    except EnvironmentFailedError:
        return []
    raise AssertionError("Task.environment must not be a coroutine function.")


def check_first_prompt(problem: Problem, check: Callable[[list[Message], str], None]) -> None:
    """Call `check`, such as `Sampler.check_prompt`, so that a bad prompt fails now and not in mid-run."""
    if messages := read_first_prompt(problem):  # otherwise the environment writes them in `start`, or it failed
        check(messages, f"The prompt of problem {problem.id} (counting from 0)")
