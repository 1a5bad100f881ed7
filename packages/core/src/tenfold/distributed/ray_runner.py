"""`runner=ray`: workers as Ray actors in one placement group, on a private Ray or on a cluster."""

import inspect
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby, islice
from typing import Any, ClassVar, NamedTuple

from tenfold.distributed.base import (
    Placement,
    PlacementFactory,
    ProcessHandle,
    ProcessStarter,
    ReplicaSpec,
    Runner,
    WorkerHandle,
    WorkerProcess,
    gather_results,
)
from tenfold.distributed.ray_connection import connect_to_ray
from tenfold.distributed.resources import Resources, describe_shortage, plan_bundles
from tenfold.utils.errors import TenfoldError, WorkerLostError, require

START_TIMEOUT_SECONDS = 120  # for an actor to start after its resources are reserved
MAX_CONCURRENT_CALLS = 100_000  # of an async actor; Ray's default of 1,000 would queue calls behind blocked ones


class WorkerLocation(NamedTuple):
    """Where an actor runs. Sorting by it gives each node's workers consecutive ranks."""

    node_id: str
    gpu_ids: list[str]
    address: str


def _get_location() -> WorkerLocation:
    import ray

    context = ray.get_runtime_context()
    return WorkerLocation(context.get_node_id(), context.get_accelerator_ids()["GPU"], ray.util.get_node_ip_address())


def get_node_resources() -> list[Resources]:
    """Return the total resources of each live node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@dataclass
class RayRunner(Runner):
    """Runs each worker and each sampler replica as a Ray actor."""

    address: str | None = None  # HOST:PORT of a cluster's head, or `auto`; by default a private local Ray
    wait_seconds: float = 20  # timeout for resources that exist but are in use

    can_start_processes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.placement_group: Any = None  # a sweep gives each job a placement group

    @contextmanager
    def reserve_resources(self, replicas: dict[str, ReplicaSpec]) -> Iterator[PlacementFactory]:
        with connect_to_ray(self.address), ExitStack() as stack:
            import ray

            group = self.placement_group
            if group is None:
                group = ray.util.placement_group(plan_bundles(self, replicas, get_node_resources()))
                stack.callback(ray.util.remove_placement_group, group)
            self._wait_for_resources(group)
            yield partial(self._start_workers, group, replicas)

    @contextmanager
    def open_process_starter(self) -> Iterator[ProcessStarter]:
        with connect_to_ray(self.address), ExitStack() as stack:
            yield partial(_start_pool_actor, stack)

    def _wait_for_resources(self, group: Any) -> None:
        import ray

        if not group.wait(self.wait_seconds):
            shortage = describe_shortage(group.bundle_specs, ray.available_resources(), ray.cluster_resources())
            raise TenfoldError(f"{shortage} To wait longer than {self.wait_seconds:g} s, raise runner.wait_seconds.")

    @contextmanager
    def _start_workers(self, group: Any, replicas: dict[str, ReplicaSpec]) -> Iterator[Placement]:
        with ExitStack() as stack:
            handles, locations = self._start_bundle_actors(group, stack)
            bundles_by_rank = sorted(range(self.workers), key=lambda bundle: locations[bundle])
            bundles_by_node = [
                list(bundles) for _, bundles in groupby(bundles_by_rank, lambda bundle: locations[bundle].node_id)
            ]
            dedicated_handles = iter(handles[self.workers :])
            replica_handles: dict[str, list[WorkerHandle]] = {}
            for role, spec in replicas.items():
                if not spec.is_colocated:
                    replica_handles[role] = list(islice(dedicated_handles, spec.count))
                    continue
                thread_count = int(group.bundle_specs[0]["CPU"]) * spec.device_count
                replica_handles[role] = []
                for bundles in _assign_colocated_replicas(bundles_by_node, spec):
                    gpu_ids = [gpu_id for bundle in bundles for gpu_id in locations[bundle].gpu_ids]
                    replica_handles[role].append(_start_actor(group, bundles[0], stack, thread_count, gpu_ids))
                gather_results(handle.run(os.getpid) for handle in replica_handles[role])  # waits for their start
            yield Placement([handles[bundle] for bundle in bundles_by_rank], replica_handles)

    def _start_bundle_actors(self, group: Any, stack: ExitStack) -> tuple[list[WorkerHandle], list[WorkerLocation]]:
        """Start one actor per bundle, retrying while Ray reschedules the bundles of a lost node."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while True:
            self._wait_for_resources(group)
            handles = [_start_actor(group, bundle, stack) for bundle in range(len(group.bundle_specs))]
            try:
                locations = [handle.run(_get_location).result(START_TIMEOUT_SECONDS) for handle in handles]
                break
            except TimeoutError:
                raise WorkerLostError(f"A worker did not start within {START_TIMEOUT_SECONDS} s.") from None
            except WorkerLostError:  # Ray lists a lost node for a while; this must not count as another failure
                if time.monotonic() > deadline:
                    raise
                stack.close()
        for handle, location in zip(handles, locations, strict=True):
            handle.address, handle.has_gpus = location.address, bool(location.gpu_ids)
        return handles, locations


