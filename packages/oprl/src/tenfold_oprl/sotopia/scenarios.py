"""SOTOPIA's characters and scenarios, the reader of its files, and what is visible to each side."""

import json
import re
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.table import Record, read_text
from tenfold.tasks.datasets.table_task import TableTask
from tenfold.utils.errors import TenfoldError, require

PERSONALITY_FIELDS = ("big_five", "personality_and_values", "decision_making_style")
PRIVATE_SECTION = re.compile(r"""<p viewer=["']?(\w+)["']?>(.*?)(?:</p>|$)""", re.DOTALL)
GOAL_TAGS = re.compile(r"</?(?:extra_info|clarification_hint|strategy_hint)>")


class Relationship(IntEnum):
    """SOTOPIA's relationship levels, which determine how much of a profile the other side sees."""

    stranger = 0
    known_by_name = 1
    acquaintance = 2
    friend = 3
    partner = 4
    family = 5


@dataclass
class Character:
    """A character's profile."""

    name: str
    public: str
    personality: str
    secret: str

    def describe(self, relationship: int) -> str:
        """Return the part of the profile that is visible at this relationship level. It never includes the secret."""
        visible_parts = [f"{self.name}.", self.public, self.personality][:relationship]
        return " ".join(visible_parts).strip() or "A stranger to you."

    @property
    def full_description(self) -> str:
        """The complete profile, including the secret."""
        description = self.describe(Relationship.friend)
        return f"{description} Secret: {self.secret}" if self.secret else description


@dataclass
class Scenario:
    """A scenario with one pair of characters, and the side that the policy plays."""

    description: str
    characters: list[Character]
    goals: list[str]
    relationship: int
    side: int = 0
    benchmark: str = ""
    columns: Record = field(default_factory=dict)
    solution = None

    @property
    def question(self) -> str:
        return self.description

    def describe_for(self, side: int | None) -> str:
        """Return the description without the sections hidden from `side`. None is the judge, which sees all."""

        def filter_section(section: re.Match[str]) -> str:
            viewer, text = section.groups()
            return text if side is None or viewer == f"agent_{side}" else ""

        return PRIVATE_SECTION.sub(filter_section, self.description).strip()


def read_scenarios(task: TableTask, directory: Path, key: str) -> list[Scenario]:
    """Read SOTOPIA's files, except relationship_profiles.jsonl, whose background stories reveal the secrets."""
    require(directory.is_dir(), f"{key}: {directory} is not a directory of SOTOPIA's files.")

    def read_rows_by_id(name: str, id_column: str) -> dict[str, Fields]:
        return dict(task.parse_file(directory / f"{name}.jsonl", key, lambda row: (row.get_text(id_column, "pk"), row)))

    agents = read_rows_by_id("agent_profiles", "agent_id")
    environments = read_rows_by_id("environment_profiles", "env_id")
    hard_ids = _read_hard_ids(directory / "hard_env_ids.json", key)

    def parse_combination(row: Fields) -> tuple[str, Scenario]:
        agent_ids = list(map(str, row.get_collection(list, "agent_ids")))
        environment = environments.get(row.get_text("env_id"))
        if environment is None or len(agent_ids) != 2 or not set(agent_ids) <= agents.keys():
            raise TenfoldError(f"{row.location} needs a scenario and two characters that the other files define.")
        goals = [GOAL_TAGS.sub("", str(goal)) for goal in environment.get_collection(list, "agent_goals")]
        require(len(goals) == 2, f"{environment.location} needs two agent_goals.")
        description = environment.get_text("scenario")
        characters = [_parse_character(agents[agent_id]) for agent_id in agent_ids]
        scenario = Scenario(description, characters, goals, _parse_relationship(environment), columns=row.record)
        if hard_ids:
            scenario.benchmark = "hard" if row.get_text("env_id") in hard_ids else "other"
        return row.get_text("combo_id", "pk"), scenario

    return list(dict(task.parse_file(directory / "env_agent_combo_storages.jsonl", key, parse_combination)).values())


def _parse_relationship(row: Fields) -> int:
    relationship = row.get_number("relationship")
    require(relationship in list(Relationship), f"{row.location}: its relationship must be from 0 to 5.")
    return int(relationship)


def _parse_character(row: Fields) -> Character:
    def get_optional_text(name: str) -> str:
        return row.get_text(name, default="")

    demographics = ", ".join(filter(None, map(get_optional_text, ("age", "gender", "occupation"))))
    name = f"{row.get_text('first_name')} {get_optional_text('last_name')}".strip()
    public = f"{demographics}. {get_optional_text('public_info')}".strip(". ") + "."
    personality = " ".join(map(get_optional_text, PERSONALITY_FIELDS)).strip()
    return Character(name, public, personality, get_optional_text("secret"))


def _read_hard_ids(file: Path, key: str) -> set[str]:
    try:
        return set(json.loads(read_text(file, key))) if file.exists() else set()
    except (ValueError, TypeError, RecursionError) as error:
        raise TenfoldError(f"{key}: {file} must be a JSON list of scenario ids ({error}).") from error
