"""`task=arithmetic`: generated additions, so that the general experiments run without a data file."""

from dataclasses import dataclass

from tenfold.tasks.datasets.table import Record
from tenfold.tasks.qa import QuestionTask
from tenfold.utils.errors import require


@dataclass(eq=False)
class Arithmetic(QuestionTask):
    """Additions of two integers. With `path`, it behaves as `task=qa`."""

    largest: int = 30  # the largest operand

    def generate_records(self) -> list[Record]:
        require(self.largest >= 2, "task.largest must be at least 2.")
        terms = range(2, self.largest + 1)
        return [
            {
                "question": f"What is {first} plus {second}?",
                "answer": str(first + second),
                "solution": f"{first} + {second} = {first + second}",
            }
            for first in terms
            for second in terms
            if second <= first
        ]
