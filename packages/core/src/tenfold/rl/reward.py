"""Stage 3: a grade for each episode, from its task or from the user's functions."""

import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from tenfold.distributed.pool import ExclusivePool
from tenfold.episode import Batch, Episode, Grade, Problem
from tenfold.rl.reward_function import CompletionFormat, RewardCall, RewardFunction, RewardInput, load_reward_functions
from tenfold.rl.reward_workers import call_in_pool
from tenfold.rl.stage import Stage, StageContext
from tenfold.tasks.base import RewardPart, Task
from tenfold.tasks.failures import FailureKind, catch_failure, has_failed, mark_failed
from tenfold.tasks.graders.prefill import grade_generated_text
from tenfold.tasks.outages import RewardMonitor
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import ResultCountError, require
from tenfold.utils.timeouts import DEFAULT_TIMEOUT_SECONDS, call_with_timeout, suspend_timeout


@dataclass
class Reward(Stage[StageContext]):
    """The task's grader, or the user's reward functions in its place."""

    path: str | None = None  # a Python file with reward functions as TRL or verl takes them
    name: Any = None  # one function, or a list of them; not needed if the file has only one
    weights: list[float] = field(default_factory=list)  # of the functions; by default 1 each
    form: CompletionFormat = CompletionFormat.auto  # whether TRL functions get text or chat messages
    timeout_seconds: float = field(default=DEFAULT_TIMEOUT_SECONDS, compare=False, kw_only=True)  # of one call
    # Processes for the synchronous functions. By default one per concurrent step, or 0 if steps do not overlap.
    workers: int | None = field(default=None, compare=False, kw_only=True)

    def prepare(self, problems: Sequence[Problem], steps: int) -> None:
        """Load the functions and validate the settings. `problems` are all that will be graded, in `steps` steps."""
        require(self.timeout_seconds > 0, "reward.timeout_seconds must be above 0.")
        names = [str(name) for name in (self.name if isinstance(self.name, list) else [self.name]) if name]
        require(self.path or not names, "reward.name needs reward.path, the file that holds the function.")
        self.functions: list[RewardFunction] = load_reward_functions(self.path, names) if self.path else []
        self.steps = steps
        self.pool: ExclusivePool | None = None  # set when the run starts `workers`
        require(len(self.weights) in (0, len(self.functions)), "reward.weights needs one number per reward.name.")
        require(all(map(math.isfinite, self.weights)), "reward.weights has a value that is not finite.")
        if not self.functions:
            for problem in problems:
                problem.task.require_gradable(problem)

    def describe_parts(self, task: Task) -> list[RewardPart]:
        """Return the reward's terms in words. A user's function describes itself in its docstring."""
        if not self.functions:
            return task.get_reward_parts()
        return [
            RewardPart(function.name, text=inspect.getdoc(function.function) or "", weight=weight)
            for function, weight in self._get_weighted_functions()
        ]

    def _get_weighted_functions(self) -> list[tuple[RewardFunction, float]]:
        return list(zip(self.functions, self.weights or [1] * len(self.functions), strict=True))

    async def __call__(self, batch: Batch) -> None:
        """Compute the training reward. A method that judges whole groups overrides this, and leaves `grade` alone."""
        await self.grade(batch.episodes, batch.step - 1)

    async def grade(self, episodes: list[Episode], steps_done: int) -> None:
        """Grade each episode independently. Evaluation uses this too. An episode that fails stays unscored."""
        with suspend_timeout():  # each call below has its own
            if self.functions:
                await self._grade_with_functions(episodes, steps_done)
            else:
                await deterministic_batching.gather(
                    self._grade_with_task(episode) for episode in episodes if not has_failed(episode)
                )

    async def grade_guarded(self, episodes: list[Episode], steps_done: int) -> None:
        """`grade`, with the same handling of failures if a subclass overrides it."""
        if valid_episodes := [episode for episode in episodes if not has_failed(episode)]:
            await self.call_guarded(partial(self.grade, valid_episodes, steps_done), valid_episodes)

    async def call_guarded(self, function: Callable[[], Awaitable[None]], episodes: list[Episode]) -> None:
        """Call `function`, such as an overridden `__call__`, under the timeout. If it fails, so do `episodes`."""
        with catch_failure() as caught:
            await self._call_with_timeout(function)
        if caught.error:
            mark_failed(episodes, FailureKind.reward, caught.error, f"The reward {type(self).__name__}")

    @cached_property
    def _monitor(self) -> RewardMonitor:
        return RewardMonitor()

    async def _call_with_timeout(self, function: Callable[[], Awaitable[Any]]) -> Any:
        return await call_with_timeout(function, self.timeout_seconds, "reward.timeout_seconds")

    async def _grade_with_task(self, episode: Episode) -> None:
        async def compute_grade(graded: Episode) -> Grade | None:
            grade = await self._call_with_timeout(partial(grade_generated_text, graded))
            finite = grade is None or math.isfinite((grade.reward or 0) + grade.score)
            require(finite, f"a grade that is not finite: {grade}")
            return grade

        self._monitor.require_no_outage()
        with catch_failure() as caught:
            episode.grade = await compute_grade(episode)
            self._monitor.record_success(None, lambda: compute_grade(_copy_episode(episode)))
        if caught.error:
            mark_failed([episode], FailureKind.reward, caught.error, "The task's grader")
            await self._monitor.record_failure(None, episode.problem.id, caught.error)

    async def _grade_with_functions(self, episodes: list[Episode], steps_done: int) -> None:
        """A function that returns None is left out of that episode's sum."""
        terms: dict[int, list[float]] = {id(episode): [] for episode in episodes}
        for function, weight in self._get_weighted_functions():
            pending = [episode for episode in episodes if not has_failed(episode)]
            batches = [pending] if function.is_batched and pending else [[episode] for episode in pending]
            for episode, value in await self._compute_in_batches(function, batches, steps_done):
                terms[id(episode)].append(weight * value)
                episode.metrics[f"rewards/{function.name}"] = value
        for episode in episodes:
            total = sum(terms[id(episode)])
            episode.grade = Grade(total, total) if terms[id(episode)] and not has_failed(episode) else None

    async def _compute_in_batches(
        self, function: RewardFunction, batches: list[list[Episode]], steps_done: int
    ) -> list[tuple[Episode, float]]:
        results = await deterministic_batching.gather(
            self._compute_values(function, batch, steps_done) for batch in batches
        )
        return [pair for pairs in results for pair in pairs]

    async def _compute_values(
        self, function: RewardFunction, episodes: list[Episode], steps_done: int
    ) -> list[tuple[Episode, float]]:
        """Return the episodes that get a value. A failed call is repeated per problem, and then per episode."""

        def call_function(graded: list[Episode]) -> Awaitable[list[float | None]]:
            call = RewardCall(list(map(RewardInput.from_episode, graded)), self.form, steps_done, self.steps)
            if self.pool and not function.is_async:
                return call_in_pool(self.pool, function, call, self.timeout_seconds)
            return self._call_with_timeout(partial(function, call))

        self._monitor.require_no_outage()
        with catch_failure() as caught:
            values = await call_function(episodes)
            self._monitor.record_success(function.name, lambda: call_function(list(map(_copy_episode, episodes))))
            return [(episode, value) for episode, value in zip(episodes, values, strict=True) if value is not None]
        assert caught.error
        # Smaller calls would hide a function that returns a fixed number of values.
        if len(episodes) == 1 or isinstance(caught.error, ResultCountError):
            mark_failed(episodes, FailureKind.reward, caught.error, f"The reward {function.name}")
            await self._monitor.record_failure(function.name, episodes[0].problem.id, caught.error)
            return []
        return await self._compute_in_batches(function, _split_episodes(episodes), steps_done)


def _split_episodes(episodes: list[Episode]) -> list[list[Episode]]:
    """Split by problem if there are several, so that a function that compares completions still gets whole groups."""
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.problem.id, []).append(episode)
    return list(groups.values()) if len(groups) > 1 else [[episode] for episode in episodes]


def _copy_episode(episode: Episode) -> Episode:
    """Return a copy that can be graded without changing the original's metrics or notes."""
    turns = [replace(turn, notes=copy(turn.notes)) for turn in episode.turns]
    return replace(episode, turns=turns, metrics=copy(episode.metrics))
