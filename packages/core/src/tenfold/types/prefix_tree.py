"""Token sequences as a prefix tree, in which each distinct token occurs once."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

Tokens = Sequence[int] | np.ndarray


def count_shared_tokens(first: Tokens, second: Tokens) -> int:
    """Return the length of the common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


def sort_by_prefix(sequences: Sequence[list[int]]) -> tuple[list[int], np.ndarray]:
    """Return the lexicographic order, and each sorted sequence's common prefix length with its predecessor."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    arrays = (np.array(sequences[index], dtype=np.int64) for index in order)
    shared_counts = [count_shared_tokens(*pair) for pair in pairwise(arrays)]
    return order, np.array([0, *shared_counts][: len(order)], dtype=np.int64)


def count_distinct_tokens(sequences: Sequence[list[int]]) -> int:
    """Return the number of nodes in the prefix tree of `sequences`."""
    return sum(map(len, sequences)) - int(sort_by_prefix(sequences)[1].sum())


class PrefixTree:
    """Nodes are in depth-first order, so node j is node i or one of its ancestors exactly when j <= i < ends[j]."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        order, shared_counts = sort_by_prefix(sequences)
        size = sum(map(len, sequences)) - int(shared_counts.sum())
        self.tokens, self.positions, self.ends = np.empty((3, size), dtype=np.int64)
        path = np.empty(0, dtype=np.int64)
        self.paths = [path] * len(sequences)  # the nodes of each sequence
        node_count = 0
        for index, start in zip(order, shared_counts.tolist(), strict=True):
            sequence = sequences[index]
            new_nodes = np.arange(node_count, node_count + len(sequence) - start)
            self.tokens[new_nodes] = sequence[start:]
            self.positions[new_nodes] = np.arange(start, len(sequence))
            self.paths[index] = path = np.concatenate([path[:start], new_nodes])
            node_count += len(new_nodes)
            self.ends[path] = node_count


def split_by_token_budget(sequences: Sequence[list[int]], budget: int) -> list[list[int]]:
    """Return the indices of micro-batches with at most `budget` distinct tokens, split where little is shared.

    A micro-batch always holds its first sequence. It may exceed that sequence's length by the shared prefix that a
    split would recompute, up to `budget` tokens. Otherwise each sample of a long prompt would be a micro-batch.
    """
    order, shared_counts = sort_by_prefix(sequences)
    totals = np.cumsum([len(sequences[index]) for index in order] - shared_counts)
    batches, start = [], 0
    while start < len(order):
        first_length = len(sequences[order[start]])
        offset = totals[start] - first_length
        capacity = max(budget, first_length + min(budget, shared_counts[start + 1 : start + 2].sum()))
        end = int(np.searchsorted(totals, offset + capacity, side="right"))
        if end < len(order):
            half_full = max(start + 1, int(np.searchsorted(totals, offset + capacity / 2, side="right")))
            end -= int(np.argmin(shared_counts[half_full : end + 1][::-1]))
        batches.append(order[start:end])
        start = end
    return batches


def partition_by_prefix(sequences: Sequence[list[int]], worker_count: int) -> list[list[int]]:
    """Return the indices for each worker: whole subtrees, balanced by their number of distinct tokens."""
    if worker_count == 1:
        return [list(range(len(sequences)))]
    order, shared_counts = sort_by_prefix(sequences)
    lengths = np.array([len(sequences[index]) for index in order], dtype=np.int64)
    mean_load = (lengths - shared_counts).sum() / worker_count

    def count_tokens(subtree: range) -> int:
        return int(lengths[subtree].sum() - shared_counts[subtree[1:]].sum())

    # Split a subtree at its shallowest branch while it is too large to balance.
    subtrees, pending = [], [range(len(order))] if order else []
    while pending:
        subtree = pending.pop()
        if len(subtree) == 1 or count_tokens(subtree) <= mean_load:
            subtrees.append(subtree)
            continue
        depths = shared_counts[subtree[1:]]
        boundaries = [subtree.start, *(np.flatnonzero(depths == depths.min()) + subtree.start + 1), subtree.stop]
        pending += [range(start, stop) for start, stop in pairwise(boundaries)]
    partitions: list[list[int]] = [[] for _ in range(worker_count)]
    loads = [0] * worker_count
    for subtree in sorted(subtrees, key=count_tokens, reverse=True):
        worker = loads.index(min(loads))
        partitions[worker] += order[subtree.start : subtree.stop]
        loads[worker] += count_tokens(subtree)
    return partitions


def merge_partitions[Result](partitions: Sequence[list[int]], results: Sequence[Sequence[Result]]) -> list[Result]:
    """Put the results of each partition back into the order of the original sequences."""
    by_index = dict(zip(chain(*partitions), chain(*results), strict=True))
    return [by_index[index] for index in range(len(by_index))]
