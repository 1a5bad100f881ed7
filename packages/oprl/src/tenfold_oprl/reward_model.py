"""The implicit process reward model: a language model whose log-ratio to a reference gives per-token rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tenfold.episode import Episode, Turn
from tenfold.rl.advantage import AdvantageContext
from tenfold.rl.config import RLConfig
from tenfold.rl.stage import Stage
from tenfold.sampling.chat import ChatRenderer
from tenfold.types.model import ModelConfig
from tenfold.types.samples import TrainingSample, WeightedSample
from tenfold.types.training import ModelSpecs, sum_weighted_logprobs
from tenfold.utils.errors import require

MODEL_KEY = "reward_model"


@dataclass(kw_only=True)
class RewardModel(Stage[AdvantageContext]):
    """The base of the advantage stages that train an implicit process reward model."""

    beta: float = 0.05  # the scale of the implicit reward
    success: float | None = None  # an episode that scores above this is a positive; default: `task.success`
    model: str | None = None  # the initial weights; default: the policy's. If set, its prompts contain no images
    lr_factor: float = 2.0  # the reward model's learning rate, as a multiple of `train.lr`
    max_grad_norm: float = 10.0  # the reward model's gradient clipping threshold
    weight_decay: float = 0.0  # the reward model's weight decay

    def __post_init__(self) -> None:
        for key in ("beta", "lr_factor", "max_grad_norm"):
            require(getattr(self, key) > 0, f"advantage.{key} must be above 0.")
        require(self.weight_decay >= 0, "advantage.weight_decay must be 0 or more.")

    def models(self, config: RLConfig) -> ModelSpecs:
        """Declare the reward model, which has separate weights and a separate optimizer."""
        lr = config.train.lr * self.lr_factor
        train_config = replace(config.train, lr=lr, max_grad_norm=self.max_grad_norm, weight_decay=self.weight_decay)
        return {MODEL_KEY: (self._get_model_config(config), train_config)}

    def _get_model_config(self, config: RLConfig) -> ModelConfig:
        return replace(config.model, name=self.model) if self.model else config.model

    def check(self) -> None:
        if self.model:
            self._renderer  # noqa: B018  (compares the vocabularies)

    @cached_property
    def _renderer(self) -> ChatRenderer:
        renderer = ChatRenderer(self._get_model_config(self.context.config))
        policy_tokenizer = ChatRenderer(self.context.config.model).tokenizer
        vocabulary = renderer.tokenizer.get_vocab()
        is_compatible = all(
            vocabulary.get(token) == token_id
            for token, token_id in policy_tokenizer.get_vocab().items()
            if token_id < policy_tokenizer.vocab_size
        )
        require(is_compatible, "advantage.model must use the policy's token ids, but its vocabulary differs.")
        return renderer

    def _build_sample(self, turn: Turn) -> TrainingSample:
        if not self.model:
            return turn.get_sample()
        text_messages = [{"role": message["role"], "content": message["content"]} for message in turn.messages]
        return TrainingSample(
            self._renderer.encode_prompt(text_messages), turn.get_sample().response, turn.get_sample().params
        )

    def is_positive(self, episode: Episode) -> bool:
        """Return whether the episode's score is above the success threshold."""
        threshold = episode.problem.task.success if self.success is None else self.success
        return bool(episode.grade and episode.grade.score > threshold)

    def compute_token_rewards(
        self, turns: Sequence[Turn], ref_logprobs: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        """Return beta * (log pi_phi - `ref_logprobs`) for each turn, with shape [response tokens]."""
        results = self.context.trainers[MODEL_KEY].compute_logprobs([self._build_sample(turn) for turn in turns])
        return [
            self.beta * (result.logprobs - reference).astype(float)
            for result, reference in zip(results, ref_logprobs, strict=True)
        ]

    def update_reward_model(self, episodes: Sequence[Episode], gradients: np.ndarray) -> float:
        """Take one optimizer step, and return the gradient norm.

        `gradients` [episodes] is the loss's derivative with respect to each episode's total reward. With it, each
        turn's backward pass is independent, so a preference pair can span several micro-batches.
        """
        samples = [
            WeightedSample(**vars(self._build_sample(turn)), weight=self.beta * gradient)
            for episode, gradient in zip(episodes, gradients, strict=True)
            if gradient
            for turn in episode.turns
        ]
        return self.context.trainers[MODEL_KEY].train_step(samples, sum_weighted_logprobs).grad_norm


def sum_episode_rewards(episodes: Sequence[Episode], token_rewards: Sequence[np.ndarray]) -> np.ndarray:
    """Return each episode's total reward. `token_rewards` has one array per turn, in the order of `episodes`."""
    turn_rewards = iter(token_rewards)
    return np.array([sum(next(turn_rewards).sum() for _ in episode.turns) for episode in episodes])
