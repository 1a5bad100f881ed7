"""CharacterArena: each model has a complete conversation, and a judge compares each pair in both orders."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, permutations
from statistics import fmean
from typing import Any

from tenfold.agents.agent import Agent
from tenfold.agents.judge import Judge
from tenfold.agents.registry import AgentRegistry
from tenfold.episode import Episode, Grade, Problem
from tenfold.evaluation.evaluator import EvalConfig
from tenfold.exhibits import Table
from tenfold.run.run import Run
from tenfold.tasks.episode_runner import run_episode
from tenfold.tasks.failures import FailureKind, mark_failed
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import ContentFilteredError, EnvironmentFailedError, require
from tenfold.utils.seeds import derive_seed
from tenfold.utils.statistics import compute_wilson_interval, format_with_interval
from tenfold_cpo.conversation import ConversationEnvironment
from tenfold_cpo.role_play import IN_CHARACTER, RolePlay

SPLIT = "arena"
SCENES_PER_CHUNK = 16


@dataclass
class ArenaConfig:
    """The settings of a tournament."""

    matches: int = 50  # per pair of contestants, one per scene; scenes repeat only if there are too few
    turns: int = 15  # the number of in-character replies per conversation
    judge: Judge = field(default_factory=Judge)  # default: `task.judge`

    def __post_init__(self) -> None:
        require(min(self.matches, self.turns) >= 1, "arena.matches and arena.turns must be at least 1.")

    def select_scenes(self, problems: Sequence[Problem]) -> list[Problem]:
        """Return `matches` problems with distinct ids, cycling through `problems` if necessary."""
        selected = EvalConfig(self.matches).select_problems([replace(problem, benchmark="") for problem in problems])
        repeat_indices = (divmod(match_index, len(selected)) for match_index in range(self.matches))
        return [replace(selected[index], id=f"{selected[index].id}.{repeat}") for repeat, index in repeat_indices]


@dataclass
class Tournament:
    """A resumable round-robin tournament between `contestants`."""

    config: ArenaConfig
    task: RolePlay
    contestants: dict[str, Agent]
    seed: int

    async def __call__(
        self, problems: Sequence[Problem], agents: AgentRegistry, run: Run, step: int = 0
    ) -> ArenaResults:
        scenes = self.config.select_scenes(problems)
        completed_ids = run.retain_complete_problems(step, SPLIT, {scene.id: len(self.contestants) for scene in scenes})
        pending = [scene for scene in scenes if scene.id not in completed_ids]
        for chunk in run.iterate_chunks("arena", pending, SCENES_PER_CHUNK, len(scenes) - len(pending)):
            async with agents.generation_session():
                scene_episodes = await deterministic_batching.gather(map(self._run_scene, chunk))
            run.record_episodes(step, SPLIT, [episode for episodes in scene_episodes for episode in episodes])
        outcomes = run.get_outcomes(step, SPLIT)
        arena_results = ArenaResults(list(self.contestants), {scene.id: outcomes[scene.id] for scene in scenes})
        run.show(arena_results.build_table())
        return arena_results

    async def _run_scene(self, scene: Problem) -> list[Episode]:
        """Run one conversation per contestant in `scene`, and judge every pair of conversations."""
        conversations = {
            name: ConversationEnvironment(scene.data, self.task.partner, self.config.turns) for name in self.contestants
        }
        try:
            episodes = await deterministic_batching.gather(
                run_episode(
                    scene,
                    agent.sampler,
                    agent.sampling,
                    derive_seed(self.seed, SPLIT, scene.id, name),
                    conversations[name],
                )
                for name, agent in self.contestants.items()
            )
        except (EnvironmentFailedError, ContentFilteredError) as error:  # the scene counts for no contestant
            episodes = [Episode(scene) for _ in conversations]
            mark_failed(episodes, FailureKind.environment, error.__cause__ or error, "The conversation")
            return episodes
        await self._judge_pairs(scene, conversations, dict(zip(conversations, episodes, strict=True)))
        return episodes

    async def _judge_pairs(
        self, scene: Problem, conversations: dict[str, ConversationEnvironment], episodes: dict[str, Episode]
    ) -> None:
        """Record each match's result in both episodes' metrics, and grade each episode by its mean result."""
        pairs = list(combinations(conversations, 2))
        transcripts = {
            name: conversation.role.format_transcript(len(scene.data.dialogue))
            for name, conversation in conversations.items()
        }
        judge = self.config.judge if self.config.judge.model else self.task.judge
        results = await deterministic_batching.gather(
            judge.prefer(scene.data.context, transcripts[a], transcripts[b], IN_CHARACTER) for a, b in pairs
        )
        for (a, b), result in zip(pairs, results, strict=True):
            if result is not None:
                episodes[a].metrics[_get_metric_key(b)] = result
                episodes[b].metrics[_get_metric_key(a)] = 1 - result
        metric_keys = [_get_metric_key(name) for name in episodes]
        for name, episode in episodes.items():
            episode.turns[0].notes["model"] = name
            if match_scores := [episode.metrics[key] for key in metric_keys if key in episode.metrics]:
                episode.grade = Grade(fmean(match_scores), None)


def _get_metric_key(name: str) -> str:
    return f"against {name}"


@dataclass
class ArenaResults:
    """The win rates of a finished tournament."""

    names: list[str]
    outcomes: dict[str, list[dict[str, Any]]]  # by scene id, each in the order of `names`

    def __post_init__(self) -> None:
        for a, b in combinations(self.names, 2):
            require(self.get_match_scores(a, b), f"The judge gave no usable verdict on any match of {a} and {b}.")

    def get_match_scores(self, name: str, opponent: str) -> list[float]:
        """Return 1, 0.5 or 0 for each judged match that `name` won, tied or lost against `opponent`."""
        index, key = self.names.index(name), _get_metric_key(opponent)
        scene_metrics = [outcomes[index]["metrics"] for outcomes in self.outcomes.values()]
        return [metrics[key] for metrics in scene_metrics if key in metrics]

    def sum_metric(self, key: str) -> int:
        """Sum a metric or outcome field over all conversations."""
        outcomes = [outcome for scene_outcomes in self.outcomes.values() for outcome in scene_outcomes]
        return int(sum((outcome["metrics"] | outcome).get(key, 0) for outcome in outcomes))

    def summarize_match(self, name: str, opponent: str) -> dict[str, Any]:
        """Return the win rate and the counts. A tie counts 0.5, which makes the Wilson interval conservative."""
        scores = self.get_match_scores(name, opponent)
        counts = {"wins": scores.count(1), "ties": scores.count(0.5), "losses": scores.count(0)}
        rate = {"win_rate": fmean(scores), "interval": compute_wilson_interval(sum(scores), len(scores))}
        return rate | counts | {"failed": len(self.outcomes) - len(scores)}

    @property
    def ranking(self) -> dict[str, float]:
        """Each contestant's mean win rate, in descending order."""
        means = {a: fmean(fmean(self.get_match_scores(a, b)) for b in self.names if b != a) for a in self.names}
        return dict(sorted(means.items(), key=lambda item: -item[1]))

    @property
    def matrix(self) -> dict[str, dict[str, Any]]:
        """The match summary of each ordered pair of contestants."""
        return {a: {b: self.summarize_match(a, b) for b in self.names if b != a} for a in self.names}

    def build_table(self) -> Table:
        """Return the win rate matrix for the report."""
        ranking, matrix = self.ranking, self.matrix

        def format_cell(match: dict[str, Any] | None) -> str:
            return format_with_interval(match["win_rate"], match["interval"]) if match else ""

        rows = [[a, f"{mean:.3f}", *(format_cell(matrix[a].get(b)) for b in ranking)] for a, mean in ranking.items()]
        failed_count = sum(matrix[a][b]["failed"] for a, b in permutations(self.names, 2)) // 2
        note = (
            f"The row's win rate over the column, with its 95% interval, in {len(self.outcomes)} matches. "
            f"Best first. Matches excluded for lack of a verdict: {failed_count}. "
            f"Conversations truncated by the context limit: {self.sum_metric('out_of_context')}."
        )
        return Table("CharacterArena", note, ["Model", "Mean", *(f"over {name}" for name in ranking)], rows)
