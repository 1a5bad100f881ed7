"""Tokenizes rendered prompts incrementally, with the same ids as tokenizing each of them whole.

A tokenizer of the `tokenizers` library first splits its input at added tokens, and then normalizes and tokenizes each
part separately. Text can therefore be split before such a token, the separator, and each segment's ids be cached.
A segment starts with its separator, so that the text after it gets no prefix space that only the input's start gets.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from tenfold.sampling.bounded_cache import BoundedCache
from tenfold.sampling.template import TOKEN_BOUNDARY
from tenfold.types.sampling import TokenIds

CHUNK_CHARACTERS = 2**16
SEGMENT_CACHE_BYTES = 2**27  # about 8 million tokens of English text
SEPARATOR_STARTS = ("<", "[")  # neither whitespace nor word characters, which affect the match of an adjacent token


class TextEncoder:
    """Converts escaped text to ids. `separator` is from `find_separator`; without one, a text is one segment."""

    def __init__(self, tokenizer: Any, max_tokens: int, separator: str | None) -> None:
        self.tokenizer, self.max_tokens, self.separator = tokenizer, max_tokens, separator
        self._segment_cache: BoundedCache[str, TokenIds] = BoundedCache(SEGMENT_CACHE_BYTES)
        self._interned_ids: dict[int, int] = {}  # with one int object per id, a stored token takes 8 bytes, not 40
        # The samples of a group get the same list, which is then stored once, and pickled once in a batch.
        self.encode_cached = lru_cache(maxsize=256)(self._encode_segments)

    def encode(self, text: str) -> list[int]:
        """Tokenize `text`, stopping once it exceeds `max_tokens`: tokenization takes 100 bytes per character."""
        if len(text) > CHUNK_CHARACTERS:
            ids: list[int] = []
            for start in range(0, len(text), CHUNK_CHARACTERS):
                ids += self._tokenize(text[start : start + CHUNK_CHARACTERS])
                if len(ids) > self.max_tokens:
                    return ids
        return self._tokenize(text)

    def _encode_segments(self, text: str) -> list[int]:
        """Return `encode(text)`, tokenizing only the segments that are not in the cache."""
        first, *others = text.split(self.separator) if self.separator else [text]
        ids: list[int] = []
        for segment in [first, *(f"{self.separator}{part}" for part in others)]:
            ids += self._segment_cache.get_or_compute(segment, self._encode_segment)
            if len(ids) > self.max_tokens and others:
                return self.encode(text)
        return ids

    def find_shared_offset(self, text: str, prefix: str) -> int:
        """Return an offset, or 0, before which both texts have the same ids and at which both can be split."""
        if not self.separator or (offset := prefix.rfind(self.separator)) < 0:
            return 0
        return offset if text.startswith(prefix[: offset + len(self.separator)]) else 0

    def _encode_segment(self, segment: str) -> TokenIds:
        ids = self.encode(segment)
        return tuple(map(self._interned_ids.setdefault, ids, ids, strict=True))

    def _tokenize(self, text: str) -> list[int]:
        """Call the backend if there is one: calling the tokenizer adds a handoff to a thread pool and conversions."""
        pieces = text.split(TOKEN_BOUNDARY)
        if hasattr(self.tokenizer, "backend_tokenizer"):
            backend = _reset_backend(self.tokenizer)
            encoded = [backend.encode(piece, add_special_tokens=False).ids for piece in pieces]
        else:
            encoded = self.tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for ids in encoded for token in ids]


def _reset_backend(tokenizer: Any) -> Any:
    """Return the backend with default options. Each call of `tokenizer` leaves its own options set on it."""
    backend = tokenizer.backend_tokenizer
    if backend.encode_special_tokens != tokenizer.split_special_tokens:
        backend.encode_special_tokens = tokenizer.split_special_tokens
    if backend.truncation:
        backend.no_truncation()
    if backend.padding:
        backend.no_padding()
    return backend


def find_separator(tokenizer: Any, text: str) -> str | None:
    """Return the first added token in `text` before which `tokenizer` splits every input, or None."""
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.split_special_tokens:
        return None
    # Normalized tokens are matched in a second pass, after the normalizer has seen the text on both of their sides.
    tokens = [token for token in tokenizer.added_tokens_decoder.values() if not token.normalized]
    candidates = sorted((token.content for token in tokens if token.content in text), key=text.index)
    return next((candidate for candidate in candidates if _is_separator(candidate, tokens)), None)


def _is_separator(candidate: str, tokens: Collection[Any]) -> bool:
    """Return whether a match of one of `tokens` starts at every occurrence of `candidate`, whatever precedes it."""
    if not candidate.startswith(SEPARATOR_STARTS):
        return False
    for token in tokens:
        for offset, character in enumerate(token.content):
            suffix = token.content[offset:]
            overlaps = character == candidate[0] and (suffix.startswith(candidate) or candidate.startswith(suffix))
            if overlaps and (offset > 0 or token.lstrip or token.single_word):
                return False
    return True
