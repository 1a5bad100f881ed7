"""The check before any weights are downloaded. It refuses a run only if a lower bound exceeds the capacity."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tenfold.experiments.base import Experiment
from tenfold.launch.capacity import disk
from tenfold.launch.capacity.budget import Budget
from tenfold.launch.capacity.hardware import NodeHardware
from tenfold.launch.capacity.memory import MemoryPlanner
from tenfold.launch.capacity.model_size import UnknownSizeError
from tenfold.launch.capacity.models import PlannedModel, list_models
from tenfold.utils.errors import TenfoldError

SKIP_VARIABLE = "TENFOLD_SKIP_PREFLIGHT"
UNKNOWN_WORKER_BYTES = 2 * 2**30


def plan_budgets(
    experiment: Experiment, models: Sequence[PlannedModel], nodes: Sequence[NodeHardware] | None, directory: Path
) -> list[Budget]:
    """Return the memory and disk budgets of one run. Without `nodes`, there are only the latter."""
    memory_budgets = MemoryPlanner(experiment, models, nodes).plan_budgets() if nodes and models else []
    allocations = disk.list_run_allocations(experiment, models, directory)
    return memory_budgets + disk.plan_disk_budgets(directory, allocations, models)


def require_capacity(budgets: Sequence[Budget]) -> None:
    """Raise `TenfoldError` with the figures of each exceeded budget."""
    if shortages := [f"  - {budget.describe_shortage()}" for budget in budgets if budget.is_exceeded]:
        advice = f"`tenfold plan` with the same keys lists every item. {SKIP_VARIABLE}=1 skips this check."
        raise TenfoldError("\n".join(["This config does not fit:", *shortages, advice]))


def list_warnings(budgets: Sequence[Budget]) -> list[str]:
    """Return a message for each budget whose estimate, but not its lower bound, is above the capacity."""
    return [
        f"{budget.title} may be too small: about {budget.unit.format_bytes(budget.expected_bytes)} is needed, and "
        f"{budget.unit.format_bytes(budget.capacity_bytes or 0)} is available."
        for budget in budgets
        if budget.may_be_exceeded and not budget.is_exceeded
    ]


def check_run(
    experiment: Experiment, nodes: Sequence[NodeHardware] | None, directory: Path, log: Callable[[str], None]
) -> None:
    """Raise `TenfoldError` if the run in `directory` cannot fit on `nodes`, and `log` a warning if it may not."""
    if os.environ.get(SKIP_VARIABLE):
        return
    try:
        models = list_models(experiment)
    except UnknownSizeError as error:
        log(f"Memory and disk space are not checked, because a model's size is unknown. {error}")
        return
    budgets = plan_budgets(experiment, models, nodes, directory)
    require_capacity(budgets)
    for warning in list_warnings(budgets):
        log(warning)


def check_sweep_disk(runs: Sequence[tuple[Experiment, Path]], sweep_directory: Path) -> None:
    """Raise `TenfoldError` if the outputs and downloads of all `runs`, each with its directory, cannot fit together."""
    if os.environ.get(SKIP_VARIABLE):
        return
    try:
        models_by_run = [list_models(experiment) for experiment, _ in runs]
    except UnknownSizeError:  # `check_run` reports it
        return
    allocations = [
        disk.list_run_allocations(experiment, models, directory)
        for (experiment, directory), models in zip(runs, models_by_run, strict=True)
    ]
    all_models = [model for models in models_by_run for model in models]
    require_capacity(disk.plan_disk_budgets(sweep_directory, [disk.combine_run_allocations(allocations)], all_models))


def estimate_worker_memory(experiment: Experiment, nodes: Sequence[NodeHardware] | None) -> float:
    """Return the host memory, in bytes, to reserve for each CPU worker of `experiment`."""
    try:
        models = list_models(experiment)
    except UnknownSizeError:  # the job reports the cause when it loads the model
        return UNKNOWN_WORKER_BYTES
    return MemoryPlanner(experiment, models, nodes).estimate_worker_bytes() if nodes else UNKNOWN_WORKER_BYTES
