"""`task=role_play`: the next reply of a character, scored by a judge."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tenfold.agents.agent import Agent
from tenfold.agents.judge import Criterion
from tenfold.agents.judged import JudgedTask, JudgeInput
from tenfold.episode import Episode, Problem
from tenfold.tasks.base import RewardPart
from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.table import Record
from tenfold.tasks.datasets.table_task import TableTask
from tenfold_cpo.conversation import RoleContext
from tenfold_cpo.demo.characters import add_labeled_replies, load_demo_records

IN_CHARACTER = Criterion(
    "Does this sound like something that this character would say?",
    "Weigh four things: consistency with the character, coherence with the dialogue, creativity, and how much it "
    "tells. Length is no merit.",
)
NAME_COLUMNS = ["name", "character_name", "char_name", "role"]
PROFILE_COLUMNS = ["profile", "character_profile", "system_prompt"]


@dataclass(eq=False, kw_only=True)
class RolePlay(JudgedTask, TableTask):
    """Reply in character. The data is a table of names and profiles, or by default the built-in characters."""

    partner: Agent = field(default_factory=Agent)  # the simulated user

    @property
    def expected_columns(self) -> list[str]:
        return [*NAME_COLUMNS, *PROFILE_COLUMNS]

    def generate_records(self) -> list[Record]:
        return load_demo_records()

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[RoleContext]:
        def parse_role(row: Fields) -> RoleContext:
            opening = row.get_text("opening", default="Hello.")
            role = RoleContext(
                row.get_text(*NAME_COLUMNS),
                row.get_text(*PROFILE_COLUMNS),
                row.get_text("scene", "situation", default=""),
                [opening],
            )
            role.solution, role.columns = row.get_text("solution", default="") or None, row.record
            if response := row.get_text("response", default=""):
                role.labeled_replies = [(response, row.get_number("score"))]
            return role

        roles = Fields.parse_all(records, key, source, parse_role)
        is_demo = key == "task" and not (self.path or self.hub.name)
        if is_demo:
            add_labeled_replies(roles)
        return roles

    def get_split_key(self, problem: Problem) -> str:
        """Return the normalized name, so that all scenes of a character are in the same split."""
        return " ".join(problem.data.name.casefold().split())

    def build_judge_input(self, episode: Episode) -> JudgeInput:
        return JudgeInput(episode.problem.data.context, episode.turns[-1].reply.strip(), IN_CHARACTER)

    def get_reward_parts(self) -> list[RewardPart]:
        return [RewardPart("judge", text=f"A judge scores the reply from 0 to 1. {IN_CHARACTER.question}")]
