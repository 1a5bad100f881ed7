"""Reference answers as pandas and spreadsheets save them."""

import asyncio

import pytest

from data_files import write_jsonl
from tenfold.episode import Episode, Turn
from tenfold.tasks.base import Split
from tenfold.tasks.qa import QuestionTask
from tenfold.utils.errors import TenfoldError


def load_problems(directory, cells, separator=","):
    path = directory / "rows.csv"
    quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells]
    path.write_text(f"question{separator}answer\n" + "".join(f"q{separator}{cell}\n" for cell in quoted))
    return QuestionTask(str(path)).problems(Split.all)


def grade_answer(problem, answer):
    episode = Episode(problem, [Turn([], f"\\boxed{{{answer}}}", "end", 1)])
    return asyncio.run(problem.task.grade(episode)).score


@pytest.mark.parametrize(
    ("separator", "cells", "right", "wrong"),
    [
        (",", ["['Paris', 'Lutetia']"], "Lutetia", "Rome"),
        (",", ["['Paris' \"L'utetia\"]"], "Paris", "ParisL'utetia"),  # a NumPy array
        (",", ['["Paris", "Lutetia"]', "Rome"], "Paris", "Rome"),
        (",", ["[42]"], "42", "4"),
        (",", ["[1, 2]"], "[1, 2]", "2"),
        (",", ["1.234E+03"], "1234", "1.234"),
        (",", ["2.5E-05"], "0.000025", "2.5"),
        (",", ["1,234"], "1234", "1.234"),
        (";", ["2,5"], "2.5", "25"),
        (";", ["-1.234,5"], "-1234.5", "-1.234"),
        (";", ["1,234E+03"], "1234", "1.234"),
        (";", ["1,234", "0,5"], "1.234", "1234"),
        (";", ["1.234", "0,5"], "1234", "1.234"),
        (";", ["1,234", "0.5"], "1234", "1.234"),
        (";", ["0.125", "3.10"], "0.125", "125"),
    ],
)
def test_saved_answer_accepts_only_right_reply(tmp_path, separator, cells, right, wrong):
    problem = load_problems(tmp_path, cells, separator)[0]
    assert (grade_answer(problem, right), grade_answer(problem, wrong)) == (1, 0)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("#DIV/0!", "spreadsheet error '#DIV/0!'"),
        ("#N/A", "spreadsheet error"),
        ("########", "spreadsheet error"),
        ("1,234", "decimals or thousands"),
        ("1.23457E+11", "rounded to 6 digits"),
    ],
)
def test_unusable_answer_is_rejected_with_row(tmp_path, cell, expected):
    with pytest.raises(TenfoldError, match=f"row 2 of .*{expected}"):
        load_problems(tmp_path, ["1", cell], ";")


def test_json_string_is_a_list_only_in_a_column_of_lists(tmp_path):
    rows = [{"question": "Sort b, a", "answer": "['a', 'b']"}, {"question": "Add", "answer": "2"}]
    mixed, lists = (QuestionTask(write_jsonl(tmp_path / f"{count}.jsonl", rows[:count])) for count in (2, 1))
    assert [grade_answer(task.problems(Split.all)[0], "a") for task in (mixed, lists)] == [0, 1]


def test_nested_cells_saved_by_pandas_are_parsed(tmp_path):
    path = tmp_path / "rows.csv"
    prompt = "[{'content': 'Be brief.', 'role': 'system'}\n {'content': 'Hi', 'role': 'user'}]"
    path.write_text(f"prompt,reward_model\n\"{prompt}\",\"{{'ground_truth': '7', 'style': 'rule'}}\"\n")
    data = QuestionTask(str(path)).problems(Split.all)[0].data
    assert ([message["content"] for message in data.question], data.answers) == (["Be brief.", "Hi"], ["7"])
