"""A least-recently-used cache with a limit in bytes, for values whose sizes vary too much for `lru_cache`."""

import sys
from collections import OrderedDict
from collections.abc import Callable

ENTRY_OVERHEAD_BYTES = 128  # the dictionary's slot and list node


class BoundedCache[Key, Value]:
    """Sizes are those of `sys.getsizeof`, so they exclude any objects that a key or a value refers to."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.byte_count = max_bytes, 0
        self._entries: OrderedDict[Key, Value] = OrderedDict()

    def get_or_compute(self, key: Key, compute: Callable[[Key], Value]) -> Value:
        """Return the value of `key`. On a miss, store `compute(key)` and evict the least recently used entries."""
        if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
        value = compute(key)
        if (size := _measure_entry(key, value)) <= self.max_bytes:
            self._entries[key] = value
            self.byte_count += size
            while self.byte_count > self.max_bytes and self._entries:
                self.byte_count -= _measure_entry(*self._entries.popitem(last=False))
        return value


def _measure_entry(key: object, value: object) -> int:
    return sys.getsizeof(key) + sys.getsizeof(value) + ENTRY_OVERHEAD_BYTES
