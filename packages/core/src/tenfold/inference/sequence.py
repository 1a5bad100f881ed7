"""A request inside the engine."""

import random

import numpy as np

from tenfold.types.sampling import Request, SequenceState

NO_BLOCKS = np.empty(0, dtype=np.int64)


class EngineSequence(SequenceState):
    """It has a random stream of its own, so its tokens depend neither on the batch nor on preemption."""

    def __init__(self, request_id: int, request: Request) -> None:
        super().__init__(request)
        self.request_id = request_id
        self.block_table = NO_BLOCKS  # the block of each token, including those reserved for the next tokens
        self.cached_count = 0  # tokens whose keys and values are in those blocks, or will be after the next pass
        self.is_decoding = False  # whether all its tokens except the last sampled one are cached
        self.position_offset = 0  # position minus index of a generated token; an image spans few positions
        self._random = random.Random(request.seed)
        self._uniforms: list[float] = []

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def remaining_tokens(self) -> int:
        return self.params.max_length - len(self.ids)

    def reset_cache_state(self) -> None:
        """Forget the blocks. The next prefill recomputes the prompt and the tokens generated so far."""
        self.block_table, self.cached_count, self.is_decoding = NO_BLOCKS, 0, False

    def peek_uniforms(self, count: int) -> list[float]:
        """Return the values in (0, 1] for the next `count` sampled tokens, without consuming them."""
        self._uniforms += [1 - self._random.random() for _ in range(count - len(self._uniforms))]
        return self._uniforms[:count]

    def append_sampled_tokens(self, ids: list[int], logprobs: list[float]) -> None:
        del self._uniforms[: len(ids)]
        self.append_tokens(ids, logprobs)
