"""Tests each paper's row parser: training skips and counts an invalid row, and evaluation rejects it."""

import pytest

from data_files import write_jsonl
from tenfold.rl.dataset import TrainingDataset
from tenfold.tasks.base import Split
from tenfold.utils.errors import TenfoldError
from tenfold_cpo.character_bench import CharacterBench
from tenfold_cpo.character_eval import CharacterEval
from tenfold_merf.knights.task import KnightsKnaves
from tenfold_oprl.sotopia.task import Sotopia
from tenfold_selective_w2sg.task import BinaryTask

NAMES = ["Ann", "Bo", "Cy"]
SOTOPIA_FILES = {
    "agent_profiles.jsonl": [{"pk": name, "first_name": name} for name in NAMES],
    "environment_profiles.jsonl": [
        {"pk": name, "scenario": name, "agent_goals": ["Buy.", "Sell."], "relationship": 1} for name in NAMES
    ],
}
CHARACTER_EVAL_FILES = {
    "character_profiles.json": [{name: {"job": "spy"} for name in NAMES}],
    "id2metric.jsonl": [{name: [["Fluency"]] for name in NAMES}],
}
BENCH_ROW = {"character_profile": "A spy.", "dialogue": [{"utterance": "Hi"}], "response_messages": {}}
# The task, its file of rows, its other files, a function from a name to a valid row, and an invalid cell.
CASES = {
    "sotopia": (
        lambda path: Sotopia(path=str(path.parent), sides=[0]),
        "env_agent_combo_storages.jsonl",
        SOTOPIA_FILES,
        lambda name: {"pk": name, "env_id": name, "agent_ids": NAMES[:2]},
        {"env_id": "missing"},
    ),
    "character_eval": (
        lambda path: CharacterEval(path=str(path.parent)),
        "test_data.jsonl",
        CHARACTER_EVAL_FILES,
        lambda name: {"id": name, "role": name, "context": "Hi"},
        {"role": "missing"},
    ),
    "character_bench": (
        lambda path: CharacterBench(path=str(path.parent)),
        "engagement_test.json",
        {},
        lambda name: BENCH_ROW | {"character_name": name, "annotation_score": 4},
        {"annotation_score": None},
    ),
    "labelled": (
        lambda path: BinaryTask(path=str(path)),
        "rows.jsonl",
        {},
        lambda name: {"text": f"Is {name} a spy?", "label": "yes"},
        {"label": None},
    ),
    "knights_knaves": (
        lambda path: KnightsKnaves(path=str(path)),
        "rows.jsonl",
        {},
        lambda name: {"quiz": f"Who is {name}?", "solution_text": f"{name} is a knight."},
        {"solution_text": "unknown"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_invalid_row_is_skipped_only_in_training(tmp_path, name):
    create_task, file_name, other_files, make_row, invalid_cell = CASES[name]
    rows = [make_row("Ann") | invalid_cell, '{"unfinished": ', *map(make_row, NAMES)]
    for written_name, written_rows in (other_files | {file_name: rows}).items():
        write_jsonl(tmp_path / written_name, written_rows)
    dataset = TrainingDataset(task := create_task(tmp_path / file_name))
    assert (len(dataset[Split.train]) + len(dataset[Split.test]), len(task.get_exclusions().errors)) == (3, 2)
    with pytest.raises(TenfoldError, match=file_name):
        create_task(tmp_path / file_name).problems(Split.all)
