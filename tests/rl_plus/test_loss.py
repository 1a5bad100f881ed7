import numpy as np
import pytest
import torch

import tiny
from episode_builders import create_pipeline, get_advantages, load_pipeline, make_episode, make_turn, record_gradients
from tenfold.episode import Batch, TurnSource
from tenfold.orchestrator.update import update_policy
from tenfold.rl.config import RLTrainConfig
from tenfold.rl.estimators import GRPO, GroupMean
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold_rl_plus.loss import ExpertRatio, HybridLoss, HybridSample

P, P_OLD = np.array([0.1, 0.5, 0.9]), np.array([0.08, 0.5, 0.95])


def make_sample(advantage, old_probs, sampled=False, weight=1.0, **fields):
    old_logprobs = np.log(old_probs)
    source = TurnSource.policy if sampled else TurnSource.expert
    return HybridSample(
        [5], [6] * len(old_probs), SamplingParams(), advantage, weight, old_logprobs, source=source, **fields
    )


def compute_loss_and_gradient(loss, samples, probabilities):
    logprobs = torch.tensor(np.log(probabilities), dtype=torch.float32, requires_grad=True)
    value = loss(samples, logprobs, torch.zeros_like(logprobs))
    value.backward()
    return value.item(), logprobs.grad.tolist()


@pytest.mark.parametrize(
    ("estimator", "expected"), [(GroupMean(), [0.75, *[-0.25] * 3]), (GRPO(), [1.499997, *[-0.499999] * 3])]
)
def test_expert_is_included_in_group_baseline(estimator, expected):
    group = [make_episode(reward) for reward in (1, 0, 0, 0)]
    group[0].sampled = False
    create_pipeline(estimator=estimator).advantage(Batch(1, [group]))
    assert get_advantages(group) == pytest.approx(expected, abs=1e-6)


def test_loss_and_gradient_match_worked_example():
    samples = [make_sample(0.75, P_OLD, weight=1 / 4), make_sample(-0.25, [0.2, 0.3, 0.4], sampled=True, weight=1 / 4)]
    value, gradient = compute_loss_and_gradient(HybridLoss(), samples, [*P, 0.3, 0.3, 0.2])
    assert value == pytest.approx(-0.031389, abs=1e-6)
    assert 4 * np.array(gradient) == pytest.approx([-0.229520, -0.424264, -0.221770, 0.375, 0.25, 0.125], abs=1e-6)


@pytest.mark.parametrize(
    ("expert", "derivative"),
    [
        (ExpertRatio.mis, [0.322581, 0.8, 0.935065]),
        (ExpertRatio.estimate, P / [0.54, 0.75, 0.975]),
        (ExpertRatio.certain, P),
        (ExpertRatio.old, P / P_OLD),
        (ExpertRatio.luffy, 0.1 * P / (P + 0.1) ** 2),
        (ExpertRatio.likelihood, [0.5] * 3),
    ],
)
def test_expert_ratio_has_expected_gradient(expert, derivative):
    _, gradient = compute_loss_and_gradient(HybridLoss(expert=expert, gamma=0), [make_sample(2.0, P_OLD)], P)
    assert gradient == pytest.approx(-2 * np.array(derivative), rel=1e-5)


def test_expert_gradient_peaks_at_mid_probability_and_is_finite():
    p = np.array([1e-30, 0.01, 0.457, 1 + 1e-6])
    _, gradient = compute_loss_and_gradient(HybridLoss(), [make_sample(1.0, p)], p)
    assert gradient == pytest.approx([0, -0.039, -0.568, 0], abs=1e-3)


def test_loss_divisor_is_constant_and_entropy_is_token_mean():
    loss = HybridLoss()
    assert loss.compute_weights(np.arange(1, 513), 8192) == pytest.approx(np.full(512, 64 / (8192 * 512)))
    samples = loss.create_samples([make_turn(TrainingSample([5], [6] * n, SamplingParams())) for n in (3, 1)], 8192)
    assert loss(samples, torch.zeros(4) - 1, torch.tensor([1.0, 2, 3, 6])).item() == pytest.approx(-0.001 * 3)


def test_guided_turn_is_not_trained_as_an_expert_turn():
    loss = HybridLoss(entropy=0, length=1)
    samples = loss.create_samples([make_turn(advantage=2.0, source=TurnSource.guided)], 1)
    assert compute_loss_and_gradient(loss, samples, [0.3])[1] == pytest.approx([-2])


def test_update_gradient_matches_paper_objective(tiny_model):
    samples = [TrainingSample([5, 6], response, SamplingParams()) for response in ([7, 8, 0], [7, 9], [10])]
    group = [make_episode(float(sample is samples[0]), [make_turn(sample)]) for sample in samples]
    group[0].turns[0].source = TurnSource.expert
    settings = {"loss": HybridLoss(), "estimator": GroupMean(), "train": RLTrainConfig(lora_rank=0, micro_tokens=3)}
    with load_pipeline(tiny_model(), **settings) as pipeline:
        gradients = record_gradients(pipeline.context.trainers["policy"])
        pipeline.advantage(Batch(1, [group]))
        update_policy(pipeline, Batch(1, [group]))
    model = tiny.load_stock_model(tiny_model())
    (expert, *sampled), entropies = zip(
        *(tiny.compute_stock_logprobs(model, sample) for sample in samples), strict=True
    )
    p = expert.exp()
    objective = 2 / 3 * (4 * p / (3 * p.detach() + 1) * (1 - p.detach()).sqrt()).sum() - torch.cat(sampled).sum() / 3
    (-objective / (8192 * 3 / 64) - 0.001 * torch.cat(entropies).mean()).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, [expected], atol=1e-7, rtol=1e-3)