def _start_actor(
    group: Any, bundle: int, stack: ExitStack, thread_count: int | None = None, gpu_ids: list[str] | None = None
) -> WorkerHandle:
    """Start an actor that `stack` kills. With `gpu_ids`, it uses those devices and claims none of the bundle."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    resources = group.bundle_specs[bundle] if gpu_ids is None else {}
    environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(int(thread_count or resources["CPU"])))
    if not resources.get("GPU"):
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids or [])
    options = {
        "num_cpus": resources.get("CPU", 0),
        "num_gpus": resources.get("GPU", 0),
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle),
    }
    actor = ray.remote(WorkerProcess).options(**options).remote(environment)
    stack.callback(ray.kill, actor)
    return WorkerHandle(partial(_submit_call, actor, _translate_error))


def _start_pool_actor(stack: ExitStack, actor_class: type) -> ProcessHandle:
    """Start an actor that `stack` kills. On the driver's node, user code finds the same files and local services."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": driver_node}
    if inspect.getmembers(actor_class, inspect.iscoroutinefunction):
        options["max_concurrency"] = MAX_CONCURRENT_CALLS
    actor = ray.remote(actor_class).options(**options).remote()
    stack.callback(ray.kill, actor)
    return ProcessHandle(partial(_submit_call, actor, _translate_pool_error), partial(ray.kill, actor))


def _assign_colocated_replicas(bundles_by_node: list[list[int]], spec: ReplicaSpec) -> list[list[int]]:
    """Return, for each replica, the worker bundles whose devices it uses. A replica never spans nodes."""
    size = spec.device_count
    assignments = [
        list(batch)
        for bundles in bundles_by_node
        for batch in batched(bundles, size, strict=False)
        if len(batch) == size
    ]
    require(
        len(assignments) >= spec.count,
        f"The sampler asks for {spec.count} replicas of {size} devices on one node each, but the nodes hold "
        f"{[len(bundles) for bundles in bundles_by_node]} workers. Lower sampler.tensor_parallel or sampler.replicas.",
    )
    return assignments[: spec.count]


def _submit_call(
    actor: Any, translate_error: Callable[[BaseException], BaseException], method: Callable[..., Any], *arguments: Any
) -> Future:
    result: Future = Future()

    def forward_result(ray_future: Future) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled
            if error := ray_future.exception():
                result.set_exception(translate_error(error))
            else:
                result.set_result(ray_future.result())

    getattr(actor, method.__name__).remote(*arguments).future().add_done_callback(forward_result)
    return result


def _translate_pool_error(error: BaseException) -> BaseException:
    """A pool replaces a process whatever ended it, including Ray's memory monitor."""
    from ray import exceptions

    if isinstance(error, exceptions.RayError) and not isinstance(error, exceptions.RayTaskError):
        return WorkerLostError(f"The process died ({type(error).__name__}).")
    return _translate_error(error)


def _translate_error(error: BaseException) -> BaseException:
    """Convert a Ray error to a Tenfold error if the user or a restart can resolve it."""
    from ray import exceptions

    if isinstance(error, exceptions.RayTaskError):
        return error.cause if isinstance(error.cause, TenfoldError | OSError) else error
    advice = "lower train.micro_tokens, sampler.max_rows or sampling.max_tokens, or use LoRA (train.lora_rank=16)."
    if isinstance(error, exceptions.OutOfMemoryError):
        return TenfoldError(f"Out of memory: Ray stopped a worker before the machine ran out. To need less, {advice}")
    if isinstance(error, exceptions.RayError):
        return WorkerLostError(f"A worker died ({type(error).__name__}). If it was killed for memory, {advice}")
    return error
