"""Tenfold's side of the GPU benchmark for one workload. It writes its figures to `DIRECTORY/tenfold.json`."""

import argparse
import gc
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from gpu_workloads import GROUP_SIZE, LENGTH_KINDS, PROMPT_COUNT, WORKLOADS, Workload, create_prompts

from tenfold.inference.factory import create_engine
from tenfold.launch.compose import compose_config
from tenfold.launch.job import Job
from tenfold.rl.loss import Loss, PolicySample
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig
from tenfold.types.prefix_tree import PrefixTree
from tenfold.types.sampling import Request, SamplingParams
from tenfold.types.training import TrainConfig
from tenfold.utils.files import read_jsonl

HAS_GPU = torch.cuda.is_available()
LONG_SEQUENCE_COUNT = 2
GRPO_STEPS = 3  # the first is a warm-up


def measure_seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def print_profile(name: str, function: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds = measure_seconds(function)
    kernels = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    total = sum(event.self_device_time_total for event in kernels)
    print(f"Profile of {name}: {seconds:.3f} s, of which {total / 1e6:.3f} s in kernels", file=sys.stderr)
    for event in kernels[:22]:
        fraction, mean = event.self_device_time_total / total, event.self_device_time_total / event.count
        print(f"{fraction:6.1%} {event.count:6} x {mean:7.1f} us  {event.key[:90]}", file=sys.stderr)


def measure_decode(worker: TrainWorker, engine: Any, workload: Workload, profiles: bool) -> dict[str, float]:
    """A step's time includes the scheduler and all other host work, but not the prefill."""
    params = SamplingParams(min_tokens=workload.tokens, max_tokens=workload.tokens, end_ids=(0,))
    prompts = [prompt for prompt in create_prompts(workload, "fixed") for _ in range(GROUP_SIZE)]

    def finish_requests() -> None:
        while engine.has_unfinished_requests():
            engine.step()

    def run_batch(measure: Callable[[Callable[[], object]], Any]) -> Any:
        engine.wake_up()
        for seed, prompt in enumerate(prompts):
            engine.add_request(seed, Request(prompt, params, seed))
        while engine.scheduler.waiting:
            engine.step()
        result = measure(finish_requests)
        engine.sleep()
        return result

    seconds = min(run_batch(measure_seconds) for _ in range(2))
    if profiles:
        run_batch(lambda function: print_profile("decode", function))
    model = worker.model
    embeddings = model.hf_model.get_input_embeddings().weight
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter is not embeddings)
    weight_bytes += embeddings.nbytes * (embeddings is model.head.projection.weight)
    cached_tokens = PROMPT_COUNT * workload.tokens + len(prompts) * workload.tokens / 2  # a prompt is read once
    step_bytes = weight_bytes + cached_tokens * engine.runner.cache.bytes_per_block
    return {"decode_seconds": seconds / (workload.tokens - 1), "decode_bytes": step_bytes}


def measure_training(worker: TrainWorker, workload: Workload, profiles: bool) -> dict[str, float]:
    """Model FLOPs count each distinct token once, no recomputation, and no weight gradient of a frozen matrix."""
    rng, model = np.random.default_rng(0), worker.model
    prompts = [prompt for prompt in create_prompts(workload, "fixed") for _ in range(GROUP_SIZE)]
    response_length = workload.tokens
    if workload.long_sequence_tokens:
        prompts, response_length = [[index] for index in range(LONG_SEQUENCE_COUNT)], workload.long_sequence_tokens
    responses = rng.integers(1, model.head.vocab_size, (len(prompts), response_length)).tolist()
    samples = [
        PolicySample(prompt, response, SamplingParams(), rng.normal(), 1 / (len(prompts) * response_length))
        for prompt, response in zip(prompts, responses, strict=True)
    ]

    def run_step() -> None:
        worker.train_step(samples, Loss())

    seconds = min(measure_seconds(run_step) for _ in range(2))
    if profiles:
        print_profile("training", run_step)
    tree, config = PrefixTree([sample.input_ids for sample in samples]), model.text_config
    layer_weights = sum(p.numel() for name, p in model.named_parameters() if ".layers." in name and "lora_" not in name)
    multiplications = layer_weights * len(tree.tokens) + model.head.projection.weight.numel() * np.size(responses)
    attention_width = config.num_attention_heads * sum(spec.key_dim for spec in model.layer_specs)
    flops = (4 if workload.lora_rank else 6) * multiplications + 12 * attention_width * int((tree.positions + 1).sum())
    return {"train_seconds": seconds, "train_tokens": len(tree.tokens), "train_flops": int(flops)}


def measure_components(workload: Workload, directory: Path, profiles: bool) -> dict[str, Any]:
    started = time.perf_counter()
    worker = TrainWorker(ModelConfig(str(directory / "fixed")), TrainConfig(lr=1e-6, lora_rank=workload.lora_rank))
    engine = create_engine(worker.model)
    figures: dict[str, Any] = {"startup_seconds": time.perf_counter() - started}
    figures["fallback_messages"] = worker.fallback_messages + engine.fallback_messages
    print(figures, file=sys.stderr)
    return figures | measure_decode(worker, engine, workload, profiles) | measure_training(worker, workload, profiles)


def measure_grpo_step(workload: Workload, directory: Path, kind: str) -> dict[str, float]:
    """Runs `experiment=grpo` as the command does."""
    run_directory, reward = directory / f"run-{kind}", Path(__file__).with_name("spread_reward.py")
    overrides = f"""experiment=grpo runner=local logger=none run_dir={run_directory} model.name={directory / kind}
        task.path={directory / kind}.jsonl task.test_share=0 eval.every=0 reward.path={reward} train.lr=1e-6
        train.steps={GRPO_STEPS} train.prompts={PROMPT_COUNT} train.group_size={GROUP_SIZE} train.save_every=0
        train.lora_rank={workload.lora_rank} sampling.max_tokens={workload.tokens}
        sampling.min_tokens={workload.tokens * (kind == "fixed")}"""
    job = Job(compose_config(overrides.split()))
    job.execute(job.choose_directory(), quiet=True)
    rows = list(read_jsonl(run_directory / "metrics.jsonl"))[1:]
    keys = ("time/step", "time/rollout", "time/update", "train/response_tokens", "train/sampler_gap")
    return {key: median(row[key] for row in rows) for key in keys}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    figures = measure_components(workload, options.directory, options.profile)
    for kind in LENGTH_KINDS:
        print(figures, file=sys.stderr)
        gc.collect()
        figures[kind] = measure_grpo_step(workload, options.directory, kind)
    figures["gpu_gigabytes"] = torch.cuda.max_memory_allocated() / 1e9 if HAS_GPU else 0
    print(figures, file=sys.stderr)
    (options.directory / "tenfold.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
