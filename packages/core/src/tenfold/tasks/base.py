"""The interfaces of a task and of its environments."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, Self

from tenfold.episode import Episode, Grade, Problem
from tenfold.types.messages import Message, hash_messages
from tenfold.utils.timeouts import DEFAULT_TIMEOUT_SECONDS


class Split(StrEnum):
    """A subset of a task's problems."""

    train = "train"
    validation = "validation"  # for choosing hyperparameters
    test = "test"  # for reporting
    all = "all"  # for experiments that do not train: every row of a file, or else the test split


@dataclass
class Feedback:
    """The result of one environment step."""

    done: bool = True  # whether the episode has ended
    reward: float = 0.0  # of this turn
    shaping: float = 0.0  # see `Turn.shaping`
    metrics: dict[str, float] = field(default_factory=dict)  # of the episode; only those of its last feedback are kept
    notes: dict[str, float | str] = field(default_factory=dict)  # added to `Turn.notes`

    def mark_out_of_context(self) -> Self:
        """End the episode because its next prompt exceeds the context length."""
        self.done, self.metrics["out_of_context"], self.notes["ended"] = True, 1.0, "the context is full"
        return self


@dataclass
class RewardPart:
    """A description of one reward term, for use in a prompt."""

    name: str
    cases: dict[str, float] = field(default_factory=dict)  # points by condition, such as "the answer is right"
    text: str = ""  # describes a term that has no `cases`
    weight: float = 1.0


class Environment:
    """The state of one episode. The base class is single-turn; a multi-turn environment overrides `step`."""

    seed = 0  # of the episode, for sampling a partner's replies; set before `start`
    truncated = False  # whether the reply passed to `step` stopped at the length limit

    def __init__(self, messages: list[Message], choices: Sequence[str] = ()) -> None:
        self.messages = messages  # the full prompt of the next turn
        self.choices = choices  # if not empty, the only valid replies at the next turn

    @property
    def state(self) -> Hashable:
        """A key that is equal for equivalent states of one problem, regardless of the turns that led to them."""
        return hash_messages(self.messages)

    async def start(self) -> Feedback:
        """Prepare the first prompt. If the feedback is `done`, the episode has no turns."""
        return Feedback(done=False)

    def fork(self) -> Self:
        """Return an independent copy. Override this if the state has more than flat lists, dicts and sets."""
        clone = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, list | dict | set):
                vars(clone)[name] = copy(value)
        return clone

    def close(self) -> None:
        """Release the episode's resources. This is called even if the episode failed."""

    async def step(self, reply: str) -> Feedback:
        """Apply the model's `reply`, and update `messages` for the next turn."""
        return Feedback()


@dataclass(eq=False, repr=False, kw_only=True)
class TaskConfig:
    """The config keys of every task. They are declared here so that `Task`'s class attributes are not keys."""

    timeout_seconds: float = field(default=DEFAULT_TIMEOUT_SECONDS, compare=False)  # of one environment call
    # Processes that hold the environments. 0 keeps them in the driver.
    environment_workers: int = field(default=0, compare=False)


class Task(TaskConfig, ABC):
    """A source of problems, with their environment and their grader.

    Subclasses are dataclasses whose fields are the `task.*` config keys. A problem's initial state is deterministic.
    """

    concurrency: ClassVar[int] = 2**31  # the maximum number of concurrent episodes in an evaluation
    success: float = 0.5  # a score above this threshold is a success
    pass_threshold: ClassVar[float] = 1  # the minimum score that counts for pass@k
    caveat = ""  # a warning that is reported with the task's scores

    @abstractmethod
    def problems(self, split: Split) -> Sequence[Problem]:
        """Return the problems of `split`."""

    @abstractmethod
    def environment(self, problem: Problem) -> Environment:
        """Create the environment for one episode of `problem`."""

    @abstractmethod
    async def grade(self, episode: Episode) -> Grade | None:
        """Score a finished episode. None leaves it unscored, which differs from a score of 0."""

    def require_gradable(self, problem: Problem) -> None:
        """Raise if `problem` lacks what `grade` needs, such as an answer. Not called with a custom reward."""

    def get_reward_parts(self) -> list[RewardPart]:
        """Describe the terms of the reward, with the main term first. Empty if the task has no description."""
        return []

    def list_input_files(self) -> dict[str, list[Path]]:
        """Return the files to fingerprint, by config key. Keys that end in `path` are included automatically."""
        return {}

    def compute_benchmark_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the benchmark's additional metrics, given the mean of each episode metric."""
        return {}

    def get_demonstration(self, problem: Problem) -> Sequence[str]:
        """Return an expert's reply for each turn, or nothing if `problem` has no demonstration."""
        return ()
