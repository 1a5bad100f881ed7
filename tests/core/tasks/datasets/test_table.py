import csv
import io
import json
import pickle
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenfold.tasks.datasets.records import find_column
from tenfold.tasks.datasets.table import read_table
from tenfold.utils.errors import TenfoldError

VERBATIM_CELLS = ["007", "3.10", "NA", "null", "1e3", "2024-01-02", "TRUE", "12345678901234567890"]


def write_and_read(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(directory / name, "task.path", ["question", "answer"])


def test_read_table_preserves_string_cells(tmp_path):
    rows = [{"question": "q", "answer": cell} for cell in VERBATIM_CELLS]
    assert (
        write_and_read(tmp_path, "a.csv", "question,answer\n" + "".join(f"q,{cell}\n" for cell in VERBATIM_CELLS))
        == rows
    )
    assert write_and_read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))) == rows
    assert write_and_read(tmp_path, "a.json", json.dumps(rows, indent=2)) == rows


def test_json_number_keeps_value_and_source_text(tmp_path):
    rows = write_and_read(tmp_path, "a.jsonl", '{"answer": 3.10}\n{"answer": 7}\n{"answer": "x"}\n{"answer": 1e3}')
    assert [row["answer"] for row in rows] == [3.1, 7, "x", 1000]
    assert [str(row["answer"]) for row in pickle.loads(pickle.dumps(rows))] == ["3.10", "7", "x", "1e3"]


def test_parquet_with_glob_characters_is_read_without_cache(tmp_path):
    import pyarrow.parquet

    path = tmp_path / "set [1].parquet"
    for answer in ("007", "008"):
        rows = [{"question": [{"role": "user", "content": "q"}], "answer": answer}]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        assert read_table(path, "task.path", []) == rows


cells = st.text("a1é,;|\t\"'\n \u2028", max_size=8).map("x{}".format)


@given(st.lists(st.tuples(cells, cells), min_size=1), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
def test_csv_writer_output_round_trips(tmp_path_factory, rows, separator, newline):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=newline).writerows([("question", "answer"), *rows])
    actual = write_and_read(tmp_path_factory.getbasetemp(), "written.csv", text.getvalue())
    assert [(row["question"], row["answer"]) for row in actual] == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CSV", '\ufeffquestion,answer\r\n"a, b",1\r\n'),
        ("a.csv", 'question,answer\r"a, b",1'),
        ("a.csv", "sep=;\nquestion;answer\na, b;1\n"),
        ("a.csv", 'My "quiz,,\n,,\nquestion,answer,\n\n"a, b",1,\n,,\n'),
        ("a.csv", ',question,answer\n0,"a, b",1\n'),
        ("a.csv", 'question , answer\n"a, b", "1"\n'),
        ("a.tsv", "question\tanswer\na, b\t1\n"),
        ("a.jsonl", '\ufeff\r\n{"question": "a, b",\r\n "answer": "1"}\r\n\r\n'),
        ("a.jsonl", '[{"question": "a, b", "answer": "1"}]'),
    ],
)
def test_read_table_accepts_format_variants(tmp_path, name, content):
    assert write_and_read(tmp_path, name, content) == [{"question": "a, b", "answer": "1"}]


def test_unquoted_tsv_keeps_quotation_marks(tmp_path):
    assert write_and_read(tmp_path, "a.tsv", 'question\tanswer\n"Hi" is?\t5"\n') == [
        {"question": '"Hi" is?', "answer": '5"'}
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.csv", "Title\n\nquestion,answer\nq,1\na, b,2\n", "line 5 has 3 cells, but the header has 2"),
        ("a.csv", "question,answer\nq\n", "line 2 has 1 cells"),
        ("a.csv", 'question,answer\n"q,1\nr,2\n', "stray quotation mark"),
        ("a.csv", "question,answer,answer\nq,1,2\n", "column 'answer' twice"),
        ("a.csv", "question,answer\ncafé,1\n".encode("cp1252"), "is not UTF-8"),
        ("a.csv", "question,answer\nq,1\n".encode("utf-16"), "is not UTF-8"),
        ("a.jsonl", '{"question": "q"}\n{"question": \n', "line 2"),
        ("a.jsonl", '{"answer": 1, "answer": 2}', "field 'answer' twice"),
        ("a.json", '["q"]', "row 1 is not an object"),
        pytest.param("a.json", "[" * 100_000, "nested more than", id="nesting"),
        ("a.parquet", "not parquet", "cannot read"),
        ("a.xlsx", "", "not a valid .xlsx"),
        ("a.jsonl.gz", "not gzip", "cannot decompress"),
        ("a.docx", "", "must end in"),
    ],
)
def test_invalid_file_error_names_file_and_cause(tmp_path, name, content, message):
    with pytest.raises(TenfoldError, match=f"task.path: .*{message}") as error_info:
        write_and_read(tmp_path, name, content)
    assert name in str(error_info.value)


def test_missing_file_error_names_config_key(tmp_path):
    with pytest.raises(TenfoldError, match=r"task\.eval_path: there is no file"):
        read_table(tmp_path / "a.csv", "task.eval_path", [])


def test_find_column_ignores_case_unless_ambiguous():
    assert find_column(["Final Answer", "x"], ["final_answer"]) == "Final Answer"
    assert find_column(["Answer", "answer"], ["answer"]) == "answer"
    with pytest.raises(TenfoldError, match="could each be 'answer'"):
        find_column(["Answer", "ANSWER"], ["answer"])


@pytest.mark.parametrize("filler", [" ", "x", ","])
def test_long_lines_are_read_in_linear_time(tmp_path, filler):
    start_time, padding = time.process_time(), filler * 200_000
    assert write_and_read(tmp_path, "a.csv", f'{padding}\nquestion,answer\n"q{padding}",1\n') == [
        {"question": f"q{padding}", "answer": "1"}
    ]
    assert time.process_time() - start_time < 2
