"""`tenfold plan`: a config's models and budgets, beside the hardware."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from tenfold.distributed.ray_connection import connect_to_ray
from tenfold.distributed.resources import plan_bundles
from tenfold.experiments.base import Experiment
from tenfold.launch.capacity.budget import Unit
from tenfold.launch.capacity.hardware import NodeHardware, probe_nodes
from tenfold.launch.capacity.models import PlannedModel, list_models
from tenfold.launch.capacity.preflight import list_warnings, plan_budgets, require_capacity
from tenfold.utils.errors import TenfoldError


def print_plan(experiment: Experiment, directory: Path) -> None:
    """Print the budgets of a run in `directory`. Then raise `TenfoldError` if the run would be refused."""
    address = getattr(experiment.runner, "address", None)
    with connect_to_ray(address) if address else nullcontext():
        nodes = probe_nodes(experiment.runner)
    if not nodes:
        raise TenfoldError(f"runner.address: the cluster at {address} has no node with CPUs, or one does not respond.")
    models = list_models(experiment, allow_torch=True)
    budgets = plan_budgets(experiment, models, nodes, directory)
    node_counts = Counter(replace(node, name="") for node in nodes)
    lines = [
        f"{f'{count} x node' if address else 'This machine'}: {_describe_node(node)}"
        for node, count in node_counts.items()
    ]
    lines += [f"Workers: {experiment.runner.workers}", *map(_describe_model, models)]
    print("\n".join(lines), *(budget.format_table() for budget in budgets), sep="\n\n", end="\n\n", flush=True)
    require_capacity(budgets)
    if experiment.needs_workers:
        resources = [{"CPU": float(node.cpu_count), "GPU": float(node.gpu_count)} for node in nodes]
        plan_bundles(experiment.runner, experiment.plan_replicas(), resources)
    print("\n".join(list_warnings(budgets)) or "This config is expected to fit.")


def _describe_node(node: NodeHardware) -> str:
    gpu_memory = f" with {Unit.GiB.format_bytes(node.gpu_memory_bytes)}" if node.gpu_memory_bytes else ""
    gpus = f"{node.gpu_count} x {node.gpu_name or 'GPU'}{gpu_memory}" if node.gpu_count else "no GPU"
    return f"{node.cpu_count} CPU core{'s' * (node.cpu_count > 1)}, {Unit.GiB.format_bytes(node.memory_bytes)}, {gpus}"


def _describe_model(model: PlannedModel) -> str:
    parameter_count = model.size.decoder_parameter_count + model.size.auxiliary_parameter_count
    trained = f"{model.trained_parameter_count:,} trained" if model.train_config else "frozen"
    return f"{model.role}: {model.config.name}, {parameter_count:,} parameters, {trained}"
