"""`task=repo_qa`: questions about repositories in the SWE-QA or CoReQA schema, judged for completeness."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path, PurePosixPath

from tenfold.agents.judge import Criterion, quote_untrusted
from tenfold.agents.judged import JudgedTask, JudgeInput
from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.base import Environment, RewardPart
from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.table import Record
from tenfold.tasks.datasets.table_task import TableTask
from tenfold.tasks.graders.answers import strip_reasoning
from tenfold.utils.data_files import is_table
from tenfold.utils.errors import require
from tenfold_reposearch_r1.agent import ANSWER, AgentEnvironment, EpisodeLimits, Question
from tenfold_reposearch_r1.baselines import IterativeRetrieval, NoRetrieval, Retrieval
from tenfold_reposearch_r1.repository import Repository

COMPLETENESS = Criterion(
    "Does the reply cover the key points of the reference answer?",
    "Up to 20: most are missing. Up to 40: many are. Up to 60: some are. Up to 80: only minor ones are. Above 80: "
    "none is. Another approach that also solves the asker's problem counts as covering them.",
    low=1,
    high=100,
    is_integer=True,
)


class AnswerMethod(StrEnum):
    """How a question is answered: by the agent, or by one of the baselines."""

    agent = "agent"
    no_retrieval = "no_retrieval"
    bm25 = "bm25"
    iterative = "iterative"


ENVIRONMENTS: dict[AnswerMethod, Callable[[Question, EpisodeLimits], Environment]] = {
    AnswerMethod.agent: AgentEnvironment,
    AnswerMethod.no_retrieval: NoRetrieval,
    AnswerMethod.bm25: Retrieval,
    AnswerMethod.iterative: IterativeRetrieval,
}


def convert_completeness(completeness: float) -> float:
    """Convert a completeness rating from 1 to 100 into r_answer, a multiple of 0.2."""
    return math.ceil(completeness / 20) / 5


@dataclass(eq=False, kw_only=True)
class RepoQATask(JudgedTask, TableTask):
    """Repository question answering. `path` may be a directory with one file per repository, named after it."""

    root: str | None = None  # the repository, or a directory of repositories
    method: AnswerMethod = AnswerMethod.agent  # the agent, or a baseline without tools
    limits: EpisodeLimits = field(default_factory=EpisodeLimits)  # the budgets of one episode
    step_weight: float = 0.1  # the weight of the mean step reward in the episode's reward

    def __post_init__(self) -> None:
        super().__post_init__()
        require(min(vars(self.limits).values()) >= 2, "Each of task.limits must be at least 2.")
        self._repositories: dict[Path, Repository] = {}

    @property
    def directory(self) -> Path:
        require(self.root, "Set task.root to the directory of the repository, or to a directory of repositories.")
        return Path(str(self.root)).expanduser()

    def get_repository(self, name: str = "") -> Repository:
        """Return the cached snapshot of the subdirectory `name`, or of `root` itself."""
        directory = self.directory / name
        if directory not in self._repositories:
            self._repositories[directory] = Repository(directory)
        return self._repositories[directory]

    def list_input_files(self) -> dict[str, list[Path]]:
        if not self.root:
            return {}
        if self.path:
            repositories = list(dict.fromkeys(problem.data.repository for problem in self._list_all_problems()))
        else:
            repositories = [self.get_repository()]
        return {"root": [file for repository in repositories for file in repository.readable_files.values()]}

    def _list_all_problems(self) -> list[Problem]:
        return [*self._source_problems, *(self._test_problems if self.has_test_source else [])]

    @property
    def expected_columns(self) -> list[str]:
        return ["question", "answer", "ground_truth"]

    def read_file(self, path: Path, key: str) -> list[Question]:
        if not path.is_dir():
            return super().read_file(path, key)
        files = [file for file in sorted(path.iterdir()) if is_table(file)]
        require(files, f"{key}: {path} contains no question file.")
        questions = []
        for file in files:
            for question in super().read_file(file, key):
                if not question.benchmark:
                    question.repository, question.benchmark = self.get_repository(file.stem), file.stem
                questions.append(question)
        return questions

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[Question]:
        return Fields.parse_all(records, key, source, self._parse_question)

    def _parse_question(self, row: Fields) -> Question:
        # Only the last path component is used, so that a data file cannot open a directory outside task.root.
        name = PurePosixPath(
            row.get_text("project_root_path", "repository", "repo", default="").replace("\\", "/")
        ).name
        require(name != "..", f"{row.location} names no repository.")
        is_root = name == self.directory.resolve().name and not any((self.directory / name).glob(".git"))
        repository = self.get_repository("" if is_root else name)
        texts = row.get_text("question"), row.get_text("ground_truth", "answer")
        return Question(*texts, repository, row.get_text("related_code", default=""), name, row.record)

    @cached_property
    def _has_multiple_repositories(self) -> bool:
        return len({problem.benchmark for problem in self._source_problems}) > 1

    def get_split_key(self, problem: Problem) -> str:
        """Split by repository if there are several."""
        return problem.benchmark if self._has_multiple_repositories else super().get_split_key(problem)

    def require_gradable(self, problem: Problem) -> None:
        super().require_gradable(problem)
        require(problem.data.repository.texts, f"task.root: {problem.data.repository.directory} contains no text.")

    def environment(self, problem: Problem) -> Environment:
        return ENVIRONMENTS[self.method](problem.data, self.limits)

    def build_judge_input(self, episode: Episode) -> JudgeInput:
        question = episode.problem.data
        context = (
            f"{quote_untrusted('question', question.prompt_text)}\n{quote_untrusted('reference', question.reference)}"
        )
        return JudgeInput(context, get_final_answer(episode), COMPLETENESS)

    async def compute_answer_score(self, episode: Episode) -> float | None:
        """Return r_answer, or None if the judge gives no valid rating."""
        completeness = await self.rate_episode(episode)
        return None if completeness is None else convert_completeness(completeness)

    async def grade(self, episode: Episode) -> Grade | None:
        """Compute R = r_answer + step_weight * (the sum of the step rewards) / depth. The score is r_answer."""
        episode.metrics["no_answer"] = float(not get_final_answer(episode))
        score = await self.compute_answer_score(episode) if get_final_answer(episode) else 0.0
        mean_step_reward = sum(turn.reward for turn in episode.turns) / len(episode.turns)
        return None if score is None else Grade(score, score + self.step_weight * mean_step_reward)

    def get_reward_parts(self) -> list[RewardPart]:
        steps = {"a command runs": 1.0, "a turn is malformed, or its command fails": -1.0}
        return [
            RewardPart("answer", text="From 0 to 1, for how complete the answer is."),
            RewardPart("commands, averaged over the turns", steps, weight=self.step_weight),
        ]


def get_final_answer(episode: Episode) -> str:
    """Return the final answer. A truncated reply has one only under its answer heading, outside its reasoning."""
    turn = episode.turns[-1]
    is_unmarked = turn.stop == "length" and ANSWER not in strip_reasoning(turn.reply)
    return "" if is_unmarked else str(turn.notes.get("answer", ""))
