"""The two ends of a weight sync: a sender in each trainer rank, and a receiver in each process of an engine."""

import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tenfold.modeling import fsdp
from tenfold.modeling.language_model import NEW_HEAD, LanguageModel
from tenfold.modeling.lora import ADAPTER_NAME
from tenfold.modeling.stored_adapter import get_stored_key
from tenfold.modeling.weight_buckets import BucketUnpacker, pack_buckets
from tenfold.modeling.weight_transport import BroadcastGroup, create_shared_buffer, open_shared_buffer
from tenfold.types.weight_sync import Bucket, BufferHandle, GroupAddress


class WeightSender:
    """Streams a model's adapter, or else all its weights, under their names in a Hugging Face checkpoint.

    Every rank makes every call, except where a method says otherwise.
    """

    def __init__(self, model: LanguageModel, max_bucket_bytes: int) -> None:
        self._model = model
        self._is_adapter = hasattr(model.hf_model, "peft_config")
        total_bytes = sum(tensor.numel() * self._get_dtype(tensor).itemsize for tensor in self._get_state().values())
        # A rank that sends nothing still takes part in the gathers. Copies to the meta device do nothing.
        self._buffer = torch.empty(min(max_bucket_bytes, total_bytes), dtype=torch.uint8, device="meta")
        self._buckets: Iterator[Bucket] | None = None

    def share_buffer(self) -> BufferHandle:
        """Allocate a buffer that the receivers on this rank's device can map."""
        self._buffer, handle = create_shared_buffer(len(self._buffer), self._model.device)
        return handle

    def create_group(self, host: str, receiver_count: int) -> GroupAddress:
        """On rank 0 only, allocate a buffer and start the rendezvous of a broadcast group."""
        self._buffer = torch.empty_like(self._buffer, device=self._model.device)
        self._group = BroadcastGroup(host, 0, 1 + receiver_count)
        return GroupAddress(host, self._group.listen(), self._group.size, len(self._buffer))

    def join_group(self, address: GroupAddress) -> None:
        """On rank 0 only, connect to the receivers, which must join concurrently."""
        self._group.connect(address.port, address.host, self._model.device)

    def get_adapter_config(self) -> str | None:
        """Return the text of the adapter's `adapter_config.json`, or None for full weights."""
        if not self._is_adapter:
            return None
        return json.dumps(self._model.hf_model.peft_config[ADAPTER_NAME].to_dict(), default=sorted)  # it has sets

    def fill_bucket(self) -> Bucket:
        """Put the next bucket in the buffer. After the last one, start again with the current weights."""
        self._buckets = self._buckets or pack_buckets(self._gather_weights(), self._buffer)
        bucket = next(self._buckets)
        if bucket.is_last:
            self._buckets = None
        return bucket

    def broadcast_bucket(self, byte_count: int) -> None:
        """On rank 0 only, send the buffer to the group."""
        self._group.broadcast_tensor(self._buffer[:byte_count])

    def _get_state(self) -> dict[str, Tensor]:
        hf_model: Any = self._model.hf_model
        parameters = dict(hf_model.named_parameters(remove_duplicate=False))
        if self._is_adapter:
            return {get_stored_key(name): value for name, value in parameters.items() if "lora_" in name}
        buffers = {name: value for name, value in hf_model.state_dict().items() if name not in parameters}
        return {name: value for name, value in hf_model.named_parameters() if not name.startswith(NEW_HEAD)} | buffers

    def _get_dtype(self, tensor: Tensor) -> torch.dtype:
        return self._model.dtype if tensor.requires_grad else tensor.dtype

    def _gather_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Gather one layer at a time, because a checkpoint's tensor may combine several of a layer's parameters."""
        layers: dict[str, dict[str, Tensor]] = {}
        for name, tensor in self._get_state().items():
            match = re.match(r".*?\.\d+\.", name)
            layers.setdefault(match[0] if match else name.rpartition(".")[0], {})[name] = tensor
        for layer in layers.values():
            tensors = {
                name: fsdp.get_full_tensor(tensor.detach().to(self._model.device, self._get_dtype(tensor)))
                for name, tensor in layer.items()
            }
            yield from (
                tensors if self._is_adapter else revert_weight_conversion(self._model.hf_model, tensors)
            ).items()


class WeightReceiver:
    """Receives a `WeightSender`'s tensors on `device`, after either `open_buffer` or `join_group`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._unpacker = device, BucketUnpacker(device)
        self._group: BroadcastGroup | None = None

    def open_buffer(self, handles: list[BufferHandle]) -> None:
        """Map the buffer of the sender that shares this device."""
        self._buffer = open_shared_buffer(handles, self._device)

    def join_group(self, address: GroupAddress, rank: int, local_address: str) -> None:
        """Join the sender's broadcast group as `rank`, from the node at `local_address`."""
        self._buffer = torch.empty(address.buffer_bytes, dtype=torch.uint8, device=self._device)
        self._group = BroadcastGroup(address.host, rank, address.size)
        self._group.connect(address.port, local_address, self._device)

    def receive_bucket(self, bucket: Bucket) -> list[tuple[str, Tensor]]:
        """Return the tensors that end in `bucket`."""
        if self._group:
            self._group.broadcast_tensor(self._buffer[: bucket.byte_count])
        return self._unpacker.unpack_bucket(bucket, self._buffer)
