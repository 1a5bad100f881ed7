"""RepoSearch-R1's rollout: a group is chosen from the leaves of a Monte Carlo search tree. It works on any task."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from tenfold.episode import Episode, Group, Problem, Turn, TurnSource
from tenfold.exhibits import Branch, Tree
from tenfold.rl.rollout import Rollout, guard_group
from tenfold.tasks.environment_calls import call_environment, create_environment
from tenfold.tasks.episode_runner import step_environment
from tenfold.types.messages import Message, get_prefill
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import RequestRejectedError, require
from tenfold.utils.seeds import derive_seed
from tenfold_reposearch_r1.tree import (
    Node,
    backpropagate,
    compute_exploration_weight,
    select_diverse_indices,
    select_leaf,
)

TRY_ANOTHER = "That step may have been a mistake. Go back, and try something else in its place."
ANSWER_AGAIN = "That answer may be wrong or incomplete. Answer again."


@dataclass
class TreeSearch(Rollout):
    """Runs MCTS for each problem, and selects its group from the graded leaves."""

    iterations: int = 20  # MCTS iterations per problem; each visits one leaf
    exploration: float = 2.0  # the UCT exploration weight at the first iteration
    decay: float = 0.1  # the factor by which that weight decays over all iterations; 1 keeps it constant
    critique: bool = True  # false makes the second child an independent sample
    varied_leaves: bool = True  # selects leaves with diverse rewards; false samples the group at random

    def check(self) -> None:
        require(self.iterations >= 2, "rollout.iterations must be at least 2: each visits one leaf.")
        require(
            self.exploration >= 0 and 0 < self.decay <= 1,
            "rollout.exploration must be at least 0, and rollout.decay in (0, 1].",
        )

    async def __call__(self, problems: list[Problem], step: int) -> list[Group]:
        """Search all trees concurrently, so that their requests share batches."""
        searches = [
            ProblemSearch(self, problem, seed, step)
            for problem, seed in zip(problems, self.derive_seeds(problems, step), strict=True)
        ]
        groups = await deterministic_batching.gather(
            guard_group(search.problem, search.collect_group()) for search in searches
        )
        if completed := [search for search in searches if search.is_complete]:
            most_varied = max(
                completed, key=lambda search: len({leaf.episode.reward for leaf in search.leaves if leaf.episode})
            )
            self.context.show(most_varied.build_exhibit())
        return groups


class ProblemSearch:
    """The tree search of one problem at one training step."""

    def __init__(self, search_config: TreeSearch, problem: Problem, seed: int, step: int) -> None:
        self.search_config, self.context = search_config, search_config.context
        self.config = self.context.config
        self.problem, self.seed, self.step = problem, seed, step
        self.rng, self.node_ids = random.Random(seed), count(1)
        self.is_complete = False

    async def collect_group(self) -> Group:
        """Run all iterations, and return the episodes of the selected leaves."""
        search_config, group_size = self.search_config, self.config.train.group_size
        self.root = Node(await create_environment(self.problem))
        await call_environment(self.problem, "start", self.root.environment.start)
        for iteration in range(search_config.iterations):
            weight = compute_exploration_weight(
                search_config.exploration, search_config.decay, iteration, search_config.iterations
            )
            node = select_leaf(self.root, weight, self.rng)
            while not node.episode:
                children = node.children or await self._expand_node(node)
                node = self.rng.choice(children or [node])
            backpropagate(node)
        nodes = sorted(self.root.iterate_nodes(), key=lambda node: node.node_id)
        leaves = [(node, node.episode) for node in nodes if node.episode and node.visits]
        indices = select_diverse_indices([episode.reward for _, episode in leaves], group_size)
        if not search_config.varied_leaves:
            indices = self.rng.sample(range(len(leaves)), len(indices))
        self.leaves = [leaves[index][0] for index in indices]
        group = [leaves[index][1] for index in indices] or [node.episode for node in nodes if node.episode][:group_size]
        group[0].metrics |= {"tree_nodes": len(nodes) - 1, "tree_leaves": len(leaves), "group_size": len(group)}
        self.is_complete = True
        return group

    async def _expand_node(self, parent: Node) -> list[Node]:
        try:
            first = await self._sample_turn(
                parent, self.problem.build_prompt(parent.environment.messages), parent.environment.choices
            )
        except RequestRejectedError:  # the context is full, so the path ends without an answer
            if not parent.turn:
                raise
            await self._grade_leaf(parent)
            return []
        await self._attach_child(parent, first)
        await self._attach_child(parent, await self._sample_second_turn(parent, first))
        return parent.children

    async def _sample_turn(self, parent: Node, messages: list[Message], choices: Sequence[str]) -> Turn:
        seed = derive_seed(self.seed, parent.node_id, len(parent.children))
        return await self.context.sampler.generate_turn(messages, self.config.sampling, seed, choices, parent.turn)

    async def _sample_second_turn(self, parent: Node, first: Turn) -> Turn:
        """Sample the self-critique child. It sees its sibling and the result, but is trained on the plain prompt."""
        messages, choices = self.problem.build_prompt(parent.environment.messages), parent.environment.choices
        if self.search_config.critique:
            other_choices = [choice for choice in choices if choice != first.text] or choices
            with suppress(RequestRejectedError):
                turn = await self._sample_turn(parent, _build_critique_prompt(first, parent.children[0]), other_choices)
                # The rollout log-probs are conditioned on the critique, so the trainer recomputes them.
                sample = replace(first.get_sample(), response=turn.get_sample().response)
                if choices:  # a choice that is a prefix of another is encoded differently when both are offered
                    sample.response = self.context.sampler.renderer.encode_completion(turn.text, sample.params.choices)
                notes = turn.notes | {"sampled": "after a critique"}
                return replace(
                    turn,
                    messages=first.messages,
                    sample=sample,
                    tokens=len(sample.response),
                    rollout_logprobs=None,
                    source=TurnSource.guided,
                    notes=notes,
                )
        return await self._sample_turn(parent, messages, choices)

    async def _attach_child(self, parent: Node, turn: Turn) -> None:
        child = Node(
            await call_environment(self.problem, "fork", parent.environment.fork), parent, turn, next(self.node_ids)
        )
        child.environment.seed = derive_seed(self.seed, child.node_id)
        parent.children.append(child)
        feedback = await step_environment(self.problem, child.environment, turn)
        child.metrics = feedback.metrics
        if feedback.done:
            await self._grade_leaf(child)

    async def _grade_leaf(self, leaf: Node) -> None:
        """Grade the path to `leaf`. Its turns are copied, so that each episode carries its own advantages."""
        turns = [replace(node.turn, notes=dict(node.turn.notes)) for node in leaf.path if node.turn]
        leaf.episode = Episode(self.problem, turns, metrics=dict(leaf.metrics))
        await self.context.reward.grade([leaf.episode], self.step - 1)

    def build_exhibit(self) -> Tree:
        """Build the report's view of the tree, with the selected paths highlighted."""
        trained = {node for leaf in self.leaves for node in leaf.path}

        def build_branch(node: Node) -> Branch:
            details = [f"visits {node.visits}"]
            if node.visits:
                details.append(f"mean value {node.value / node.visits:.2f}")
            if node.episode:
                details.append(f"reward {node.episode.reward:.3f}" if node.episode.has_reward else "no score")
            observation = _get_observation(node)
            if node.turn:
                if node.turn.source == TurnSource.guided:
                    details.append("self-critique")
                label = " ".join(node.turn.reply.split())
                text = node.turn.reply if node.episode else f"{node.turn.reply}\n\n{observation}"
            else:
                label, text = observation.rpartition("\n\n")[2], observation
            return Branch(label, text, ", ".join(details), node in trained, list(map(build_branch, node.children)))

        note = f"Of problem {self.problem.id} at step {self.step}. The green paths were trained on."
        return Tree("A search tree", note, build_branch(self.root))


def _get_observation(node: Node) -> str:
    return node.environment.messages[-1]["content"]


def _build_critique_prompt(first: Turn, child: Node) -> list[Message]:
    prefill = first.messages[-1:] if get_prefill(first.messages) else []
    remark = ANSWER_AGAIN if child.episode else f"{_get_observation(child)}\n\n{TRY_ANOTHER}"
    history = first.messages[: len(first.messages) - len(prefill)]
    return [*history, {"role": "assistant", "content": first.reply}, {"role": "user", "content": remark}, *prefill]
