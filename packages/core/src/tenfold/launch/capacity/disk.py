"""The disk space that runs need for checkpoints, exports and model downloads."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tenfold.experiments.base import Experiment
from tenfold.experiments.rl import RLExperiment
from tenfold.launch.capacity.budget import Allocation, Budget, Unit
from tenfold.launch.capacity.models import MASTER_BYTES, OPTIMIZER_BYTES, PlannedModel
from tenfold.run.checkpoints import KEPT_CHECKPOINT_COUNT

SAVING, EXPORTING = "saving", "exporting"
CHECKPOINT_BYTES = MASTER_BYTES + OPTIMIZER_BYTES  # per trained parameter
RUN_DIRECTORY_REMEDY = "free some space, or set run_dir to a larger disk"
CACHE_REMEDY = "set the environment variable HF_HOME to a larger disk"


def list_run_allocations(experiment: Experiment, models: Sequence[PlannedModel], directory: Path) -> list[Allocation]:
    """Return what the run writes to `directory`, less what an earlier attempt has written there."""
    trained = [model for model in models if model.train_config]
    if not trained:
        return []
    checkpoint_bytes = CHECKPOINT_BYTES * sum(model.trained_parameter_count for model in trained)
    export_bytes = MASTER_BYTES * trained[0].trained_parameter_count
    encoder_bytes = 2 * trained[0].is_fully_trained * trained[0].size.auxiliary_parameter_count
    expected_count, minimum_count = _count_checkpoints(experiment, directory)
    expected_kept, minimum_kept = (min(count, KEPT_CHECKPOINT_COUNT) for count in (expected_count, minimum_count))
    is_rl = isinstance(experiment, RLExperiment)
    remedies = (
        RUN_DIRECTORY_REMEDY,
        *["save only at the end (train.save_every=0)"] * (minimum_count > 1),
        *["use LoRA (train.lora_rank=16)"] * trained[0].is_fully_trained,
    )
    roles = " and ".join(model.role for model in trained)
    allocations = [
        Allocation(
            f"{expected_kept} kept checkpoint{'s' * (expected_kept > 1)} of {roles}",
            expected_kept * checkpoint_bytes,
            minimum_kept * checkpoint_bytes,
            remedies=remedies,
        ),
        Allocation(
            "checkpoint being written",
            (expected_count > expected_kept) * checkpoint_bytes,
            (minimum_count > minimum_kept) * checkpoint_bytes,
            SAVING,
        ),
        Allocation("final model", export_bytes + encoder_bytes, is_rl * export_bytes, EXPORTING, remedies),
    ]
    if isinstance(experiment, RLExperiment) and experiment.warm_start.steps:
        allocations.append(Allocation("warm-started model", export_bytes + encoder_bytes, export_bytes))
    # Temporary directories count too: they are deleted before they are written again.
    written_names = ("checkpoints", "warm_start", "final", ".final.partial")
    written_bytes = sum(_measure_directory(directory / name) for name in written_names)
    allocations.append(Allocation("already in the run directory", -written_bytes, -written_bytes))
    return [item for item in allocations if item.expected_bytes]


def _count_checkpoints(experiment: Experiment, directory: Path) -> tuple[int, int]:
    """Return the expected and the minimum count of the existing checkpoints and those still to be saved."""
    if not isinstance(experiment, RLExperiment):  # its step count depends on the data, and its stages may be cached
        return KEPT_CHECKPOINT_COUNT + 1, 0
    train = experiment.train
    saved_steps = [int(path.name[-8:]) for path in directory.glob("checkpoints/step-" + "[0-9]" * 8)]
    last_step, saved_count = max(saved_steps, default=0), min(len(saved_steps), KEPT_CHECKPOINT_COUNT)
    if last_step >= train.steps:
        return saved_count, saved_count
    periodic_count = (train.steps - 1) // train.save_every - last_step // train.save_every if train.save_every else 0
    count = saved_count + periodic_count + 1
    return count, max(1, saved_count) if train.tokens else count  # train.tokens can end the run at any step


def combine_run_allocations(runs: Sequence[list[Allocation]]) -> Allocation:
    """Return the space that the runs of a sweep still fill after all of them have ended."""
    budgets = [Budget("", Unit.GB, None, [item for item in items if item.phase != SAVING]) for items in runs]
    return Allocation(
        f"checkpoints and final models of {len(runs)} unfinished jobs",
        sum(budget.expected_bytes for budget in budgets),
        sum(budget.minimum_bytes for budget in budgets),
        remedies=(
            *(remedy for items in runs for item in items for remedy in item.remedies),
            "run fewer seeds or arms at once",
        ),
    )


def plan_disk_budgets(directory: Path, allocations: list[Allocation], models: Sequence[PlannedModel]) -> list[Budget]:
    """Return a budget for the file system of `directory`, and one for that of the model cache if it differs."""
    located = [(directory, item) for item in allocations] + list(_list_downloads(models))
    budgets: dict[int, Budget] = {}
    for path, item in located:
        existing = next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())
        usage = shutil.disk_usage(existing)
        free_bytes = usage.free if usage.total else None  # some FUSE file systems report no size
        budget = Budget(f"Disk space at {path}", Unit.GB, free_bytes)
        budgets.setdefault(existing.stat().st_dev, budget).allocations.append(item)
    return list(budgets.values())


def _list_downloads(models: Sequence[PlannedModel]) -> Iterator[tuple[Path, Allocation]]:
    """Yield the cache directory and the missing bytes of each hub model."""
    for name, size in {model.size.files.name: model.size for model in models}.items():
        if not Path(name).is_dir():
            repository_directory = size.files.base.parents[1]  # CACHE/models--NAME/snapshots/REVISION
            cached_bytes = max(_measure_directory(repository_directory / "blobs"), _measure_directory(size.files.base))
            if (missing_bytes := size.stored_bytes - cached_bytes) > 0:
                item = Allocation(f"download of {name}", missing_bytes, missing_bytes, remedies=(CACHE_REMEDY,))
                yield repository_directory.parent, item


def _measure_directory(directory: Path) -> int:
    total = 0
    for parent, _, file_names in directory.walk():
        for name in file_names:
            with suppress(OSError):  # a running process may have deleted it
                total += (parent / name).stat().st_size
    return total
