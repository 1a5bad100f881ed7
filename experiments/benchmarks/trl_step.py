"""TRL's side of the benchmark. It runs in TRL's own environment, and writes a row for each step."""

import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from spread_reward import compute_reward
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start_time = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        peak_bytes = 0
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak_bytes = torch.cuda.max_memory_allocated()
        self.rows.append({"time/step": time.perf_counter() - self.start_time, "gpu_gigabytes": peak_bytes / 1e9})

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "completions/mean_length" in logs:
            self.rows[-1]["train/response_tokens"] = logs["completions/mean_length"]
            self.rows[-1]["train/tied_groups"] = logs["frac_reward_zero_std"]


def main(workload: dict[str, Any]) -> None:
    gpu, flags = torch.cuda.is_available(), torch.cpu.get_capabilities()
    bf16 = gpu or bool(flags.get("avx512_bf16") or flags.get("amx_bf16"))  # emulated bf16 is slower than fp32
    directory = Path(workload["directory"])
    config = GRPOConfig(
        output_dir=str(directory),
        use_cpu=not gpu,
        bf16=bf16,
        # The weights have the dtype of Tenfold's, unless the workload sets one.
        model_init_kwargs={
            "dtype": workload.get("dtype") or ("bfloat16" if bf16 and workload["lora_rank"] else "float32")
        },
        gradient_checkpointing=False,
        per_device_train_batch_size=workload["micro_batch"],
        gradient_accumulation_steps=workload["prompts"] * workload["group_size"] // workload["micro_batch"],
        num_generations=workload["group_size"],
        max_completion_length=workload["max_tokens"],
        generation_kwargs={"min_new_tokens": workload["min_tokens"]},
        beta=0.0,
        learning_rate=workload["lr"],
        max_steps=workload["steps"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **workload.get("options", {}),
    )
    data = Dataset.from_list([json.loads(line) for line in Path(workload["data"]).read_text().splitlines()])
    timer = Timer()
    adapter = (
        LoraConfig(r=workload["lora_rank"], lora_alpha=32, target_modules="all-linear")
        if workload["lora_rank"]
        else None
    )
    GRPOTrainer(workload["model"], compute_reward, config, data, callbacks=[timer], peft_config=adapter).train()
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in timer.rows))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        main(json.loads(argument))
        gc.collect()
