"""The MCTS tree of one question, and the selection of a group from its leaves. Nothing here needs a model."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tenfold.episode import Episode, Turn
from tenfold.tasks.base import Environment


@dataclass(eq=False)
class Node:
    """One turn, with the environment state after it."""

    environment: Environment
    parent: Node | None = None
    turn: Turn | None = None
    node_id: int = 0  # in the order of creation
    episode: Episode | None = None  # of the path to here, if this is terminal
    metrics: dict[str, float] = field(default_factory=dict)
    children: list[Node] = field(default_factory=list)
    visits: int = 0
    value: float = 0.0  # summed over the visits

    @property
    def path(self) -> list[Node]:
        return [*self.parent.path, self] if self.parent else [self]

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield this node and its descendants in preorder."""
        yield self
        for child in self.children:
            yield from child.iterate_nodes()


def compute_exploration_weight(initial_weight: float, decay: float, iteration: int, iterations: int) -> float:
    """Compute w(t) = initial_weight * decay^(t / T)."""
    return initial_weight * decay ** (iteration / iterations)


def compute_uct(node: Node, weight: float) -> float:
    """Compute Q / N + weight * sqrt(ln N_parent / N) for a visited node."""
    assert node.parent
    return node.value / node.visits + weight * math.sqrt(math.log(node.parent.visits) / node.visits)


def select_leaf(node: Node, weight: float, rng: random.Random) -> Node:
    """Descend by UCT to an unvisited node or a leaf. Subtrees with only unscored episodes are skipped."""
    while children := [child for child in node.children if not _is_unscored(child)]:
        if unvisited := [child for child in children if not child.visits]:
            return rng.choice(unvisited)
        node = max(children, key=lambda child: compute_uct(child, weight))
    return node


def _is_unscored(node: Node) -> bool:
    if node.episode:
        return not node.episode.has_reward
    return bool(node.children) and all(map(_is_unscored, node.children))


def backpropagate(leaf: Node) -> None:
    """Add a visit and the leaf's answer score to each node of its path. An unscored leaf changes nothing."""
    if leaf.episode and leaf.episode.grade and leaf.episode.has_reward:
        for node in leaf.path:
            node.visits += 1
            node.value += leaf.episode.grade.score


def select_diverse_indices(rewards: Sequence[float], count: int) -> list[int]:
    """Select up to `count` indices of `rewards`.

    The order is a best, a worst, one of each other reward, and then alternately the best and worst remaining.
    """
    descending = sorted(range(len(rewards)), key=lambda index: -rewards[index])
    first_index_by_reward: dict[float, int] = {}
    for index in descending:
        first_index_by_reward.setdefault(round(rewards[index], 9), index)
    distinct = list(first_index_by_reward.values())
    selected = [*distinct[:1], *distinct[-1:], *distinct]
    remaining = [index for index in descending if index not in selected]
    for best, worst in zip(remaining, sorted(remaining, key=lambda index: rewards[index]), strict=True):
        selected += [best, worst]
    return list(dict.fromkeys(selected))[:count]
