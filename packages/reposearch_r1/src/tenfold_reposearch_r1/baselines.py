"""Baselines without tools: no retrieval, one retrieval, or retrieval interleaved with reasoning."""

import math

from tenfold.tasks.base import Feedback
from tenfold.tasks.graders.answers import strip_reasoning
from tenfold_reposearch_r1.agent import ANSWER, CITE_INSTRUCTION, EpisodeLimits, QAEnvironment, Question
from tenfold_reposearch_r1.tools import truncate_middle

SYSTEM_PROMPT = "You answer a question about a code repository."
IRCOT_PROMPT = (
    f"{SYSTEM_PROMPT} Reason one sentence at a time: each sentence brings you more passages. "
    f"When you know enough, write {ANSWER} and your complete answer. {CITE_INSTRUCTION}"
)


class NoRetrieval(QAEnvironment):
    """Answers from the question alone, in one turn."""

    def __init__(self, question: Question, limits: EpisodeLimits, system: str = SYSTEM_PROMPT) -> None:
        super().__init__(question, limits, system, question.prompt_text)

    def extract_answer(self, reply: str) -> str | None:
        return super().extract_answer(reply) or strip_reasoning(reply).strip() or None

    async def step(self, reply: str) -> Feedback:
        return Feedback(notes=self.build_final_notes(reply))


class Retrieval(NoRetrieval):
    """Answers in one turn from the passages that BM25 retrieves for the question."""

    def __init__(
        self, question: Question, limits: EpisodeLimits, system: str = f"{SYSTEM_PROMPT} {CITE_INSTRUCTION}"
    ) -> None:
        super().__init__(question, limits, system)
        self.messages[-1]["content"] = f"{self.retrieve_passages(question.prompt_text)}\n\n{question.prompt_text}"

    @property
    def passages_per_query(self) -> int:
        return self.limits.passages

    def retrieve_passages(self, query: str) -> str:
        """Retrieve the best passages for `query` that have not been shown yet, and format them."""
        repository = self.question.repository
        ranked = repository.retrieve_passages(query, len(self.viewed_passages) + self.passages_per_query)
        new_passages = [passage for passage in ranked if passage not in self.viewed_passages][: self.passages_per_query]
        self.viewed_passages += new_passages
        sections = [
            f"{passage}\n{truncate_middle(repository.format_passage(passage), self.limits.characters)}"
            for passage in new_passages
        ]
        return "\n\n".join(sections) or "No passage was found."


class IterativeRetrieval(Retrieval):
    """IRCoT: each step of reasoning is the query of another retrieval."""

    def __init__(self, question: Question, limits: EpisodeLimits) -> None:
        super().__init__(question, limits, IRCOT_PROMPT)

    @property
    def passages_per_query(self) -> int:
        query_count = min(4, self.limits.turns)
        return min(math.ceil(self.limits.passages / query_count), self.limits.passages - len(self.viewed_passages))

    async def step(self, reply: str) -> Feedback:
        self.turn_count += 1
        if ANSWER in strip_reasoning(reply) or self.turn_count == self.limits.turns or not self.passages_per_query:
            return await super().step(reply)
        observation = self.retrieve_passages(reply)
        if self.turn_count + 1 == self.limits.turns or not self.passages_per_query:
            observation += "\n\nGive your answer now."
        self.append_exchange(reply, observation)
        return Feedback(done=False)
