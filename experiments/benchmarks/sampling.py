"""Times a warm evaluation beside vLLM on groups, and beside transformers' `generate` on unrelated prompts."""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import MODEL, create_prompt, print_table, run_baseline, run_tenfold

from tenfold.sampling.chat import ChatRenderer
from tenfold.types.model import ModelConfig
from tenfold.utils.files import format_jsonl, read_jsonl

NEW_TOKENS = 64


def compare_sampling(
    model: str, lengths: list[int], samples: int, python: str, library: str, repeats: int
) -> dict[str, Any]:
    renderer, rng = ChatRenderer(ModelConfig(model)), random.Random(0)
    prompts = [create_prompt(renderer, length, rng) for length in lengths]
    with tempfile.TemporaryDirectory() as directory:
        (data := Path(directory, "prompts.jsonl")).write_text(
            format_jsonl({"prompt": messages, "answer": "1"} for messages in prompts)
        )
        # A run of small steps evaluates after each, and so is warm, as the other side is.
        overrides = (
            f"experiment=grpo model.name={model} task=qa task.path={data} task.eval_path={data} train.lora_rank=0"
        )
        overrides += (
            f" train.steps={repeats} train.prompts=1 train.group_size=2 eval.samples={samples} eval.temperature=1"
        )
        overrides += f" eval.problems={len(prompts)} eval.every=1"
        tenfold_result = run_tenfold(
            Path(directory, "ours"), f"{overrides} sampling.min_tokens={NEW_TOKENS} sampling.max_tokens={NEW_TOKENS}"
        )
        (ids := Path(directory, "ids.jsonl")).write_text(
            format_jsonl({"ids": renderer.encode_prompt(messages)} for messages in prompts)
        )
        workload = {
            "library": library,
            "model": str(ModelConfig(model).get_files().base),
            "data": str(ids),
            "samples": samples,
        }
        baseline_result = run_baseline(
            python,
            "other_samplers.py",
            Path(directory, "theirs"),
            workload | {"new_tokens": NEW_TOKENS, "repeats": repeats},
        )
        best = min(baseline_result.rows, key=lambda row: row["seconds"])
        episodes = [
            row
            for row in read_jsonl(tenfold_result.directory / "samples.jsonl")
            if row["step"] == 1 and row["split"] == "test"
        ]
        if (tokens := sum(row["turns"][0]["tokens"] for row in episodes)) != best["tokens"]:
            sys.exit(f"The two sides did not do the same work: {tokens} tokens, and {best}")
        seconds = tenfold_result.get_warm_median("time/eval")
    row = {"prompts": f"{len(lengths)} x {samples}, of {min(lengths)} to {max(lengths)} tokens", "Tenfold s": seconds}
    return row | {"against": best["setting"], "its s": best["seconds"], "speed-up": best["seconds"] / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", help="the Python of an environment with vLLM; without it that row is left out")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    rng = random.Random(0)
    mixed = [round(32 * 16 ** rng.random()) for _ in range(64)]
    table = [compare_sampling(options.model, mixed, 1, sys.executable, "transformers", repeats=1)]
    if options.vllm_python:
        table.append(compare_sampling(options.model, [256] * 4, 8, options.vllm_python, "vllm", repeats=5))
    print_table(table)


if __name__ == "__main__":
    main()
