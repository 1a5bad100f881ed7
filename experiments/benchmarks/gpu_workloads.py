"""The workloads of the GPU benchmark, and models with random weights in their real shapes. Nothing is downloaded."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

PROMPT_COUNT, GROUP_SIZE = 16, 8
LENGTH_KINDS = ("fixed", "mixed")
FIRST_PROMPT_TOKEN = 4096  # lower ids may be end tokens


@dataclass(frozen=True)
class Workload:
    architecture: str
    sizes: dict[str, Any]
    lora_rank: int
    tokens: int  # of a prompt, and of a completion
    long_sequence_tokens: int = 0  # if set, training is timed on such sequences instead of the sampled groups


def _get_sizes(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, tied: bool) -> dict:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


WORKLOADS = {
    "Qwen3-0.6B": Workload("qwen3", _get_sizes(28, 1024, 3072, 16, 8, 151936, True) | {"head_dim": 128}, 0, 256, 16384),
    "Qwen2.5-7B": Workload("qwen2", _get_sizes(28, 3584, 18944, 28, 4, 152064, False), 16, 512),
    "tiny": Workload("qwen3", _get_sizes(2, 64, 128, 4, 2, 8192, True) | {"head_dim": 16}, 4, 16),  # for a dry run
}


def create_prompts(workload: Workload, kind: str) -> list[list[int]]:
    """Mixed prompts have from a quarter of `workload.tokens` to all of them."""
    rng, vocabulary = random.Random(0), range(FIRST_PROMPT_TOKEN, workload.sizes["vocab_size"])
    shortest = workload.tokens if kind == "fixed" else workload.tokens // 4
    return [rng.choices(vocabulary, k=rng.randint(shortest, workload.tokens)) for _ in range(PROMPT_COUNT)]


def write_workload(workload: Workload, directory: Path) -> None:
    """Write the model `directory/KIND` and the prompts `directory/KIND.jsonl`, for each kind of lengths."""
    vocab_size, fixed, mixed = workload.sizes["vocab_size"], directory / "fixed", directory / "mixed"
    words = Tokenizer(models.WordLevel({f"t{token}": token for token in range(vocab_size)}, "t1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    special_tokens = {"eos_token": "t0", "pad_token": "t0", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special_tokens).save_pretrained(fixed)
    config = transformers.AutoConfig.for_model(
        workload.architecture, max_position_embeddings=32768, eos_token_id=0, pad_token_id=0, **workload.sizes
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(fixed)
    mixed.mkdir()
    for path in fixed.iterdir():
        if path.name != "generation_config.json":
            (mixed / path.name).symlink_to(path)
    # Random weights sample almost uniformly, so lengths are geometric, with a mean of half the limit before the cut.
    end_ids = list(range(2 * vocab_size // workload.tokens))
    (mixed / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids, "pad_token_id": 0}))
    for kind in LENGTH_KINDS:
        texts = (" ".join(f"t{token}" for token in prompt) for prompt in create_prompts(workload, kind))
        rows = (json.dumps({"prompt": [{"role": "user", "content": text}]}) + "\n" for text in texts)
        (directory / f"{kind}.jsonl").write_text("".join(rows))
