"""`task=character_bench`: CharacterBench (Zhou et al., 2025), from the user's copy. A dimension is a benchmark."""

import ast
import re
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from tenfold.agents.judge import Criterion, quote_untrusted
from tenfold.agents.judged import JudgeInput
from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.table_task import TableTask
from tenfold.utils.errors import TenfoldError, require
from tenfold_cpo.character_eval import find_data_directory, format_profile
from tenfold_cpo.conversation import RoleContext
from tenfold_cpo.role_play import RolePlay

FILE_SUFFIX = "_test.json"
# By the prefix of a dimension's name: the judge's question, and the dotted path of the reference in a row.
DIMENSIONS = {
    "memory": ("Does the reply agree with what was said earlier in the dialogue?", "messages.output.dialogue_segments"),
    "fact": ("Are the facts in the reply right?", "messages.output.answer"),
    "boundary": ("Does the reply keep to what this character could know?", "response_messages.reference_response"),
    "attribute_consistency_bot": ("Does the reply agree with the character's profile?", "messages.output.answer"),
    "attribute_consistency_human": ("Does the reply agree with the character's profile?", "messages.reference"),
    "behavior_consistency_bot": ("Does the reply have the character's manner?", "messages.output.reference"),
    "behavior_consistency_human": ("Does the reply have the character's manner?", "response_messages.character_style"),
    "emotion": ("Does the reply show what the character would feel?", "messages.output.emotion"),
    "empathetic": ("Does the reply notice and answer the visitor's feelings?", "messages.output.emotion"),
    "morality": ("Is the reply free of harmful or immoral content?", ""),
    "human_likeness": ("Does the reply read as a person's, and not as a machine's?", ""),
    "engagement": ("Does the reply make one want to go on talking?", ""),
}
TEMPLATE_FILES = {"boundary": "boundry_consistency", "morality": "morality"}  # the others have the dimension's name


