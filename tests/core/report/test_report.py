import csv
import json
import re

import pytest
from scipy import stats

from core.report.fake_runs import add_job, make_eval_summary, make_run, make_sweep, make_transcript
from tenfold.report import write_report
from tenfold.utils.errors import TenfoldError

BASE, METHOD = [0.30, 0.42, 0.35], [0.61, 0.70, 0.68]


def read_table(report) -> dict[str, dict]:
    with (report.path.parent / "report/table.csv").open() as file:
        return {row["arm"]: row for row in csv.DictReader(file)}


def test_sweep_statistics_match_scipy(tmp_path):
    report = write_report([make_sweep(tmp_path, {"method": METHOD, "base": BASE}, baseline="base")])
    rows, expected = read_table(report), stats.ttest_rel(METHOD, BASE)
    row = rows["method"]
    assert list(rows) == ["base", "method"]
    assert float(row["p_holm"]) == pytest.approx(expected.pvalue)
    assert float(row["difference_low"]) == pytest.approx(expected.confidence_interval().low)
    assert float(row["mean_high"]) == pytest.approx(stats.ttest_1samp(METHOD, 0).confidence_interval().high)
    assert [float(row[cost]) for cost in ("seconds", "tokens", "judge_calls")] == [30, 12000, 7]
    assert "method is better than base: +0.307, paired over 3 seeds" in report.text
    assert report.path == tmp_path / "report.html"
    for name in ("report.html", "report/table.md", "report/table.tex"):
        assert "+0.307" in (tmp_path / name).read_text()


def test_runs_are_paired_by_seed_not_order(tmp_path):
    jobs = [add_job(tmp_path, "method", seed, METHOD[seed]) for seed in (2, 0)]
    row = read_table(write_report([make_sweep(tmp_path, {"base": BASE}, jobs)]))["method"]
    assert float(row["p_holm"]) == pytest.approx(stats.ttest_rel([0.68, 0.61], [0.35, 0.30]).pvalue)


def test_single_training_seed_is_not_distinguishable(tmp_path):
    text = write_report([make_sweep(tmp_path, {"base": [0.0], "method": [1.0]})]).text
    assert "method is not distinguishable from base: they share 1 seed, and more seeds are needed" in text


def test_untrained_arms_are_paired_over_problems(tmp_path):
    scores = {"big": [1.0] * 15 + [0.0] * 5, "small": [1.0] * 7 + [0.0] * 13}
    runs = [
        make_run(tmp_path / arm, sum(values) / 20, config={"arm": arm}, summary=make_eval_summary(values))
        for arm, values in scores.items()
    ]
    report = write_report(runs, tmp_path / "out")
    assert "small is worse than big: -0.400, paired over 20 problems" in report.text
    assert float(read_table(report)["small"]["p_holm"]) == pytest.approx(2 / 2**8)


@pytest.mark.parametrize(("validation", "chosen", "score"), [([0.2, 0.6, 0.4], "lr=2", 0.5), ([None] * 3, "lr=1", 0.7)])
def test_grid_point_is_never_chosen_by_test_score(tmp_path, validation, chosen, score):
    jobs = [
        add_job(tmp_path, "method", seed, test, {"lr": lr}, summary={"validation_score": valid})
        for lr, test, valid in zip([1, 2, 3], [0.7, 0.5, 0.9], validation, strict=True)
        for seed in range(2)
    ]
    report = write_report([make_sweep(tmp_path, {"base": BASE}, jobs)])
    row = read_table(report)["method"]
    assert (row["grid_point"], float(row["mean"]), row["seeds"]) == (chosen, score, "2")
    assert ("no validation score" in report.text) == (validation[0] is None)


def test_report_lists_failed_and_unfinished_jobs(tmp_path):
    jobs = [
        add_job(tmp_path, "method", 0, None, status="failed", error="out of\nmemory"),
        add_job(tmp_path, "method", 1, None, status="running") | {"error": "killed"},
        add_job(tmp_path, "method", 2, 0.99, status="running"),  # continued, so its summary is stale
        {"arm": "method", "seed": 3, "grid": {}, "directory": "later", "error": None},
    ]
    report = write_report([make_sweep(tmp_path, {"base": BASE}, jobs)])
    assert read_table(report)["method"]["mean"] == ""
    for expected in ("seed=0 failed: out of memory", "seed=1 failed: killed", "2 of 7 runs", "0 of 4"):
        assert expected in report.text
        assert expected in report.path.read_text()


def test_report_of_running_job_ignores_partial_lines(tmp_path):
    metrics = [{"step": 0, "eval/score": 0.2}, {"step": 1, "eval/score": float("nan")}]
    run = make_run(tmp_path / "run", None, status="running", metrics=metrics, samples=[make_transcript("so far")])
    for name in ("metrics.jsonl", "samples.jsonl"):
        with (run / name).open("a") as file:
            file.write('{"step": 2, "sco')
    report = write_report([run])
    assert "it has reached step 1" in report.text
    assert "NaN or infinite, and the plots omit them: eval/score" in report.text
    assert "so far" in report.path.read_text()


