import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import tiny
from episode_builders import (
    ScriptedTrainer,
    create_pipeline,
    get_advantages,
    load_pipeline,
    make_episode,
    make_turn,
    record_gradients,
)
from tenfold.episode import Batch, turns_of
from tenfold.orchestrator.update import update_policy
from tenfold.rl.config import RLTrainConfig
from tenfold.rl.estimators import GRPO, RLOO, ReinforcePlusPlus
from tenfold.rl.losses.preference import compute_preference_loss
from tenfold.types.model import ModelConfig
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold.utils.errors import TenfoldError
from tenfold_oprl import ProcessAdvantage

# Each episode's outcome, and log pi_phi - log pi_old of each token of each of its turns.
EXAMPLE = [(10, [[1.5, 0.5], [4]]), (0, [[-1, -1], [1], [-3]]), (0, [[0, -1]])]
STEP_REWARDS = np.array([0.1, 0.2, -0.1, 0.05, -0.15, -0.05])
GRPO_STEP_ADVANTAGES = [0.694585, 1.452315, -0.820874, 0.315721, -1.199738, -0.442009]
RLOO_EPISODE_ADVANTAGES = np.array([10, 10, -5, -5, -5, -5])


def run_stage(groups, estimator, modify_batch=lambda batch: None, **settings):
    """Return the batch, and the samples of each of the reward model's optimizer steps."""
    ratios = []

    def make_indexed_turn(log_ratios):
        ratios.append(log_ratios)
        return make_turn(
            TrainingSample([len(ratios) - 1], [9] * len(log_ratios), SamplingParams()),
            rollout_logprobs=np.full(len(log_ratios), -99.0),
        )

    batch = Batch(
        1,
        [[make_episode(outcome, list(map(make_indexed_turn, turns))) for outcome, turns in group] for group in groups],
    )
    modify_batch(batch)
    policy = ScriptedTrainer(lambda sample: np.full(len(sample.response), -7))
    reward_model = ScriptedTrainer(lambda sample: np.array(ratios[sample.prompt[0]]) - 7)
    trainers = {"policy": policy, "reward_model": reward_model}
    create_pipeline(trainers, advantage=ProcessAdvantage(**settings), estimator=estimator).advantage(batch)
    return batch, reward_model.steps


def get_turn_notes(batch, name):
    return np.array([turn.notes[name] for turn in turns_of(batch.groups)])


def test_grpo_step_advantages_match_worked_example():
    batch, _ = run_stage([EXAMPLE], GRPO())
    assert get_turn_notes(batch, "step reward") == approx(STEP_REWARDS)
    totals = [sum(turn.notes["step reward"] for turn in episode.turns) for episode in batch.episodes]
    assert totals == approx([0.3, -0.2, -0.05])
    assert get_turn_notes(batch, "step advantage") == approx(GRPO_STEP_ADVANTAGES, abs=1e-6)
    expected = [1.849286, 2.607015, -1.398224, -0.261630, -1.777089, -1.019359]
    assert get_advantages(batch.episodes) == approx(expected, abs=1e-6)


def test_preference_loss_sums_step_rewards_per_episode():
    metrics = run_stage([EXAMPLE], GRPO())[0].metrics
    assert (metrics["prm/loss"], metrics["prm/pairs"], metrics["prm/accuracy"]) == approx((0.503730, 2, 1), abs=1e-6)
    averaged_steps = compute_preference_loss(np.array([0.3 / 2, -0.2 / 3, -0.05]), [(0, 1), (0, 2)])
    assert averaged_steps.loss == approx(0.594405, abs=1e-6)


def test_rloo_advantages_match_worked_example():
    batch, _ = run_stage([EXAMPLE], RLOO(), rescale=False)
    assert get_advantages(batch.episodes) == approx([10.11, 10.23, -5.13, -4.95, -5.19, -5.07])


def test_rloo_rescales_rewards_with_baseline_over_all_steps():
    actual = get_advantages(run_stage([EXAMPLE], RLOO())[0].episodes)
    assert actual == approx([10.55, 11.15, -5.65, -4.75, -5.95, -5.35], abs=1e-5)
    first_steps_only = [10.874996, 11.624992, -5.624997, -4.500002, -5.999995, -5.249999]
    assert np.abs(np.subtract(actual, first_steps_only)).min() > 0.02


