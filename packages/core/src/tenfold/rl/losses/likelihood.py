"""`loss=likelihood`: the loss of supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tenfold.rl.loss import Loss, PolicySample

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Likelihood(Loss):
    """The negative log-likelihood, whatever the advantage."""

    def has_gradient(self, sample: PolicySample) -> bool:
        return True

    def compute_policy_loss(self, samples: Sequence[PolicySample], logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        return -logprobs
