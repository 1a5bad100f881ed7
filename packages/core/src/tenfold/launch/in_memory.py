"""Turns the rows, reward functions and tasks of a Python caller into ordinary overrides."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from tenfold.launch.job import OUTPUTS
from tenfold.launch.overrides import format_overrides
from tenfold.launch.rows import Rows, write_rows
from tenfold.run.fingerprint import find_input_files
from tenfold.tasks.base import Task
from tenfold.utils import registry
from tenfold.utils.errors import require
from tenfold.utils.object_store import load_object, store_object
from tenfold.utils.opened_files import hash_input

INPUTS = OUTPUTS / "inputs"
RewardFunctions = Callable[..., Any] | Sequence[Callable[..., Any]]


@contextmanager
def register_inputs(
    dataset: Rows | Task | None, eval_dataset: Rows | None, reward: RewardFunctions | None, task: Task | None
) -> Iterator[list[str]]:
    """Yield the overrides that select these inputs. They are valid until the block ends."""
    if isinstance(dataset, Task) and task is None:
        dataset, task = None, dataset
    values: dict[str, Any] = {}
    with ExitStack() as stack:
        if task is not None:
            require(isinstance(task, Task), f"task must be a Task object, not {task!r}. A name goes in overrides.")
            require(dataset is None and eval_dataset is None, "A Task has its own problems: give no dataset beside it.")
            task = _copy_task(task)
            values |= {"task": "python", "task.key": stack.enter_context(store_object(task, _hash_task_files(task)))}
        for parameter, key, rows in (
            ("dataset", "task.path", dataset),
            ("eval_dataset", "task.eval_path", eval_dataset),
        ):
            if rows is not None:
                values[key] = write_rows(rows, parameter, INPUTS)  # type: ignore[arg-type]
        if reward is not None:
            functions = list(reward) if isinstance(reward, list | tuple) else [reward]
            require(
                functions and all(map(callable, functions)),
                f"reward must be a function or a list of functions, not {reward!r}. A file goes in reward.path.",
            )
            values["reward.path"] = stack.enter_context(store_object(functions))
        yield format_overrides(values)


def load_task(key: str, environment_workers: int | None = None) -> Task:
    """Build `task=python`: a new copy of the caller's Task object."""
    task = _copy_task(load_object(key).value)
    if environment_workers is not None:
        task.environment_workers = environment_workers
    return task


registry.add_target(f"{__name__}.{load_task.__name__}", "task/python")


def _copy_task(task: Task) -> Task:
    """Return a shallow copy without cached properties, which may hold the problems of a file that has changed."""
    task = copy(task)
    for name in list(vars(task)):
        if isinstance(getattr(type(task), name, None), cached_property):
            delattr(task, name)
    return task


def _hash_task_files(task: Task) -> list[str]:
    """Hash the files that the task's attributes name, such as `path`."""
    settings = {f"{name}.path": str(value) for name, value in vars(task).items() if _is_path_attribute(name, value)}
    return [hash_input(file) for files in find_input_files(settings).values() for file in files]


def _is_path_attribute(name: str, value: Any) -> bool:
    return isinstance(value, Path) or (isinstance(value, str) and name.endswith("path"))
