"""Loads a model from its files. No rank holds a sharded model in full, and no pickle is read."""

from collections.abc import Container
from pkgutil import resolve_name
from typing import Any

import torch
from peft import LoraConfig
from transformers import GenerationConfig
from transformers.utils import logging

from tenfold.modeling import fsdp, lora, quantization
from tenfold.modeling.decoder_layer import extend_decoder_layers
from tenfold.modeling.device import configure_device, explain_out_of_memory, get_compute_dtype, get_default_device
from tenfold.modeling.language_model import NEW_HEAD, LanguageModel
from tenfold.modeling.rms_norm import replace_rms_norms
from tenfold.modeling.self_check import enable_packing
from tenfold.modeling.sharded_loading import ShardedWeightReader
from tenfold.modeling.stored_adapter import StoredAdapter
from tenfold.modeling.vision import get_encoder_modules
from tenfold.types.model import ModelConfig, ModelFiles
from tenfold.types.training import TrainConfig
from tenfold.utils.errors import TenfoldError, require, summarize_error

explain_loading_out_of_memory = explain_out_of_memory(
    "loading the model", "Choose a smaller model.name, or raise runner.workers."
)


@explain_loading_out_of_memory
def load_frozen_model(config: ModelConfig) -> LanguageModel:
    """Load a model for inference only."""
    model = load_model(config, None, seed=0)
    enable_packing(model)
    return model


def load_model(config: ModelConfig, training: TrainConfig | None, seed: int) -> LanguageModel:
    """Trained parameters are fp32 (the optimizer casts them), and frozen ones have the compute dtype."""
    logging.disable_progress_bar()
    if training:
        training.check_model(config)
        training.check_worker_count(fsdp.get_world_size())
    if config.quantization:
        quantization.require_quantizable(config)
    files, device = config.get_files(), get_default_device()
    dtype = get_compute_dtype(config.precision, device)
    is_full_finetuning = training is not None and not training.lora_rank
    model_class: type[LanguageModel] = resolve_name(config.model_class)
    weight_dtype = torch.float32 if is_full_finetuning else dtype
    hf_model, reader = _create_hf_model(config, files, model_class, weight_dtype, device)
    hf_model.requires_grad_(is_full_finetuning)
    encoder = get_encoder_modules(hf_model)
    for module in encoder:
        for parameter in module.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(dtype)
    stored_adapter = StoredAdapter(files.adapter) if files.adapter else None
    _add_adapter(hf_model, training, stored_adapter, dtype)
    replace_rms_norms(hf_model)
    extend_decoder_layers(hf_model, gradient_checkpointing=bool(training and training.gradient_checkpointing))
    model = model_class(config, hf_model, device, dtype)
    model.add_head(is_trained=training is not None)
    if reader:
        offload = bool(training and training.offload_parameters)
        _shard_and_read(model, reader, encoder, stored_adapter.replacements if stored_adapter else (), offload)
    else:
        model.to(device)
        if fsdp.is_sharded():  # FSDP cannot shard packed weights, so every rank keeps them
            fsdp.shard_model(model, encoder + quantization.find_quantized_layers(hf_model), offload=False)
    if stored_adapter:
        stored_adapter.load_weights(hf_model)
    else:
        for name, parameter in hf_model.named_parameters():
            if "lora_" in name:
                fsdp.assign_full_tensor(parameter, lora.create_initial_weight(name, parameter.shape, seed))
    model.initialize_head()
    configure_device(device)
    return model


def _create_hf_model(
    config: ModelConfig, files: ModelFiles, model_class: type[LanguageModel], dtype: torch.dtype, device: torch.device
) -> tuple[Any, ShardedWeightReader | None]:
    """Return a loaded model, or an empty one and the reader that fills it once it is sharded."""
    reader = None
    with files.translate_errors(f"it cannot be loaded as {model_class.description}"):
        loader, hf_config, options = model_class.get_loader(files)
        if config.quantization:
            options |= quantization.create_loading_options(_create_empty_model(loader, hf_config, dtype), dtype, device)
        if fsdp.is_sharded() and not config.quantization:
            hf_model = _create_empty_model(loader, hf_config, dtype)
            reader = ShardedWeightReader(hf_model, files, options.get("key_mapping"))
        else:
            hf_model, report = loader.from_pretrained(
                files.base,
                config=hf_config,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
            _require_none_missing(sorted(report["missing_keys"]), files)
            quantization.disable_inference_layout(hf_model)
    hf_model.generation_config = GenerationConfig()  # the checkpoint's sampling defaults must have no effect
    return hf_model, reader


def _create_empty_model(loader: Any, hf_config: Any, dtype: torch.dtype) -> Any:
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        hf_model = loader.from_config(hf_config, dtype=dtype, trust_remote_code=False)
    hf_model.tie_weights()
    return hf_model


def _add_adapter(hf_model: Any, training: TrainConfig | None, stored: StoredAdapter | None, dtype: torch.dtype) -> None:
    if training and training.lora_target_modules:
        lora.require_target_modules(hf_model, training.lora_target_modules)
    if stored:
        rank = stored.config.r
        require(
            training is None or training.lora_rank == rank,
            f"model.name is a LoRA adapter of rank {rank}. To train it further, set train.lora_rank={rank}.",
        )
        stored.attach(hf_model)
        unadapted = lora.list_unadapted_names(hf_model, (training and training.lora_target_modules) or [])
        require(
            not unadapted,
            f"train.lora_target_modules: the adapter in model.name has no weights for {', '.join(unadapted)}. "
            "A stored adapter keeps its layers, so set train.lora_target_modules=null.",
        )
    elif training and training.lora_rank:
        targets = lora.select_target_modules(hf_model, training.lora_target_modules)
        settings = {"r": training.lora_rank, "lora_alpha": training.lora_alpha, "task_type": "CAUSAL_LM"}
        try:
            lora.add_adapter(hf_model, LoraConfig(target_modules=targets, **settings))
        except ValueError as error:
            raise TenfoldError(f"train.lora_target_modules: {summarize_error(error)}") from error
    for name, parameter in hf_model.named_parameters():
        if "lora_" in name or (stored and stored.is_saved_module(name)):
            parameter.data = parameter.data.to(torch.float32 if training else dtype)
            parameter.requires_grad_(training is not None)


def _require_none_missing(missing: list[str], files: ModelFiles) -> None:
    require(not missing, f"model.name: the files of {files.name} lack {len(missing)} weights: {missing[:3]}.")


def _shard_and_read(
    model: LanguageModel,
    reader: ShardedWeightReader,
    encoder: list[torch.nn.Module],
    replaced_names: Container[str],
    offload: bool,
) -> None:
    hf_model = model.hf_model
    buffers = dict(
        hf_model.named_buffers(remove_duplicate=False)
    )  # computed by the constructor; the files hold only some of them
    fsdp.shard_model(model, encoder, offload)
    model.to_empty(device="cpu" if offload else model.device)
    for module in encoder:
        module.to(model.device)
    for name, buffer in buffers.items():
        module_name, _, buffer_name = name.rpartition(".")
        setattr(hf_model.get_submodule(module_name), buffer_name, buffer.to(model.device))
    parameters = {
        base_name: parameter
        for name, parameter in hf_model.named_parameters()
        if "lora_" not in name and not name.startswith(NEW_HEAD)
        if (base_name := name.replace(".base_layer", "")) not in replaced_names
    }
    missing = reader.read_weights(parameters | dict(hf_model.named_buffers()))
    _require_none_missing([name for name in missing if name in parameters], reader.files)
