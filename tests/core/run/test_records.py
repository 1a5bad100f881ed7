import psutil
import pytest

from tenfold.run.records import Records
from tenfold.utils.files import read_jsonl


def open_records(directory):
    records = Records(directory)
    records.load_records()
    return records


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's I/O counters")
def test_bytes_written_are_proportional_to_the_size_of_the_metrics_file(tmp_path):
    records, written_before = open_records(tmp_path), psutil.Process().io_counters().write_chars
    for step in range(100):
        records.log_metrics(step, {f"train/metric_{index}": step for index in range(20)})
        records.log_metrics(step, {"eval/score": 0.5})
    written = psutil.Process().io_counters().write_chars - written_before
    assert written < 2 * records.metrics_path.stat().st_size


def test_resume_after_a_kill_merges_the_lines_of_each_step(tmp_path):
    records = open_records(tmp_path)
    for step, name in [(1, "a"), (2, "a"), (1, "b"), (0, "c"), (2, "b"), (3, "a")]:
        records.log_metrics(step, {name: step})
    open_records(tmp_path).truncate_after_step(2)
    expected = [{"step": 0, "c": 0}, {"step": 1, "a": 1, "b": 1}, {"step": 2, "a": 2, "b": 2}]
    assert list(read_jsonl(records.metrics_path)) == expected
