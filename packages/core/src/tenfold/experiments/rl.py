"""The RL experiment: its config schema, the checks before any model loads, and the run."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from omegaconf import MISSING

from tenfold.distributed.base import Placement
from tenfold.episode import Problem
from tenfold.experiments.base import Experiment
from tenfold.experiments.warm_start import run_warm_start
from tenfold.orchestrator.loop import TrainingLoop
from tenfold.rl.config import RLConfig
from tenfold.rl.dataset import TrainingDataset
from tenfold.rl.demonstrations import require_demonstrations
from tenfold.rl.pipeline import Pipeline
from tenfold.run.run import Run
from tenfold.sampling.base import TokenSampler, check_prompt
from tenfold.sampling.chat import ChatRenderer
from tenfold.sampling.vllm import VllmSampler
from tenfold.tasks.base import Split
from tenfold.tasks.environment_calls import check_first_prompt
from tenfold.types.training import ModelSpecs
from tenfold.utils.errors import RequestRejectedError, TenfoldError, require

EMPTY_SPLIT_HINTS = {
    Split.train: "",
    Split.test: " Set task.eval_path, or eval.every=0.",
    Split.validation: " Set task.validation_share.",
}


@dataclass
class RLExperiment(RLConfig, Experiment):
    """`RLConfig`, and one option from each of these config groups. Hydra cannot type such fields."""

    task: Any = MISSING  # a `tasks.base.Task`
    sampler: Any = MISSING  # a `sampling.base.TokenSampler`
    problems: Any = MISSING  # an `rl.problems.Problems`
    rollout: Any = MISSING  # an `rl.rollout.Rollout`
    reward: Any = MISSING  # an `rl.reward.Reward`
    advantage: Any = MISSING  # an `rl.advantage.Advantage`
    estimator: Any = MISSING  # an `rl.estimators.Estimator`
    loss: Any = MISSING  # an `rl.loss.Loss`

    def __post_init__(self) -> None:
        Experiment.__post_init__(self)
        require(
            isinstance(self.sampler, TokenSampler),
            "This sampler cannot be trained through: an endpoint takes no new weights and returns no token ids. "
            "Use sampler=torch or sampler=vllm, or experiment=eval to evaluate the endpoint.",
        )
        RLConfig.__post_init__(self)
        self.dataset = TrainingDataset(self.task)
        stages = (self.problems, self.rollout, self.reward, self.advantage, self.estimator, self.loss)
        self.pipeline = Pipeline(self, self.dataset, self.sampler, self.agents, *stages)

    @property
    def steps(self) -> int:
        return self.train.steps

    @property
    def concurrent_step_count(self) -> int:
        return self.train.max_staleness + 1

    @property
    def needs_workers(self) -> bool:
        return True  # `get_model_specs` could start a download

    def prepare(self) -> None:
        for split in self.splits:
            require(len(self.task.problems(split)), f"The task has no {split} problems.{EMPTY_SPLIT_HINTS[split]}")
        try:
            self._prepare_reward(self.splits)
        except TenfoldError:
            if self.reward.path:  # the task's grader is not used, so no row is the cause
                raise
            # Supervised training needs no reference answers.
            graded_splits = [split for split in self.splits if split != Split.train or self.rollout.uses_sampler]
            self.dataset.exclude_failing(graded_splits, lambda row, _: row.task.require_gradable(row), TenfoldError)
            self._prepare_reward(graded_splits)
        self.pipeline.check_stages()
        if self.warm_start.steps:
            require_demonstrations(self.rollout.context)

    def list_episode_problems(self) -> list[Problem]:
        return [problem for split in self.splits for problem in self.dataset[split]]

    def get_model_specs(self) -> ModelSpecs:
        return self.pipeline.get_model_specs()

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        self.check_adapter_support()
        self._exclude_long_prompts()
        exclusion_counts = self.dataset.report_exclusions(run)
        if self.warm_start.steps:
            self.model = await run_warm_start(self.rollout.context, run, placement)
        return await TrainingLoop(self.pipeline, run, placement).train() | exclusion_counts

    def check_adapter_support(self) -> None:
        """Raise if the sampler cannot load the policy's adapter. This reads the model's config file."""
        if isinstance(self.sampler, VllmSampler):
            model_type = self.model.get_files(weights=False).load_config().model_type
            require(
                not self.train.adapts_experts(model_type),
                f"sampler=vllm cannot load an adapter on the experts of {self.model.name}. Set "
                "train.lora_target_modules=[q_proj,k_proj,v_proj,o_proj], train.lora_rank=0 or sampler=torch.",
            )

    def _prepare_reward(self, splits: list[Split]) -> None:
        self.reward.prepare([problem for split in splits for problem in self.dataset[split]], self.steps)

    def _exclude_long_prompts(self) -> None:
        """Drop the training rows whose prompts cannot be used. One in a separate test source is an error."""
        check_messages = partial(check_prompt, ChatRenderer(self.model))

        def check_problem(problem: Problem, split: Split) -> None:
            check_first_prompt(self.problems.present(problem, split), check_messages)

        self.dataset.exclude_failing(self.splits, check_problem, RequestRejectedError)
        if self.eval.every:
            for problem in self.dataset[Split.test]:
                check_problem(problem, Split.test)
