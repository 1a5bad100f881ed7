"""`experiment=ask`: one question about your own repository, answered with file and line references."""

import re
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from tenfold.distributed.base import Placement
from tenfold.episode import Problem
from tenfold.experiments.base import Experiment
from tenfold.run.run import Run
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.base import Split
from tenfold.tasks.episode_runner import run_episode
from tenfold.types.model import ModelConfig
from tenfold.types.training import ModelSpecs
from tenfold.utils.errors import require
from tenfold.utils.files import write_atomically
from tenfold_reposearch_r1.agent import Question
from tenfold_reposearch_r1.repository import ROOT, Passage, Repository
from tenfold_reposearch_r1.task import RepoQATask

CITATION_PATTERN = re.compile(r"(?<![\w./:-])([\w./-]+)`?(?::|#L|,? \(?lines? )(\d{1,9})(?:-L?(\d{1,9}))?")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # removed, since a terminal would interpret them


def parse_citations(answer: str, repository: Repository) -> dict[str, Passage | None]:
    """Map each citation in `answer` to its passage, or to None if the repository has no such file or line."""
    citations: dict[str, Passage | None] = {}
    for match in CITATION_PATTERN.finditer(answer):
        name, first = "/" + match[1].removeprefix(ROOT).removeprefix("./").lstrip("/"), int(match[2])
        paths = [path for path in repository.texts if path == ROOT + name]
        paths = paths or [path for path in repository.texts if path.endswith(name)]
        last = max(first, int(match[3] or 0))
        if len(paths) == 1 and first >= 1 and last <= len(repository.get_lines(paths[0])):
            citations[match[0]] = Passage(paths[0], first, last)
        elif re.search(r"\.[A-Za-z]\w*$", name):
            citations[match[0]] = None
    return citations


@dataclass
class AskExperiment(Experiment):
    """Answers one question, and checks the answer's citations against the repository."""

    question: str = MISSING  # the question to answer
    task: Any = MISSING  # a `repo_qa` task, which sets the repository and the method
    model: ModelConfig = MISSING  # the model that answers
    sampler: Any = MISSING  # the generation backend
    sampling: SamplingConfig = field(default_factory=SamplingConfig)  # the sampling parameters of each turn

    def prepare(self) -> None:
        require(isinstance(self.task, RepoQATask), "experiment=ask needs task=repo_qa.")
        require(self.question.strip(), "question is empty.")
        self.problem = Problem("0", Question(self.question, "", self.task.get_repository()), self.task)
        self.environment = self.task.environment(self.problem)

    def get_model_specs(self) -> ModelSpecs:
        return {"policy": (self.model, None)} if self.sampler.needs_weights else {}

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        self.sampler.start(self.model, placement, None)
        hardware = self.sampler.log_description(run.log_message)
        with run.track_costs(lambda: {"tokens": self.sampler.generated_token_count}):
            async with self.sampler.generation_session():
                episode = await run_episode(self.problem, self.sampler, self.sampling, self.seed, self.environment)
        run.replace_episodes(0, Split.test, [episode])
        repository = self.task.get_repository()
        answer = str(episode.turns[-1].notes.get("answer", ""))  # nothing is scored, so a truncated one is shown too
        lines = [answer or "The model gave no answer. The report shows what it tried.", ""]
        if episode.turns[-1].stop == "length":
            lines.append(f"The reply was truncated at sampling.max_tokens={self.sampling.max_tokens}.")
        for text, passage in parse_citations(answer, repository).items():
            line = passage and repository.get_lines(passage.path)[passage.first - 1].strip()[:120]
            lines.append(f"Cited: {passage}  {line}" if passage else f"Cited, but not in the repository: {text}")
        lines += [f"Read: {passage}" for passage in dict.fromkeys(self.environment.viewed_passages)]
        text = CONTROL_CHARACTERS.sub("", "\n".join(lines)) + "\n"
        write_atomically(run.directory / "answer.txt", text)
        return {"score": None, "n": 1, "text": text, "cost": run.get_costs(), "hardware": hardware}