def test_scale_is_per_batch_and_baseline_is_per_group():
    batch, _ = run_stage([EXAMPLE, [(0, [[8]]), (0, [[4]])]], RLOO())
    scaled = np.array([0.11, 0.23, -0.13, 0.05, -0.19, -0.07]) / 0.4
    assert get_advantages(batch.episodes) == approx([*RLOO_EPISODE_ADVANTAGES + scaled, 0.5, -0.5], abs=1e-5)


def test_reinforce_plus_plus_whitens_both_levels_over_tokens():
    def whiten(values):
        tokens = torch.tensor(values).repeat_interleave(torch.tensor([2, 1, 2, 1, 1, 2]))
        return (values - tokens.mean().item()) / tokens.std().item()

    expected = whiten(np.array([10.0, 10, 0, 0, 0, 0])) + whiten(STEP_REWARDS)
    assert get_advantages(run_stage([EXAMPLE], ReinforcePlusPlus())[0].episodes) == approx(expected, abs=1e-4)


def test_alpha_scales_step_advantage():
    batch, _ = run_stage([EXAMPLE], RLOO(), rescale=False, alpha=0.5)
    assert get_advantages(batch.episodes) == approx([10.055, 10.115, -5.065, -4.975, -5.095, -5.035])


@pytest.mark.parametrize("outcome", [0, 10])
def test_equal_outcomes_keep_step_advantages_and_skip_update(outcome):
    batch, steps = run_stage([[(outcome, turns) for _, turns in EXAMPLE]], GRPO())
    assert get_advantages(batch.episodes) == approx(GRPO_STEP_ADVANTAGES, abs=1e-6)
    assert steps == []
    assert batch.metrics["prm/pairs"] == 0 and "prm/loss" not in batch.metrics


def test_pairs_are_within_groups_and_averaged_over_batch():
    groups = [
        [(10, [[20]]), (10, [[0]]), (0, [[-20]]), (0, [[0]])],
        [(10, [[50]]), (10, [[60]])],
        [(0, [[20]]), (10, [[0]])],
    ]
    batch, (samples,) = run_stage(groups, GRPO())
    margins = np.array([2, 1, 1, 0, -1])
    assert batch.metrics["prm/loss"] == approx(np.log1p(np.exp(-margins)).mean())
    assert (batch.metrics["prm/pairs"], batch.metrics["prm/accuracy"]) == approx((5, 3.5 / 5))
    assert [sample.prompt[0] for sample in samples] == [0, 1, 2, 3, 6, 7]


def test_success_thresholds_the_score():
    def set_goal_scores(batch):
        for episode, score in zip(batch.episodes, [7, 6, 9], strict=True):
            episode.grade = make_episode(score, score=score).grade

    _, (samples,) = run_stage([EXAMPLE], GRPO(), set_goal_scores, success=6)
    assert [np.sign(sample.weight) for sample in samples] == [-1, -1, 1, 1, 1, -1]


def test_format_penalty_affects_only_its_turn():
    def add_format_penalty(batch):
        batch.episodes[0].turns[1].shaping = -0.1

    baseline, _ = run_stage([EXAMPLE], RLOO())
    penalized, _ = run_stage([EXAMPLE], RLOO(), add_format_penalty)
    assert np.subtract(get_advantages(penalized.episodes), get_advantages(baseline.episodes)) == approx(
        [0, -0.15, 0, 0, 0, 0]
    )
    assert penalized.metrics == baseline.metrics


def test_unscored_episode_is_excluded_from_statistics_and_pairs():
    baseline, _ = run_stage([EXAMPLE], RLOO())
    batch, _ = run_stage([[(None, [[90]])], [(None, [[90]]), *EXAMPLE]], RLOO())
    assert get_advantages(batch.episodes) == [None, None, *get_advantages(baseline.episodes)]
    assert batch.metrics == baseline.metrics
    unscored, steps = run_stage([[(None, [[90]])]], RLOO())
    assert (get_advantages(unscored.episodes), steps) == ([None], [])


@given(st.lists(st.floats(-800, 800), min_size=4, max_size=4))
def test_preference_gradients_match_autograd(totals):
    pairs = [(0, 1), (0, 2), (3, 1)]
    tensor = torch.tensor(totals, dtype=torch.float64, requires_grad=True)
    loss = -torch.stack(
        [torch.nn.functional.logsigmoid(tensor[positive] - tensor[negative]) for positive, negative in pairs]
    ).mean()
    loss.backward()
    actual = compute_preference_loss(np.array(totals), pairs)
    assert actual.loss == approx(loss.item())
    assert actual.gradients == approx(tensor.grad.numpy(), abs=1e-9)


