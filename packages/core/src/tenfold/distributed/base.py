"""The runner interface: worker processes that hold objects and execute calls on them."""

import gc
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, cast

from tenfold.utils.errors import TenfoldError, WorkerLostError, require

# A worker's death may be reported after the error that it causes in another rank.
PEER_FAILURE_TIMEOUT_SECONDS = 10


class WorkerProcess:
    """The worker side of a `WorkerHandle`. It stores objects by key and executes calls on them."""

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        os.environ.update(environment or {})
        self.objects: dict[int, Any] = {}

    def create(self, key: int, factory: Callable[..., Any], parent_key: int | None, arguments: tuple) -> None:
        """Store the result of `factory` under `key`. The object at `parent_key`, if any, is its first argument."""
        try:
            parent_argument = () if parent_key is None else (self._get_object(parent_key),)
            self.objects[key] = factory(*parent_argument, *arguments)
        except Exception as error:  # no caller awaits the creation, so the first call raises this
            self.objects[key] = error

    def call(self, key: int, method: str, arguments: tuple) -> Any:
        return getattr(self._get_object(key), method)(*arguments)

    def apply(self, key: int, function: Callable[..., Any], arguments: tuple) -> Any:
        return function(self._get_object(key), *arguments)

    def run(self, function: Callable[..., Any], arguments: tuple) -> Any:
        return function(*arguments)

    def release(self, key: int) -> None:
        del self.objects[key]
        gc.collect()  # a model's hooks form reference cycles

    def _get_object(self, key: int) -> Any:
        if isinstance(self.objects[key], Exception):
            raise self.objects[key]
        return self.objects[key]


class WorkerHandle:
    """One worker process. Its calls run one at a time, in the order in which they were made.

    Functions are sent by reference. One that needs torch imports it in its body, so that the driver need not.
    """

    _keys = itertools.count()

    def __init__(self, submit: Callable[..., Future], address: str = "127.0.0.1") -> None:
        self.submit = submit  # takes a method of `WorkerProcess`, then its arguments
        self.address = address
        self.has_gpus = False  # whether the runner assigned GPUs to the process

    def run[*Args, R](self, function: Callable[[*Args], R], *arguments: *Args) -> Future[R]:
        """Call `function` in the worker."""
        return self.submit(WorkerProcess.run, function, arguments)

    def create[*Args, T](self, factory: Callable[[*Args], T], *arguments: *Args) -> ObjectHandle[T]:
        """Call `factory` in the worker, and keep its result there. This does not wait."""
        key = next(self._keys)
        self.submit(WorkerProcess.create, key, factory, None, arguments)
        return ObjectHandle(self, key)


class _AttributeNames:
    """Evaluates every attribute to its own name."""

    def __getattr__(self, name: str) -> str:
        return name


@dataclass(frozen=True)
class ObjectHandle[T]:
    """An object of type `T` in a worker process."""

    worker: WorkerHandle
    key: int

    def call[*Args, R](self, select: Callable[[T], Callable[[*Args], R]], *arguments: *Args) -> Future[R]:
        """Call the method that `select` names, as in `handle.call(lambda engine: engine.advance, requests)`."""
        return self.worker.submit(WorkerProcess.call, self.key, select(cast(T, _AttributeNames())), arguments)

    def apply[*Args, R](self, function: Callable[[T, *Args], R], *arguments: *Args) -> Future[R]:
        """Call `function` in the worker, with the object as its first argument."""
        return self.worker.submit(WorkerProcess.apply, self.key, function, arguments)

    def derive[*Args, U](self, factory: Callable[[T, *Args], U], *arguments: *Args) -> ObjectHandle[U]:
        """As `apply`, but keep the result in the worker."""
        key = next(WorkerHandle._keys)
        self.worker.submit(WorkerProcess.create, key, factory, self.key, arguments)
        return ObjectHandle(self.worker, key)

    def release(self) -> Future[None]:
        """Delete the object."""
        return self.worker.submit(WorkerProcess.release, self.key)


