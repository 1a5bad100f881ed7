"""The RL training loop."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from tenfold.distributed.base import Placement
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Batch
from tenfold.evaluation.evaluator import Evaluator
from tenfold.evaluation.results import EvalResult
from tenfold.orchestrator.checkpointer import Checkpointer, save_model
from tenfold.orchestrator.metrics import compute_batch_metrics, compute_staleness_metrics, record_step_time, record_time
from tenfold.orchestrator.rollout_buffer import GradedBatch, RolloutBuffer
from tenfold.orchestrator.update import update_policy
from tenfold.rl.pipeline import Pipeline
from tenfold.run import checkpoints
from tenfold.run.run import Run
from tenfold.tasks.base import Split
from tenfold.tasks.outages import UnscoredStreak
from tenfold.utils.errors import EnvironmentFailedError, OutageError, RequestRejectedError, StoppedError


@dataclass
class ResumePoint:
    """A completed step whose weights the trainers still hold, so a checkpoint of it can be written."""

    step: int
    stage_states: dict[str, Any]
    weight_versions: list[int]


class TrainingLoop:
    """Loads a pipeline's models, and trains from the run's latest checkpoint."""

    completed_steps: int
    resume_point: ResumePoint
    unscored_streak: UnscoredStreak

    def __init__(self, pipeline: Pipeline, run: Run, placement: Placement) -> None:
        config = pipeline.config
        self.pipeline, self.config, self.run = pipeline, config, run
        trainers = {
            name: TrainWorkerGroup(placement, *spec, config.seed) for name, spec in pipeline.get_model_specs().items()
        }
        self.policy = trainers["policy"]
        self.checkpointer = Checkpointer(
            run.directory, {name: trainer for name, trainer in trainers.items() if trainer.train_config}
        )
        pipeline.bind_stages(trainers, run.show)
        self.rollout_buffer = RolloutBuffer(pipeline)
        for sampler in pipeline.agents.samplers:
            sampler.is_asynchronous = config.train.max_staleness > 0
        pipeline.sampler.start(config.model, placement, self.policy)
        self.hardware = self.policy.log_description(run.log_message)
        for name, trainer in trainers.items():
            if trainer is not self.policy:
                trainer.log_description(partial(self._log_for_model, name))
        pipeline.sampler.log_description(run.log_message)
        pipeline.agents.start(run, placement)
        self.evaluator = Evaluator(
            config.eval, config.sampling, pipeline.agents, pipeline.reward.grade_guarded, run, config.seed
        )

    async def run_step(self, step: int) -> GradedBatch:
        """Take the step's graded episodes from the rollout buffer, and train on them."""
        pipeline, sampler = self.pipeline, self.pipeline.sampler
        start_time, previous_busy_seconds = time.perf_counter(), sampler.busy_seconds
        async with pipeline.agents.generation_session(policy=pipeline.rollout.uses_sampler):
            graded = await self.rollout_buffer.take_batch(step)
        if self.config.train.max_staleness:  # the event loop keeps running the later batches
            await asyncio.to_thread(self._train_on_batch, graded.batch)
        else:
            self._train_on_batch(graded.batch)
        sampler.policy_version = step
        record_step_time(graded.batch, time.perf_counter() - start_time, sampler.busy_seconds - previous_busy_seconds)
        graded.batch.metrics |= sampler.pop_metrics()
        return graded

    def _train_on_batch(self, batch: Batch) -> None:
        if batch.groups:
            self.pipeline.problems.observe(batch)
            with record_time(batch, "advantage"):
                self.pipeline.advantage(batch)
            with record_time(batch, "update"):
                update_policy(self.pipeline, batch)

    async def train(self) -> dict[str, Any]:
        """Run the remaining steps, export the model to `final/`, and return the run's summary."""
        config, run = self.config, self.run
        self._restore_checkpoint()
        with self.checkpointer, self._save_on_interruption():
            await self._evaluate_if_due()
            if not self.completed_steps:
                await self.pipeline.problems.begin()
            with run.create_progress_bar("training", config.train.steps, self.completed_steps) as progress_bar:
                try:
                    while not self.is_finished:
                        self._record_step(await self.run_step(self.completed_steps + 1))
                        self.checkpointer.raise_if_failed()
                        if checkpoints.is_due(config.train.save_every, self.completed_steps) or self.is_finished:
                            self._save_checkpoint()
                        run.raise_if_stop_requested()
                        await self._evaluate_if_due()
                        progress_bar.update()
                finally:
                    await self.rollout_buffer.close()
        save_model(self.policy, self.pipeline.sampler.renderer, run.directory / "final")
        return await self._compute_summary()

    @property
    def total_tokens(self) -> float:
        """The tokens generated in all completed steps."""
        return self.run.metrics_by_step.get(self.completed_steps, {}).get("cost/tokens", 0)

    @property
    def is_finished(self) -> bool:
        train = self.config.train
        return self.completed_steps >= train.steps or self.total_tokens >= (train.tokens or inf)

    def _log_for_model(self, name: str, message: str) -> None:
        self.run.log_message(f"{name}: {message}")

    def _record_step(self, graded: GradedBatch) -> None:
        batch = graded.batch
        batch.metrics |= compute_staleness_metrics(batch)
        batch.groups += graded.failed_groups
        self.run.record_episodes(batch.step, Split.train, batch.episodes[: self.run.logger.transcripts])
        costs = {f"cost/{name}": amount for name, amount in self.pipeline.agents.pop_usage().items()}
        self.run.log_metrics(
            batch.step, compute_batch_metrics(batch, self.total_tokens, graded.generated_tokens) | costs
        )
        self.completed_steps = batch.step
        self.unscored_streak.record_batch(batch, self._have_weights_changed(), self.is_finished)
        # A run that stops during unscored steps resumes before them. They changed no weights.
        if self.is_finished or not self.unscored_streak.step_count:
            states = {name: stage.state() for name, stage in self.pipeline.stages.items()}
            self.resume_point = ResumePoint(self.completed_steps, states, self._get_weight_versions())

    def _get_weight_versions(self) -> list[int]:
        return [trainer.version for trainer in self.checkpointer.trainers.values()]

    def _have_weights_changed(self) -> bool:
        return self.resume_point.weight_versions != self._get_weight_versions()

    async def _evaluate_split(self, split: Split) -> EvalResult:
        result = await self.evaluator(self.pipeline.present_split(split), split, self.completed_steps)
        if judge_calls := self.pipeline.agents.pop_usage().get("judge_calls"):  # counted separately from training costs
            self.run.add_costs({"eval_judge_calls": judge_calls}, self.completed_steps)
        return result

    async def _evaluate_if_due(self) -> None:
        interval = self.config.eval.every
        if checkpoints.is_due(interval, self.completed_steps) or (interval and self.is_finished):
            await self._evaluate_split(Split.test)

    async def _compute_summary(self) -> dict[str, Any]:
        config, run = self.config, self.run
        summary: dict[str, Any] = {"score": None, "score_before": None, "n": 0}
        if config.eval.every:
            summary = (await self._evaluate_split(Split.test)).build_summary()
            initial_row = run.metrics_by_step.get(0, {})
            summary["score_before"] = summary["benchmark_mean_before"] = initial_row.get("eval/score")
            summary |= {f"{key}_before": initial_row[f"eval/{key}"] for key in summary if f"eval/{key}" in initial_row}
            test_problems = {problem.id: problem for problem in self.pipeline.dataset.task.problems(Split.test)}
            if curve := EvalResult(run.get_outcomes(0, Split.test), test_problems).compute_pass_curve():
                summary["pass_curve_before"] = curve
        if config.eval.validation:
            summary["validation_score"] = (await self._evaluate_split(Split.validation)).score
        cost = {
            "seconds": sum(run.sum_metric(f"time/{name}") for name in ("warm_start", "step", "eval")),
            "tokens": int(self.total_tokens),
            "judge_calls": int(run.sum_metric("cost/judge_calls")),
        }
        return summary | {"steps": self.completed_steps, "cost": cost, "hardware": self.hardware}

    @contextmanager
    def _save_on_interruption(self) -> Iterator[None]:
        """Save the last complete step after an error that leaves the workers usable."""
        try:
            yield
        except OutageError, StoppedError, EnvironmentFailedError, RequestRejectedError:
            if not self._have_weights_changed():
                self._save_checkpoint()
            self.checkpointer.wait_until_saved()
            if saved_step := self.checkpointer.saved_step:
                self.run.log_message(f"Step {saved_step} is saved. The same command resumes from there.")
            raise

    def _save_checkpoint(self) -> None:
        self.checkpointer.save(self.resume_point.step, self.resume_point.stage_states)

    def _restore_checkpoint(self) -> None:
        """Load the latest checkpoint, and drop the records of later steps, which will be repeated."""
        stage_states = self.checkpointer.restore(self.run.log_message)
        self.completed_steps = self.pipeline.sampler.policy_version = self.checkpointer.saved_step
        if self.completed_steps:
            for name, stage in self.pipeline.stages.items():
                stage.restore(stage_states[name])
            self.run.log_message(f"Resuming after step {self.completed_steps}.")
        self.run.truncate_after_step(self.completed_steps)
        self.resume_point = ResumePoint(self.completed_steps, {}, self._get_weight_versions())
        self.unscored_streak = UnscoredStreak(has_scored=self.completed_steps > 0)
