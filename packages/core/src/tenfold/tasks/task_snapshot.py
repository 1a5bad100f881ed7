"""Copies tasks and their problems' data to worker processes once, so that each episode sends only references."""

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cloudpickle

from tenfold.episode import Problem
from tenfold.utils.errors import PersistentFailureError


class TaskSnapshot:
    """The tasks and data of `problems` as they are now. `driver_objects`, by config key, are left out of the copy."""

    def __init__(self, problems: Iterable[Problem], driver_objects: Mapping[str, Any]) -> None:
        objects = {id(value): value for problem in problems for value in (problem.task, problem.data)}
        self._objects = list(objects.values())  # keeps their ids unique
        self._indices = {object_id: index for index, object_id in enumerate(objects)}
        file = io.BytesIO()
        pickler = _SnapshotPickler(file, driver_objects)
        pickler.dump(self._objects)
        self.pickled_objects = file.getvalue()
        self.omitted_keys = pickler.omitted_keys  # of the `driver_objects` that the tasks refer to

    def has_task(self, task: Any) -> bool:
        """Return whether the workers have a copy of `task`."""
        return id(task) in self._indices

    def pickle_problem(self, problem: Problem) -> bytes:
        """Pickle `problem`, with references to the objects that the workers have."""
        file = io.BytesIO()
        pickler = cloudpickle.Pickler(file)
        pickler.persistent_id = lambda value: self._indices.get(id(value))
        pickler.dump(problem)
        return file.getvalue()


def unpickle_problem(pickled_problem: bytes, objects: Sequence[Any]) -> Problem:
    """Invert `TaskSnapshot.pickle_problem`, given the unpickled `TaskSnapshot.pickled_objects`."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled_problem))
    unpickler.persistent_load = objects.__getitem__  # type: ignore[method-assign]
    return unpickler.load()


def describe_driver_dependency(config_key: str) -> str:
    """Return the error message for an environment that uses the agent or sampler at `config_key`."""
    return f"The task's environments use {config_key}, which runs in the driver. Set task.environment_workers=0."


class _SnapshotPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, driver_objects: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._config_keys = {id(value): key for key, value in driver_objects.items()}
        self.omitted_keys: list[str] = []

    def reducer_override(self, value: Any) -> Any:
        if key := self._config_keys.get(id(value)):
            self.omitted_keys.append(key)
            return _DriverObjectStub, (key,)
        return super().reducer_override(value)


class _DriverObjectStub:
    """Replaces a judge, which a task may hold for `grade`. Any use of it ends the run."""

    def __init__(self, config_key: str) -> None:
        self._config_key = config_key

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` and `pickle` look up optional methods
            raise AttributeError(name)
        raise PersistentFailureError(describe_driver_dependency(self._config_key))
