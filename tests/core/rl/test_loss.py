import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tenfold.rl.loss import Aggregation, Loss, PolicySample, RatioLevel
from tenfold.types.sampling import SamplingParams
from tenfold.utils.errors import TenfoldError

OLD = -2.0


def make_sample(advantage, length=1, weight=1.0, **fields):
    return PolicySample(
        [5], [6] * length, SamplingParams(), advantage, weight, **{"old_logprobs": np.full(length, OLD)} | fields
    )


def evaluate(loss, samples, ratios, entropy=0.0):
    """The loss, and its gradient with respect to each token's log-prob."""
    logprobs = (torch.tensor(ratios, dtype=torch.float64).log() + OLD).requires_grad_()
    value = loss(samples, logprobs, torch.full_like(logprobs, entropy))
    value.backward()
    return value.item(), *logprobs.grad.tolist()


@pytest.mark.parametrize(
    ("settings", "advantage", "ratio", "value", "slope"),
    [
        ({}, 2, 1.1, -2.2, -2.2),
        ({}, 2, 1.5, -2.4, 0),
        ({}, 2, 0.5, -1.0, -1.0),
        ({}, -2, 0.5, 1.6, 0),
        ({}, -2, 1.5, 3.0, 3.0),
        ({}, -2, 5, 6.0, 0),
        ({"dual_clip": None}, -2, 5, 10, 10),
        ({"clip_high": 0.28}, 2, 1.5, -2.56, 0),
        ({"clip_high": 0.28}, -2, 0.75, 1.6, 0),
        ({"clip": None}, 2, 9, -18, -18),
        ({"clip": None}, -2, 0.1, 0.2, 0.2),
    ],
)
def test_clipping_matches_worked_values(settings, advantage, ratio, value, slope):
    assert evaluate(Loss(**settings), [make_sample(advantage)], [ratio]) == approx((value, slope))


def test_turn_ratio_is_geometric_mean_of_token_ratios():
    samples = [make_sample(1, 2, weight=0.5), make_sample(1, 2, weight=0.5)]
    assert evaluate(Loss(ratio=RatioLevel.turn), samples, [4, 0.25, 4, 1]) == approx((-1 - 1.2, -0.5, -0.5, 0, 0))


def test_loss_without_old_logprobs_is_policy_gradient():
    assert evaluate(Loss(), [make_sample(3, 2, weight=0.5, old_logprobs=None)], [7, 0.1]) == approx((-3, -1.5, -1.5))


def test_kl_and_entropy_match_worked_values():
    samples = [make_sample(0, ref_logprobs=np.array([OLD + math.log(2)]))]
    assert evaluate(Loss(kl=0.1), samples, [1]) == approx((0.1 * (2 - math.log(2) - 1), -0.1))
    assert evaluate(Loss(entropy=0.01), samples, [1], entropy=3) == approx((-0.03, 0))


def test_correction_is_capped_and_skips_samples_without_rollout_logprobs():
    samples = [
        make_sample(1, 3, rollout_logprobs=OLD - np.array([math.log(0.5), math.log(5), 1e4])),
        make_sample(1, rollout_logprobs=None),
    ]
    assert evaluate(Loss(correction_cap=2), samples, [1] * 4) == approx((-5.5, -0.5, -2, -2, -1))
    assert evaluate(Loss(), samples, [1] * 4) == approx((-4, -1, -1, -1, -1))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"mean": Aggregation.token}, [1 / 4, 1 / 4]),
        ({"mean": Aggregation.turn}, [1 / 2, 1 / 6]),
        ({"mean": Aggregation.constant}, [1 / 20, 1 / 20]),
        ({"mean": Aggregation.constant, "length": 4}, [1 / 8, 1 / 8]),
    ],
)
def test_aggregation_sets_token_weights(settings, weights):
    assert Loss(**settings).compute_weights(np.array([1, 3]), max_tokens=10) == approx(weights)


def test_extreme_log_ratios_give_finite_loss():
    samples = [
        make_sample(advantage, old_logprobs=np.array([-500.0]), ref_logprobs=np.array([0.0]))
        for advantage in (1, -1, 0)
    ]
    logprobs = torch.tensor([-1.0, -1.0, -300.0], requires_grad=True)
    value = Loss(kl=0.1, clip=None, dual_clip=None)(samples, logprobs, logprobs)
    value.backward()
    assert value.isfinite() and logprobs.grad.isfinite().all()


def compute_textbook_loss(loss, samples, logprobs, entropies):
    """One turn at a time, in the form that the papers give."""
    turns = []
    for sample, new, entropy in zip(samples, logprobs, entropies, strict=True):
        old, advantage = torch.tensor(sample.old_logprobs), torch.tensor(sample.advantage, dtype=torch.float64)
        ratio = (new - old).exp() if loss.ratio == RatioLevel.token else (new - old).mean().exp().expand(len(new))
        gain = torch.min(ratio * advantage, ratio.clip(1 - loss.clip, 1 + (loss.clip_high or loss.clip)) * advantage)
        if loss.dual_clip and advantage < 0:
            gain = torch.max(gain, loss.dual_clip * advantage)
        if loss.correction_cap:
            gain = gain * (old.exp() / torch.tensor(sample.rollout_logprobs).exp()).clip(max=loss.correction_cap)
        ref_ratio = torch.tensor(sample.ref_logprobs).exp() / new.exp()
        turns.append(-gain + loss.kl * (ref_ratio - ref_ratio.log() - 1) - loss.entropy * entropy)
    return {
        Aggregation.token: torch.cat(turns).mean(),
        Aggregation.turn: torch.stack([turn.mean() for turn in turns]).mean(),
        Aggregation.constant: torch.cat(turns).sum() / (len(turns) * 16),
    }[loss.mean]


losses = st.builds(
    Loss,
    clip=st.sampled_from([0.1, 0.2]),
    clip_high=st.sampled_from([None, 0.28]),
    dual_clip=st.sampled_from([None, 1.5]),
    ratio=st.sampled_from(RatioLevel),
    mean=st.sampled_from(Aggregation),
    kl=st.sampled_from([0, 0.3]),
    entropy=st.sampled_from([0, 0.2]),
    correction_cap=st.sampled_from([None, 1.2]),
)


@given(losses, st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(0, 999))
def test_value_and_gradient_equal_the_textbook_formula(loss, lengths, seed):
    rng = np.random.default_rng(seed)
    samples = [
        PolicySample([5], [6] * length, SamplingParams(), rng.normal(), weight, *rng.uniform(-2, -0.5, (3, length)))
        for length, weight in zip(lengths, loss.compute_weights(np.array(lengths), 16), strict=True)
    ]
    inputs = torch.tensor(rng.uniform(-2, -0.5, (2, sum(lengths))), requires_grad=True)
    actual, expected = (
        loss(samples, *inputs),
        compute_textbook_loss(loss, samples, *(values.split(lengths) for values in inputs)),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))


@pytest.mark.parametrize(
    ("key", "value"), [("clip", 0), ("clip_high", -1), ("dual_clip", 1), ("kl", math.nan), ("correction_cap", 0)]
)
def test_invalid_setting_error_names_its_key(key, value):
    with pytest.raises(TenfoldError, match=f"loss.{key} "):
        Loss(**{key: value})
