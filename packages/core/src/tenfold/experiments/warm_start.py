"""Supervised steps before RL. Their result is the starting model of the policy, the reference and any other copy."""

import shutil
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tenfold.distributed.base import Placement
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import turns_of
from tenfold.orchestrator.checkpointer import save_model
from tenfold.orchestrator.supervised import iterate_training_steps
from tenfold.rl.dataset import select_shuffled_batch
from tenfold.rl.demonstrations import Demonstrations
from tenfold.rl.losses.likelihood import Likelihood
from tenfold.rl.rollout import RolloutContext
from tenfold.run.run import Run
from tenfold.sampling.chat import ChatRenderer
from tenfold.tasks.base import Split
from tenfold.types.model import ModelConfig
from tenfold.utils.seeds import derive_seed


async def run_warm_start(context: RolloutContext, run: Run, placement: Placement) -> ModelConfig:
    """Return the warm-started model. Train it, or resume its training, unless the run directory has it already."""
    directory = run.directory / "warm_start"
    if not (directory / "model").exists():
        await _train_model(context, run, placement, directory)
    shutil.rmtree(directory / "checkpoints", ignore_errors=True)
    return replace(context.config.model, name=str(directory / "model"))


async def _train_model(context: RolloutContext, run: Run, placement: Placement, directory: Path) -> None:
    config, settings = context.config, context.config.warm_start
    rollout, loss = Demonstrations(), Likelihood()
    rollout.context = context
    trainer = TrainWorkerGroup(
        placement, config.model, replace(config.train, lr=settings.lr or config.train.lr), config.seed
    )
    context.sampler.renderer = ChatRenderer(
        config.model
    )  # demonstrations need token ids, but the sampler has not started
    problems, seed = context.dataset[Split.train], derive_seed(config.seed, "warm start")
    metrics = {"time/warm_start": 0.0}
    steps = iterate_training_steps(
        trainer, run, directory, "warm start", settings.steps, config.train.save_every, metrics
    )
    with closing(steps):  # after an error, this waits for the checkpoint that is being written
        for step in steps:
            start_time = time.perf_counter()
            groups = await rollout(select_shuffled_batch(problems, seed, step, settings.prompts), step)
            samples = loss.create_samples(turns_of(groups), config.sampling.max_tokens)
            metrics["warm_start/loss"] = trainer.train_step(samples, loss).loss
            metrics["time/warm_start"] += time.perf_counter() - start_time
    run.log_metrics(0, metrics)
    save_model(trainer, context.sampler.renderer, directory / "model")
    trainer.release_model()
