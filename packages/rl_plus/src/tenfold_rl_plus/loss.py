"""The hybrid objective: policy gradient on sampled tokens, and a bounded ratio with a focal weight on expert tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from tenfold.episode import Turn, TurnSource
from tenfold.rl.loss import Aggregation, Loss, PolicySample
from tenfold.rl.losses.kl import LOG_RATIO_LIMIT
from tenfold.types.training import expand_per_token
from tenfold.utils.errors import require

if TYPE_CHECKING:
    from torch import Tensor

UNIFORM_DENSITY = 1.0  # the paper's density over a space of unit volume, and not 1 / the vocabulary's size
LUFFY_SHIFT = 0.1


class ExpertRatio(StrEnum):
    """The importance ratio of an expert token, for which the expert's probability is unknown."""

    mis = "mis"  # 2p / (estimate + p_old), where estimate = (p_old + U) / 2
    estimate = "estimate"  # p / estimate
    certain = "certain"  # p: the expert's probability is taken as 1
    old = "old"  # p / p_old, as if the policy had sampled it
    luffy = "luffy"  # p / (p + 0.1)
    likelihood = "likelihood"  # no advantage: an SFT loss that is added to the sampled tokens' loss


@dataclass
class HybridSample(PolicySample):
    """Adds an entropy weight, because the entropy is a token mean over the mini-batch regardless of `loss.mean`."""

    entropy_weight: float = 1.0


@dataclass
class HybridLoss(Loss):
    """RL-PLUS's loss. It overrides the defaults of `Loss` with the authors' settings, which include no clipping."""

    expert: ExpertRatio = ExpertRatio.mis  # the importance ratio of expert tokens
    gamma: float = 0.5  # the exponent of the focal weight (1 - p) ^ gamma, which down-weights high-probability tokens

    clip: float | None = None
    dual_clip: float | None = None
    mean: Aggregation = Aggregation.constant
    length: int | None = 128  # the authors divide the sum over each 64 sequences by 8192
    entropy: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.gamma >= 0, "loss.gamma must be 0 or more.")

    def has_gradient(self, sample: PolicySample) -> bool:
        return super().has_gradient(sample) or (
            self.expert == ExpertRatio.likelihood and sample.source == TurnSource.expert
        )

    def create_samples(self, turns: Sequence[Turn], max_tokens: int) -> list[PolicySample]:
        entropy_weight = 1 / sum(turn.tokens for turn in turns)
        samples = super().create_samples(turns, max_tokens)
        return [HybridSample(**vars(sample), entropy_weight=entropy_weight) for sample in samples]

    def get_entropy_weight(self, sample: PolicySample) -> float:
        assert isinstance(sample, HybridSample)
        return sample.entropy_weight

    def compute_policy_loss(self, samples: Sequence[PolicySample], logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        is_expert = expand_per_token(
            samples, [sample.source == TurnSource.expert for sample in samples], logprobs
        ).bool()
        expert_loss = self._compute_expert_loss(samples, logprobs, old_logprobs)
        return expert_loss.where(is_expert, super().compute_policy_loss(samples, logprobs, old_logprobs))

    def _compute_expert_loss(self, samples: Sequence[PolicySample], logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        if self.expert == ExpertRatio.likelihood:
            return -logprobs
        focal_weight = (-logprobs.detach().expm1()).clamp(min=0) ** self.gamma
        advantages = expand_per_token(samples, [sample.advantage for sample in samples], logprobs)
        return -self._compute_expert_ratio(logprobs, old_logprobs) * focal_weight * advantages

    def _compute_expert_ratio(self, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        p, p_old = logprobs.exp(), old_logprobs.exp()
        estimate = (p_old + UNIFORM_DENSITY) / 2
        match self.expert:
            case ExpertRatio.mis:
                return 2 * p / (estimate + p_old)
            case ExpertRatio.estimate:
                return p / estimate
            case ExpertRatio.certain:
                return p
            case ExpertRatio.luffy:
                return p / (p + LUFFY_SHIFT)
        return (logprobs - old_logprobs).clamp(max=LOG_RATIO_LIMIT).exp()
