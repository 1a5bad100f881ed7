"""Times a whole GRPO step in Tenfold and in TRL, one after the other, on the same prompts."""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from datasets import load_dataset
from measuring import BENCHMARK_DIRECTORY, MODEL, RunResult, create_prompt, print_table, run_baseline, run_tenfold

from tenfold.sampling.chat import ChatRenderer
from tenfold.types.model import ModelConfig
from tenfold.utils.files import format_jsonl, read_jsonl

CASES = ["256/64", "64/128", "256/64/lora", "64/128/lora", "gsm8k/256"]


def create_prompts(kind: str, options: argparse.Namespace) -> list[list[dict[str, str]]]:
    if kind != "gsm8k":
        renderer, rng = ChatRenderer(ModelConfig(options.model)), random.Random(0)
        return [create_prompt(renderer, int(kind), rng) for _ in range(options.prompts)]
    rows = list(read_jsonl(options.gsm8k)) if options.gsm8k else load_dataset("openai/gsm8k", "main", split="train")
    return [[{"role": "user", "content": rows[index]["question"]}] for index in range(options.prompts)]


def extract_metrics(name: str, result: RunResult, min_tokens: int) -> dict[str, float]:
    if any(row["train/tied_groups"] or row["train/response_tokens"] < min_tokens for row in result.rows):
        sys.exit(f"{name} did not run the full workload: {result.rows}")
    return {
        f"{name} s": result.get_warm_median("time/step"),
        f"{name} GB": result.gigabytes,
        f"{name} tokens": result.get_warm_median("train/response_tokens"),
    }


def compare_case(case: str, options: argparse.Namespace, directory: Path) -> dict[str, Any]:
    kind, max_tokens, *lora = case.split("/")
    (data := directory / "prompts.jsonl").write_text(
        format_jsonl({"prompt": messages} for messages in create_prompts(kind, options))
    )
    train = {key: getattr(options, key) for key in ("steps", "prompts", "group_size")}
    train |= {"lr": 1e-6, "lora_rank": 16 * len(lora)}
    sampling = {"min_tokens": 0 if kind == "gsm8k" else int(max_tokens), "max_tokens": int(max_tokens)}
    overrides = f"experiment=grpo model.name={options.model} task.path={data} task.test_share=0 eval.every=0"
    overrides += f" reward.path={BENCHMARK_DIRECTORY / 'spread_reward.py'} {options.keys}"
    overrides += "".join(f" train.{key}={value}" for key, value in train.items())
    overrides += "".join(f" sampling.{key}={value}" for key, value in sampling.items())
    row: dict[str, Any] = extract_metrics(
        "Tenfold", run_tenfold(directory / "tenfold", overrides, measure_memory=True), sampling["min_tokens"]
    )
    if options.trl_python:
        workload = (
            {"model": options.model, "data": str(data), "micro_batch": options.trl_micro_batch} | train | sampling
        )
        row |= extract_metrics(
            "TRL",
            run_baseline(options.trl_python, "trl_step.py", directory / "trl", workload, measure_memory=True),
            sampling["min_tokens"],
        )
        row |= {"speed-up": row["TRL s"] / row["Tenfold s"], "memory": row["Tenfold GB"] / row["TRL GB"]}
    print(case, row, file=sys.stderr, flush=True)
    return {"prompt / new tokens": case} | row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", help="the Python of an environment with TRL; without it only Tenfold runs")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--cases", nargs="+", default=CASES, help="prompt tokens or gsm8k / new tokens [/ lora]")
    parser.add_argument("--gsm8k", type=Path, help="its training set as JSON Lines, in place of the hub's")
    parser.add_argument("--steps", type=int, default=2, help="on the same prompts; the first is a warm-up")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    parser.add_argument("--keys", default="", help="further config keys for Tenfold's side")
    options = parser.parse_args()
    ModelConfig(options.model).get_files()
    table = []
    for case in options.cases:
        with tempfile.TemporaryDirectory() as directory:
            table.append(compare_case(case, options, Path(directory)))
    print_table(table)


if __name__ == "__main__":
    main()
