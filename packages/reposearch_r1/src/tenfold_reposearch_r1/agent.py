"""RepoQA-Agent: each turn is a thought and one command, or the answer."""

import re
from dataclasses import dataclass, field
from typing import ClassVar

from tenfold.tasks.base import Environment, Feedback
from tenfold.tasks.datasets.table import Record
from tenfold.tasks.graders.answers import strip_reasoning
from tenfold_reposearch_r1.repository import ROOT, Passage, Repository
from tenfold_reposearch_r1.tools import USAGE, RepositoryTools, ToolError, truncate_middle

THOUGHT, ACTION, ANSWER = "### Thought:", "### Action:", "### Answer:"
COMMAND_PATTERN = re.compile(r"\s*```(?:bash|sh)?[ \t]*\n\s*([^\n]+)\n\s*```\s*")
CITE_INSTRUCTION = "Name the places that it rests on as FILE:LINE."
FORMAT_INSTRUCTION = (
    f"Each of your turns takes one of two forms. To search:\n{THOUGHT} your reasoning\n{ACTION}\n```bash\n"
    f"one command\n```\nTo finish:\n{ANSWER} your complete answer. {CITE_INSTRUCTION}"
)
SYSTEM_PROMPT = "\n".join(
    [
        "You answer a question about a code repository by searching it. Paths are absolute. The commands are:",
        *(f"- {name} {form}: {meaning}" for name, (form, meaning) in USAGE.items()),
        FORMAT_INSTRUCTION,
    ]
)
REMINDER_TURNS = 5  # with fewer remaining turns, each observation states their count
MAX_LISTING_CHARACTERS = 3000


@dataclass
class Question:
    """A question about `repository`, with its reference answer."""

    question: str
    reference: str
    repository: Repository
    code: str = ""  # code that accompanies the question
    benchmark: str = ""
    columns: Record = field(default_factory=dict)
    solution = None

    @property
    def prompt_text(self) -> str:
        return f"Question: {self.question}" + (f"\nThe asker's code:\n{self.code}" if self.code else "")


@dataclass
class EpisodeLimits:
    """The budgets of one episode."""

    turns: int = 10  # the maximum number of turns, including the answer
    characters: int = 5000  # the maximum length of one tool result or retrieved passage
    passages: int = 10  # the total number of passages for the retrieval baselines


class QAEnvironment(Environment):
    """The base environment of the agent and of the baselines."""

    def __init__(self, question: Question, limits: EpisodeLimits, system: str, user_prompt: str) -> None:
        self.question, self.limits, self.turn_count = question, limits, 0
        self.viewed_passages: list[Passage] = []
        super().__init__([{"role": "system", "content": system}, {"role": "user", "content": user_prompt}])

    def extract_answer(self, reply: str) -> str | None:
        """Return the text after the answer heading, or None if `reply` has none outside its reasoning."""
        _, heading, answer = strip_reasoning(reply).partition(ANSWER)
        return answer.strip() if heading else None

    def append_exchange(self, reply: str, response: str) -> None:
        """Append the model's `reply` and the environment's `response` to the conversation."""
        self.messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": response}]

    def build_final_notes(self, reply: str) -> dict[str, float | str]:
        """Build the notes of the last turn, from which the task grades the episode."""
        notes: dict[str, float | str] = {}
        if (answer := self.extract_answer(reply)) is not None:
            notes["answer"] = answer
        if self.viewed_passages:
            notes["read"] = ", ".join(dict.fromkeys(map(str, self.viewed_passages)))
        return notes


class AgentEnvironment(QAEnvironment):
    """The agent's tool-calling loop."""

    requires_thought: ClassVar[bool] = True

    def __init__(self, question: Question, limits: EpisodeLimits) -> None:
        self.failures = {"malformed": 0, "tool_errors": 0}
        super().__init__(question, limits, *self.build_prompt(question))

    def build_prompt(self, question: Question) -> tuple[str, str]:
        """Return the system and the user message. The latter lists two directory levels if they fit, or else one."""
        children = question.repository.children
        listing = []
        for path in children[ROOT]:
            listing += [path, *children.get(path.rstrip("/"), [])]
        if len("\n".join(listing)) > MAX_LISTING_CHARACTERS:
            listing = children[ROOT]
        listing_text = truncate_middle("\n".join(listing), MAX_LISTING_CHARACTERS)
        return SYSTEM_PROMPT, f"The repository is at {ROOT}. It holds:\n{listing_text}\n\n{question.prompt_text}"

    async def step(self, reply: str) -> Feedback:
        """Run the reply's command. The step reward is 1 on success, -1 on failure, and 0 for the answer."""
        self.turn_count += 1
        if self.extract_answer(reply) is not None:
            return Feedback(metrics=dict(self.failures), notes=self.build_final_notes(reply))
        reward, result = self._execute_action(strip_reasoning(reply))
        self.tool_result = truncate_middle(result, self.limits.characters)
        remaining_turns = self.limits.turns - self.turn_count
        self.append_exchange(reply, f"{self.tool_result}\n\n{_format_reminder(remaining_turns)}".strip())
        done = remaining_turns == 0
        notes = self.build_final_notes(reply) if done else {}
        return Feedback(done, reward, metrics=dict(self.failures), notes=notes)

    def _execute_action(self, reply: str) -> tuple[float, str]:
        preamble, _, action = reply.partition(ACTION)
        command = COMMAND_PATTERN.fullmatch(action)
        if not command or preamble.count(THOUGHT) != self.requires_thought:
            self.failures["malformed"] += 1
            return -1.0, f"That turn has the wrong form. {FORMAT_INSTRUCTION}"
        try:
            return 1.0, RepositoryTools(self.question.repository, self.viewed_passages).run_command(command[1])
        except ToolError as error:
            self.failures["tool_errors"] += 1
            return -1.0, str(error)


def _format_reminder(remaining_turns: int) -> str:
    if remaining_turns == 1:
        return "Give your answer now."
    return f"Searches left: {remaining_turns - 1}." if 0 < remaining_turns < REMINDER_TURNS else ""
