"""Resolves a model's files, and reads metadata from them without loading weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar, Self

from tenfold.utils.errors import TenfoldError, require, summarize_error

# Weights are read as safetensors only: a pickle or remote code could run anything.
WEIGHT_FILES = ["model*.safetensors", "adapter_model.safetensors"]
CONFIG_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


class Precision(StrEnum):
    """The dtype in which a model computes."""

    auto = "auto"  # bf16 where the hardware computes in it, else fp32
    bf16 = "bf16"
    fp32 = "fp32"


class Quantization(StrEnum):
    """The format of frozen base weights that are not stored in the compute dtype."""

    nf4 = "nf4"  # bitsandbytes' 4-bit NormalFloat, with double quantization


@dataclass
class ModelConfig:
    """The `model` section of a config."""

    model_class: ClassVar[str] = "tenfold.modeling.language_model.LanguageModel"  # the class that runs the weights

    name: str  # a hub id, or a directory with a model or a LoRA adapter
    precision: Precision = Precision.auto  # compute dtype
    context: int | None = None  # maximum prompt plus completion tokens; by default the model's limit
    share_prefixes: bool = True  # compute common prefixes once; false uses padded batches
    template: dict[str, Any] = field(default_factory=dict)  # chat template variables, such as enable_thinking
    quantization: Quantization | None = None  # of the text decoder's linear layers; training then needs LoRA

    def __post_init__(self) -> None:
        require(self.context is None or self.context > 1, "model.context must be at least 2.")
        path = Path(self.name).expanduser()
        if path.is_dir():
            self.name = str(path.resolve())
            require(_has_config(path), f"model.name: the directory {path} has no config.json.")
        else:
            looks_like_path = self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1
            require(not looks_like_path, f"model.name: there is no directory {self.name}.")

    @classmethod
    def from_model_config(cls, model: ModelConfig, **settings: Any) -> Self:
        """Copy the `ModelConfig` fields of `model`, and add this subclass's `settings`."""
        return cls(**{item.name: getattr(model, item.name) for item in fields(ModelConfig)}, **settings)

    def get_files(self, weights: bool = True) -> ModelFiles:
        """Download any missing files, with or without `weights`. A cached model needs no network access."""
        directory = _resolve_directory(self.name, weights)
        adapter = _read_json(directory / "adapter_config.json")
        if adapter and not (directory / "config.json").exists():
            return self.create_files(adapter["base_model_name_or_path"], weights, directory)
        return self.create_files(self.name, weights, None)

    def create_files(self, name: str, weights: bool, adapter: Path | None) -> ModelFiles:
        """Return the files of the base model `name`. Subclasses override this to read other layouts."""
        return ModelFiles(name, weights, adapter)


@dataclass
class LinearHeadConfig(ModelConfig):
    """A language model's backbone with a new linear head, such as a critic or a classifier."""

    model_class: ClassVar[str] = "tenfold.modeling.linear_head.LinearHeadModel"

    # One entry per output: the token whose LM head row initializes it, or None for zeros. The last output has a bias.
    rows: tuple[int | None, ...] = (None,)
    keeps_states: bool = False  # whether `LinearScores` includes the last hidden states


class ModelFiles:
    """The local directories of a base model and of its optional LoRA adapter."""

    def __init__(self, name: str, weights: bool, adapter: Path | None) -> None:
        self.name = name  # of the base model
        self.base = _resolve_directory(name, weights)
        self.adapter = adapter

    def load_config(self) -> Any:
        """Return the base model's transformers config."""
        from transformers import AutoConfig

        with self.translate_errors("its config cannot be read"):
            return AutoConfig.from_pretrained(self.base, trust_remote_code=False)

    def load_tokenizer(self) -> Any:
        """Return the adapter's tokenizer if it has one, or else the base model's."""
        from transformers import AutoTokenizer

        has_adapter_tokenizer = self.adapter and (self.adapter / "tokenizer_config.json").exists()
        with self.translate_errors("its tokenizer cannot be read"):
            return AutoTokenizer.from_pretrained(
                self.adapter if has_adapter_tokenizer else self.base, trust_remote_code=False
            )

    @contextmanager
    def translate_errors(self, context: str) -> Iterator[None]:
        """Convert the libraries' errors about these files to a `TenfoldError` that includes `context`."""
        from safetensors import SafetensorError

        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            reason = summarize_error(error)
            if "trust_remote_code" in str(error):
                reason = "it requires remote code, which is never run"
            raise TenfoldError(f"model.name: {self.name}: {context}: {reason}") from error

    def read_end_ids(self) -> set[int]:
        """Return the EOS token ids of the model config and the generation config."""
        ids = set()
        for name in ("config.json", "generation_config.json"):
            declared = _read_json(self.base / name).get("eos_token_id")
            ids |= set(declared if isinstance(declared, list) else [declared])
        return {token for token in ids if token is not None}

    def locate_tensors(self) -> dict[str, Path]:
        """Return the file of each stored tensor. Like transformers, this prefers model.safetensors to an index."""
        from safetensors import safe_open

        if not (path := self.base / "model.safetensors").exists():
            weight_map = _read_json(self.base / "model.safetensors.index.json")["weight_map"]
            return {key: self.base / file_name for key, file_name in weight_map.items()}
        with self.translate_errors(f"{path.name} cannot be read"), safe_open(path, framework="numpy") as file:
            return dict.fromkeys(file.keys(), path)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise TenfoldError(f"model.name: {path} is not valid JSON: {error}") from error


def _has_config(directory: Path) -> bool:
    return (directory / "config.json").exists() or (directory / "adapter_config.json").exists()


def _has_weights(directory: Path) -> bool:
    shards = set(_read_json(directory / "model.safetensors.index.json").get("weight_map", {}).values())
    if shards:
        return all((directory / shard).exists() for shard in shards)
    return (directory / "model.safetensors").exists() or (directory / "adapter_model.safetensors").exists()


def _resolve_directory(name: str, weights: bool) -> Path:
    directory = Path(name) if Path(name).is_dir() else _download_snapshot(name, weights)
    require(
        not weights or _has_weights(directory),
        f"model.name: {name} has no complete weights in the safetensors format, the only one that is read.",
    )
    return directory


def _download_snapshot(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch_files(patterns: list[str], **options: Any) -> Path:
        return Path(str(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*", **options)))

    try:
        directory = fetch_files(CONFIG_FILES, local_files_only=True)
        # Weights are fetched last, so if they are cached, all other files are too.
        if _has_config(directory) and _has_weights(directory):
            return directory
    except OSError, ValueError:
        pass
    try:
        directory = fetch_files(CONFIG_FILES)
        return fetch_files(WEIGHT_FILES) if weights else directory
    except (OSError, ValueError) as error:
        raise TenfoldError(
            f"model.name: {name} is neither a directory nor a model that can be downloaded ({summarize_error(error)}). "
            "Check the name; a gated model needs `hf auth login`."
        ) from error
