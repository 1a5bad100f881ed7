"""Resumable training steps, for models that train outside the RL loop."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.orchestrator.checkpointer import Checkpointer
from tenfold.run import checkpoints
from tenfold.run.run import Run


def iterate_training_steps(
    trainer: TrainWorkerGroup, run: Run, directory: Path, name: str, steps: int, save_every: int, state: dict[str, Any]
) -> Generator[int]:
    """Yield the remaining steps, counted from 1. `state` is saved with the weights, and restored in place."""
    checkpointer = Checkpointer(directory, {"policy": trainer})
    state |= checkpointer.restore(run.log_message)
    completed_steps = checkpointer.saved_step
    if completed_steps:
        run.log_message(f"Resuming the {name} after step {completed_steps}.")
    with checkpointer, run.create_progress_bar(name, steps, completed_steps) as progress_bar:
        for step in range(completed_steps + 1, steps + 1):
            yield step
            checkpointer.raise_if_failed()
            if checkpoints.is_due(save_every, step) or step == steps or run.should_stop:
                checkpointer.save(step, state)
                if run.should_stop:
                    checkpointer.wait_until_saved()
                    run.raise_if_stop_requested()
            progress_bar.update()
