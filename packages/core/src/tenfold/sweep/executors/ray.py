"""`runner=ray`: concurrent jobs on one Ray instance, each in a separate placement group."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from tenfold.distributed.ray_connection import connect_to_ray
from tenfold.distributed.ray_runner import get_node_resources
from tenfold.distributed.resources import Resources, describe_shortage, plan_bundles
from tenfold.experiments.base import Experiment
from tenfold.launch.capacity.hardware import NodeHardware, probe_nodes
from tenfold.launch.capacity.preflight import estimate_worker_memory
from tenfold.sweep.executors.base import JobExecutor
from tenfold.sweep.plan import PlannedJob
from tenfold.sweep.worker import JobResult, JobSpec, run_job
from tenfold.utils.errors import require


class RayExecutor(JobExecutor):
    """Only the first job of the queue requests resources, so small jobs never starve a large one."""

    def __init__(self, job_count: int) -> None:
        # It includes finished jobs, so that a resumed sweep has the same thread counts, and hence results.
        self.job_count = job_count
        self.placement_groups: dict[PlannedJob, Any] = {}
        self.last_activity_time = time.monotonic()
        self.nodes: list[NodeHardware] | None = None

    @classmethod
    @contextmanager
    def open(cls, address: str | None, job_count: int) -> Iterator[JobExecutor]:
        """Connect to Ray. On exit, every job ends and every placement group is freed."""
        with connect_to_ray(address):
            yield cls(job_count)

    def validate_resources(self, entry: PlannedJob) -> None:
        self._plan_bundles(entry.experiment)

    def _plan_bundles(self, experiment: Experiment, memory: float = 0) -> list[Resources]:
        return plan_bundles(experiment.runner, experiment.plan_replicas(), get_node_resources(), self.job_count, memory)

    def try_start_job(
        self, entry: PlannedJob, spec: JobSpec, running: Sequence[PlannedJob]
    ) -> Future[JobResult] | None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if entry not in self.placement_groups:
            self.nodes = self.nodes or probe_nodes(entry.experiment.runner)
            bundles = self._plan_bundles(entry.experiment, estimate_worker_memory(entry.experiment, self.nodes))
            self.placement_groups[entry] = ray.util.placement_group(bundles)
            self.last_activity_time = time.monotonic()
        group = self.placement_groups[entry]
        if not group.wait(1):
            wait_seconds = entry.experiment.runner.wait_seconds
            shortage = describe_shortage(group.bundle_specs, ray.available_resources(), ray.cluster_resources())
            require(
                running or time.monotonic() - self.last_activity_time < wait_seconds,
                f"{shortage} To wait longer than {wait_seconds:g} s, raise runner.wait_seconds.",
            )
            return None
        # The job's driver needs this node's files and W&B login. It mostly waits, so it reserves no CPU.
        this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0, scheduling_strategy=this_node)(run_job)
        return task.remote(spec, group).future()

    def release_resources(self, entry: PlannedJob) -> None:
        import ray

        ray.util.remove_placement_group(self.placement_groups.pop(entry))
        self.last_activity_time = time.monotonic()
