import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import command
from episode_builders import make_episode
from tenfold.orchestrator import loop
from tenfold.sampling.base import TokenSampler
from tenfold_reposearch_r1.rollout import TRY_ANOTHER
from tenfold_reposearch_r1.tree import (
    Node,
    backpropagate,
    compute_exploration_weight,
    compute_uct,
    select_diverse_indices,
    select_leaf,
)


@pytest.mark.parametrize(
    ("iteration", "expected", "chosen"),
    [(0, [2.138566, 2.393018], 1), (10, [1.223292, 1.098625], 0), (19, [0.950190, 0.712400], 0)],
)
def test_uct_scores_match_worked_example(iteration, expected, chosen):
    root, weight = Node(None, visits=6), compute_exploration_weight(2, 0.1, iteration, 20)
    root.children = [Node(None, root, visits=4, value=3.2), Node(None, root, visits=2, value=1.0)]
    assert [compute_uct(child, weight) for child in root.children] == approx(expected, abs=1e-6)
    assert select_leaf(root, weight, random.Random(0)) is root.children[chosen]


def test_diverse_selection_matches_worked_example():
    rewards = [1.075, 0.84, 0.84, 0.8, 0.4, 0.4, 0.4]
    assert (select_diverse_indices(rewards, 3), select_diverse_indices(rewards, 6)) == ([0, 4, 1], [0, 4, 1, 3, 2, 5])


@given(st.lists(st.sampled_from([0, 0.2, 0.4, 1]), min_size=1, max_size=12), st.integers(2, 9))
def test_diverse_selection_has_extremes_and_no_duplicates(rewards, count):
    indices = select_diverse_indices(rewards, count)
    assert len(set(indices)) == len(indices) == min(count, len(rewards))
    assert {min(rewards), max(rewards)} <= {rewards[index] for index in indices}


def test_backpropagation_uses_answer_score_and_skips_unscored_leaf():
    root = Node(None)
    root.children = [
        Node(None, root, episode=make_episode(None)),
        Node(None, root, episode=make_episode(0.9, score=0.8)),
    ]
    for child in root.children:
        backpropagate(child)
    assert (root.visits, root.value) == (1, 0.8)
    assert select_leaf(root, 2, random.Random(0)) is root.children[1]


@pytest.fixture
def run_training(tiny_model, tmp_path):
    return lambda *overrides: command.run_in_process(
        tmp_path, "experiment=reposearch_r1", "scale=smoke", f"model.name={tiny_model()}", *overrides
    )


def test_critique_is_in_sampling_prompt_but_not_training_sample(run_training, tmp_path, monkeypatch):
    prompts, batches, generate_turn, update_policy = [], [], TokenSampler.generate_turn, loop.update_policy
    monkeypatch.setattr(
        TokenSampler,
        "generate_turn",
        lambda sampler, messages, *rest: prompts.append(messages) or generate_turn(sampler, messages, *rest),
    )
    monkeypatch.setattr(
        loop, "update_policy", lambda pipeline, batch: batches.append(batch) or update_policy(pipeline, batch)
    )
    run_training("train.steps=1", "eval.every=0", "loss.entropy=0.1")
    assert sum(TRY_ANOTHER in str(messages) for messages in prompts) == 3
    for group in batches[0].groups:
        first_turns = {episode.turns[0].text: episode.turns[0] for episode in group}
        plain, critique = sorted(first_turns.values(), key=lambda turn: "sampled" in turn.notes)
        assert (critique.sample.prompt, critique.sample.params, critique.rollout_logprobs) == (
            plain.sample.prompt,
            plain.sample.params,
            None,
        )
        assert critique.old_logprobs.sum() < 0
        assert all(
            episode.turns[1].sample.prompt[: len(episode.turns[0].sample.input_ids)]
            == episode.turns[0].sample.input_ids
            for episode in group
        )
        assert len({id(turn) for episode in group for turn in episode.turns}) == 2 * len(group)
    assert command.read_metrics(tmp_path)[0]["speed/prefix_sharing"] > 2
    assert "self-critique" in command.render_report(tmp_path)


def test_token_budget_ends_training(run_training, tmp_path):
    summary = run_training("train.steps=50", "train.tokens=1000")
    token_counts = [row["cost/tokens"] for row in command.read_metrics(tmp_path)[1:]]
    assert token_counts[-2] < 1000 <= token_counts[-1] == summary["cost"]["tokens"] and summary["steps"] == len(
        token_counts
    )
    assert not command.find_unlogged_panel_metrics(tmp_path)


def test_path_that_fills_context_becomes_leaf_without_answer(run_training, tmp_path):
    run_training(
        "task.menu=false",
        "task.limits.turns=9",
        "model.context=2000",
        "sampling.max_tokens=4",
        "rollout.iterations=2",
        "train.steps=1",
        "train.prompts=1",
    )
    assert all(1 < len(row["turns"]) < 9 and row["score"] == 0 for row in command.read_transcripts(tmp_path))


def test_tree_search_runs_on_sokoban(run_training, tmp_path):
    run_training("task=sokoban", "train.steps=1", "rollout.iterations=6", "eval.every=0")
    assert command.read_metrics(tmp_path)[0]["train/tree_nodes"] > 6
