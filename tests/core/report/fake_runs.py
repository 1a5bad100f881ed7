"""Synthetic run and sweep directories in the on-disk format, for the report's tests."""

import json
from pathlib import Path

import yaml

PANELS = {"Progress": {"Held-out score": ["eval/score"]}}


def make_transcript(response="right", split="test", step=2, score=1.0, **turn):
    shown = [{"role": "user", "content": "Which way?"}]
    turn = {"shown": shown, "response": response, "stop": "end", "reward": score, "advantage": None} | turn
    return {"step": step, "split": split, "problem": "p0", "score": score, "reward": score, "turns": [turn]}


def write_jsonl(path: Path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_run(directory: Path, score=0.5, seed=0, *, config=(), summary=(), metrics=(), samples=(), **record):
    """Write a run directory, by default of a finished training run."""
    directory.mkdir(parents=True)
    common = {"experiment": "demo", "seed": seed}
    record = {"format": 1, "status": "finished", "error": None, "source": "a" * 16} | common | record
    (directory / "run.json").write_text(json.dumps(record))
    defaults = common | {"arm": None, "run_dir": str(directory), "panels": PANELS, "train": {"lr": 0.1}}
    (directory / "config.yaml").write_text(yaml.safe_dump(defaults | dict(config), sort_keys=False))
    if score is not None:
        result = {"score": score, "score_interval": [score - 0.1, score + 0.1], "score_before": 0.25}
        result |= {"n": 1000, "steps": 2, "cost": {"seconds": 30.0, "tokens": 12000, "judge_calls": 7}}
        (directory / "summary.json").write_text(json.dumps(result | dict(summary)))
    for name, rows in (("metrics.jsonl", metrics), ("samples.jsonl", samples)):
        if rows:
            write_jsonl(directory / name, rows)
    return directory


def make_sweep(directory: Path, arms: dict[str, list[float]], extra_jobs=(), **fields):
    """Write a sweep directory. `arms` has each arm's scores by seed."""
    jobs = [add_job(directory, arm, seed, score) for arm, scores in arms.items() for seed, score in enumerate(scores)]
    sweep = {"format": 1, "name": "study", "metric": "score", "baseline": None, "jobs": [*jobs, *extra_jobs]}
    (directory / "sweep.json").write_text(json.dumps(sweep | fields))
    return directory


def add_job(sweep: Path, arm, seed, score, grid=None, **run):
    name = f"job-{len(list(sweep.glob('job-*')))}"
    make_run(sweep / name, score, seed, **({"config": {"arm": arm}} | run))
    return {"arm": arm, "seed": seed, "grid": grid or {}, "directory": name, "error": None}


def make_eval_summary(scores: list[float]) -> dict:
    """Return the summary fields of a run that only evaluates."""
    by_problem = {f"p{index}": score for index, score in enumerate(scores)}
    return {"score_before": None, "steps": 0, "n": len(scores), "scores": by_problem}
