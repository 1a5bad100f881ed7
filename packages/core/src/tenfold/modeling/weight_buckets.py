"""Streams named tensors through a buffer of fixed size. A tensor may span several buckets."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tenfold.types.weight_sync import Bucket, TensorHeader


def _view_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _synchronize_device(buffer: Tensor) -> None:
    """Finish the copies to or from `buffer`, because another process uses it next."""
    if buffer.is_cuda:
        torch.cuda.synchronize(buffer.device)


def pack_buckets(tensors: Iterable[tuple[str, Tensor]], buffer: Tensor) -> Iterator[Bucket]:
    """Yield each time that the uint8 `buffer` holds a bucket. The next iteration overwrites it."""
    headers: list[TensorHeader] = []
    byte_count = 0
    for name, tensor in tensors:
        headers.append(TensorHeader(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)))
        remaining = _view_bytes(tensor)
        while len(remaining):
            if byte_count == len(buffer):
                _synchronize_device(buffer)
                yield Bucket(headers, byte_count, is_last=False)
                headers, byte_count = [], 0
            size = min(len(remaining), len(buffer) - byte_count)
            buffer[byte_count : byte_count + size].copy_(remaining[:size])
            remaining, byte_count = remaining[size:], byte_count + size
    _synchronize_device(buffer)
    yield Bucket(headers, byte_count, is_last=True)


@dataclass
class _PartialTensor:
    name: str
    tensor: Tensor
    byte_count: int = 0  # received so far


class BucketUnpacker:
    """Rebuilds the tensors of `pack_buckets` on `device`. They share no memory with the buffer."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: deque[_PartialTensor] = deque()

    def unpack_bucket(self, bucket: Bucket, buffer: Tensor) -> list[tuple[str, Tensor]]:
        """Return the tensors that end in `bucket`, whose bytes are in `buffer`."""
        for name, dtype, shape in bucket.headers:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
            self._pending.append(_PartialTensor(name, tensor))
        completed, remaining = [], buffer[: bucket.byte_count]
        while self._pending:
            partial = self._pending[0]
            target = _view_bytes(partial.tensor)[partial.byte_count :]
            size = min(len(target), len(remaining))
            target[:size].copy_(remaining[:size])
            remaining, partial.byte_count = remaining[size:], partial.byte_count + size
            if size < len(target):
                break
            completed.append((partial.name, self._pending.popleft().tensor))
        _synchronize_device(buffer)
        return completed