def test_reward_model_has_separate_optimizer_settings():
    train = RLTrainConfig(lr=5e-7, weight_decay=0.01)
    models = create_pipeline(model=ModelConfig("a/b"), train=train, advantage=ProcessAdvantage()).get_model_specs()
    (model, train_config), policy = models["reward_model"], models["policy"]
    assert (model, train_config.lr, train_config.max_grad_norm, train_config.weight_decay) == (policy[0], 1e-6, 10, 0)
    assert (policy[1].lr, policy[1].max_grad_norm, policy[1].weight_decay) == (5e-7, 1, 0.01)


@pytest.mark.parametrize("key", ["alpha", "beta", "lr_factor", "max_grad_norm", "weight_decay"])
def test_invalid_config_error_names_key(key):
    with pytest.raises(TenfoldError, match=f"advantage.{key}"):
        ProcessAdvantage(**{key: -1})


def make_random_batch(seed=0):
    rng, samples = random.Random(seed), iter(tiny.create_random_samples(seed, count=21))

    def make_random_episode(outcome):
        return make_episode(outcome, [make_turn(next(samples)) for _ in range(rng.randint(1, 3))])

    return Batch(1, [[make_random_episode(outcome) for outcome in group] for group in ([10, 0, 10, 0], [0, 10, 0])])


def load_oprl_pipeline(model_directory, **train):
    return load_pipeline(model_directory, advantage=ProcessAdvantage(), estimator=RLOO(), train=RLTrainConfig(**train))


@pytest.mark.parametrize("rank", [0, 4])
def test_step_rewards_start_at_zero_and_update_increases_margin(tiny_model, rank):
    first, second = make_random_batch(), make_random_batch()
    with load_oprl_pipeline(tiny_model(), lora_rank=rank, lr=1e-3, micro_tokens=64) as pipeline:
        pipeline.advantage(first)
        pipeline.advantage(second)
    assert not get_turn_notes(first, "step reward").any() and not get_turn_notes(first, "step advantage").any()
    assert (first.metrics["prm/loss"], first.metrics["prm/accuracy"]) == approx((np.log(2), 0.5))
    assert second.metrics["prm/loss"] < first.metrics["prm/loss"] - 0.005
    margins = [
        sum(turn.notes["step reward"] for turn in positive.turns)
        - sum(turn.notes["step reward"] for turn in negative.turns)
        for group in second.groups
        for positive, negative in itertools.permutations(group, 2)
        if positive.reward > negative.reward
    ]
    assert np.mean(margins) > 0.01


def test_reward_model_gradient_matches_dpo_against_updated_policy(tiny_model, tmp_path):
    batch, warm_up = make_random_batch(1), make_random_batch(2)
    with load_oprl_pipeline(tiny_model(), lora_rank=0, lr=1e-2, micro_tokens=48) as pipeline:
        pipeline.advantage(warm_up)
        update_policy(pipeline, warm_up)
        for name, trainer in pipeline.context.trainers.items():
            (tmp_path / name).mkdir()
            trainer.export_model(tmp_path / name)
        gradients = record_gradients(pipeline.context.trainers["reward_model"])
        pipeline.advantage(batch)
    policy, reward_model = (tiny.load_stock_model(tmp_path / name) for name in ("policy", "reward_model"))

    def compute_total_reward(episode):
        def compute_logprob(model):
            return sum(tiny.compute_stock_logprobs(model, turn.sample)[0].sum() for turn in episode.turns)

        return 0.05 * (compute_logprob(reward_model) - compute_logprob(policy).detach())

    margins = []
    for group in batch.groups:
        totals = [(episode.reward, compute_total_reward(episode)) for episode in group]
        margins += [
            positive - negative for (high, positive), (low, negative) in itertools.permutations(totals, 2) if high > low
        ]
    loss = -torch.nn.functional.logsigmoid(torch.stack(margins)).mean()
    loss.backward()
    assert batch.metrics["prm/loss"] == approx(loss.item(), abs=1e-5) != np.log(2)
    expected = {name: weight.grad for name, weight in reward_model.named_parameters()}
    torch.testing.assert_close(gradients, [expected], atol=1e-5, rtol=1e-3)
