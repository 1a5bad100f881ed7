"""The baselines of the sampling benchmark. It writes one row per setting."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from tenfold.modeling.device import get_compute_dtype, get_default_device
from tenfold.types.model import Precision
from tenfold.utils.files import format_jsonl, read_jsonl
from tenfold.utils.machine import count_usable_cpus

Prompts = list[list[int]]
Variants = Iterator[tuple[str, Callable[[Prompts], int]]]  # each samples, and returns the number of new tokens
DTYPE = get_compute_dtype(Precision.auto, get_default_device())


def create_transformers_samplers(model: str, samples: int, new_tokens: int) -> Variants:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(get_default_device())
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}

    def sample_tokens(size: int, prompts: Prompts) -> int:
        rows, total = sorted(prompts * samples, key=len), 0
        for start in range(0, len(rows), size):
            batch = tokenizer.pad({"input_ids": rows[start : start + size]}, return_tensors="pt").to(network.device)
            total += network.generate(**batch, **options)[:, batch["input_ids"].shape[1] :].numel()
        return total

    sample_tokens(8, [[5] * 256] * 8)
    for size in (16, 32):
        yield f"generate, in sorted batches of {size}", partial(sample_tokens, size)


def create_vllm_samplers(model: str, samples: int, new_tokens: int) -> Variants:
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    # By default, the CPU build reserves one core.
    os.environ.update(
        VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS=str(count_usable_cpus())
    )
    from vllm import LLM, SamplingParams

    engine = LLM(model, dtype=DTYPE, max_model_len=1024, enforce_eager=not torch.cuda.is_available())
    parameters = SamplingParams(n=samples, min_tokens=new_tokens, max_tokens=new_tokens, logprobs=0)

    def sample_tokens(prompts: Prompts) -> int:
        engine.reset_prefix_cache()  # a training step brings new prompts and new weights
        results = engine.generate(
            [{"prompt_token_ids": prompt_ids} for prompt_ids in prompts], parameters, use_tqdm=False
        )
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    sample_tokens([[token] * 256 for token in range(5, 9)])
    yield "vLLM", sample_tokens


def main(workload: dict[str, Any]) -> None:
    prompts, rows = [row["ids"] for row in read_jsonl(Path(workload["data"]))], []
    library = {"transformers": create_transformers_samplers, "vllm": create_vllm_samplers}[workload["library"]]
    for setting, sample_tokens in library(workload["model"], workload["samples"], workload["new_tokens"]):
        times = []
        for _ in range(workload["repeats"]):
            start_time, tokens = time.perf_counter(), sample_tokens(prompts)
            times.append(time.perf_counter() - start_time)
        rows.append({"setting": setting, "tokens": tokens, "seconds": median(times)})
    Path(workload["directory"], "metrics.jsonl").write_text(format_jsonl(rows))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
