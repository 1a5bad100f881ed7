"""Converts a run's resource request to Ray bundles, and checks them against the nodes."""

from collections.abc import Sequence

from tenfold.distributed.base import ReplicaSpec, Runner
from tenfold.utils.errors import TenfoldError

Resources = dict[str, float]
GPU_WORKER_CPUS = 4  # more threads do not help a worker that computes on a GPU


def plan_bundles(
    runner: Runner, replicas: dict[str, ReplicaSpec], nodes: Sequence[Resources], jobs: int = 1, memory: float = 0
) -> list[Resources]:
    """Return one bundle per worker, followed by one per replica that is not colocated.

    `jobs` is the number of runs that share the nodes, and `memory` the estimated bytes of one CPU worker.
    """
    gpus_per_device = int(any(node.get("GPU") for node in nodes)) if runner.gpus is None else runner.gpus
    device_counts = [1] * runner.workers
    for spec in replicas.values():
        if not spec.is_colocated:
            device_counts += [spec.device_count] * spec.count
    total_cpus = int(sum(node.get("CPU", 0) for node in nodes))

    def create_bundles(thread_count: int) -> list[Resources]:
        return [{"CPU": thread_count, "GPU": gpus_per_device * count} for count in device_counts]

    if runner.cpus:
        thread_count = runner.cpus
    elif gpus_per_device:
        total_gpus = sum(node.get("GPU", 0) for node in nodes)
        thread_count = max(1, min(GPU_WORKER_CPUS, int(total_cpus // max(1, total_gpus))))
    else:
        thread_count = max(1, total_cpus // (jobs * len(device_counts)))
    while not runner.cpus and thread_count > 1 and not _can_schedule(create_bundles(thread_count), nodes):
        thread_count -= 1
    planned = create_bundles(thread_count)
    if not _can_schedule(planned, nodes):
        largest = max(planned, key=lambda bundle: bundle["GPU"])
        node_resources = "; ".join(_format_resources([node]) for node in nodes[:8])
        raise TenfoldError(
            f"This run asks for {_format_resources(planned)} in {len(planned)} processes (the largest: "
            f"{_format_resources([largest])}), but there are {_format_resources(nodes)} "
            f"on {_format_count(len(nodes), 'node')} ({node_resources}). "
            "Change runner.workers, runner.cpus or runner.gpus, choose a smaller scale, or set runner.address."
        )
    if memory and not gpus_per_device:
        # The estimate is capped, so that it makes jobs queue but never rejects one.
        min_node_memory = min(node.get("memory", 0) for node in nodes if node.get("CPU"))
        planned = [bundle | {"memory": int(min(memory, min_node_memory / len(planned)))} for bundle in planned]
    return [{name: amount for name, amount in bundle.items() if amount} for bundle in planned]


def _can_schedule(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    free = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda bundle: -bundle["GPU"]):
        node = next(
            (node for node in free if all(node.get(name, 0) >= amount for name, amount in bundle.items())), None
        )
        if node is None:
            return False
        for name, amount in bundle.items():
            node[name] = node.get(name, 0) - amount
    return True


def _format_resources(items: Sequence[Resources]) -> str:
    totals = {name: sum(item.get(name, 0) for item in items) for name in ("GPU", "CPU")}
    return " and ".join(_format_count(total, name) for name, total in totals.items())


def _format_count(count: float, noun: str) -> str:
    return f"{count:g} {noun}" if count == 1 else f"{count:g} {noun}s"


def describe_shortage(bundles: Sequence[Resources], free: Resources, total: Resources) -> str:
    """Return a message that compares the requested resources with the free ones."""
    return (
        f"This run asks for {_format_resources(bundles)}, "
        f"but of {_format_resources([total])} only {_format_resources([free])} are free."
    )
