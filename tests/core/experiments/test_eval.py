import json
from collections import Counter
from itertools import combinations
from statistics import fmean
from types import SimpleNamespace

import pytest
from scipy import stats

import command
from command import read_transcripts
from endpoint import MockEndpoint, make_completion_response
from tenfold.api import run_job
from tenfold.episode import Problem
from tenfold.evaluation.results import EvalResult, estimate_pass_at_k, estimate_pass_rates
from tenfold.inference.engine import Engine
from tenfold.launch import compose
from tenfold.launch.job import Job
from tenfold.report import write_report
from tenfold.types import model as models
from tenfold.utils.errors import TenfoldError
from tenfold.utils.statistics import compute_mean_interval


def evaluate(run_dir, *overrides):
    return command.run_in_process(run_dir, "experiment=eval", *overrides)


@pytest.fixture
def questions(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text("".join(json.dumps({"question": f"Say #{n}#", "answer": str(n)}) + "\n" for n in range(6)))
    return ["task=qa", f"task.path={path}"]


def parse_operand(request):
    return int(request["messages"][-1]["content"].split("#")[1])


def make_endpoint_overrides(endpoint):
    return ["sampler=openai", f"sampler.base_url={endpoint.url}", "model.name=their/model", "sampler.retries=0"]


def test_pass_at_k_is_the_mean_over_every_subset():
    for passed in range(7):
        for k in range(1, 7):
            subsets = combinations([True] * passed + [False] * (6 - passed), k)
            assert estimate_pass_at_k(6, passed, k) == pytest.approx(fmean(map(any, subsets)))


def test_unscored_samples_and_partial_scores_do_not_pass():
    assert estimate_pass_rates([[True, False, False], [False]]) == {
        1: pytest.approx([1 / 3, 0]),
        2: pytest.approx([2 / 3]),
        3: [1],
    }


def test_endpoint_is_scored_on_every_row_with_no_model_or_stored_key(tmp_path, questions, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-this-test")
    monkeypatch.setattr(models.ModelConfig, "get_files", lambda *_, **__: pytest.fail("looked for the model's files"))
    asked = Counter()

    def answer(request):  # problem n is solved n times at most
        asked[operand := parse_operand(request)] += 1
        return make_completion_response(str(operand if asked[operand] <= operand else 99))

    with MockEndpoint(answer) as endpoint:
        summary = evaluate(tmp_path / "run", *questions, *make_endpoint_overrides(endpoint), "eval.samples=4")
    assert list(summary["scores"].values()) == [0, 0.25, 0.5, 0.75, 1, 1]
    assert summary["pass@1"] == pytest.approx(summary["score"])
    assert summary["pass@4"] == pytest.approx(5 / 6)
    assert summary["usage"] == {"requests": 24, "retries": 0, "prompt_tokens": 240, "completion_tokens": 72}
    assert summary["cost"] | {"seconds": 0} == {"seconds": 0, "tokens": 72, "judge_calls": 0}
    assert endpoint.url in summary["hardware"]
    assert not {"steps", "score_before"} & summary.keys()
    assert len({request["seed"] for request in endpoint.requests}) == 24
    assert {request["temperature"] for request in endpoint.requests} == {1}
    assert endpoint.keys == {"Bearer made-up-for-this-test"}
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]


def test_eval_resumes_with_remaining_problems(tmp_path, questions):
    def answer(request):
        return 500 if len(endpoint.requests) == 5 else make_completion_response(str(parse_operand(request)))

    with MockEndpoint(answer) as endpoint:
        overrides = [*questions, *make_endpoint_overrides(endpoint), "sampler.concurrency=1"]
        with pytest.raises(TenfoldError, match="resumes"):
            evaluate(tmp_path / "run", *overrides)
        summary = evaluate(tmp_path / "run", *overrides)
    assert list(map(parse_operand, endpoint.requests)) == [0, 1, 2, 3, 4, 4, 5]
    assert (summary["score"], summary["n"], summary["usage"]["requests"]) == (1, 6, 7)
    assert len(read_transcripts(tmp_path / "run")) == 6


def test_exported_adapter_reproduces_final_evaluation(tmp_path, tiny_model):
    same = ["scale=smoke", "model.precision=fp32", "task=sokoban_carved", "task.turns=2"]
    training = command.make_tiny_oprl_overrides(
        tiny_model(), tmp_path / "trained", "runner=local", "train.steps=2", "train.lr=0.05"
    )
    job = Job(compose.compose_config([*training, *same]))
    job.execute(job.choose_directory())
    task = [
        f"task.{key}={value}" for key, value in job.plain_config["task"].items() if not isinstance(value, list | None)
    ]
    settings = [f"eval.{key}={job.plain_config['eval'][key]}" for key in ("problems", "temperature")]
    evaluate(tmp_path / "run", *same, *task, *settings, f"model.name={tmp_path / 'trained/final'}")
    tests = [row for row in read_transcripts(tmp_path / "trained") if row["split"] == "test"]
    before, after = ([row["turns"] for row in tests if row["step"] == step] for step in (0, 2))
    assert [row["turns"] for row in read_transcripts(tmp_path / "run")] == after != before


def test_reward_file_grades_and_a_report_is_written(tmp_path, tiny_model, questions, capsys):
    reward = tmp_path / "reward.py"
    reward.write_text("def half(completions, **_):\n    return [0.5] * len(completions)\n")
    overrides = ["experiment=eval", "scale=smoke", "runner=local", "logger=none", f"run_dir={tmp_path / 'run'}"]
    run_job(
        Job(compose.compose_config([*overrides, *questions, f"model.name={tiny_model()}", f"reward.path={reward}"]))
    )
    assert "Score 0.500 on 4 problems" in capsys.readouterr().out
    assert "Say #0#" in (tmp_path / "run/report.html").read_text()


def test_equal_samples_are_refused():
    with pytest.raises(TenfoldError, match=r"eval\.temperature"):
        compose.build_experiment(compose.compose_config(["experiment=eval", "eval.samples=4", "eval.temperature=0"]))


@pytest.mark.slow
def test_two_workers_match_one_worker(tmp_path, tiny_model):
    same = ["scale=smoke", f"model.name={tiny_model()}", "model.precision=fp32", "eval.samples=2"]
    evaluate(tmp_path / "one", *same)
    command.run(["experiment=eval", "logger=none", f"run_dir={tmp_path / 'two'}", "runner.workers=2", *same])
    assert command.read_summary(tmp_path / "two")["hardware"].startswith("2 x")
    assert read_transcripts(tmp_path / "two") == read_transcripts(tmp_path / "one")


def test_benchmarks_are_scored_separately_and_pooled(tmp_path):
    for name, count in (("small", 2), ("large", 6)):
        rows = [{"question": f"{name} #{n}#", "answer": str(n)} for n in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [f"task.tasks.gsm8k.path={tmp_path}/small.jsonl", f"task.tasks.math500.path={tmp_path}/large.jsonl"]
    with MockEndpoint(lambda request: make_completion_response(r"So \boxed{\frac{2}{2}}")) as endpoint:
        summary = evaluate(
            tmp_path / "run", "task=[gsm8k,math500]", *files, *make_endpoint_overrides(endpoint), "eval.samples=2"
        )
    parts = summary["benchmarks"]
    assert {name: (scores["score"], scores["n"]) for name, scores in parts.items()} == {
        "gsm8k": (0.5, 2),
        "math500": (1 / 6, 6),
    }
    assert (summary["score"], summary["benchmark_mean"]) == pytest.approx((2 / 8, 1 / 3))
    # Wilson's interval for 2 of 8, from tables.
    assert summary["pass_curve"][1] == {"k": 2, "rate": 0.25, "interval": pytest.approx([0.0715, 0.5907], abs=1e-4)}
    page = write_report([tmp_path / "run"]).path.read_text()
    assert '<td class="text">math500</td><td>0.167</td>' in page
    assert (tmp_path / "run/report/figures/pass-k.svg").exists()


@pytest.mark.parametrize("scores", [[0, 0, 0], [1, 0, 1, 1, 0, 1], [1] * 60, [2.5, -1.0, 0.25]])
def test_intervals_are_those_of_scipy(scores):
    if set(scores) <= {0, 1}:
        expected = stats.binomtest(sum(scores), len(scores)).proportion_ci(method="wilson")
    else:
        expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert compute_mean_interval(scores) == pytest.approx(list(expected))


def test_suite_keeps_each_benchmarks_threshold_metrics_and_caveat():
    def problem(name, passing):
        task = SimpleNamespace(
            pass_threshold=passing, caveat=f"Mind {name}.", compute_benchmark_metrics=lambda means: {"mark": passing}
        )
        return Problem(name, None, task, name)

    outcomes = {name: [{"score": score, "metrics": {}} for score in (1, 7)] for name in ("a", "b")}
    summary = EvalResult.from_outcomes(outcomes, [problem("a", 1), problem("b", 7)]).build_summary()
    assert [scores["pass@1"] for scores in (summary, *summary["benchmarks"].values())] == [0.75, 1, 0.5]
    assert (summary["figures"], summary["caveat"]) == ({"mark/a": 1, "mark/b": 7}, "Mind a. Mind b.")


def test_each_problem_is_saved_as_it_finishes_and_the_file_ends_in_order(tmp_path, tiny_model, monkeypatch):
    saved_counts, advance = [], Engine.advance

    def count_saved_and_advance(engine, requests):
        saved_counts.append(len(read_transcripts(tmp_path / "run")))
        return advance(engine, requests)

    monkeypatch.setattr(Engine, "advance", count_saved_and_advance)
    overrides = [f"model.name={tiny_model()}", "task=arithmetic", "eval.problems=12", "eval.temperature=2"]
    evaluate(tmp_path / "run", *overrides, "sampling.max_tokens=400")
    rows = read_transcripts(tmp_path / "run")
    lengths = [row["turns"][0]["tokens"] for row in rows]
    assert len(set(saved_counts)) > 2 and lengths != sorted(lengths)
    assert [row["order"] for row in rows] == list(range(12))
