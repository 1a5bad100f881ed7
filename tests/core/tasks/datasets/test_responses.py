"""Pairing responses with problems."""

import pytest

import command
from data_files import make_message, write_jsonl
from tenfold.tasks.base import Split
from tenfold.tasks.datasets.responses import read_responses
from tenfold.tasks.qa import QuestionTask
from tenfold.utils.errors import TenfoldError

ROWS = [
    {"task_id": f"Set/{index + 5}", "question": f"Say {letter}!", "answer": letter}
    for index, letter in enumerate("abc")
]


def match_responses(directory, responses, rows=ROWS):
    problems = QuestionTask(write_jsonl(directory / "task.jsonl", rows)).problems(Split.all)
    return read_responses(write_jsonl(directory / "responses.jsonl", responses), problems)


@pytest.mark.parametrize(
    "make_response",
    [
        lambda row, position: {"task_id": row["task_id"], "completion": row["answer"]},
        lambda row, position: {"id": float(row["task_id"][-1]), "solution": row["answer"]},
        lambda row, position: {"index": position, "Task ID": row["task_id"], "responses": [row["answer"]]},
        lambda row, position: {"id": f"request-{position}", "question": row["question"], "response": row["answer"]},
        lambda row, position: {"prompt": f"<|user|>{row['question']}<|assistant|>", "response": row["answer"]},
        lambda row, position: {
            "messages": [make_message("user", row["question"]), make_message("assistant", row["answer"])]
        },
        lambda row, position: {"id": position + 5, "index": 2 - position, "response": row["answer"]},
    ],
    ids=["task_id", "bare id", "id before index", "question", "rendered prompt", "messages", "index before counter"],
)
def test_reversed_responses_pair_with_their_problems(tmp_path, make_response):
    responses = [make_response(row, position) for position, row in enumerate(reversed(ROWS))]
    assert match_responses(tmp_path, responses) == {0: ["a"], 1: ["b"], 2: ["c"]}


def test_repeated_question_pairs_by_position_in_a_complete_file(tmp_path):
    rows = [{"question": "Same", "answer": answer, "response": answer} for answer in "ab"]
    assert match_responses(tmp_path, rows, rows) == {0: ["a"], 1: ["b"]}


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ([{"task_id": "Set/5"}, {"task_id": "Set/9"}], "row 2 .* 'Set/9', which no problem"),
        ([{"task_id": "Other/5"}], "no task_id that is in the task"),
        ([{"task_id": "Set/5", "question": "Say b!"}], "the id of one problem and the question of another"),
        ([{"question": "Say a!"}, {"question": "Say z!"}], "row 2 .* matches 0"),
    ],
)
def test_unmatched_response_is_an_error(tmp_path, responses, expected):
    with pytest.raises(TenfoldError, match=expected):
        match_responses(tmp_path, [response | {"response": "a"} for response in responses])


def test_reversed_humaneval_completions_score_one(tmp_path):
    rows = [
        {"task_id": f"HumanEval/{index}", "prompt": "def f():\n", "entry_point": "f"}
        | {"test": f"def check(candidate):\n    assert candidate() == {index}"}
        for index in range(2)
    ]
    responses = [{"task_id": f"HumanEval/{index}", "completion": f"    return {index}\n"} for index in (1, 0)]
    task_path, responses_path = write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", responses)
    overrides = ["task=humaneval", f"task.path={task_path}", f"responses={responses_path}"]
    assert command.run_in_process(tmp_path / "run", "experiment=score", *overrides)["score"] == 1
