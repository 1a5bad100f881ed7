import numpy as np
import pytest
import torch
from pytest import approx

import command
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
from tenfold.rl.estimators import RLOO, GroupMean
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold_oprl.ablations import EnvironmentStepAdvantage, MergedRewardAdvantage, TokenLevelAdvantage
from tenfold_oprl.baselines.gigpo import GiGPO
from tenfold_oprl.baselines.ppo import CriticAdvantage
from tenfold_oprl.baselines.prime import PRIME


def run_stage(stage, batch, estimator, ratios=()):
    """`ratios[n]` is log pi_phi minus the policy's and the reference's log-prob, for the turn whose prompt is n."""
    constant_trainer = ScriptedTrainer(lambda sample: np.full(len(sample.response), -7))
    trainers = {
        "policy": constant_trainer,
        "reference": constant_trainer,
        "reward_model": ScriptedTrainer(lambda sample: np.array(ratios[sample.prompt[0]]) - 7),
    }
    create_pipeline(trainers, advantage=stage, estimator=estimator).advantage(batch)
    return trainers["reward_model"].steps


def make_trajectory(*steps):
    turns = [make_turn(state=state, reward=reward) for state, reward in steps]
    return make_episode(sum(reward for _, reward in steps), turns)


def test_gigpo_compares_steps_with_same_state_within_group():
    batch = Batch(
        1,
        [
            [make_trajectory(("a", 0), ("b", 10)), make_trajectory(("a", 0), ("c", 0), ("b", 0))],
            [make_trajectory(("a", 4)), make_trajectory(("z", 4))],
        ],
    )
    run_stage(GiGPO(), batch, GroupMean())
    assert get_advantages(batch.episodes) == approx([5 + 4.75, 5 + 5, -5 - 4.75, -5, -5 - 5, 0, 0])


def test_environment_step_advantage_uses_turn_rewards():
    batch = Batch(1, [[make_trajectory(("a", -1), ("b", 9)), make_trajectory(("a", -2))]])
    run_stage(EnvironmentStepAdvantage(rescale=False), batch, GroupMean())
    assert get_advantages(batch.episodes) == approx([5 - 3, 5 + 7, -5 - 4])


RATIOS = [[2, 4], [6], [-4]]


def make_two_episode_batch():
    turns = [
        make_turn(TrainingSample([index], [9] * len(log_ratios), SamplingParams()))
        for index, log_ratios in enumerate(RATIOS)
    ]
    return Batch(1, [[make_episode(10, turns[:2]), make_episode(0, turns[2:])]])


def test_merged_rewards_share_one_baseline():
    run_stage(MergedRewardAdvantage(beta=1, rescale=False), batch := make_two_episode_batch(), GroupMean(), RATIOS)
    assert get_advantages(batch.episodes) == approx(np.array([16, 16, -4]) - 28 / 3)


def test_token_level_advantage_uses_per_token_rewards():
    run_stage(TokenLevelAdvantage(beta=1, rescale=False), batch := make_two_episode_batch(), GroupMean(), RATIOS)
    assert np.concatenate([turn.advantage + turn.token_advantages for turn in turns_of(batch.groups)]) == approx(
        [5, 7, 9, -11]
    )


def test_prime_matches_reference_returns_and_bce_gradient():
    (samples,) = run_stage(PRIME(beta=0.1), batch := make_two_episode_batch(), RLOO(), RATIOS)
    tokens = np.concatenate([turn.token_advantages for turn in turns_of(batch.groups)])
    assert tokens == approx(np.array([0.6 + 0.8 + 1, 0.8 + 1, 1, -0.8]) / 1.2, abs=1e-5)
    logits = torch.tensor([1.2, -0.4], requires_grad=True)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor([1.0, 0]))
    loss.backward()
    assert (batch.metrics["prm/loss"], get_advantages(batch.episodes)) == (approx(loss.item()), approx([10, 10, -10]))
    assert [sample.weight for sample in samples] == approx((0.1 * logits.grad[[0, 0, 1]]).tolist())


def test_gae_matches_definition():
    values, rewards = np.array([0.3, -0.2, 0.5]), [0, -1, 9]
    episode = make_episode(
        8, [make_turn(TrainingSample([1], [2, 3], SamplingParams()), reward=-1), make_turn(reward=2)]
    )
    deltas = rewards + 0.9 * np.append(values[1:], 0) - values
    expected = [sum((0.9 * 0.8) ** n * delta for n, delta in enumerate(deltas[start:])) for start in range(3)]
    assert CriticAdvantage(gamma=0.9, lam=0.8)._compute_gae(episode, values) == approx(expected)


def test_critic_fits_returns_and_policy_gradient_uses_token_advantages(tiny_model):
    def make_batch():
        return Batch(
            1,
            [
                [
                    make_episode(reward, [make_turn(TrainingSample([5], [20 + reward, 7], SamplingParams()))])
                    for reward in (0, 2)
                ]
            ],
        )

    with load_pipeline(
        tiny_model(), advantage=CriticAdvantage(lr_factor=1), train=RLTrainConfig(lr=2e-2, lora_rank=0)
    ) as pipeline:
        for _ in range(60):
            pipeline.advantage(last_batch := make_batch())
        scores = pipeline.context.trainers["critic"].compute_logprobs(
            [turn.sample for turn in turns_of(last_batch.groups)]
        )
        gradients = record_gradients(pipeline.context.trainers["policy"])
        update_policy(pipeline, last_batch)
    assert np.concatenate([result.outputs[:, 0] for result in scores]) == approx([1, 0, 1, 2], abs=0.2)
    model = tiny.load_stock_model(tiny_model())
    for turn in turns_of(last_batch.groups):
        logprobs = tiny.compute_stock_logprobs(model, turn.sample)[0].double()
        (-torch.tensor(turn.advantage + turn.token_advantages) @ logprobs / 4).backward()
    torch.testing.assert_close(
        gradients[0], {name: weight.grad for name, weight in model.named_parameters()}, atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("stage", ["gigpo", "prime", "ppo", "oprl_tokens"])
def test_advantage_stage_produces_nonzero_gradients(tiny_model, tmp_path, stage):
    settings = [f"advantage={stage}", "task.max_moves=1", "task.turns=2", "eval.every=0"]
    command.run_in_process(tmp_path, "experiment=oprl", "scale=smoke", f"model.name={tiny_model()}", *settings)
    assert all(row["train/grad_norm"] > 0 for row in command.read_metrics(tmp_path))
