"""A finished run is repeated after any of its input files changes."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

import command
from data_files import make_rows, write_jsonl
from tenfold.launch.compose import compose_config
from tenfold.launch.job import Job

REWARD = """
import sqlite3, tempfile
from contextlib import closing
from pathlib import Path

def score(completions, answer, **kwargs):
    with open("calls.log", "a") as log, tempfile.NamedTemporaryFile() as scratch:
        log.write(Path(scratch.name).read_text() + "called")
    with closing(sqlite3.connect("bonus" + ".db")) as database:
        (bonus,) = database.execute("PRAGMA user_version").fetchone()
    return [bonus + float((Path(__file__).parent / f"points/{name}.txt").read_text()) for name in answer]
"""


@pytest.fixture(autouse=True)
def responses_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("responses.jsonl"), [{"response": "0"}])


def run_score(*overrides):
    """Return the name of the run's directory and its score, without repeating a finished run."""
    settings = ["experiment=score", "responses=responses.jsonl", "run_dir=run", "runner=local", "logger=none"]
    job = Job(compose_config([*settings, *overrides]))
    if not (choice := job.choose_directory()).finished:
        job.execute(choice)
    return choice.path.name, command.read_summary(choice.path)["score"]


@pytest.mark.parametrize("overrides", ["task.hub.name=data task.hub.test=a.jsonl", "task.path='data/*.jsonl'"])
def test_changed_data_directory_starts_new_run(overrides):
    write_jsonl(Path("data/a.jsonl"), make_rows([0]))
    assert run_score(*overrides.split()) == run_score(*overrides.split()) == ("run", 1)
    write_jsonl(Path("data/a.jsonl"), make_rows([1]))
    assert run_score(*overrides.split()) == ("run-2", 0)


def test_changed_file_that_reward_reads_starts_new_run():
    Path("reward.py").write_text(REWARD)
    write_jsonl(Path("points/0.txt"), ["1"])
    overrides = ["reward.path=reward.py", f"task.path={write_jsonl(Path('rows.jsonl'), make_rows([0]))}"]
    assert run_score(*overrides) == ("run", 1)
    Path("calls.log").write_text("An output is not an input.")
    assert run_score(*overrides) == ("run", 1)
    write_jsonl(Path("points/0.txt"), ["2"])
    assert run_score(*overrides) == ("run-2", 2)
    with closing(sqlite3.connect("bonus.db")) as database:
        database.execute("PRAGMA user_version = 10")
    assert run_score(*overrides) == ("run-3", 12)


def test_changed_image_file_starts_new_run():
    write_jsonl(Path("rows.jsonl"), [{"question": "q", "answer": "0", "image": "a.png"}])
    for color, expected in (("red", "run"), ("red", "run"), ("blue", "run-2")):
        Image.new("RGB", (2, 2), color).save("a.png")
        assert run_score("task.path=rows.jsonl")[0] == expected
