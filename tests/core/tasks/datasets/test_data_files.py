"""Directories, patterns, compressed files, workbooks and cached hub files."""

import datetime
from compression import gzip, zstd

import datasets
import openpyxl
import pytest

from data_files import make_rows, write_jsonl
from tenfold.tasks.base import Split
from tenfold.tasks.datasets import table
from tenfold.tasks.datasets.hub import HubConfig
from tenfold.tasks.qa import QuestionTask
from tenfold.utils.errors import TenfoldError


def read_answers(path, split=Split.all):
    return [problem.data.answers[0] for problem in QuestionTask(str(path)).problems(split)]


def test_directory_and_pattern_read_shards_in_numeric_order(tmp_path):
    for index in (10, 2, 1):
        write_jsonl(tmp_path / f"data/part-{index}.jsonl", make_rows([index]))
    (tmp_path / "README.md").write_text("Not a table")
    assert read_answers(tmp_path) == read_answers(tmp_path / "data/part-*") == ["1", "2", "10"]
    assert read_answers(tmp_path / "**/part-1*.jsonl") == ["1", "10"]


def test_saved_dataset_keeps_its_splits_apart(tmp_path):
    splits = {"train": make_rows(range(3)), "test": make_rows([7])}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path
    )
    assert read_answers(tmp_path, Split.train) == read_answers(tmp_path / "train") == ["0", "1", "2"]
    assert read_answers(tmp_path, Split.test) == read_answers(tmp_path) == ["7"]
    write_jsonl(tmp_path / "extra.jsonl", make_rows([9]))
    with pytest.raises(TenfoldError, match="mixes files of the splits test, train"):
        read_answers(tmp_path)


@pytest.mark.parametrize(("name", "module"), [("rows.csv.gz", gzip), ("rows.tsv.zst", zstd)])
def test_compressed_file_is_read_within_size_limit(tmp_path, monkeypatch, name, module):
    (tmp_path / name).write_bytes(module.compress(b"question,answer\r\nq,007\r\n" + b"\n" * 5000))
    assert read_answers(tmp_path / name) == ["007"]
    monkeypatch.setattr(table, "MAX_BYTES", 1000)
    with pytest.raises(TenfoldError, match="over the limit"):
        read_answers(tmp_path / name)


def test_workbook_reads_the_sheet_with_the_header(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Quiz")
    values = ["007", 1234, 0.1 + 0.2, True, datetime.date(2024, 1, 2)]
    for row in [["My quiz"], [], ["Question", "Answer"], *(["q", value] for value in values)]:
        sheet.append(row)
    workbook.save(path := tmp_path / "quiz.xlsx")
    assert read_answers(path) == ["007", "1234", "0.3", "TRUE", "2024-01-02"]
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(TenfoldError, match="each of the sheets"):
        read_answers(path)


def test_hub_file_pattern_loads_offline_from_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "datasets--owner--name", "a" * 40
    for index in (1, 2, 5):
        write_jsonl(repository / f"snapshots/{commit}/test{index}.jsonl", make_rows([index]))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert HubConfig("owner/name").read_split("test1.jsonl,test[234].jsonl") == make_rows([1, 2])
