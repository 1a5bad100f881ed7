"""The classifier's loss, over its three outputs: the logits of no, yes and P(IK)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tenfold.types.samples import WeightedSample
from tenfold_selective_w2sg.students import Divergence

if TYPE_CHECKING:
    from torch import Tensor

MIN_TARGET_PROB = 1e-6  # keeps a target's logarithm finite


@dataclass
class LabeledSample(WeightedSample):
    """A prompt with a soft binary target."""

    target: float
    is_ik_target: bool = False  # the target is for P(IK) instead of the task's label


@dataclass
class ClassifierLoss:
    """The weighted sum of the samples' losses. P(IK) targets always use cross-entropy."""

    divergence: Divergence = Divergence.cross_entropy

    def __call__(self, samples: Sequence[LabeledSample], outputs: Tensor, hidden_states: Tensor) -> Tensor:
        """Compute the scalar loss from `outputs`, [samples, 3]."""
        import torch

        weight, target, is_ik_target = outputs.new_tensor(
            [(sample.weight, sample.target, sample.is_ik_target) for sample in samples]
        ).T
        logit = outputs[:, 2].where(is_ik_target.bool(), outputs[:, 1] - outputs[:, 0])
        logprobs = torch.nn.functional.logsigmoid(torch.stack([-logit, logit]))
        target_probs = torch.stack([1 - target, target])
        loss = cross_entropy = -(target_probs * logprobs).sum(0)
        if self.divergence != Divergence.cross_entropy:
            target_logprobs = target_probs.clamp(MIN_TARGET_PROB, 1 - MIN_TARGET_PROB).log()
            mixture_logprobs = logprobs.logaddexp(target_logprobs) - logit.new_tensor(2).log()
            if self.divergence == Divergence.reverse_kl:
                loss = _compute_kl(logprobs, target_logprobs)
            else:
                loss = (_compute_kl(logprobs, mixture_logprobs) + _compute_kl(target_logprobs, mixture_logprobs)) / 2
        return (weight * cross_entropy.where(is_ik_target.bool(), loss)).sum()


def _compute_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(0)
