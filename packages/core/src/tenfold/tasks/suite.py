"""`task=suite`: several tasks combined into one, with a score for each."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.base import Environment, RewardPart, Split, Task
from tenfold.tasks.datasets.exclusions import Exclusions, ReportsExclusions, SkipsRows
from tenfold.tasks.datasets.table_task import TableTask, exclude_overlap, get_question_messages
from tenfold.utils.config_keys import find_nearest_key
from tenfold.utils.errors import TenfoldError, require


@dataclass(eq=False)
class Suite(Task):
    """Concatenates the problems of `tasks`. Each problem's benchmark is the name of its task."""

    tasks: dict[str, Any] = field(default_factory=dict)  # the member tasks by name; null omits one
    train: Any = None  # the task to train on; by default the training splits of all members
    shared: dict[str, Any] = field(default_factory=dict)  # config keys to set on every task

    def __post_init__(self) -> None:
        self.members = {
            name: self._apply_shared_settings(task, f"tasks.{name}") for name, task in self.tasks.items() if task
        }
        self.trained = {"train": self._build_training_task()} if self.train else self.members
        require(self.members, "The suite has no tasks. Name them, as in task=[gsm8k,math500].")
        self._splits: dict[Split, list[Problem]] = {}
        self._overlap_count = 0
        for task in self.members.values():
            if self.train and isinstance(task, TableTask):
                task.forced_system = self.shared.get("system") or ""

    def _apply_shared_settings(self, task: Any, key: str) -> Any:
        if not isinstance(task, Task):
            names = [f"tasks.{name}" for name, member in self.tasks.items() if isinstance(member, Task)]
            raise TenfoldError(
                f"There is no task at 'task.{key}'. The nearest is 'task.{find_nearest_key(key, names) or 'tasks'}', "
                f"and +task@task.{key}=NAME adds one."
            )
        settings: Any = task
        field_names = [task_field.name for task_field in fields(settings)]
        if unknown := sorted(self.shared.keys() - set(field_names)):
            nearest = find_nearest_key(unknown[0], field_names)
            raise TenfoldError(f"task.shared: {type(task).__name__} has no {unknown[0]}. Did you mean '{nearest}'?")
        return replace(settings, **self.shared)

    def _build_training_task(self) -> Any:
        """Return `train` without a test split, since the members supply that."""
        task = self._apply_shared_settings(self.train, "train")
        if not isinstance(task, TableTask):
            return task
        require(not task.eval_path, "task.train.eval_path is never read: the suite's test questions are task.tasks.")
        return replace(task, test_share=0, hub=replace(task.hub, test=None))

    def _align_system_prompt(self) -> None:
        """Train under the system prompt that all tests have, unless the training task sets another."""
        task, tests = self.trained["train"], self.problems(Split.test)
        if not isinstance(task, TableTask) or not all(isinstance(problem.task, TableTask) for problem in tests):
            return
        prompts = [problem.task.build_prompt(get_question_messages(problem)) for problem in tests]
        systems = {prompt[0]["content"] if prompt[0]["role"] == "system" else "" for prompt in prompts}
        settings = {None, *systems, *(member.system for member in self.members.values())}
        common_system = systems.pop() if len(systems) == 1 and task.system in settings else ""
        task.forced_system = self.shared.get("system") or common_system

    def problems(self, split: Split) -> Sequence[Problem]:
        if split not in self._splits:
            is_training = split in (Split.train, Split.validation)
            member_split = Split.all if self.train and split == Split.test else split  # no member is trained on
            problems = [
                replace(problem, id=f"{name}/{problem.id}", benchmark=name)
                for name, task in (self.trained if is_training else self.members).items()
                for problem in task.problems(member_split)
            ]
            self._splits[split] = exclude_overlap(problems, self.problems(Split.test)) if is_training else problems
            self._overlap_count += len(problems) - len(self._splits[split])
            if is_training and self.train:
                self._align_system_prompt()
        return self._splits[split]

    @property
    def has_test_source(self) -> bool:
        return bool(self.train) or any(getattr(task, "has_test_source", True) for task in self.members.values())

    def enable_row_skipping(self) -> None:
        for task in self.trained.values():
            if isinstance(task, SkipsRows):
                task.enable_row_skipping()

    def get_exclusions(self) -> Exclusions:
        self.problems(Split.train)
        by_task = (task.get_exclusions() for task in self.trained.values() if isinstance(task, ReportsExclusions))
        return sum(by_task, Exclusions(overlap_count=self._overlap_count))

    def environment(self, problem: Problem) -> Environment:
        return problem.task.environment(problem)

    async def grade(self, episode: Episode) -> Grade | None:
        return await episode.problem.task.grade(episode)

    def list_input_files(self) -> dict[str, list[Path]]:
        tasks = {f"tasks.{name}": task for name, task in self.members.items()} | {"train": self.train}
        return {
            f"{name}.{key}": files
            for name, task in tasks.items()
            if task
            for key, files in task.list_input_files().items()
        }

    def get_reward_parts(self) -> list[RewardPart]:
        first, *others = (task.get_reward_parts() for task in self.trained.values())
        return first if all(other == first for other in others) else []
