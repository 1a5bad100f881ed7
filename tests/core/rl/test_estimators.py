import statistics

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pytest import approx

from episode_builders import create_pipeline, get_advantages, make_episode, make_turn
from tenfold.episode import Batch
from tenfold.orchestrator.metrics import compute_batch_metrics
from tenfold.rl.advantage import build_outcome_returns
from tenfold.rl.estimators import GRPO, RLOO, GroupMean, ReinforcePlusPlus
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams

every_estimator = pytest.mark.parametrize(
    "estimator", [GRPO(), GroupMean(), RLOO(), ReinforcePlusPlus()], ids=lambda one: type(one).__name__
)
rewards = st.lists(st.integers(-500, 500).map(lambda cents: cents / 100), min_size=2, max_size=9)


def estimate(estimator, *groups):
    """A group's members are episodes, or the rewards of one-turn episodes."""
    groups = [[one if hasattr(one, "turns") else make_episode(one) for one in group] for group in groups]
    create_pipeline(estimator=estimator).advantage(Batch(1, groups))
    return [get_advantages(group) for group in groups]


def make_shaped_episode(reward, shaping):
    return make_episode(reward, [make_turn(shaping=shaping)])


@given(rewards)
def test_estimators_follow_their_definitions(values):
    assume(len(set(values)) > 1)
    mean, deviation = statistics.fmean(values), statistics.stdev(values)
    others = [statistics.fmean(values[:at] + values[at + 1 :]) for at in range(len(values))]
    assert estimate(GRPO(), values)[0] == approx([(value - mean) / (deviation + 1e-6) for value in values], abs=1e-9)
    assert estimate(GroupMean(), values)[0] == approx([value - mean for value in values], abs=1e-9)
    assert estimate(RLOO(), values)[0] == approx(np.subtract(values, others), abs=1e-9)


def test_reinforce_plus_plus_whitens_over_the_tokens_of_the_batch():
    long = make_episode(1, [make_turn(TrainingSample([5], [6, 6, 6], SamplingParams()))])
    tokens = [0.5, 0.5, 0.5, -0.5, -2, 2]
    expected = (np.array([[0.5, -0.5], [-2, 2]]) - statistics.fmean(tokens)) / statistics.stdev(tokens)
    assert np.array(estimate(ReinforcePlusPlus(), [long, 0], [3, 7])) == approx(expected, abs=1e-5)


@every_estimator
@pytest.mark.parametrize(
    "values",
    [[0.35] * 7, [0.1 + 0.2, 0.3, 0.3], [1e12 + 0.35] * 7, [1] * 63 + [1 + 5e-6], [4.0]],
    ids=["0.35", "rounding", "huge", "one strays", "alone"],
)
def test_tied_group_gets_exactly_zero(estimator, values):
    uneven = [make_episode(1, [make_turn(), make_turn()]), 0]
    assert estimate(estimator, values) == [[0] * len(values)]
    assert estimate(estimator, values, uneven)[0] == [0] * len(values)
    assert build_outcome_returns(list(map(make_episode, values))).is_tied


@every_estimator
def test_shaping_in_tied_group_is_not_amplified(estimator):
    all_wrong = [make_shaped_episode(0, 0.001), make_shaped_episode(0, 0.002), 0]
    assert np.abs(estimate(estimator, all_wrong)).max() <= 0.003 + 1e-12
    beside_signal, signal = estimate(estimator, all_wrong, [1, 0, 0])
    assert np.abs(beside_signal).max() < signal[0] / 100


@pytest.mark.parametrize(("estimator", "change"), [(GroupMean(), -0.1), (RLOO(), -0.15), (GRPO(), -0.1 * 3**0.5)])
def test_shaping_shifts_one_turn_and_not_the_baseline(estimator, change):
    difference = np.subtract(estimate(estimator, [1, make_shaped_episode(0, -0.1), 0]), estimate(estimator, [1, 0, 0]))
    assert difference[0] == approx([0, change, 0], abs=1e-6)


def test_long_episode_counts_once_in_the_baseline():
    assert estimate(GroupMean(), [make_episode(3, [make_turn() for _ in range(4)]), 0, 0]) == [[2, 2, 2, 2, -1, -1]]


@every_estimator
def test_unscored_episode_has_no_advantage_and_shifts_no_baseline(estimator):
    ((high, low),) = estimate(estimator, [3, 2])
    assert estimate(estimator, [3, None, 2], [None, None]) == [[high, None, low], [None, None]]
    assert estimate(estimator, [None, 5]) == [[None, 0]]
    assert estimate(estimator, [None]) == [[None]]


def test_tied_groups_and_unscored_episodes_are_counted():
    batch = Batch(1, [list(map(make_episode, rewards)) for rewards in ([0.35, 0.35], [0.0, 1.0, None])])
    batch.metrics["time/step"] = 1
    metrics = compute_batch_metrics(batch, 0, 0)
    assert (metrics["train/tied_groups"], metrics["train/unscored"]) == (0.5, 0.2)
