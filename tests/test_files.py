"""Tests each kind of input file in each supported encoding, dialect and format."""

import csv
import io
import json
from dataclasses import asdict

import pytest

from tenfold.episode import Problem
from tenfold.launch import compose
from tenfold.tasks.base import Split
from tenfold.tasks.datasets import table
from tenfold.tasks.datasets.responses import read_responses
from tenfold.utils.errors import TenfoldError
from tenfold_format_adapter.formats import read_formats

EDGE_CASE_CELLS = [
    "007",
    "1/2",
    "NA",
    "3.10",
    "1e3",
    "null",
    "TRUE",
    "2024-01-02",
    'a, "b"; c',
    "two\nlines",
    "é ü 日本",
]


def make_problems(count):
    return [Problem(str(index), None, None) for index in range(count)]


def create_task_reader(overrides, *fields):
    def read_file(path):
        task = compose.build_experiment(compose.compose_config([*overrides.split(), f"task.path={path}"]).task)
        return [[getattr(problem.data, name) for name in fields] for problem in task.problems(Split.all)]

    return read_file


# For each kind: the template of each column, the reader, and a function from a cell to the expected result.
KINDS = {
    "tasks": (
        {"question": "Say {}", "answer": "{}"},
        create_task_reader("experiment=grpo task=qa", "question", "answers"),
        lambda cell, index: [f"Say {cell}", [cell]],
    ),
    "traces": (
        {"problem": "Say {}", "answer": "1", "solution": "{}"},
        create_task_reader("experiment=rl_plus task=qa", "solution"),
        lambda cell, index: [cell],
    ),
    "profiles": (
        {"character_name": "{}", "character_profile": "Likes {}"},
        create_task_reader("experiment=eval task=role_play", "name", "profile"),
        lambda cell, index: [cell, f"Likes {cell}"],
    ),
    "labels": (
        {"text": "{} then?", "label": "PARITY"},
        create_task_reader("experiment=selective_w2sg task=labelled", "question", "label"),
        lambda cell, index: [f"{cell} then?", index % 2],
    ),
    "responses": (
        {"index": "NUMBER", "response": "{}"},
        lambda path: list(read_responses(str(path), make_problems(len(EDGE_CASE_CELLS))).items()),
        lambda cell, index: (index, [cell]),
    ),
    "formats": (
        {"name": "{}", "description": "Write {}"},
        lambda path: [[asdict(entry)[key] for key in ("name", "description")] for entry in read_formats(path, "key")],
        lambda cell, index: [cell, f"Write {cell}"],
    ),
}


def make_rows(kind):
    templates = KINDS[kind][0]
    return [
        {
            name: {"NUMBER": str(index), "PARITY": str(index % 2)}.get(template, template.format(cell))
            for name, template in templates.items()
        }
        for index, cell in enumerate(EDGE_CASE_CELLS)
    ]


def format_csv(rows, format_name=str, title_rows=(), filler_rows=(), **dialect):
    text = io.StringIO()
    body = [line for row in rows for line in (row.values(), *filler_rows)]
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([*title_rows, map(format_name, rows[0]), *body])
    return text.getvalue()


def format_json_lines(rows, format_name=str, end="\n"):
    return "".join(json.dumps({format_name(key): cell for key, cell in row.items()}) + end for row in rows)


def to_padded_upper_case(name):
    return f" {name.upper().replace('_', ' ')} "


SERIALIZERS = {
    "clean.csv": format_csv,
    "bom.csv": lambda rows: "\ufeff" + format_csv(rows),
    "crlf.csv": lambda rows: format_csv(rows).replace("\n", "\r\n"),
    "semicolons.csv": lambda rows: format_csv(rows, delimiter=";"),
    "tabs.tsv": lambda rows: format_csv(rows, delimiter="\t"),
    "blank-rows.csv": lambda rows: format_csv(rows, filler_rows=[[], ["", ""]]),
    "header.csv": lambda rows: format_csv(rows, to_padded_upper_case),
    "title.csv": lambda rows: format_csv(rows, title_rows=[["My data, version 2"], []]),
    "EVERYTHING.CSV": lambda rows: (
        "\ufeff" + format_csv(rows, to_padded_upper_case, [["Mine"]], [[""]], delimiter=";", lineterminator="\r\n")
    ),
    "clean.jsonl": format_json_lines,
    "everything.jsonl": lambda rows: "\ufeff" + format_json_lines(rows, to_padded_upper_case, "\r\n\r\n"),
    "list.json": lambda rows: json.dumps(rows, indent=2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_round_trip_in_every_file_format(tmp_path, kind):
    _, read_file, expected = KINDS[kind]
    for name, serialize in SERIALIZERS.items():
        (tmp_path / name).write_bytes(serialize(make_rows(kind)).encode())
        assert read_file(tmp_path / name) == [expected(cell, index) for index, cell in enumerate(EDGE_CASE_CELLS)], name


@pytest.mark.parametrize("kind", KINDS)
def test_ambiguous_or_oversized_file_raises_with_cause(tmp_path, kind, monkeypatch):
    rows = make_rows(kind)
    first_column = next(iter(rows[0]))
    duplicate_column_rows = [
        {name.title() if name == first_column else name: cell for name, cell in row.items()}
        | {first_column.upper(): "0"}
        for row in rows
    ]
    invalid_files = {
        "unquoted.csv": (format_csv(rows) + "a,b,c,d,e\n", "has 5 cells"),
        "twice.csv": (format_csv(duplicate_column_rows), "could each be"),
        "latin.csv": (format_csv(rows).encode("latin-1", "replace"), "not UTF-8"),
        "deep.jsonl": ('{"a": ' + "[" * 100_000, "nested more than 64"),
        "cut.jsonl": (format_json_lines(rows)[:-9], "line 11"),
        "large.csv": (" " * 2**20, "over the limit"),
    }
    monkeypatch.setattr(table, "MAX_BYTES", 2**19)
    for name, (content, cause) in invalid_files.items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(TenfoldError, match=cause):
            KINDS[kind][1](tmp_path / name)


def test_empty_response_does_not_shift_later_rows(tmp_path):
    (tmp_path / "r.csv").write_text('response\nfirst\n""\nthird\n')
    with pytest.raises(TenfoldError, match="Add a column 'index'"):
        read_responses(str(tmp_path / "r.csv"), make_problems(3))
    (tmp_path / "r.csv").write_text("index,response\n0,first\n1,\n2,third\n")
    assert read_responses(str(tmp_path / "r.csv"), make_problems(3)) == {0: ["first"], 1: [""], 2: ["third"]}
