"""The GPU memory and host memory that an experiment needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tenfold.experiments.base import Experiment
from tenfold.experiments.rl import RLExperiment
from tenfold.launch.capacity.budget import Allocation, Budget, Unit
from tenfold.launch.capacity.hardware import NodeHardware
from tenfold.launch.capacity.models import GRADIENT_BYTES, MASTER_BYTES, OPTIMIZER_BYTES, PlannedModel
from tenfold.sampling.torch import TorchSampler
from tenfold.sampling.vllm import EXCLUSIVE_MEMORY_FRACTION, SHARED_MEMORY_FRACTION, VllmSampler
from tenfold.types.model import ModelConfig, Precision

LOADING, SAMPLING, TRAINING = "loading", "sampling", "training"
NF4_BYTES = 0.5 + 1 / 64  # 4 bits, and an 8-bit scale for each block of 64
DRIVER_BYTES = 1.0 * 2**30  # the driver and Ray's processes
CPU_PROCESS_BYTES = 0.5 * 2**30  # Python, torch and transformers
GPU_PROCESS_BYTES = 3 * 2**30  # the same with CUDA's libraries; not measured
CUDA_CONTEXT_BYTES = 3 * 2**30  # with NCCL's buffers; not measured
# The defaults of `trainer.micro_batches`, `modeling.lm_head` and `inference.engine`, which import torch.
CPU_MICRO_TOKENS = 1024
CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS = 2**26, 2**29
CPU_MAX_SEQUENCES = 128
CPU_CACHE_FRACTION = 0.2
PROMPT_TOKENS = 256  # assumed if model.context is not set
# With one of these vLLM options, a GPU holds less than the weights in the compute dtype.
VLLM_WEIGHT_OPTIONS = {"quantization", "cpu_offload_gb", "pipeline_parallel_size", "hf_overrides"}


class MemoryPlanner:
    """Itemizes the memory of `experiment`, whose `models` run on `nodes`."""

    def __init__(self, experiment: Experiment, models: Sequence[PlannedModel], nodes: Sequence[NodeHardware]) -> None:
        self.experiment, self.models = experiment, models
        runner = experiment.runner
        self.worker_count: int = runner.workers
        self.uses_gpus = any(node.gpu_count for node in nodes) if runner.gpus is None else bool(runner.gpus)
        self.nodes = [node for node in nodes if node.gpu_count or not self.uses_gpus] or list(nodes)
        self.replicas = experiment.plan_replicas()
        # Only a trainer creates the process group, over which frozen models are then sharded too.
        self.shard_count = self.worker_count if any(model.train_config for model in models) else 1
        self.vllm_models = [model for model in models if isinstance(model.sampler, VllmSampler)]

    def plan_budgets(self) -> list[Budget]:
        """Return a budget for each kind of GPU process, and one for the host memory."""
        return [*(self._plan_gpu_budgets() if self.uses_gpus else ()), self._plan_host_budget()]

    def estimate_worker_bytes(self) -> float:
        """Return the expected host memory of one CPU worker, with its part of the driver's."""
        allocations = [Allocation("process", CPU_PROCESS_BYTES), *self._list_worker_allocations()]
        return Budget("", Unit.GiB, None, allocations).expected_bytes + DRIVER_BYTES / self.worker_count

    def _plan_gpu_budgets(self) -> Iterator[Budget]:
        context = Allocation("CUDA context and NCCL", CUDA_CONTEXT_BYTES)
        capacity = self._find_gpu_capacity(self.worker_count)
        allocations = [item for item in self._list_worker_allocations() if not item.is_offloaded]
        for model in self.vllm_models:
            if self.replicas[model.role].is_colocated:
                allocations.append(self._plan_colocated_replica(model, capacity))
        if allocations:
            remedies = ("raise runner.workers",) if any(model.train_config for model in self.models) else ()
            yield Budget("GPU memory of each worker", Unit.GiB, capacity, [*allocations, context], remedies)
        for model in self.vllm_models:
            spec, fraction = self.replicas[model.role], self._get_vllm_fraction(model)
            capacity = self._find_gpu_capacity(spec.count * spec.device_count)
            yield Budget(
                f"vLLM's {fraction:.0%} of each GPU ({model.role})",
                Unit.GiB,
                capacity and fraction * capacity,
                self._list_vllm_allocations(model),
                (f"raise {_get_sampler_key(model, 'memory_share')}",),
            )

    def _find_gpu_capacity(self, gpu_count: int) -> int | None:
        """Return the smallest memory among the `gpu_count` largest GPUs, or None if any GPU's is unknown."""
        sizes = [node.gpu_memory_bytes or 0 for node in self.nodes for _ in range(node.gpu_count)]
        return sorted(sizes, reverse=True)[:gpu_count][-1] if sizes and all(sizes) else None

    def _plan_host_budget(self) -> Budget:
        process_count = self.worker_count + sum(spec.count * spec.device_count for spec in self.replicas.values())
        process_bytes = GPU_PROCESS_BYTES if self.uses_gpus else CPU_PROCESS_BYTES
        allocations = [
            _scale(item, self.worker_count)
            for item in self._list_worker_allocations()
            if item.is_offloaded or not self.uses_gpus
        ]
        loaded = [model for model in self.models if self._is_on_workers(model) and not model.quantized_parameter_count]
        if self.uses_gpus and self.shard_count == 1 and loaded:
            largest = max(
                model.size.decoder_parameter_count * (4 if model.is_fully_trained else self._get_value_bytes(model))
                for model in loaded
            )
            allocations.append(
                Allocation("weights before they move to the GPU", largest * self.worker_count, phase=LOADING)
            )
        for model in self.vllm_models:
            spec = self.replicas[model.role]
            replica = [_scale(item, spec.count * spec.device_count) for item in self._list_vllm_allocations(model)]
            if not self.uses_gpus:
                allocations += [replace(item, name=f"{model.role} in vLLM: {item.name}") for item in replica]
            elif self._shares_devices(model) and not model.is_fully_trained:  # those are discarded, and sent again
                allocations.append(Allocation(f"{model.role}: weights of sleeping vLLM", replica[0].expected_bytes))
        allocations.append(Allocation("driver, Ray and libraries", DRIVER_BYTES + process_count * process_bytes))
        nodes = sorted(self.nodes, key=lambda node: -(node.memory_bytes + node.swap_bytes))[:process_count]
        title = "Host memory" if len(nodes) == 1 else f"Host memory of {len(nodes)} nodes together"
        swap_bytes = sum(node.swap_bytes for node in nodes)
        capacity = sum(node.memory_bytes for node in nodes) + swap_bytes
        return Budget(title + ", with swap" * bool(swap_bytes), Unit.GiB, capacity, allocations)

    def _is_on_workers(self, model: PlannedModel) -> bool:
        return model.train_config is not None or not isinstance(model.sampler, VllmSampler)

    def _list_worker_allocations(self) -> Iterator[Allocation]:
        """Yield what one worker holds on its device."""
        own_count = sum(not model.is_agent for model in self.models)
        for model in filter(self._is_on_workers, self.models):
            # Only the RL loop is known to hold all of its models at once.
            is_loaded_alone = own_count > 1 and not model.is_agent and not isinstance(self.experiment, RLExperiment)
            for item in (*self._list_state_allocations(model), *self._list_sampling_allocations(model)):
                if item.expected_bytes:
                    phase = model.role if is_loaded_alone else item.phase
                    yield replace(item, name=f"{model.role}: {item.name}", phase=phase)
        if trained := [model for model in self.models if model.train_config]:
            activations = max(map(self._plan_activations, trained), key=lambda item: item.expected_bytes)
            yield activations if isinstance(self.experiment, RLExperiment) else replace(activations, phase="")

    def _list_state_allocations(self, model: PlannedModel) -> Iterator[Allocation]:
        value_bytes, trained_count = self._get_value_bytes(model), model.trained_parameter_count / self.shard_count
        remedies = self._list_remedies(model)

        def allocate(name: str, byte_count: float, is_offloaded: bool = model.offloads_parameters) -> Allocation:
            return Allocation(name, byte_count, byte_count, "", remedies, is_offloaded)

        # FSDP casts sharded master weights layer by layer. One worker keeps a copy in the compute dtype.
        has_cast_copy = self.shard_count == 1 and value_bytes < MASTER_BYTES
        frozen_bytes = self._get_unquantized_bytes(model) / self.shard_count
        yield allocate("weights", frozen_bytes + has_cast_copy * trained_count * value_bytes)
        yield allocate("4-bit weights", model.quantized_parameter_count * NF4_BYTES)  # never sharded
        yield Allocation("encoders and other frozen modules", model.size.auxiliary_parameter_count * value_bytes)
        yield allocate("master weights", trained_count * MASTER_BYTES)
        yield allocate("optimizer state", trained_count * OPTIMIZER_BYTES, model.offloads_optimizer)
        # Models take their optimizer steps in turn, and each step frees the gradients.
        if model is max(self.models, key=lambda other: other.trained_parameter_count):
            gradients = replace(allocate("gradients", trained_count * GRADIENT_BYTES), phase=TRAINING)
            takes_steps = self.experiment.steps > 0 or not isinstance(self.experiment, RLExperiment)
            yield gradients if takes_steps else replace(gradients, minimum_bytes=0)

    def _list_remedies(self, model: PlannedModel) -> tuple[str, ...]:
        can_offload = self.uses_gpus and model.is_fully_trained and not model.offloads_optimizer
        has_frozen_base = model.train_config and not model.is_fully_trained and not model.quantized_parameter_count
        return (
            *["use LoRA (train.lora_rank=16)"] * model.is_fully_trained,
            *["set train.offload_optimizer=true"] * can_offload,
            *["set model.quantization=nf4"] * bool(has_frozen_base),
            f"choose a smaller {model.name_key}",
        )

    def _list_sampling_allocations(self, model: PlannedModel) -> Iterator[Allocation]:
        sampler = model.sampler
        if not isinstance(sampler, TorchSampler) or model.config.model_class != ModelConfig.model_class:
            return
        unquantized_count = model.size.decoder_parameter_count - model.quantized_parameter_count
        weight_bytes = unquantized_count * self._get_value_bytes(model)
        if self.shard_count > 1:
            engine = f"{model.role}.engine=vllm" if model.is_agent else "sampler=vllm"
            remedy = f"use {engine} with {_get_sampler_key(model, 'tensor_parallel')}"
            yield Allocation(
                "unsharded weights", weight_bytes, self._will_sample(model) * weight_bytes, SAMPLING, (remedy,)
            )
        token_count = self._estimate_sequence_length(model)
        sequence_bytes = token_count * model.size.kv_values_per_token * self._get_value_bytes(model)
        if sampler.cache_gb:
            yield Allocation("KV cache", sampler.cache_gb * 2**30, phase=SAMPLING)
        elif self.uses_gpus:
            yield Allocation(f"KV cache, {token_count} tokens (grows into free memory)", sequence_bytes, phase=SAMPLING)
        if not self.uses_gpus:
            limit = CPU_CACHE_FRACTION * max(node.memory_bytes for node in self.nodes)
            yield Allocation("packed weights for decoding", min(limit, weight_bytes), phase=SAMPLING)
            if not sampler.cache_gb:
                sequence_count = min(sampler.max_rows or CPU_MAX_SEQUENCES, self._estimate_sequence_count())
                name = f"KV cache, {sequence_count} x {token_count} tokens"
                yield Allocation(name, min(limit, sequence_count * sequence_bytes), phase=SAMPLING)

    def _will_sample(self, model: PlannedModel) -> bool:
        """Return whether the model's sampler wakes up in every step."""
        if model.is_agent:
            agents = self.experiment.agents.agents_by_key.values()
            return any(agent.model and agent.sampler is model.sampler and agent.is_active for agent in agents)
        return not isinstance(self.experiment, RLExperiment) or self.experiment.rollout.uses_sampler

    def _plan_activations(self, model: PlannedModel) -> Allocation:
        """On a GPU, the default micro-batch shrinks with the free memory, down to one sequence."""
        assert model.train_config
        budget = model.train_config.micro_tokens or (0 if self.uses_gpus else CPU_MICRO_TOKENS)
        token_count = max(budget, self._estimate_sequence_length(model))
        value_count = model.size.count_activation_values(not model.train_config.gradient_checkpointing) * token_count
        chunk_logits = GPU_CHUNK_LOGITS if self.uses_gpus else CPU_CHUNK_LOGITS
        logit_count = min(chunk_logits, token_count * model.size.config.get("vocab_size", 0))
        unfused_factor = 1 if self.uses_gpus else 2
        byte_count = (unfused_factor * value_count + 2 * logit_count) * self._get_value_bytes(model)
        return Allocation(f"activations, {token_count} tokens", byte_count, phase=TRAINING)

    def _list_vllm_allocations(self, model: PlannedModel) -> list[Allocation]:
        """Return what a replica needs on each of its devices, starting with the weights."""
        sampler: Any = model.sampler
        value_bytes, size = self._get_value_bytes(model), model.size
        is_quantized = "quantization_config" in size.config
        weight_bytes = size.stored_bytes if is_quantized else size.decoder_parameter_count * value_bytes
        weight_bytes /= sampler.tensor_parallel
        minimum_bytes = weight_bytes * VLLM_WEIGHT_OPTIONS.isdisjoint(sampler.options)
        remedies = (f"raise {_get_sampler_key(model, 'tensor_parallel')}", f"choose a smaller {model.name_key}")
        token_count = model.config.context or size.config.get("max_position_embeddings", 0)
        cache_bytes = token_count * size.kv_values_per_token * value_bytes / sampler.tensor_parallel
        return [
            Allocation("weights", weight_bytes, minimum_bytes, "", remedies),
            Allocation(f"KV cache, {token_count} tokens (grows into the rest)", cache_bytes),
        ]

    def _plan_colocated_replica(self, model: PlannedModel, gpu_bytes: int | None) -> Allocation:
        weights, cache = self._list_vllm_allocations(model)
        fraction = self._get_vllm_fraction(model)
        expected_bytes = max(fraction * (gpu_bytes or 0), weights.expected_bytes + cache.expected_bytes)
        name = f"{model.role}: vLLM" + (f"'s {fraction:.0%}" if gpu_bytes else ", weights and one sequence")
        remedies = (*weights.remedies, f"set {_get_sampler_key(model, 'colocate')}=false")
        return Allocation(name, expected_bytes, self._will_sample(model) * weights.minimum_bytes, SAMPLING, remedies)

    def _shares_devices(self, model: PlannedModel) -> bool:
        return self.replicas[model.role].is_colocated and (model.is_agent or model.train_config is not None)

    def _get_vllm_fraction(self, model: PlannedModel) -> float:
        sampler: Any = model.sampler
        default = SHARED_MEMORY_FRACTION if self._shares_devices(model) else EXCLUSIVE_MEMORY_FRACTION
        return sampler.memory_share or default

    def _get_value_bytes(self, model: PlannedModel) -> int:
        """Return the size of the compute dtype. For `auto`, bf16 is assumed on every GPU."""
        if model.config.precision != Precision.auto:
            return 2 if model.config.precision == Precision.bf16 else 4
        return 2 if self.uses_gpus or any(node.has_cpu_bf16 for node in self.nodes) else 4

    def _get_unquantized_bytes(self, model: PlannedModel) -> float:
        """Return the bytes of the frozen weights that `model.quantization` leaves as they are."""
        if "quantization_config" in model.size.config:
            return model.size.stored_bytes
        return (model.frozen_parameter_count - model.quantized_parameter_count) * self._get_value_bytes(model)

    def _estimate_sequence_length(self, model: PlannedModel) -> int:
        settings = self.experiment.agents.agents_by_key.get(model.role) or getattr(self.experiment, "sampling", None)
        return model.config.context or PROMPT_TOKENS + getattr(settings, "max_tokens", 0)

    def _estimate_sequence_count(self) -> int:
        """Return the sequences that one worker decodes together."""
        if not isinstance(self.experiment, RLExperiment):
            return CPU_MAX_SEQUENCES
        return max(1, self.experiment.train.prompts * self.experiment.train.group_size // self.worker_count)


def _scale(item: Allocation, count: int) -> Allocation:
    return replace(item, expected_bytes=count * item.expected_bytes, minimum_bytes=count * item.minimum_bytes)


def _get_sampler_key(model: PlannedModel, name: str) -> str:
    return f"{model.role}.options.{name}" if model.is_agent else f"sampler.{name}"
