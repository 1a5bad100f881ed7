"""Tensors that may be sharded, to and from safetensors files."""

import warnings
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor

from tenfold.modeling import fsdp
from tenfold.utils.errors import TenfoldError

FILE_BYTES = 2**28  # small, because the writer holds several copies of a file in memory


def write_shards(tensors: dict[str, Tensor], directory: Path, writer_class: Any = None) -> Any:
    """Write `tensors` to `directory`, and return the storage writer. Every rank calls this for its own shards."""
    from torch.distributed.checkpoint import HuggingFaceStorageWriter, save

    end_offsets = accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    file_indices = {name: 1 + offset // FILE_BYTES for name, offset in zip(tensors, end_offsets, strict=True)}
    writer_class = writer_class or HuggingFaceStorageWriter
    writer = writer_class(str(directory), fqn_to_index_mapping=file_indices, save_distributed=True)
    _run_operation(save, tensors, storage_writer=writer)
    return writer


def read_shards(tensors: dict[str, Tensor], directory: Path) -> None:
    """Fill `tensors` in place, whatever number of workers wrote the files."""
    from torch.distributed.checkpoint import HuggingFaceStorageReader, load

    _run_operation(load, tensors, storage_reader=HuggingFaceStorageReader(str(directory)))


def _run_operation(operation: Any, tensors: dict[str, Tensor], **storage: Any) -> None:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is")
            operation(tensors, no_dist=not fsdp.is_sharded(), **storage)
    except CheckpointException as error:  # not an Exception, so it would terminate the worker
        cause, _ = next(iter(error.failures.values()))
        raise TenfoldError(f"Could not {operation.__name__} weights: {cause}") from None