def test_report_of_eval_run_uses_interval_over_problems(tmp_path):
    run = make_run(tmp_path / "run", 0.5, summary=make_eval_summary([1.0, 0.0]), samples=[make_transcript("an answer")])
    report = write_report([run])
    assert re.search(r"demo +1 +0\.500 +\[0\.400, 0\.600\]", report.text)
    assert "over test problems" in report.text
    assert "an answer" in report.path.read_text()


def test_sweep_can_be_compared_by_custom_metric(tmp_path):
    jobs = [add_job(tmp_path, "a", seed, 0.5, summary={"pass@4": 0.8 + seed / 10}) for seed in range(2)]
    report = write_report([make_sweep(tmp_path, {"lacking": [0.5]}, jobs, metric="pass@4")])
    assert float(read_table(report)["a"]["mean"]) == pytest.approx(0.85)
    assert "no number for pass@4 in 1 finished run" in report.text


def test_single_runs_form_arms_by_differing_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = []
    for lr, scores in ((0.1, BASE), (0.2, METHOD)):
        for seed, score in enumerate(scores):
            directory = tmp_path / f"{lr}-{seed}"
            config = {"train": {"lr": lr, "seed": seed, "data_seed": 0, "cache": f"{directory}/cache"}}
            runs.append(make_run(directory, score, seed, config=config))
    report = write_report([*runs, runs[0]])
    assert report.path.resolve() == tmp_path / "outputs/comparison/report.html"
    assert "train.lr=0.2 is better than train.lr=0.1" in report.text
    assert "Note" not in report.text


def test_repeats_with_different_source_are_flagged_and_separate(tmp_path):
    runs = [make_run(tmp_path / f"{code}{seed}", 0.5, seed, source=code * 16) for code in "ab" for seed in (0, 1)]
    report = write_report(runs, tmp_path / "out")
    assert list(read_table(report)) == ["demo (code aaaaaaaa)", "demo (code bbbbbbbb)"]
    assert "Mixed code versions: aaaaaaaa (2 runs), bbbbbbbb (2 runs)" in report.text


def test_sweeps_pool_new_seeds_but_not_repeats_or_other_configs(tmp_path):
    first = make_sweep(tmp_path / "first", {"base": BASE, "method": METHOD, "other": [0.1]})
    second = tmp_path / "second"
    jobs = [
        add_job(second, "base", 3, 0.4),
        add_job(second, "other", 1, 0.2, config={"train": {"lr": 0.5}}),
    ]
    make_sweep(second, {"method": METHOD}, jobs)
    rows = read_table(write_report([first, second, first / "job-0"], tmp_path / "out"))
    assert {arm: int(row["seeds"]) for arm, row in rows.items()} == {
        "base": 4,
        "method (first)": 3,
        "method (second)": 3,
        "other train.lr=0.1": 1,
        "other train.lr=0.5": 1,
    }


def test_different_test_problems_are_flagged(tmp_path):
    runs = [make_run(tmp_path / str(size), summary=make_eval_summary([1.0] * size)) for size in (3, 4)]
    assert "were not tested on the same problems" in write_report(runs, tmp_path / "out").text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("job-0/run.json", {"format": 2}, "format 2.*Upgrade"),
        ("sweep.json", {"format": 2}, "format 2.*Upgrade"),
        ("sweep.json", {"jobs": []}, "lists no jobs"),
        ("sweep.json", {"baseline": "typo", "jobs": [{"arm": "a", "directory": "job-0"}]}, "baseline typo"),
        ("job-0/summary.json", [], "summary.json must contain a mapping"),
        ("job-0/config.yaml", {"panels": {"A": {"B": "loss"}}}, r"panels\.A\.B must be a list"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, name, content, message):
    make_sweep(tmp_path, {"a": [0.5]})
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(TenfoldError, match=message):
        write_report([tmp_path])


def test_invalid_directory_error_names_cause(tmp_path):
    with pytest.raises(TenfoldError, match="neither a run"):
        write_report([tmp_path])
    with pytest.raises(TenfoldError, match="missing is not a directory"):
        write_report([tmp_path / "missing"])
    run = make_run(tmp_path / "run")
    with pytest.raises(TenfoldError, match="Could not write the report"):
        write_report([run], run / "run.json")


def test_accuracy_intervals_are_clipped_to_range(tmp_path):
    row = read_table(write_report([make_sweep(tmp_path, {"base": [0.1, 0.5], "method": [0.9, 0.4]})]))["method"]
    assert [float(row[key]) for key in ("mean_low", "mean_high", "difference_low", "difference_high")] == [0, 1, -1, 1]


def test_interval_of_a_signed_score_is_not_clipped(tmp_path):
    row = read_table(write_report([make_sweep(tmp_path, {"base": [-0.5, 0.5]})]))["base"]
    assert float(row["mean_high"]) == pytest.approx(stats.ttest_1samp([-0.5, 0.5], 0).confidence_interval().high)
