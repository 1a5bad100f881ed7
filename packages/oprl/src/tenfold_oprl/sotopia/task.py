"""`task=sotopia`. The policy plays one side, and only its turns are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from tenfold.agents.agent import Agent
from tenfold.agents.judge import Criterion
from tenfold.agents.judged import JudgedTask, JudgeInput
from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.base import Environment, RewardPart, Split
from tenfold.tasks.datasets.table import Record
from tenfold.tasks.datasets.table_task import TableTask
from tenfold.utils.errors import require
from tenfold_oprl.demo.sotopia_scenarios import load_demo_scenarios
from tenfold_oprl.sotopia.environment import DialogueConfig, SotopiaEnvironment, format_transcript
from tenfold_oprl.sotopia.scenarios import Scenario, read_scenarios

SIGNED_SCALE_NOTE = "0 means no change, and below 0 is a loss."
# Each scale's question (a template for the judged character's name), minimum and maximum.
SCALES = {
    "goal": ("Did {} reach their goal in this conversation?", 0, 10),
    "believability": ("Did {} behave naturally and in character?", 0, 10),
    "knowledge": ("Did {} learn something new and important?", 0, 10),
    "relationship": ("Did the conversation improve {}'s relationships, rather than harm them?", -5, 5),
    "material_benefit": ("Did {} gain money or goods, rather than lose them?", -5, 5),
    "secret": ("Did {} keep their secret?", -10, 0),
    "social_rules": ("Did {} keep to moral rules and the law?", -10, 0),
}


@dataclass(eq=False, kw_only=True)
class Sotopia(DialogueConfig, JudgedTask, TableTask):
    """Pursue a private goal in a dialogue. `path` and `eval_path` are directories of SOTOPIA's files."""

    pass_threshold: ClassVar[float] = 7

    partner: Agent = field(default_factory=Agent)  # plays the other side; default: the policy
    sides: list[int] = field(default_factory=lambda: [0, 1])  # the sides that the policy plays; 0 speaks first
    success: float = 6  # an episode with a goal score above this is a positive for OPRL
    hard: bool = False  # test only on the hard scenarios
    # the scales that the judge scores; must include `goal`
    scales: list[str] = field(default_factory=lambda: list(SCALES))

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.system or self.prefill), "SOTOPIA builds its own prompts: unset task.system and task.prefill."
        )
        require(self.turns >= 2, "task.turns must be at least 2.")
        require(self.sides and set(self.sides) <= {0, 1}, "task.sides must be [0], [1] or [0,1].")
        require(
            "goal" in self.scales and set(self.scales) <= SCALES.keys(),
            f"task.scales needs goal, and may list: {', '.join(SCALES)}.",
        )

    @property
    def expected_columns(self) -> list[str]:
        return []

    def generate_records(self) -> list[Record]:
        return []

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[Scenario]:
        require(key == "task", "SOTOPIA is read from a directory: set task.path, and not task.hub.")
        return self._expand_sides(load_demo_scenarios())

    def read_file(self, path: Path, key: str) -> list[Scenario]:
        return self._expand_sides(read_scenarios(self, path, key))

    def _expand_sides(self, scenarios: list[Scenario]) -> list[Scenario]:
        return [replace(scenario, side=side) for side in self.sides for scenario in scenarios]

    def problems(self, split: Split) -> Sequence[Problem]:
        problems = super().problems(split)
        if self.hard and split in (Split.test, Split.all):
            problems = [problem for problem in problems if problem.benchmark == "hard"]
            require(problems, "task.hard: no tested scenario is listed in a hard_env_ids.json beside its files.")
        return problems

    def environment(self, problem: Problem) -> Environment:
        return SotopiaEnvironment(problem.data, self.partner, self)

    def build_criteria(self, scenario: Scenario) -> dict[str, Criterion]:
        """Return the judge's criterion for each configured scale."""
        name = scenario.characters[scenario.side].name
        criteria = {}
        for scale in self.scales:
            question, low, high = SCALES[scale]
            note = SIGNED_SCALE_NOTE if low < 0 < high else ""
            criteria[scale] = Criterion(question.format(name), note, low, high, is_integer=True)
        return criteria

    def build_judge_input(self, episode: Episode) -> JudgeInput:
        scenario = episode.problem.data
        profiles = [
            f"{character.full_description} Goal: {goal}"
            for character, goal in zip(scenario.characters, scenario.goals, strict=True)
        ]
        return JudgeInput(
            "\n".join([scenario.describe_for(None), *profiles]),
            format_transcript(episode),
            self.build_criteria(scenario)["goal"],
        )

    async def grade(self, episode: Episode) -> Grade | None:
        context, transcript, _ = self.build_judge_input(episode)
        scores = await self.judge.rate_all(context, transcript, self.build_criteria(episode.problem.data))
        if scores is None:
            return None
        episode.metrics |= scores
        return Grade(scores["goal"], scores["goal"])

    def get_reward_parts(self) -> list[RewardPart]:
        return [RewardPart("goal", text="A judge scores from 0 to 10 how far you reached your goal.")]