def gather_results[R](calls: Iterable[Future[R]]) -> list[R]:
    """Return all results, or raise the root-cause error without waiting for ranks that a failed peer has blocked."""
    futures = list(calls)
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    errors = [error for future in done if (error := future.exception())]
    if errors and not any(isinstance(error, TenfoldError) for error in errors):
        errors += [
            error for future in wait(futures, PEER_FAILURE_TIMEOUT_SECONDS).done if (error := future.exception())
        ]
    if errors:
        raise max(errors, key=lambda error: (isinstance(error, WorkerLostError), isinstance(error, TenfoldError)))
    return [future.result() for future in futures]


@dataclass(frozen=True)
class ReplicaSpec:
    """The processes that a sampler needs in addition to the workers."""

    count: int
    device_count: int  # per replica, all on one node
    is_colocated: bool  # whether the replicas time-share the workers' devices


@dataclass
class Placement:
    """The running processes of one job."""

    workers: list[WorkerHandle]
    replicas: dict[str, list[WorkerHandle]] = field(default_factory=dict)  # by the role of their sampler
    has_process_group: bool = False  # whether torch.distributed is initialized on the workers

    @property
    def processes(self) -> list[WorkerHandle]:
        return list(itertools.chain(self.workers, *self.replicas.values()))

    def require_shared_storage(self, file: Path, key: str) -> None:
        """Raise an error that names the config `key` unless every process can access `file`."""
        addresses = _find_failing_nodes(self.processes, os.path.exists, file)
        require(
            not addresses, f"The nodes {addresses} cannot see {file.parent}. Set {key} to storage that all nodes share."
        )

    def require_cuda(self) -> None:
        """Raise if torch cannot use an assigned GPU. Ray counts GPUs through NVML, so the run would use CPUs."""
        addresses = _find_failing_nodes([process for process in self.processes if process.has_gpus], _is_cuda_available)
        require(
            not addresses,
            f"The nodes {addresses} have GPUs, but torch.cuda.is_available() is false there. Install a CUDA build of "
            "torch and a driver that supports it (580 or later for CUDA 13), or set runner.gpus=0 to use CPUs.",
        )


def _find_failing_nodes[*Args](
    processes: list[WorkerHandle], check: Callable[[*Args], bool], *arguments: *Args
) -> list[str]:
    """Return the addresses of the nodes on which `check` returns false."""
    results = gather_results(process.run(check, *arguments) for process in processes)
    return sorted({process.address for process, passed in zip(processes, results, strict=True) if not passed})


def _is_cuda_available() -> bool:
    import torch

    return torch.cuda.is_available()


@dataclass(frozen=True, eq=False)
class ProcessHandle:
    """A process that holds one object, and reserves no resources. A call raises `WorkerLostError` if it dies."""

    submit: Callable[..., Future]  # takes a method of the object's class, then its arguments
    kill: Callable[[], None]


PlacementFactory = Callable[[], AbstractContextManager[Placement]]
ProcessStarter = Callable[[type], ProcessHandle]  # takes the object's class, and does not wait


def reserve_no_workers() -> AbstractContextManager[PlacementFactory]:
    """Stand in for `Runner.reserve_resources` in an experiment that needs no worker process."""
    return nullcontext(lambda: nullcontext(Placement([])))


@dataclass
class Runner(ABC):
    """Reserves resources and starts worker processes on them."""

    workers: int = 1  # number of worker processes; above 1, each trainable model is sharded over them
    cpus: int | None = None  # threads per worker; by default the available cores, divided equally
    gpus: int | None = None  # GPUs per worker, 0 or 1; by default 1 if there are GPUs
    restarts: int = 3  # maximum restarts from the last checkpoint after a worker dies

    can_start_processes: ClassVar[bool] = False  # whether it implements `open_process_starter`

    def __post_init__(self) -> None:
        require(self.workers >= 1, "runner.workers must be at least 1.")
        require(self.cpus is None or self.cpus >= 1, "runner.cpus must be at least 1.")
        require(
            self.gpus in (None, 0, 1),
            "runner.gpus counts per worker: 0 or 1. For more, raise runner.workers.",
        )

    @abstractmethod
    def reserve_resources(self, replicas: dict[str, ReplicaSpec]) -> AbstractContextManager[PlacementFactory]:
        """Reserve resources for the duration of the context. Yield a factory that starts new processes on them."""

    def open_process_starter(self) -> AbstractContextManager[ProcessStarter]:
        """Yield a function that starts processes on the driver's node. They are killed when the context exits."""
        raise NotImplementedError
