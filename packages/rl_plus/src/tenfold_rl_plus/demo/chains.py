"""`task=chains`: chained additions and subtractions with generated traces. A small model must go step by step."""

import random
from dataclasses import dataclass

from tenfold.tasks.datasets.table import Record
from tenfold.tasks.qa import QuestionTask
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed


@dataclass(eq=False, kw_only=True)
class Chains(QuestionTask):
    """Generates questions such as 47 + 3 - 8. With `path`, it behaves as `task=qa`."""

    validation_share: float = 0.05
    operations: int = 2  # the number of additions and subtractions per question
    count: int = 2000  # the number of questions to sample; duplicates are removed

    def generate_records(self) -> list[Record]:
        require(1 <= self.operations <= 100, "task.operations must be from 1 to 100.")
        require(1 <= self.count <= 10**6, "task.count must be from 1 to 1,000,000.")
        rng = random.Random(derive_seed("chains"))
        records = (self._generate_chain(rng) for _ in range(self.count))
        return list({record["question"]: record for record in records}.values())

    def _generate_chain(self, rng: random.Random) -> Record:
        total = rng.randint(10, 89)
        question, steps = str(total), []
        for _ in range(self.operations):
            change = rng.choice([delta for delta in range(-9, 10) if abs(delta) > 1 and 10 <= total + delta <= 99])
            term = f" {'+' if change > 0 else '-'} {abs(change)}"
            question += term
            steps.append(f"{total}{term} = {total + change}")
            total += change
        return {"question": f"What is {question}?", "answer": str(total), "solution": "\n".join(steps)}
