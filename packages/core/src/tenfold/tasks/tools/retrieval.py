"""BM25 search over a fixed list of texts."""

import re
from collections.abc import Iterable

import numpy as np

WORD = re.compile(r"[^\W_]+")
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


def split_words(text: str) -> list[str]:
    """Split `text` into lower-case words, including the parts of snake_case and camelCase names."""
    return WORD.findall(CAMEL_CASE_BOUNDARY.sub(" ", text).casefold())


class BM25Index:
    """A BM25 index with Lucene's scoring. `k1` is the term frequency saturation, and `b` the length normalization."""

    def __init__(self, texts: Iterable[str], k1: float = 1.5, b: float = 0.75) -> None:
        import bm25s

        self.bm25 = bm25s.BM25(k1=k1, b=b, method="lucene")
        self.bm25.index([split_words(text) or [""] for text in texts], show_progress=False)

    def search(self, query: str, count: int) -> list[int]:
        """Return the indices of the top `count` texts that contain a word of `query`. Ties go to the lower index."""
        query_words = [word for word in split_words(query) if word in self.bm25.vocab_dict]
        scores = self.bm25.get_scores(query_words) if query_words else np.empty(0)
        indices = np.flatnonzero(scores > 0)
        if len(indices) > count:
            min_score = np.partition(scores[indices], -count)[-count]
            indices = indices[scores[indices] >= min_score]
        return indices[np.argsort(-scores[indices], kind="stable")][:count].tolist()
