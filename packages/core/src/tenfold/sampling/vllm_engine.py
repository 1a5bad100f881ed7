"""One replica of `sampler=vllm`: vLLM's engine, inside a runner process."""

import math
import os
import time
from collections.abc import Collection
from itertools import count
from typing import Any, get_args

# A replica never spans nodes, so it uses loopback only. vLLM reads some of these when it is imported.
for _name, _value in {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the runner allocates the cores
}.items():
    os.environ.setdefault(_name, _value)
# The engine stays in this process and so ends with it. Its tensor-parallel workers exit when their parent does.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import WeightTransferConfig
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from tenfold.modeling.device import describe_device, explain_out_of_memory, get_compute_dtype, get_default_device
from tenfold.modeling.stored_adapter import StoredAdapter
from tenfold.sampling.vllm_settings import EngineSettings
from tenfold.types.images import ImageProcessor, decode_image, supports_images
from tenfold.types.sampling import Completion, Request, SequenceState
from tenfold.types.weight_sync import Bucket, BufferHandle, GroupAddress
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.seeds import derive_seed

ADVANCE_SECONDS = 0.2  # the maximum delay of new requests and finished completions, plus one step
IN_MEMORY_ADAPTER_PATH = "/dev/null/adapter"  # vLLM requires a path, but reads it only for an id that is not loaded
MEMORY_ADVICE = (
    "Change sampler.memory_share, lower model.context or sampler.max_rows, or raise sampler.tensor_parallel."
)
WAKE_ADVICE = "Lower sampler.memory_share, or set sampler.colocate=false."
SYNC_ADVICE = "Lower sampler.memory_share."


class VllmSequence(SequenceState):
    """A request in vLLM. One with choices is resubmitted for each token, because its allowed tokens change."""

    submitted_length = 0  # of the prompt that vLLM was last given

    def create_sampling_params(self, streams_tokens: bool) -> Any:
        """Return vLLM's `SamplingParams` for the next submission."""
        params = self.params
        if params.choices:
            limits = {"max_tokens": 1, "allowed_token_ids": list(params.get_allowed_tokens(self.ids))}
        else:
            limits = {
                "max_tokens": params.max_tokens - len(self.ids),
                "min_tokens": max(0, min(params.min_tokens, params.max_tokens) - len(self.ids)),
                "stop_token_ids": list(params.end_ids),
            }
        return SamplingParams(
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k,
            min_p=0.0,
            repetition_penalty=1.0,
            presence_penalty=0.0,
            frequency_penalty=0.0,
            seed=derive_seed(self.request.seed, len(self.ids)),
            ignore_eos=True,  # stop_token_ids lists every end token
            logprobs=len(params.choices) if self.request.return_choice_probs else 0,  # 0: the sampled token only
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if streams_tokens else RequestOutputKind.FINAL_ONLY,
            **limits,
        )


