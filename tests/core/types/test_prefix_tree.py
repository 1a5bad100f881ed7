from hypothesis import given
from hypothesis import strategies as st

from tenfold.types.prefix_tree import PrefixTree, count_distinct_tokens, partition_by_prefix, split_by_token_budget

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)


def get_prefixes(items):
    return {tuple(item[:end]) for item in items for end in range(1, len(item) + 1)}


@given(sequences)
def test_tree_nodes_are_distinct_prefixes_with_ancestor_intervals(items):
    tree = PrefixTree(items)
    assert len(tree.tokens) == count_distinct_tokens(items) == len(get_prefixes(items))
    for item, path in zip(items, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == item
        assert tree.positions[path].tolist() == list(range(len(item)))
        for depth, node in enumerate(path):
            assert [j for j in range(node + 1) if node < tree.ends[j]] == path[: depth + 1].tolist()


@given(sequences, st.integers(1, 30))
def test_micro_batches_cover_all_sequences_within_budget(items, budget):
    parts = split_by_token_budget(items, budget)
    assert sorted(index for part in parts for index in part) == list(range(len(items)))
    for part in parts:
        first = len(items[part[0]])
        assert len(get_prefixes(items[i] for i in part)) <= max(budget, first + min(first, budget))


def test_prompt_longer_than_budget_is_computed_once():
    items = [[group] * 2000 + [sample] * 64 for sample in range(8) for group in range(3)]
    assert [{items[i][0] for i in part} for part in split_by_token_budget(items, 1024)] == [{0}, {1}, {2}]
    assert len(split_by_token_budget([[sample] * 2000 for sample in range(8)], 1024)) == 8


@given(sequences, st.integers(1, 5))
def test_partition_assigns_each_sequence_once(items, workers):
    partitions = partition_by_prefix(items, workers)
    assert len(partitions) == workers
    assert sorted(index for partition in partitions for index in partition) == list(range(len(items)))


def create_groups(count):
    return [[99] * 5 + [group] * 40 + [sample] * 10 for sample in range(8) for group in range(count)]


def test_micro_batches_split_between_groups():
    items = create_groups(4)
    assert [sorted({items[i][5] for i in part}) for part in split_by_token_budget(items, 200)] == [[0], [1], [2], [3]]


def test_partition_keeps_groups_and_balances_tokens():
    items = create_groups(8)
    assert [(len(partition), len({items[i][5] for i in partition})) for partition in partition_by_prefix(items, 4)] == [
        (16, 2)
    ] * 4


def test_partition_splits_one_large_group():
    assert [len(partition) for partition in partition_by_prefix(create_groups(1), 2)] == [4, 4]


def test_empty_input_has_nothing_to_split():
    assert split_by_token_budget([], 10) == []
    assert partition_by_prefix([], 2) == [[], []]
