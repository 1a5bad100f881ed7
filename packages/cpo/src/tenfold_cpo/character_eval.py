"""`task=character_eval`: CharacterEval (Tu et al., 2024), from the user's copy and with the user's judge."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from tenfold.agents.judge import Criterion, quote_untrusted
from tenfold.agents.judged import JudgeInput
from tenfold.episode import Episode, Grade
from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.table import read_mapping
from tenfold.tasks.datasets.table_task import TableTask
from tenfold.utils.errors import TenfoldError, require
from tenfold_cpo.conversation import RoleContext
from tenfold_cpo.role_play import RolePlay

METRIC_GROUPS = {
    "conversation": {
        "Fluency": "Is the reply fluent and natural in its language?",
        "Coherence": "Does the reply follow from what was just said?",
        "Consistency": "Does the reply agree with what the character said earlier?",
    },
    "character": {
        "Exposure": "Does the reply show knowledge from the character's profile?",
        "Accuracy": "Is what the reply says about the character and their world correct?",
        "Hallucination": "Does the reply keep clear of things that the character could not know?",
        "Behavior": "Are the actions and gestures in the reply those of this character?",
        "Utterance": "Is the manner of speaking that of this character?",
    },
    "attractiveness": {
        "Humanlikeness": "Does the reply read as a person's, and not as a machine's?",
        "Communication_skills": "Does the reply handle the other speaker with skill and tact?",
        "Diversity": "Is the reply expressive and varied?",
        "Empathy": "Does the reply respond to the other speaker's feelings?",
    },
}
CRITERIA = {
    name: Criterion(question, low=1, high=5) for group in METRIC_GROUPS.values() for name, question in group.items()
}
NEXT_LINE_INSTRUCTION = "Give your next line, and nothing else."


def format_profile(traits: dict[str, object]) -> str:
    """Return one "trait: value" line per entry."""
    return "\n".join(f"{trait}: {value}" for trait, value in traits.items())


def find_data_directory(path: Path, pattern: str, subdirectory: str, key: str) -> Path:
    """Return whichever of `path` and `path / subdirectory` first contains a file that matches `pattern`."""
    for directory in (path, path / subdirectory):
        if any(directory.glob(pattern)):
            return directory
    raise TenfoldError(f"{key}: neither {path} nor {path / subdirectory} is a directory that contains {pattern}.")


@dataclass(eq=False, kw_only=True)
class CharacterEval(RolePlay):
    """Scores the first line of a reply on the metrics that the benchmark lists for its row, each from 1 to 5."""

    generate_records = TableTask.generate_records
    caveat = "The benchmark reports `overall`, and from its own scorer: these figures do not compare with its tables."

    def read_file(self, path: Path, key: str) -> list[RoleContext]:
        directory = find_data_directory(path, "test_data.jsonl", "data", key)
        profiles, metrics = (
            read_mapping(directory / name, key) for name in ("character_profiles.json", "id2metric.jsonl")
        )

        def parse_role(row: Fields) -> RoleContext:
            name, metric_names = row.get_text("role"), [entry[0] for entry in metrics.get(row.get_text("id"), [])]
            require(isinstance(profiles.get(name), dict), f"{row.location}: character_profiles.json has no {name}.")
            require(
                set(metric_names) <= CRITERIA.keys(),
                f"{row.location}: id2metric.jsonl has an unknown metric in {metric_names}.",
            )
            role = RoleContext(
                name, format_profile(profiles[name]), "", [f"{row.get_text('context')}\n\n{NEXT_LINE_INSTRUCTION}"]
            )
            role.columns = row.record | {"metrics": metric_names}
            return role

        return self.parse_file(directory / "test_data.jsonl", key, parse_role)

    def build_judge_input(self, episode: Episode) -> JudgeInput:
        judge_input, role = super().build_judge_input(episode), episode.problem.data
        dialogue = role.dialogue[0].removesuffix(NEXT_LINE_INSTRUCTION).strip()
        context = f"{role.setting}\n{quote_untrusted('dialogue', dialogue)}"
        return JudgeInput(context, judge_input.entry.partition("\n")[0], judge_input.criterion)

    async def grade(self, episode: Episode) -> Grade | None:
        """Return the mean over the row's metrics, or None if the benchmark lists none for it."""
        criteria = {name: CRITERIA[name] for name in episode.problem.data.columns["metrics"]}
        scores = criteria and await self.judge.rate_all(*self.build_judge_input(episode)[:2], criteria)
        if not scores:
            return None
        episode.metrics |= scores
        return Grade(fmean(scores.values()), fmean(scores.values()))

    def compute_benchmark_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the mean of each metric group, and `overall`, the mean of the groups."""
        groups = {
            name: fmean(map(means.__getitem__, metrics))
            for name, metrics in METRIC_GROUPS.items()
            if metrics.keys() <= means.keys()
        }
        return groups | ({"overall": fmean(groups.values())} if len(groups) == len(METRIC_GROUPS) else {})
