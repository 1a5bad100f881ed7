"""Which rows a training run uses, and what it reports about the others."""

import pytest

import command
from data_files import make_message, make_rows, write_jsonl
from tenfold.launch import compose
from tenfold.sampling.chat import ChatRenderer
from tenfold.tasks.base import Split
from tenfold.tasks.qa import QuestionTask
from tenfold.tasks.suite import Suite
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import RequestRejectedError, TenfoldError
from tenfold_oprl.sokoban.environment import View
from tenfold_oprl.sokoban.task import Sokoban

UNUSABLE_ROWS = [
    '{"question": "truncated',
    {"question": "", "answer": "1"},
    {"question": "Divide", "answer": "#DIV/0!"},
    {"question": "No answer"},
    {"question": "long " * 1000, "answer": "1"},
]


@pytest.fixture
def run_experiment(tmp_path, tiny_model):
    def run_experiment(name, rows, test_rows=None, *overrides):
        paths = [f"task.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
        paths += [f"task.eval_path={write_jsonl(tmp_path / 'tests.jsonl', test_rows)}"] if test_rows else []
        settings = [f"experiment={name}", "scale=smoke", f"model.name={tiny_model()}", *paths, *overrides]
        return command.run_in_process(tmp_path / "run", *settings)

    return run_experiment


def test_training_skips_and_counts_unusable_and_test_rows(run_experiment, tmp_path):
    test_rows = [{"prompt": [make_message("system", "Be brief."), make_message("user", " QUESTION  3")], "answer": "3"}]
    overrides = ["train.steps=1", "train.prompts=7", "train.group_size=2", "logger.transcripts=99"]
    summary = run_experiment(
        "grpo", [*make_rows(range(4)), *UNUSABLE_ROWS, *make_rows(range(4, 8))], test_rows, *overrides
    )
    assert (summary["skipped_rows"], summary["test_overlap_rows"]) == (5, 1)
    episodes = [episode for episode in command.read_transcripts(tmp_path / "run") if episode["split"] == "train"]
    questions = {episode["turns"][0]["shown"][0]["content"] for episode in episodes}
    assert questions == {f"Question {index}" for index in range(8) if index != 3}
    log = (tmp_path / "run/log.txt").read_text()
    assert "Skipped 5 unusable" in log and "line 5 is not valid JSON" in log and "Left out 1 training" in log


def test_unusable_held_out_rows_are_skipped(run_experiment):
    long_rows = [{"question": f"{index} " * 2000, "answer": "1"} for index in range(8)]
    summary = run_experiment("grpo", [*make_rows(range(12)), *long_rows], None, "task.test_share=0.5", "train.steps=0")
    assert summary["skipped_rows"] == 8


@pytest.mark.parametrize("row", UNUSABLE_ROWS, ids=range(len(UNUSABLE_ROWS)))
def test_unusable_test_row_is_an_error(run_experiment, row):
    with pytest.raises(TenfoldError, match=r"(line|row) 2 |problem 1 "):
        run_experiment("grpo", make_rows(range(4)), [*make_rows([9]), row])


def test_full_overlap_is_an_error_unless_both_keys_name_one_file(run_experiment, tmp_path):
    rows = make_rows(range(2))
    with pytest.raises(TenfoldError, match="All 2 training questions are also test questions"):
        run_experiment("grpo", rows, rows)
    assert run_experiment("grpo", rows, None, f"task.eval_path={tmp_path}/rows.jsonl", "train.steps=0")["n"] == 2
    assert "scores are on the training questions" in (tmp_path / "run/log.txt").read_text()


def test_mostly_unusable_file_is_an_error(run_experiment):
    with pytest.raises(TenfoldError, match="2 of 3 rows cannot be used"):
        run_experiment("grpo", [*make_rows([0]), *UNUSABLE_ROWS[:2]], make_rows([9]))


def test_sft_step_with_only_a_long_solution_uses_another(run_experiment, tmp_path):
    rows = [{"prompt": "Short", "completion": "ok"}, {"prompt": "Long", "completion": "no " * 300}]
    run_experiment("sft", rows, None, "task.test_share=0", "eval.every=0", "train.prompts=1")
    assert sorted(row["train/solutions_left_out"] for row in command.read_metrics(tmp_path / "run")) == [0, 1]


def test_rows_with_different_system_messages_are_different_questions(tmp_path):
    rows = [{"prompt": [make_message("system", text), make_message("user", "Summarize.")]} for text in "ABC"]
    task = QuestionTask(write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", rows[:1]))
    assert [problem.id for problem in task.problems(Split.train)] == ["1", "2"]


def test_sokoban_excludes_test_levels_from_training(tmp_path):
    levels = [f"; {index}\n#####\n#{row}#\n#   #\n#   #\n#####\n\n" for index, row in enumerate(["@$.", ".$@"])]
    (tmp_path / "all.txt").write_text("".join(levels))
    (tmp_path / "one.txt").write_text(levels[0])
    task = Sokoban(path=str(tmp_path / "all.txt"), eval_path=str(tmp_path / "one.txt"), view=View.grid)
    assert task.get_exclusions().overlap_count == 1
    assert [problem.id for split in (Split.train, Split.validation) for problem in task.problems(split)] == ["1"]


@pytest.mark.parametrize("settings", [{"shared": {"system": "Test prompt"}}, {}], ids=["shared", "member"])
def test_suite_trains_on_all_other_rows_under_test_system_prompt(tmp_path, settings):
    rows = [
        {"prompt": [make_message("system", "Row prompt"), make_message("user", row["question"])], "answer": "1"}
        for row in make_rows(range(50))
    ]
    tests = QuestionTask(write_jsonl(tmp_path / "tests.jsonl", make_rows([0, 99])), system="Test prompt")
    suite = Suite(tasks={"tests": tests}, train=QuestionTask(write_jsonl(tmp_path / "rows.jsonl", rows)), **settings)
    training = suite.problems(Split.train)
    assert (len(training), suite.get_exclusions().overlap_count) == (49, 1)
    assert {suite.environment(problem).messages[0]["content"] for problem in training} == {"Test prompt"}


def test_huge_question_is_rejected_before_tokenizing(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "word " * 2_000_000, "answer": "1"}])
    with pytest.raises(TenfoldError, match=r"row 1 .* 10,000,000 characters, and the limit is 8,388,608"):
        QuestionTask(path).problems(Split.all)


def test_long_prompt_is_tokenized_only_in_part(tiny_model):
    renderer = ChatRenderer(ModelConfig(tiny_model()))
    prompt = renderer.encode_prompt([make_message("user", "word " * 1_000_000)])
    assert len(prompt) < 100_000
    with pytest.raises(RequestRejectedError, match="has over 4096 tokens"):
        renderer.get_remaining_context(prompt)


def test_benchmark_name_has_no_control_characters(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "data_source": "a\x1b[2J\x9bb"}])
    task = compose.build_experiment(compose.compose_config(["experiment=eval", f"task.path={path}"])).task
    assert task.problems(Split.all)[0].benchmark == r"a\x1b[2J\x9bb"
