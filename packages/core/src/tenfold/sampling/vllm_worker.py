"""The `worker_extension_cls` of vLLM's worker processes."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save
from torch import Tensor

from tenfold.modeling.stored_adapter import WEIGHTS_FILE
from tenfold.modeling.weight_sync import WeightReceiver
from tenfold.modeling.weight_transport import create_memory_file
from tenfold.types.weight_sync import Bucket, BufferHandle, GroupAddress


class WorkerExtension:
    """Methods that vLLM mixes into its worker class. They receive the trainer's weights."""

    adapter_tensors: dict[str, Tensor]  # received so far

    def open_weight_buffer(self: Any, handles: list[BufferHandle]) -> None:
        """Receive from the trainer rank that shares this worker's device."""
        self.weight_receiver, self.adapter_tensors = WeightReceiver(self.device), {}
        self.weight_receiver.open_buffer(handles)

    def join_weight_group(self: Any, address: GroupAddress, first_rank: int, local_address: str) -> None:
        """Receive from a broadcast group, in which this replica's workers have consecutive ranks."""
        self.weight_receiver, self.adapter_tensors = WeightReceiver(self.device), {}
        self.weight_receiver.join_group(address, first_rank + self.rank, local_address)

    def load_weight_bucket(self: Any, bucket: Bucket) -> None:
        """Load a bucket of full weights, between vLLM's `start_weight_update` and `finish_weight_update`."""
        from vllm.config import set_current_vllm_config

        if weights := self.weight_receiver.receive_bucket(bucket):
            with set_current_vllm_config(self.vllm_config):
                self.get_model().load_weights(weights)

    def repack_lm_head(self: Any) -> None:
        """vLLM skips a head that is tied to the embeddings, and on a CPU would keep using its old repacked copy."""
        for module in self.get_model().modules():
            if type(module).__name__ == "ParallelLMHead":
                module.quant_method.process_weights_after_loading(module)

    def receive_adapter_bucket(self: Any, bucket: Bucket) -> None:
        """Keep a bucket's tensors for `load_received_adapter`."""
        self.adapter_tensors |= {name: tensor.cpu() for name, tensor in self.weight_receiver.receive_bucket(bucket)}

    def load_received_adapter(self: Any, name: str, adapter_id: int, config_text: str) -> None:
        """vLLM's public API reads an adapter from a directory, so its weights file links to a file in memory."""
        from vllm.lora.request import LoRARequest

        descriptor, path = create_memory_file()
        try:
            Path(path).write_bytes(save(self.adapter_tensors))
            self.adapter_tensors.clear()
            with TemporaryDirectory(prefix="tenfold-adapter-") as directory:
                Path(directory, "adapter_config.json").write_text(config_text)
                Path(directory, WEIGHTS_FILE).symlink_to(path)
                self.add_lora(LoRARequest(name, adapter_id, directory))
        finally:
            os.close(descriptor)
