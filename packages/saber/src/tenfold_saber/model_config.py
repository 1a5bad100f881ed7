"""Config and files of masked models. LLaDA and Dream map onto stock architectures, so they need no remote code."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from tenfold.types.model import ModelConfig, ModelFiles
from tenfold.utils.errors import require

LLADA_CONFIG_KEYS = {
    "hidden_size": "d_model",
    "intermediate_size": "mlp_hidden_size",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "vocab_size": "embedding_size",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
    "rms_norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "eos_token_id": "eos_token_id",
}
LLADA_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
LLADA_WEIGHTS = {
    r"^model\.transformer\.wte": "model.embed_tokens",
    r"^model\.transformer\.ln_f": "model.norm",
    r"^model\.transformer\.ff_out": "lm_head",
    **{
        rf"^model\.transformer\.blocks\.(\d+)\.{old}": rf"model.layers.\1.{new}"
        for old, new in LLADA_LAYER_NAMES.items()
    },
}
LLADA_UNSUPPORTED_OPTIONS = (
    "include_bias",
    "include_qkv_bias",
    "scale_logits",
    "attention_layer_norm",
    "input_emb_norm",
    "alibi",
)
LLADA_END_OF_TURN = "<|eot_id|>"


class MaskedModelFiles(ModelFiles):
    """Reads a LLaDA checkpoint as Llama, and a Dream checkpoint as Qwen2."""

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The unmodified contents of `config.json`."""
        return json.loads((self.base / "config.json").read_bytes())

    @property
    def model_type(self) -> str:
        return str(self.raw_config.get("model_type")).lower()

    def load_config(self) -> Any:
        from transformers import LlamaConfig, Qwen2Config

        raw_config = self.raw_config
        if self.model_type == "llada":
            has_llama_block = raw_config.get("block_type") == "llama" and not any(
                map(raw_config.get, LLADA_UNSUPPORTED_OPTIONS)
            )
            require(
                has_llama_block and set(LLADA_CONFIG_KEYS.values()) <= raw_config.keys(),
                f"{self.name} is not a LLaDA model with Llama-style blocks.",
            )
            return LlamaConfig(**{new: raw_config[old] for new, old in LLADA_CONFIG_KEYS.items()})
        if self.model_type == "dream":
            return Qwen2Config(
                **{key: value for key, value in raw_config.items() if key not in ("model_type", "auto_map")}
            )
        return super().load_config()

    def load_tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

        tokenizer_class = {"llada": PreTrainedTokenizerFast, "dream": Qwen2Tokenizer}.get(self.model_type)
        return tokenizer_class.from_pretrained(self.base) if tokenizer_class else super().load_tokenizer()

    def read_end_ids(self) -> set[int]:
        tokenizer = self.load_tokenizer()
        end_ids = {tokenizer.get_added_vocab().get(name) for name in (LLADA_END_OF_TURN, "<|im_end|>")}
        return super().read_end_ids() | ((end_ids | {tokenizer.sep_token_id}) - {None})


@dataclass
class MaskedModelConfig(ModelConfig):
    """A masked diffusion model, or any masked LM."""

    model_class: ClassVar[str] = "tenfold_saber.denoiser.MaskedLanguageModel"

    mask_id: int | None = None  # the mask token; by default that of the model's config, or else of the tokenizer
    shifted: bool | None = None  # whether logits are shifted by one position; by default only for Dream

    def create_files(self, name: str, weights: bool, adapter: Path | None) -> MaskedModelFiles:
        return MaskedModelFiles(name, weights, adapter)

    def resolve_mask_id(self) -> int:
        """Return `mask_id`, or else the mask token of the model's config or tokenizer."""
        files: Any = self.get_files(weights=False)
        candidates = (self.mask_id, files.raw_config.get("mask_token_id"), files.load_tokenizer().mask_token_id)
        require(
            set(candidates) != {None},
            f"model.name: {self.name} has no mask token. If it is a masked model, set model.mask_id.",
        )
        return next(token for token in candidates if token is not None)
