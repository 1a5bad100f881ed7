"""Times Tenfold alone at sizes that it was not tuned to, to show how time and memory grow."""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measuring import BENCHMARK_DIRECTORY, MODEL, RunResult, create_prompt, print_table, run_command, run_tenfold

from tenfold.sampling.chat import ChatRenderer
from tenfold.types.model import ModelConfig
from tenfold.utils.files import format_jsonl, write_json

Rows = Iterator[tuple[str, float, RunResult]]
STEP = "train.steps=2 eval.every=0"
# Model size, prompts, group size and prompt tokens.
STEPS = [
    ("135M", 1, 8, 200),
    ("135M", 1, 8, 2000),
    ("135M", 16, 2, 200),
    ("135M", 1, 32, 200),
    ("360M", 1, 8, 200),
    ("1.7B", 1, 8, 200),
]


def measure_steps(directory: Path) -> Rows:
    renderer, rng, data = ChatRenderer(ModelConfig(MODEL)), random.Random(0), directory / "prompts.jsonl"
    for index, (size, prompts, group_size, tokens) in enumerate(STEPS):
        data.write_text(format_jsonl({"prompt": create_prompt(renderer, tokens, rng)} for _ in range(prompts)))
        overrides = (
            f"experiment=grpo {STEP} model.name={MODEL.replace('135M', size)} task.path={data} task.test_share=0"
        )
        overrides += f" reward.path={BENCHMARK_DIRECTORY / 'spread_reward.py'}"
        overrides += f" train.prompts={prompts} train.group_size={group_size}"
        result = run_tenfold(
            directory / str(index), f"{overrides} sampling.min_tokens=64 sampling.max_tokens=64", measure_memory=True
        )
        yield (
            f"a LoRA step of {size}: {prompts} x {group_size} samples, {tokens} / 64 tokens",
            result.get_warm_median("time/step"),
            result,
        )


def measure_turns(directory: Path) -> Rows:
    for limit in (3, 30):
        overrides = f"experiment=oprl {STEP} train.prompts=2 train.group_size=8 task.turns={limit}"
        result = run_tenfold(directory / str(limit), overrides, measure_memory=True)
        name = (
            f"an OPRL step: 16 episodes of up to {limit} turns ({result.get_warm_median('train/turns'):.1f} on average)"
        )
        yield name, result.get_warm_median("time/step"), result


def measure_files(directory: Path) -> Rows:
    for count in (10_000, 100_000):
        (directory / "q.csv").write_text(
            "question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(count))
        )
        (directory / "r.jsonl").write_text(
            format_jsonl({"response": f"The answer is {n + n % 2}."} for n in range(count))
        )
        overrides = f"experiment=score task=qa task.path={directory}/q.csv responses={directory}/r.jsonl"
        result = run_tenfold(directory / str(count), overrides, measure_memory=True)
        yield f"the whole of `score` on {count:,} rows", result.seconds, result


def measure_commands(directory: Path) -> Rows:
    command = [sys.executable, "-m", "tenfold"]
    yield "`--help`", (result := run_command([*command, "--help"], directory)).seconds, result
    first = run_tenfold(
        directory / "run", "experiment=oprl scale=smoke train.steps=1 eval.every=0", measure_memory=True
    )
    yield "a whole run of one small step, with its checkpoint and report", first.seconds, first
    row = first.rows[0]
    for count in (5, 50):
        jobs = [{"arm": f"arm {n % 5}", "seed": n // 5, "directory": str(n)} for n in range(count)]
        for job in jobs:
            copy = directory / str(count) / str(job["directory"])
            shutil.copytree(first.directory, copy, ignore=shutil.ignore_patterns("checkpoints", "final", "wandb"))
            (copy / "metrics.jsonl").write_text(format_jsonl(row | {"step": step} for step in range(200)))
            (copy / "samples.jsonl").write_text((copy / "samples.jsonl").read_text() * 200)
        write_json(copy.parent / "sweep.json", {"jobs": jobs})
        result = run_command([*command, "report", str(copy.parent)], directory)
        yield f"a report of {count} runs of 200 steps", result.seconds, result


def main() -> None:
    parts = {
        part.__name__.removeprefix("measure_"): part
        for part in (measure_steps, measure_turns, measure_files, measure_commands)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    table: list[dict[str, Any]] = []
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as directory:
            for name, seconds, result in parts[part](Path(directory)):
                table.append({"work": name, "seconds": seconds, "peak GB": result.gigabytes or None})
                print(json.dumps(table[-1]), file=sys.stderr, flush=True)
    print_table(table)


if __name__ == "__main__":
    main()