class VllmEngine:
    """Adapts vLLM's `LLMEngine` to `StepEngine`, and loads new weights."""

    @explain_out_of_memory("starting vLLM", MEMORY_ADVICE)
    def __init__(self, settings: EngineSettings) -> None:
        if not settings.uses_network:  # NCCL selects its interface once per process, for the weight sync too
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        files = settings.model.get_files()
        self.device = get_default_device()
        self.dtype = str(get_compute_dtype(settings.model.precision, self.device)).removeprefix("torch.")
        self.enable_sleep = settings.enable_sleep and self.device.type == "cuda"
        adapter = StoredAdapter(files.adapter) if files.adapter else None
        require(
            not (adapter and adapter.changes_base_weights(files.base)),
            f"The adapter {files.adapter} replaces embeddings or other base weights, which vLLM would ignore. "
            "Use sampler=torch, or merge the adapter into its model.",
        )
        self.lora_rank = adapter.config.r if adapter else settings.lora_rank
        self.receives_full_weights = settings.receives_weights and not self.lora_rank
        default_arguments: dict[str, Any] = {"enable_prefix_caching": True, "enforce_eager": self.device.type == "cpu"}
        self.image_processor = ImageProcessor(files) if supports_images(files.load_config()) else None
        if self.image_processor:
            default_arguments |= {
                "mm_processor_kwargs": self.image_processor.options,
                "limit_mm_per_prompt": {"image": 8, "video": 0},
            }
        else:  # vLLM would build a multimodal checkpoint's processor, which needs the tokenizer that is skipped below
            default_arguments["language_model_only"] = True
        fixed_arguments = {
            "model": str(files.base),
            "dtype": self.dtype,
            "max_model_len": settings.context_length,
            "max_num_seqs": settings.max_sequences,
            "gpu_memory_utilization": settings.memory_fraction,
            "tensor_parallel_size": settings.tensor_parallel,
            "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else "uni",
            "worker_extension_cls": "tenfold.sampling.vllm_worker.WorkerExtension",
            "enable_sleep_mode": self.enable_sleep,
            "logprobs_mode": "processed_logprobs",  # after the temperature and the masks, as in the trainer
            "generation_config": "vllm",  # not the checkpoint's
            "skip_tokenizer_init": not self.image_processor,  # its image processor needs one
            "load_format": "safetensors",
            "trust_remote_code": False,
            "use_tqdm_on_load": False,
            "disable_log_stats": True,
        } | _get_lora_arguments(self.lora_rank)
        if self.receives_full_weights:
            # vLLM's weight transfer engine starts and finishes each update. `WorkerExtension` delivers the tensors.
            fixed_arguments["weight_transfer_config"] = WeightTransferConfig(backend="ipc")
        conflicts = sorted(fixed_arguments.keys() & settings.options.keys())
        require(
            not conflicts, f"sampler.options cannot set {', '.join(conflicts)}: the model and sampler configs set them."
        )
        try:
            arguments = EngineArgs(**default_arguments | settings.options | fixed_arguments)
        except TypeError as error:
            raise TenfoldError(f"sampler.options: {error}") from error
        try:
            self.engine = LLMEngine.from_engine_args(arguments)
        except ValueError as error:
            advice = MEMORY_ADVICE if "memory" in str(error) else "Check model.name and the sampler's keys."
            raise TenfoldError(f"vLLM could not start: {error}\n{advice}") from error
        self.streams_tokens = settings.streams_tokens
        self.sequences: dict[int, VllmSequence] = {}
        self.adapter: Any = None
        self.adapter_ids = count(1)
        if files.adapter:
            self._replace_adapter(str(files.adapter))
            self.engine.add_lora(self.adapter)

    def get_description(self) -> str:
        return f"{describe_device(self.device)}, {self.dtype}"

    @explain_out_of_memory("waking vLLM", WAKE_ADVICE)
    def wake_weights(self) -> bool:
        """Reallocate the weights' GPU memory. Return whether `sleep` discarded them, so that an update must follow."""
        if self.enable_sleep:
            self.engine.wake_up(["weights"])
        return self.enable_sleep and self.receives_full_weights

    @explain_out_of_memory("waking vLLM", WAKE_ADVICE)
    def wake_up(self) -> None:
        """After `wake_weights` and any weight update, reallocate the KV cache and resubmit the kept requests."""
        if self.enable_sleep:
            self.engine.wake_up(["kv_cache"])
        for request_id in self.sequences:
            self._finish_or_resubmit(request_id)

    def sleep(self, kept_ids: Collection[int] = ()) -> dict[int, int]:
        """Abort all requests and, if enabled, free GPU memory. `wake_up` resubmits `kept_ids`; return their lengths."""
        self.engine.abort_request([str(request_id) for request_id in self.sequences])
        self.sequences = {key: sequence for key, sequence in self.sequences.items() if key in kept_ids}
        if self.enable_sleep:
            # Level 1 copies the weights to host memory. Level 2 discards them, and the trainer sends them again.
            self.engine.sleep(level=2 if self.receives_full_weights else 1)
        return {request_id: len(sequence.ids) for request_id, sequence in self.sequences.items()}

    def open_weight_buffer(self, handles: list[BufferHandle]) -> None:
        """Connect to the trainer ranks that share this replica's devices."""
        self.engine.collective_rpc("open_weight_buffer", args=(handles,))

    def join_weight_group(self, address: GroupAddress, first_rank: int, local_address: str) -> None:
        """Connect to a trainer on other devices, with one rank for each tensor-parallel worker."""
        self.engine.collective_rpc("join_weight_group", args=(address, first_rank, local_address))

    def start_weight_update(self) -> None:
        """Prepare for `load_bucket`. The engine cannot sample until `finish_weight_update`."""
        if not self.lora_rank:
            self.engine.collective_rpc("start_weight_update")

    @explain_out_of_memory("loading weights into vLLM", SYNC_ADVICE)
    def load_bucket(self, bucket: Bucket) -> None:
        """Receive the next part of the adapter or of the full weights."""
        self.engine.collective_rpc("receive_adapter_bucket" if self.lora_rank else "load_weight_bucket", args=(bucket,))

    @explain_out_of_memory("loading weights into vLLM", SYNC_ADVICE)
    def finish_weight_update(self, adapter_config: str | None) -> None:
        """Activate the received weights, and clear what was cached with the old ones."""
        if self.lora_rank:
            self._replace_adapter(IN_MEMORY_ADAPTER_PATH)
            arguments = (self.adapter.lora_name, self.adapter.lora_int_id, adapter_config)
            self.engine.collective_rpc("load_received_adapter", args=arguments)
        else:
            self.engine.collective_rpc("finish_weight_update")
            self.engine.collective_rpc("repack_lm_head")
            self.engine.reset_encoder_cache()
        if not self.engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept cached prefixes of the old weights.")

    def _replace_adapter(self, path: str) -> None:
        """Unload the current adapter, and make later requests use a new one, which the caller loads."""
        if self.adapter:
            self.engine.remove_lora(self.adapter.lora_int_id)
        # vLLM identifies an adapter by its id, and its cached prefixes by its name.
        adapter_id = next(self.adapter_ids)
        self.adapter = LoRARequest(f"version-{adapter_id}", adapter_id, path)

    @explain_out_of_memory("sampling", MEMORY_ADVICE)
    def advance(self, requests: dict[int, Request]) -> dict[int, Completion]:
        """Add `requests`, step for up to `ADVANCE_SECONDS`, and return the finished completions by request id."""
        finished: dict[int, Completion] = {}
        for request_id, request in requests.items():
            self.sequences[request_id] = VllmSequence(request)
            finished |= self._finish_or_resubmit(request_id)
        deadline = time.monotonic() + ADVANCE_SECONDS
        while self.sequences and time.monotonic() < deadline:
            for output in self.engine.step():
                request_id, sample = int(output.request_id), output.outputs[0]
                positions = zip(sample.token_ids, sample.logprobs, strict=True)
                logprobs = [entries[token].logprob for token, entries in positions]
                is_finite = all(map(math.isfinite, logprobs))
                require(is_finite, "The model's outputs are not finite. If it was trained, lower train.lr.")
                sequence = self.sequences[request_id]
                lengths_match = len(output.prompt_token_ids) == sequence.submitted_length
                require(lengths_match, "vLLM and the trainer tokenize an image differently. Check sampler.options.")
                if sequence.request.return_choice_probs:
                    sequence.choice_probs = {
                        token: math.exp(entry.logprob) for token, entry in sample.logprobs[0].items()
                    }
                sequence.append_tokens(sample.token_ids, logprobs)
                if output.finished:
                    finished |= self._finish_or_resubmit(request_id)
        return finished

    def _finish_or_resubmit(self, request_id: int) -> dict[int, Completion]:
        """Return the completion if the sequence has finished, and otherwise submit it to vLLM."""
        sequence = self.sequences[request_id]
        if sequence.finish_reason:
            return {request_id: self.sequences.pop(request_id).to_completion()}
        prompt: dict[str, Any] = {"prompt_token_ids": sequence.token_ids}
        if self.image_processor and (images := sequence.request.images):
            prompt["prompt_token_ids"] = self.image_processor.collapse_placeholders(sequence.token_ids, images)
            prompt["multi_modal_data"] = {"image": list(map(decode_image, images))}
        sequence.submitted_length = len(sequence.token_ids)
        self.engine.add_request(
            str(request_id), prompt, sequence.create_sampling_params(self.streams_tokens), lora_request=self.adapter
        )
        return {}


def _get_lora_arguments(rank: int) -> dict[str, Any]:
    if not rank:
        return {}
    sizes = get_args(MaxLoRARanks)
    require(rank <= max(sizes), f"vLLM supports adapters up to rank {max(sizes)}. Lower train.lora_rank from {rank}.")
    return {"enable_lora": True, "max_loras": 1, "max_lora_rank": min(size for size in sizes if size >= rank)}
