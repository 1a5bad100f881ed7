import ast
import asyncio
import json
import re
from collections import Counter
from itertools import islice, product

import numpy as np
import pytest

from benchmarks import DATA, needs_data
from tenfold.episode import Episode, Turn
from tenfold.evaluation.results import estimate_pass_at_k
from tenfold.rl.advantage import Returns
from tenfold.rl.estimators import GRPO
from tenfold.tasks.base import Split
from tenfold.tasks.datasets.hub import HubConfig
from tenfold.tasks.replay import replay_episode
from tenfold.utils.errors import TenfoldError
from tenfold_merf.demo.generator import Form, build_record, generate_unique_puzzles
from tenfold_merf.demo.solver import find_solutions
from tenfold_merf.knights.task import KnightsKnaves

EXPECTED_REWARDS = {
    "x</think><answer>Ada is a knight, Bo is a knave</answer>": 3,
    "x</think><answer>Ada is a knave, Bo is a knave</answer>": -0.5,
    "x</think><answer>Ada is a knight</answer>": -1,
    "x<answer>Ada is a knight, Bo is a knave</answer>": -3,
    "<think>x</think><answer>Ada is a knight, Bo is a knave</answer>": -3,
    "x</think><answer>bo is a KNAVE; ada is a knight</answer> bye": 3,
    "x</think><answer>Ada is a knight, not a knave. Bo is a knave</answer>": -1,
    "x</think><answer></answer>": -1,
    "x</think><answer>Ada is a knight, Bo is a knave": -3,
    "<answer>Ada is a knight, Bo is a knave</answer></think>": -3,
}


def make_jsonl_row(quiz, solution="Ada is a knight, and Bo is a knave."):
    return json.dumps({"quiz": quiz, "solution_text": solution, "prompt": "<|im_start|>"}) + "\n"


def test_rewards_and_advantages_match_worked_example(tmp_path):
    (tmp_path / "one.jsonl").write_text(make_jsonl_row("Who is who?"))
    task = KnightsKnaves(path=str(tmp_path / "one.jsonl"))
    (problem,) = task.problems(Split.all)
    messages = task.environment(problem).messages
    assert [message["content"] for message in messages[1:]] == ["Who is who?", "<think>"]
    grades = [asyncio.run(task.grade(Episode(problem, [Turn(messages, text, "end", 1)]))) for text in EXPECTED_REWARDS]
    assert [(grade.reward, grade.score) for grade in grades] == [
        (reward, reward == 3) for reward in EXPECTED_REWARDS.values()
    ]
    rewards = np.array([grade.reward for grade in grades[:4]])
    (actual,) = GRPO()([Returns(rewards, rewards, np.ones(4))])
    assert actual == pytest.approx([1.352255, -0.050084, -0.250418, -1.051754], abs=1e-6)
    assert estimate_pass_at_k(8, 2, 4) == pytest.approx(0.785714, abs=1e-6)


def evaluate_sentence(sentence, roles):
    """Evaluate a generated sentence under `roles`, independently of the solver."""
    sentence = sentence.partition(" (")[0]
    code = re.sub(r"(\w+) is a (\w+)", lambda match: str(roles[match[1]] == (match[2] == "knight")), sentence)
    code = re.sub(r"if (\w+) then", r"not \1 or", code).replace("it is false that", "not").replace("exactly when", "==")
    return eval(code)


@pytest.mark.parametrize("people", range(2, 9))
def test_generated_puzzle_has_unique_stated_solution(people):
    for statements in islice(generate_unique_puzzles(people, list(Form)), 12):
        record = build_record(statements)
        sentences = dict(re.findall(r"(\w+) says: (.*)\.", record["quiz"]))
        assignments = [dict(zip(sentences, roles, strict=True)) for roles in product([True, False], repeat=people)]
        (solution,) = [
            roles
            for roles in assignments
            if all(evaluate_sentence(sentences[name], roles) == roles[name] for name in sentences)
        ]
        assert list(solution.values()) == record["solution"] and evaluate_sentence(
            record["solution_text"].replace(",", " and"), solution
        )
        assert not any(f"{name} is a knave" in sentence for name, sentence in sentences.items())


def test_splits_share_no_puzzle_and_demonstration_is_correct():
    task = KnightsKnaves(people=[2, 3], test_people=[2, 4], train_puzzles=400, validation_share=0.1)
    splits = [task.problems(split) for split in (Split.train, Split.validation, Split.test)]
    statements = [problem.data.columns["statements"] for split in splits for problem in split]
    assert len(set(statements)) == len(statements)
    assert Counter(problem.benchmark for problem in splits[2]) == {"2_people": 100, "4_people": 100}
    problem = splits[0][0]
    assert asyncio.run(task.grade(asyncio.run(replay_episode(problem, task.get_demonstration(problem))))).reward == 3


def test_choices_are_well_formed_and_renamed_tests_are_disjoint_from_training():
    task = KnightsKnaves(people=[2], test_people=[2], train_puzzles=8, namings=24, renamed_tests=True, choose=True)
    train, test = ({problem.data.question for problem in task.problems(split)} for split in (Split.train, Split.test))
    assert len(test) > 90 and train.isdisjoint(test)
    problem = task.problems(Split.test)[0]
    episodes = [asyncio.run(replay_episode(problem, [choice])) for choice in task.environment(problem).choices]
    assert sorted(asyncio.run(task.grade(episode)).reward for episode in episodes) == [-0.5, -0.5, -0.5, 3]


@needs_data
def test_solver_matches_every_public_solution():
    task = KnightsKnaves(path=str(DATA / "knights_knaves"), people=[3, 4, 5, 6, 7, 8])
    for split, count in ((Split.train, 900), (Split.test, 75)):
        problems = task.problems(split)
        assert Counter(problem.benchmark for problem in problems) == {f"{n}_people": count for n in range(3, 9)}
        for problem in problems:
            columns = problem.data.columns
            assert find_solutions(ast.literal_eval(columns["statements"])) == [tuple(columns["solution"])]
            roles = zip(columns["names"], columns["solution"], strict=True)
            answer = ", ".join(f"{name} is a {'knight' if role else 'knave'}" for name, role in roles)
            assert task.get_demonstration(problem) == [f"<think></think><answer>{answer}</answer>"]
            assert "im_start" not in str(task.environment(problem).messages)


@pytest.mark.parametrize("source", ["directory", "hub"])
def test_train_split_takes_first_puzzles_and_excludes_test_puzzles(tmp_path, monkeypatch, source):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for split, puzzle_ids in (("train", range(6)), ("test", [1, 7])):
        (tmp_path / "set" / split).mkdir(parents=True)
        (tmp_path / "set" / split / "people2_num6.jsonl").write_text(
            "".join(make_jsonl_row(f"Puzzle {n}") for n in puzzle_ids)
        )
    hub = HubConfig(str(tmp_path / "set"), train="train/*.jsonl", test="test/*.jsonl")
    task = KnightsKnaves(people=[2], train_puzzles=4, **{"hub": hub} if source == "hub" else {"path": hub.name})
    actual = [[problem.data.question[-1] for problem in task.problems(split)] for split in (Split.train, Split.test)]
    assert actual == [["0", "2", "3"], ["1", "7"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"people": [9]}, r"task\.people"),
        ({"forms": [Form.atom]}, r"task\.forms"),
        ({"people": [2], "test_people": [2], "forms": [Form.conjunction]}, r"Lower task\.test_puzzles"),
    ],
)
def test_invalid_config_error_names_key(settings, message):
    with pytest.raises(TenfoldError, match=message):
        KnightsKnaves(**settings).problems(Split.train)
