"""Times decoding, training and a whole GRPO step on one GPU, beside its hardware limits and TRL."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from gpu_workloads import GROUP_SIZE, LENGTH_KINDS, PROMPT_COUNT, WORKLOADS, Workload, write_workload
from measuring import BENCHMARK_DIRECTORY, print_table
from torch.utils.benchmark import Timer

from tenfold.modeling.device import describe_device, get_default_device
from tenfold.utils.files import read_jsonl

# Arguments of TRL's GRPOConfig. All use bf16 weights, which is faster than Tenfold's fp32 master weights.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "generate": {},
    "liger": {"use_liger_kernel": True},
    "static-cache": {"cache_implementation": "static"},
    "continuous-batching": {"use_transformers_continuous_batching": True},
}
TRL_MICRO_BATCH_TOKENS = {"Qwen3-0.6B": 16384, "Qwen2.5-7B": 4096, "tiny": 1024}


def measure_hardware() -> tuple[float, float]:
    """Return the bytes per second of a copy, and the FLOP/s of a matrix product."""
    device = get_default_device()
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (512, torch.float32)
    matrix, source = torch.randn(size, size, dtype=dtype, device=device), torch.randn(8, size, size, device=device)
    tensors = {"matrix": matrix, "source": source, "target": torch.empty_like(source)}
    copy, product = (
        Timer(code, globals=tensors).timeit(10).mean for code in ("target.copy_(source)", "matrix @ matrix")
    )
    return 2 * source.nbytes / copy, 2 * size**3 / product


def measure_trl(python: str, name: str, directory: Path, setting: str) -> dict[str, dict[str, Any]]:
    """Return the last step for each kind of lengths, or nothing if the setting fails. The first step is a warm-up."""
    workload, arguments = WORKLOADS[name], []
    for kind in LENGTH_KINDS:
        is_warm = kind != LENGTH_KINDS[0] and setting in ("generate", "liger")  # the others compile for each model
        work = {
            "directory": str(directory / f"trl-{setting}-{kind}"),
            "model": str(directory / kind),
            "data": str(directory / f"{kind}.jsonl"),
            "dtype": "bfloat16" if torch.cuda.is_available() else None,
            "options": TRL_SETTINGS[setting],
            "micro_batch": TRL_MICRO_BATCH_TOKENS[name] // (2 * workload.tokens),
            "steps": 1 if is_warm else 2,
            "prompts": PROMPT_COUNT,
            "group_size": GROUP_SIZE,
            "lr": 1e-6,
            "lora_rank": workload.lora_rank,
            "min_tokens": workload.tokens * (kind == "fixed"),
            "max_tokens": workload.tokens,
        }
        arguments.append(json.dumps(work))
    result = subprocess.run([python, BENCHMARK_DIRECTORY / "trl_step.py", *arguments], capture_output=True, text=True)
    if result.returncode:
        print(f"TRL failed on {name} with {setting}:\n{result.stderr[-1500:]}", file=sys.stderr)
        return {}
    steps = {kind: [*read_jsonl(directory / f"trl-{setting}-{kind}/metrics.jsonl")][-1] for kind in LENGTH_KINDS}
    print(f"TRL on {name} with {setting}: {steps}", file=sys.stderr)
    return {kind: step | {"setting": setting} for kind, step in steps.items()}


def create_rows(name: str, figures: dict, trl_results: list[dict], bandwidth: float, flops: float) -> list[dict]:
    workload: Workload = WORKLOADS[name]
    shape = f"{PROMPT_COUNT} x {GROUP_SIZE}, {workload.tokens} / {workload.tokens}"
    trained = f"{name} with LoRA" if workload.lora_rank else name
    decode_limit, achieved_flops = (
        figures["decode_bytes"] / bandwidth,
        figures["train_flops"] / figures["train_seconds"],
    )
    train_shape = f"{workload.long_sequence_tokens:,}-token sequences" if workload.long_sequence_tokens else shape
    rows = [
        (
            f"Decode, {name}, {shape}",
            f"{figures['decode_seconds'] * 1e3:.2f} ms a step",
            f"{decode_limit * 1e3:.2f} ms",
            f"{figures['decode_seconds'] / decode_limit:.1f}x the limit",
        ),
        (
            f"Train, {trained}, {train_shape}",
            f"{figures['train_tokens'] / figures['train_seconds']:,.0f} tokens/s, {achieved_flops / 1e12:.0f} TFLOP/s",
            f"{flops / 1e12:.0f} TFLOP/s",
            f"{achieved_flops / flops:.0%} of the limit",
        ),
    ]
    for kind in LENGTH_KINDS:
        ours, peer, ratio = figures[kind], "", ""
        if steps := [result[kind] for result in trl_results if result]:
            best = min(steps, key=lambda step: step["time/step"])
            peer = f"TRL, {best['setting']}: {best['time/step']:.2f} s, {best['train/response_tokens']:.0f} tokens"
            peer += f", {best['gpu_gigabytes']:.0f} GB"
            ratio = f"{best['time/step'] / ours['time/step']:.1f}x as fast"
        result = f"{ours['time/step']:.2f} s, {ours['train/response_tokens']:.0f} tokens"
        rows.append((f"GRPO step, {trained}, {kind} lengths", result, peer, ratio))
    startup = f"{figures['startup_seconds']:.0f} s, {figures['gpu_gigabytes']:.0f} GB"
    rows.append((f"Start-up and peak memory, {trained}", startup, "", ""))
    return [dict(zip(("Work", "Tenfold", "Limit or peer", "Ratio"), row, strict=True)) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", help="the Python of an environment with TRL; without it only Tenfold runs")
    parser.add_argument("--trl-settings", nargs="+", choices=TRL_SETTINGS, default=["generate"], help="the best counts")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["Qwen3-0.6B", "Qwen2.5-7B"])
    parser.add_argument("--profile", action="store_true", help="also print the time of each kernel")
    options = parser.parse_args()
    if not torch.cuda.is_available() and options.workloads != ["tiny"]:
        sys.exit("torch finds no CUDA device. For a dry run on the CPU, pass --workloads tiny.")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    bandwidth, flops = measure_hardware()
    print(f"{describe_device(get_default_device())}, torch {torch.__version__}: {bandwidth / 1e12:.2f} TB/s\n")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            write_workload(WORKLOADS[name], directory)
            torch.cuda.empty_cache()
            command = [sys.executable, str(BENCHMARK_DIRECTORY / "gpu_tenfold.py"), name, str(directory)]
            if options.profile:
                command.append("--profile")
            subprocess.run(command, check=True)
            figures = json.loads((directory / "tenfold.json").read_bytes())
            settings = options.trl_settings if options.trl_python else []
            trl_results = [measure_trl(options.trl_python, name, directory, setting) for setting in settings]
        print_table(create_rows(name, figures, trl_results, bandwidth, flops))
        print(*figures["fallback_messages"], sep="\n")


if __name__ == "__main__":
    main()
