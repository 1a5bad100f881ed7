"""Arranges decode rows into buckets of similar length, and within each bucket into groups that share a prefix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenfold.types.prefix_tree import sort_by_prefix

# The unit of cost is one dot product of a key with one row's queries.
KEY_READ_COST = 4
# Of the additional calls that one more bucket makes, if a key had a single element.
BUCKET_COST = {"cpu": 1_920_000, "cuda": 400_000_000}


class LengthBucket(NamedTuple):
    """Sequences of similar length that are padded together, grouped by shared prefix."""

    rows: np.ndarray  # sorted by prefix
    group_starts: np.ndarray  # indices into `rows`
    prefix_lengths: np.ndarray  # of each group
    cost: int


def split_into_buckets(sequences: Sequence[list[int]], device_type: str, key_width: int) -> list[LengthBucket]:
    """A bucket is padded to its longest row, so it is split wherever the saved padding exceeds its cost.

    `key_width` is the number of KV heads times their size.
    """
    bucket_cost = BUCKET_COST[device_type] / key_width
    lengths = np.array([len(sequence) for sequence in sequences])

    def split_bucket(bucket: LengthBucket) -> list[LengthBucket]:
        rows = bucket.rows[np.argsort(lengths[bucket.rows], kind="stable")]
        padding = np.arange(1, len(rows) + 1) * (lengths[rows[-1]] - lengths[rows])
        if padding.max() * (KEY_READ_COST + 1) <= bucket_cost:
            return [bucket]
        short, long = (_build_bucket(sequences, part) for part in np.split(rows, [padding.argmax() + 1]))
        if short.cost + long.cost + bucket_cost >= bucket.cost:
            return [bucket]
        return split_bucket(short) + split_bucket(long)

    return split_bucket(_build_bucket(sequences, np.arange(len(sequences))))


def _build_bucket(sequences: Sequence[list[int]], rows: np.ndarray) -> LengthBucket:
    """Return the rows as one bucket, with the grouping of the lowest cost."""
    order, shared_counts = sort_by_prefix([sequences[row] for row in rows])
    rows = rows[order]
    lengths = np.array([len(sequences[row]) for row in rows])

    def group_rows(min_shared: int) -> LengthBucket:
        is_start = shared_counts < min_shared
        starts = np.flatnonzero(is_start)
        sizes = np.diff(starts, append=len(rows))
        common = np.minimum.reduceat(np.where(is_start, lengths, shared_counts), starts)
        prefix_lengths = np.minimum(common, common[sizes > 1].max(initial=0))
        suffix_length = (lengths - np.repeat(prefix_lengths, sizes)).max()
        prefix_cost = len(starts) * prefix_lengths.max() * (KEY_READ_COST + sizes.max())
        suffix_cost = len(rows) * suffix_length * (KEY_READ_COST + 1)
        return LengthBucket(rows, starts, prefix_lengths, int(prefix_cost + suffix_cost))

    thresholds = [*np.unique(shared_counts[shared_counts > 0]), shared_counts.max() + 1]
    return min(map(group_rows, thresholds), key=lambda bucket: bucket.cost)
