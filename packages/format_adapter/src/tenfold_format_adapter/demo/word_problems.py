"""`task=stories`: generated word problems of one or two steps, easy enough for a small model."""

import random
from dataclasses import dataclass

from tenfold.tasks.datasets.table import Record
from tenfold.tasks.qa import QuestionTask
from tenfold.utils.seeds import derive_seed

OBJECT_NAMES = ["apples", "pencils", "stamps", "shells", "coins", "books", "eggs", "cards"]
TEMPLATES = {
    "A shelf has {a} {things}. Someone adds {b} more. How many are there now?": lambda a, b, c: a + b,
    "A shop has {a} {things} and sells {b}. How many are left?": lambda a, b, c: a - b,
    "There are {c} boxes with {b} {things} in each. How many {things} are there?": lambda a, b, c: c * b,
    "A class has {a} {things}, loses {b} and finds {c}. How many does it have?": lambda a, b, c: a - b + c,
    "One bag has {a} {things}, and another has {b} fewer. How many are in both?": lambda a, b, c: 2 * a - b,
    "There are {c} packs of {b} {things} and {a} loose ones. How many in all?": lambda a, b, c: c * b + a,
}


@dataclass(eq=False)
class WordProblemsTask(QuestionTask):
    """Generates 100 problems per template. With `path`, it behaves as `task=qa`."""

    variant: int = 0  # seeds the problems; use another value for tuning settings

    def generate_records(self) -> list[Record]:
        rng, records = random.Random(derive_seed("stories", self.variant)), []
        for template, solve in TEMPLATES.items():
            for _ in range(100):
                operands = {"a": rng.randint(13, 60), "b": rng.randint(3, 12), "c": rng.randint(2, 9)}
                question = template.format(things=rng.choice(OBJECT_NAMES), **operands)
                records.append({"question": question, "answer": solve(**operands)})
        return records
