"""`task=lookups`: questions generated from an installed package, whose answers are checked without a judge."""

import ast
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from tenfold.episode import Episode, Problem
from tenfold.tasks.base import Environment, Feedback
from tenfold.tasks.datasets.table import Record
from tenfold.utils.errors import require
from tenfold_reposearch_r1.agent import ACTION, ANSWER, AgentEnvironment, EpisodeLimits, Question
from tenfold_reposearch_r1.repository import ROOT
from tenfold_reposearch_r1.task import AnswerMethod, RepoQATask, get_final_answer

# Templates by question kind. The answer is the fact that the template omits.
QUESTIONS = {
    "file": "Which file defines the function {name}?",
    "line": "On which line of {file} is the function {name} defined?",
    "name": "Which function is defined on line {line} of {file}?",
}
ITEM_PATTERN = re.compile(r"[\w/]+(?:\.py)?")
MAX_MENU_ANSWERS = 8


def extract_items(text: str) -> list[str]:
    """Extract the distinct identifiers, numbers and paths of `text`, in order."""
    return list(dict.fromkeys(item.removeprefix(f"{ROOT}/") for item in ITEM_PATTERN.findall(text)))


@dataclass(eq=False, kw_only=True)
class LookupsTask(RepoQATask):
    """Asks for a function's file, its line number, or the function at a line."""

    package: str = "requests"  # the installed package to ask about, unless task.root is set
    menu: bool = False  # constrains completions to a list, for a model that cannot write commands

    @property
    def directory(self) -> Path:
        if self.root:
            return super().directory
        spec = find_spec(self.package) if self.package.isidentifier() else None
        directories = list(spec.submodule_search_locations or []) if spec else []
        require(directories, f"task.package: no package {self.package} is installed.")
        return Path(directories[0])

    def list_input_files(self) -> dict[str, list[Path]]:
        return {"package": list(self.get_repository().readable_files.values())}

    def generate_records(self) -> list[Record]:
        """Generate one question of each kind for every function whose name is defined exactly once."""
        texts = {path: text for path, text in self.get_repository().texts.items() if path.endswith(".py")}
        definition_counts = Counter(name for text in texts.values() for name in re.findall(r"def (\w+)\(", text))
        records = []
        for path, text in texts.items():
            try:
                nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
            except SyntaxError, RecursionError:  # skip a file that this Python version cannot parse
                continue
            for node in nodes:
                if definition_counts[node.name] != 1:
                    continue
                facts = {"name": node.name, "file": path.removeprefix(f"{ROOT}/"), "line": str(node.lineno)}
                for kind, template in QUESTIONS.items():
                    given = {part: value for part, value in facts.items() if f"{{{part}}}" in template}
                    record = {"question": template.format(**facts), "answer": facts[kind]}
                    records.append(record | {"kind": kind, "function": node.name, "given": given})
        require(records, f"{self.directory} defines no Python functions to ask about.")
        return records

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[Question]:
        require(key == "task", f"task=lookups generates its questions. For {key}, use task=repo_qa.")
        return [
            Question(row["question"], row["answer"], self.get_repository(), "", row["kind"], row) for row in records
        ]

    def get_split_key(self, problem: Problem) -> str:
        return problem.data.columns["function"]

    def require_gradable(self, problem: Problem) -> None:
        pass

    def environment(self, problem: Problem) -> Environment:
        if self.menu and self.method == AnswerMethod.agent:
            return MenuEnvironment(problem.data, self.limits)
        return super().environment(problem)

    async def compute_answer_score(self, episode: Episode) -> float:
        """Return 1 if the reference is the only item of its kind that the answer adds to the question, or else 0."""
        question = episode.problem.data
        source = question.repository.texts.values()

        def is_function(item: str) -> bool:
            return any(f"def {item}(" in text for text in source)

        predicates = {"file": lambda item: item.endswith(".py"), "line": str.isdecimal}
        is_of_kind = predicates.get(question.benchmark, is_function)
        question_items = set(extract_items(question.question)) - {question.reference}
        answer_items = set(filter(is_of_kind, extract_items(get_final_answer(episode))))
        return float(answer_items - question_items == {question.reference})


class MenuEnvironment(AgentEnvironment):
    """Constrains the agent to five commands built from the question, and to answers from the last tool result."""

    requires_thought: ClassVar[bool] = False

    def __init__(self, question: Question, limits: EpisodeLimits) -> None:
        super().__init__(question, limits)
        given = {"name": "main", "file": "__init__.py", "line": "1"} | question.columns["given"]
        text, file = f"'def {given['name']}('", shlex.quote(f"{ROOT}/{given['file']}")
        commands = [
            f"list_files_in_folder {ROOT}",
            f"review_file -f {file} -s {given['line']} -e {given['line']}",
            f"search_file_in_folder -f {shlex.quote(Path(given['file']).name)} -p {ROOT}",
            f"search_symbol_in_file -i {text} -f {file}",
            f"search_keyword_in_folder -k {text} -p {ROOT}",
        ]
        self.choices = self.search_choices = [f"{ACTION}\n```bash\n{command}\n```" for command in commands]

    def build_prompt(self, question: Question) -> tuple[str, str]:
        return "Search the repository, and then answer.", question.question

    async def step(self, reply: str) -> Feedback:
        feedback = await super().step(reply)
        if not feedback.done:
            answers = [f"{ANSWER} {item}" for item in extract_items(self.tool_result)[:MAX_MENU_ANSWERS] or ["none"]]
            can_search = self.turn_count + 1 < self.limits.turns
            self.choices = answers + self.search_choices if can_search else answers
        return feedback
