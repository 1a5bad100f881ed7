import json

import pytest

import command
from benchmarks import DATA, needs_data
from data_files import write_jsonl
from tenfold.utils.errors import TenfoldError


@pytest.fixture
def score(tmp_path):
    (tmp_path / "task.csv").write_text("question,answer\na,1\nb,2\nc,3\n")

    def score(rows, *overrides, run_dir="run"):
        (tmp_path / "responses.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = [f"responses={tmp_path}/responses.jsonl", f"task.path={tmp_path}/task.csv"]
        return command.run_in_process(tmp_path / run_dir, "experiment=score", *files, *overrides)

    return score


def test_response_without_index_matches_by_row_order(score):
    assert score([{"response": "1"}, {"response": ""}, {"response": 3}])["scores"] == {"0": 1, "1": 0, "2": 1}


def test_responses_with_one_index_are_its_samples(score, capsys):
    summary = score([{"index": index, "response": "3"} for index in (2, 0, 2)] + [{"index": 2, "response": "9"}])
    assert summary["scores"] == pytest.approx({"0": 0, "2": 2 / 3})
    assert (summary["n"], summary["pass@3"]) == (2, 1)
    assert "1 of the task's 3 problems have no response" in capsys.readouterr().out


def test_changed_responses_are_regraded(score, tmp_path):
    score([{"response": "1"}])
    score([{"response": "2"}])
    assert [command.read_summary(tmp_path / name)["score"] for name in ("run", "run-2")] == [1, 0]


def test_response_may_include_prefill(score):
    replies = [{"index": 0, "response": text} for text in ("<think>\n2</think>1", "2</think>1", "<think>1")]
    assert score(replies, 'task.prefill="<think>\n"')["score"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "1"}, r"no column 'response'.*\['text'\]"),
        ({"response": None}, "row 1 .* has no text"),
        ({"response": "1", "index": 3}, "numbered 0 to 2"),
        ({"response": "1", "index": -1}, "numbered 0 to 2"),
        ({"response": "1", "index": 0.5}, "numbered 0 to 2"),
    ],
)
def test_invalid_response_error_names_its_row(score, row, message):
    with pytest.raises(TenfoldError, match=message):
        score([row])


@needs_data
@pytest.mark.parametrize(("task", "column"), [("gsm8k", "answer"), ("math500", "solution")])
def test_reference_solutions_pass_only_their_problems(score, task, column):
    path = DATA / task / "test.jsonl"
    rows = [{"response": json.loads(line)[column]} for line in path.read_text().splitlines()]
    matched = score(rows, f"task={task}", f"task.path={path}")
    shifted = score(rows[1:] + rows[:1], f"task={task}", f"task.path={path}", run_dir="shifted")
    assert matched["n"] == shifted["n"] == len(rows)
    assert matched["score"] >= 0.99 and shifted["score"] <= 0.02


@pytest.mark.parametrize(
    ("prefill", "responses", "expected"),
    [
        ("The answer is 1. ", ["Hello", "1", "2"], 1 / 3),
        ("Step 1", ["", ": it is 1", " of many"], 1 / 3),
        ("<answer>1", ["</answer>"], 0),
        ("<answer>", ["1</answer> of 3", "2</answer>"], 1 / 2),
    ],
)
def test_prefill_text_earns_no_score(score, prefill, responses, expected):
    rows = [{"index": 0, "response": prefill + text} for text in responses]
    assert score(rows, f'task.prefill="{prefill}"')["score"] == pytest.approx(expected)


def test_cause_of_an_unscored_code_problem_is_in_the_log(tmp_path):
    rows = [{"question": f"Echo {cases}", "inputs": cases, "outputs": cases} for cases in ([], ["1"])]
    path = write_jsonl(tmp_path / "rows.jsonl", [row | {"response": "print(input())"} for row in rows])
    summary = command.run_in_process(
        tmp_path / "run", "experiment=score", "task=code", f"task.path={path}", f"responses={path}"
    )
    assert (summary["score"], summary["unscored"]) == (1, 0.5)
    assert "Problem 0 (counting from 0) is unscored. Its tests cannot" in (tmp_path / "run/log.txt").read_text()
