"""Tests the tasks that are defined only in YAML, on the benchmark files and on the Hub's layouts."""

import json
from collections import Counter

import pytest

from benchmarks import DATA, needs_data
from tenfold.launch import compose
from tenfold.tasks.base import Split
from tenfold.utils.errors import TenfoldError


def build_task(name, *overrides):
    return compose.build_experiment(compose.compose_config(["experiment=eval", f"task={name}", *overrides])).task


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def load_question(name, tmp_path, row, *overrides):
    return (
        build_task(name, f"task.path={write_rows(tmp_path / 'rows.jsonl', [row])}", *overrides)
        .problems(Split.all)[0]
        .data
    )


@needs_data
@pytest.mark.parametrize(
    ("name", "file", "count", "answer"),
    [
        ("gsm8k", "gsm8k/train.jsonl", 7473, "#### 72"),
        ("gsm8k", "gsm8k/test.jsonl", 990, "#### 18"),
        ("math500", "math500/test.jsonl", 375, r"\frac{\pi}{2} \right)"),
        ("aime24", "aime24/test.jsonl", 30, "204"),
        ("aime25", "aime25/test.jsonl", 30, "70.0"),
        ("amc23", "amc23/test.jsonl", 40, "27.0"),
        ("minerva", "minerva_math/test.jsonl", 272, r"\boxed{1.6}"),
        ("olympiadbench", "olympiadbench/test.jsonl", 675, "2"),
        ("svamp", "svamp/SVAMP.json", 1000, "51.0"),
        ("arc_challenge", "arc_challenge/validation.parquet", 299, "D"),
        ("arc_challenge", "arc_challenge/valid.arc_c.parquet", 1172, "C"),
        ("maths", "luffy/valid.all.parquet", 1465, r"\frac{\pi}{2} \right)"),
        ("maths task.context=body", "asdiv/test.jsonl", 2215, "9 (apples)"),
        ("maths task.question=input task.answer=target", "mawps/test.jsonl", 2065, "43.0"),
    ],
)
def test_benchmark_file_loads_all_rows(name, file, count, answer):
    task = build_task(*name.split(), f"task.path={DATA / file}")
    problems = task.problems(Split.all)
    assert len(problems) == count and answer in problems[0].data.answers[0]
    for problem in problems:
        task.require_gradable(problem)


@needs_data
def test_verl_file_keeps_prompts_and_benchmark_names():
    task = build_task("math500", f"task.path={DATA}/luffy/valid.all.parquet")
    problems = task.problems(Split.all)
    sizes = {"math": 375, "olympiad_bench": 675, "minerva": 272, "amc": 83, "aime": 30, "aime25": 30}
    assert Counter(problem.benchmark for problem in problems) == sizes
    assert task.environment(problems[0]).messages == problems[0].data.columns["prompt"]


def test_context_is_prepended_to_question(tmp_path):
    assert load_question("svamp", tmp_path, {"Body": "Two apples.", "Question": "How many?", "Answer": 2}).question == (
        "Two apples.\nHow many?"
    )


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("mmlu_pro", {"options": ["B", "A", "x"], "answer": "B"}),
        ("mmlu_pro", {"options": ["B", "A", "x"], "answer": 1}),
        ("arc_challenge", {"choices": {"text": ["B", "A", "x"], "label": ["1", "2", "3"]}, "answerKey": "2"}),
    ],
)
def test_options_are_lettered(tmp_path, name, row):
    question = load_question(name, tmp_path, {"question": "Which?"} | row)
    assert (question.question, question.answers) == ("Which?\n\nA) B\nB) A\nC) x", ["B"])


def test_gpqa_options_are_shuffled(tmp_path):
    wrong = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"Q{n}", "Correct Answer": "right\n"} | wrong for n in range(40)]
    problems = build_task("gpqa", f"task.path={write_rows(tmp_path / 'a.jsonl', rows)}").problems(Split.all)
    assert all(f"{problem.data.answers[0]}) right" in problem.data.question for problem in problems)
    assert {problem.data.answers[0] for problem in problems} == set("ABCD")


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("svamp", {"Question": "q", "Answer": 1}, r"no column 'body'.*\['Question', 'Answer'\].*task\.context"),
        ("mmlu_pro", {"question": "q", "answer": "A"}, r"no column 'options'"),
        ("mmlu_pro", {"question": "q", "answer": "C", "options": ["x", "y"]}, "row 1 .* names none of its 2 options"),
    ],
)
def test_error_names_missing_column_or_option(tmp_path, name, row, message):
    with pytest.raises(TenfoldError, match=message):
        load_question(name, tmp_path, row)


def test_hub_splits_are_not_resplit(tmp_path, monkeypatch):
    """`datasets` reads a local directory as it reads a repository."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    trace = [{"role": "assistant", "content": "<think>\nSo</think>1"}]
    for split, count in (("train", 30), ("test", 4)):
        prompts = [[{"role": "user", "content": f"{split} {n}"}] for n in range(count)]
        rows = [{"prompt": prompt, "reward_model": {"ground_truth": "1"}, "target": trace} for prompt in prompts]
        write_rows(tmp_path / "hub" / f"{split}.jsonl", rows)
    task = build_task("openr1_math", f"task.hub.name={tmp_path}/hub", "task.hub.test=test")
    assert [len(task.problems(split)) for split in (Split.train, Split.test, Split.all)] == [30, 4, 4]
    assert task.get_demonstration(task.problems(Split.train)[0]) == [trace[0]["content"]]
    with pytest.raises(TenfoldError, match=r"task\.hub: cannot load .*task\.path=FILE"):
        build_task("openr1_math", f"task.hub.name={tmp_path}/hub", "task.hub.test=other").problems(Split.test)
    with pytest.raises(TenfoldError, match="has no training split"):
        build_task("math500").problems(Split.train)


@pytest.mark.parametrize(
    "name",
    # `task=python` stands for an object that only the Python API can supply.
    [
        path.stem
        for directory in compose.find_config_directories()
        for path in directory.glob("task/*")
        if path.stem != "python"
    ],
)
def test_every_task_builds(name):
    assert build_task(name).problems