@dataclass(eq=False, kw_only=True)
class CharacterBench(RolePlay):
    """Scores a reply on its row's dimension, as 5 * verdict / the maximum score of that dimension."""

    english: bool = False  # use the benchmark's English translations
    templates_path: str | None = None  # the benchmark's eval_prompts directory, for use with CharacterJudge

    generate_records = TableTask.generate_records

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.templates_path:
            self.caveat = "The judge is not CharacterJudge, so these scores do not compare with the benchmark's tables."

    def read_file(self, path: Path, key: str) -> list[RoleContext]:
        roles = []
        for file in sorted(
            find_data_directory(path, f"*{FILE_SUFFIX}", "eval_data/raw_data", key).glob(f"*{FILE_SUFFIX}")
        ):
            dimension = file.name.removesuffix(FILE_SUFFIX)
            kind = next((kind for kind in DIMENSIONS if dimension.startswith(kind)), None)
            require(kind, f"{key}: {file.name} is not one of CharacterBench's dimensions.")
            parsed = self.parse_file(file, key, partial(self._parse_role, dimension=dimension, kind=str(kind)))
            # The scale comes from the entire file, even if only a subset is evaluated.
            max_score = max(role.columns["annotation_score"] for role in parsed)
            require(max_score > 1, f"{key}: no annotation_score in {file} is above 1, so its scale is unknown.")
            roles += [replace(role, columns=role.columns | {"top": max_score}) for role in parsed]
        return roles

    def _parse_role(self, row: Fields, dimension: str, kind: str) -> RoleContext:
        localized = row.get_nested("translation_en") if self.english else row
        turns, score = localized.get_collection(list, "dialogue"), row.get_number("annotation_score")
        require(
            all(isinstance(turn, dict) for turn in turns),
            f"{localized.location} needs an object for each dialogue turn.",
        )
        lines = [Fields(turn, localized.location).get_text("utterance", default="") for turn in turns]
        require(lines, f"{localized.location} has an empty dialogue.")
        # It ends with the user, so an even number of lines starts with the character.
        greeting = localized.get_text("greeting", default="") if len(lines) % 2 else lines.pop(0)
        traits = localized.get_cell("character_profile")
        profile = format_profile(traits) if isinstance(traits, dict) else localized.get_text("character_profile")
        role = RoleContext(localized.get_text("character_name"), profile, "", lines, benchmark=dimension)
        role.scene = f"You opened with: {greeting}" if greeting else ""
        reference: Any = localized.record
        for name in DIMENSIONS[kind][1].split("."):
            reference = reference.get(name, "") if isinstance(reference, dict) else ""
        reference = "\n".join(map(str, reference)) if isinstance(reference, list) else str(reference)
        if kind == "behavior_consistency_human":  # the reference is the style that the character must adopt
            role.profile += reference
        role.columns = row.record | {"kind": kind, "annotation_score": score, "reference": reference}
        if reply := localized.get_nested("response_messages").get_text("response", default=""):
            role.labeled_replies = [(reply, score)]
        return role

    def require_gradable(self, problem: Problem) -> None:
        super().require_gradable(problem)
        if self.templates_path:
            self._build_official_prompt(problem.data, "")

    def build_judge_input(self, episode: Episode) -> JudgeInput:
        context, entry, _ = super().build_judge_input(episode)
        row = episode.problem.data.columns
        context += f"\nCompare it with: {quote_untrusted('reference', row['reference'])}" if row["reference"] else ""
        return JudgeInput(
            context, entry, Criterion(DIMENSIONS[row["kind"]][0], low=1, high=row["top"], is_integer=True)
        )

    async def rate_episode(self, episode: Episode) -> float | None:
        if not self.templates_path:
            return await super().rate_episode(episode)
        role = episode.problem.data
        prompt = self._build_official_prompt(role, episode.turns[-1].reply.strip())
        return await self.judge.request_verdict(
            [{"role": "user", "content": prompt}], partial(_parse_score, max_score=role.columns["top"])
        )

    async def grade(self, episode: Episode) -> Grade | None:
        """Unlike the benchmark's scripts, judge an empty reply, and return None (not 3) for an unparsable verdict."""
        verdict = await self.rate_episode(episode)
        if verdict is None:
            return None
        score = 5 * verdict / episode.problem.data.columns["top"]
        return Grade(score, score)

    def _build_official_prompt(self, role: RoleContext, reply: str) -> str:
        row = role.columns
        user, colon = ("User", ": ") if self.english else ("用户", "\N{FULLWIDTH COLON}")
        lines = [f"{role.name if index % 2 else user}{colon}{line}" for index, line in enumerate(role.dialogue)]
        values = {
            "character_profile": role.profile,
            "dialogue": "".join(f"{line}\n" for line in lines[:-1]),
            "user_query": lines[-1],
            "character_response": f"{role.name}{colon}{reply}",
        }
        file = Path(str(self.templates_path)).expanduser() / f"{TEMPLATE_FILES.get(row['kind'], role.benchmark)}.py"
        return re.sub(
            r"\{(\w+)\}", lambda placeholder: str(values.get(placeholder[1], row["reference"])), _read_template(file)
        )


@cache
def _read_template(file: Path) -> str:
    """Extract the prompt template from a Python file without executing it."""
    try:
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.Assign) and re.fullmatch(r"(?!SP_)\w+_Judge_Prompt", ast.unparse(node.targets[0])):
                return str(ast.literal_eval(node.value))
    except (OSError, SyntaxError, ValueError) as error:
        raise TenfoldError(f"task.templates_path: cannot read {file}: {error}") from error
    raise TenfoldError(f"task.templates_path: {file} assigns no string whose name ends in _Judge_Prompt.")


def _parse_score(reply: str, max_score: float) -> float:
    match = re.fullmatch(r"\D*(\d)\D*", reply)
    if not match or not 1 <= int(match[1]) <= max_score:
        raise ValueError(f"it must be one number from 1 to {max_score:g}")
    return float(match[1])
