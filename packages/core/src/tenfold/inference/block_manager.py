"""Allocates the blocks of the KV cache, and finds cached prefixes. It holds no tensors.

A block holds one token, so any common prefix is shared in full. A block is written once, by the sequence that
allocated it, and is free again when neither a sequence nor a cached prefix refers to it.
"""

from bisect import bisect_left

import numpy as np

from tenfold.inference.sequence import NO_BLOCKS
from tenfold.types.prefix_tree import count_shared_tokens


class BlockManager:
    """Allocates the KV cache's blocks, with reference counts and prefix reuse."""

    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self.available_count = block_count  # blocks that no sequence holds: free ones and evictable ones
        self.sequence_refs = np.zeros(block_count, dtype=np.int32)
        self.prefix_refs = np.zeros(block_count, dtype=np.int32)
        # A stack with the lowest ids on top, so that a small batch touches little of the pool's memory.
        self._free_blocks, self.free_count = np.arange(block_count - 1, -1, -1), block_count
        self._tables_by_prefix: dict[bytes, np.ndarray] = {}  # least recently inserted first
        self._sorted_prefixes: list[bytes] = []  # the longest match of a key is with one of its neighbours

    def allocate(self, count: int) -> np.ndarray:
        """Return `count` blocks for the caller to write, evicting cached prefixes if necessary."""
        assert count <= self.available_count
        if count > self.free_count:
            self._evict_prefixes(count)
        self.free_count -= count
        blocks = self._free_blocks[self.free_count : self.free_count + count][::-1].copy()
        self.acquire(blocks)
        return blocks

    def acquire(self, blocks: np.ndarray) -> None:
        self.available_count -= self.count_unheld(blocks)
        self.sequence_refs[blocks] += 1

    def release(self, blocks: np.ndarray) -> None:
        self.sequence_refs[blocks] -= 1
        self.available_count += self.count_unheld(blocks)
        self._free_unreferenced(blocks)

    def count_unheld(self, blocks: np.ndarray) -> int:
        """Return how many of `blocks` no sequence holds."""
        return len(blocks) - int(np.count_nonzero(self.sequence_refs[blocks]))

    def match_prefix(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the blocks of the longest cached prefix of `token_ids`, without acquiring them."""
        index = bisect_left(self._sorted_prefixes, token_ids.tobytes())
        matches = [
            self._tables_by_prefix[prefix][: count_shared_tokens(token_ids, np.frombuffer(prefix, token_ids.dtype))]
            for prefix in self._sorted_prefixes[max(0, index - 1) : index + 1]
        ]
        return max(matches, key=len, default=NO_BLOCKS)

    def insert_prefix(self, token_ids: np.ndarray, blocks: np.ndarray) -> None:
        """Cache `blocks`, which the caller holds, as the keys and values of `token_ids`."""
        prefix = token_ids.tobytes()
        index = bisect_left(self._sorted_prefixes, prefix)
        if index < len(self._sorted_prefixes) and (longer := self._sorted_prefixes[index]).startswith(prefix):
            self._tables_by_prefix[longer] = self._tables_by_prefix.pop(longer)
            return
        self.prefix_refs[blocks] += 1
        self._tables_by_prefix[prefix] = blocks
        self._sorted_prefixes.insert(index, prefix)
        if index and prefix.startswith(shorter := self._sorted_prefixes[index - 1]):
            self._remove_prefix(shorter)

    def _evict_prefixes(self, free_count: int) -> None:
        for prefix, blocks in list(self._tables_by_prefix.items()):
            if self.count_unheld(blocks):  # otherwise evicting it would free nothing
                self._remove_prefix(prefix)
                if self.free_count >= free_count:
                    return

    def _remove_prefix(self, prefix: bytes) -> None:
        del self._sorted_prefixes[bisect_left(self._sorted_prefixes, prefix)]
        blocks = self._tables_by_prefix.pop(prefix)
        self.prefix_refs[blocks] -= 1
        self._free_unreferenced(blocks)

    def _free_unreferenced(self, blocks: np.ndarray) -> None:
        freed = blocks[(self.sequence_refs[blocks] == 0) & (self.prefix_refs[blocks] == 0)]
        self._free_blocks[self.free_count : self.free_count + len(freed)] = freed[::-1]
        self.free_count += len(freed)
