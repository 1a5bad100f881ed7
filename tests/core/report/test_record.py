import pytest

from core.report.fake_runs import add_job, make_run, make_sweep
from tenfold.report.record import write_record
from tenfold.utils.errors import TenfoldError


def test_record_contains_command_commit_hardware_and_diagnostics(tmp_path):
    sweep, provenance = tmp_path / "sweep", {"commit": "abc123", "hardware": "1 x CPU"}
    rows = [{"step": step, "eval/score": score} for step, score in enumerate([0.1, 0.2, 0.9])]
    jobs = [
        add_job(sweep, arm, seed, score, summary=provenance, metrics=rows)
        for arm, scores in {"base": [0.2, 0.3, 0.25], "new|one": [0.7, 0.81, 0.77]}.items()
        for seed, score in enumerate(scores)
    ]
    page = write_record(make_sweep(sweep, {}, jobs, command="tenfold study demo"), tmp_path / "results")
    text = page.read_text()
    assert all(
        expected in text for expected in ("tenfold study demo", "Commit: abc123", "1 x CPU", "0.700, 0.810, 0.770")
    )
    assert r"new\|one is better than base: +0.510" in text and "0.100 to 0.900 (0.400)" in text
    assert str(tmp_path) not in text and "<svg" in page.with_suffix(".svg").read_text()


def test_multirun_record_does_not_overwrite_study_record(tmp_path):
    study = make_sweep(tmp_path / "demo-1", {"base": [0.5]}, [], command="tenfold study demo")
    multirun = make_sweep(tmp_path / "demo-2", {"base": [0.7]}, [], command="tenfold -m experiment=demo seed=0")
    study_page, multirun_page = (write_record(sweep, tmp_path / "results") for sweep in (study, multirun))
    assert "tenfold study demo" in study_page.read_text() and "(demo-2.svg)" in multirun_page.read_text()


def test_record_rejects_unfinished_study_and_single_run(tmp_path):
    running = add_job(tmp_path / "sweep", "base", 1, None, status="running")
    with pytest.raises(TenfoldError, match=r"1 runs .* have not finished"):
        write_record(
            make_sweep(tmp_path / "sweep", {"base": [0.5]}, [running], command="tenfold"), tmp_path / "results"
        )
    with pytest.raises(TenfoldError, match="single run"):
        write_record(make_run(tmp_path / "run"), tmp_path / "results")
    assert not (tmp_path / "results").exists()
