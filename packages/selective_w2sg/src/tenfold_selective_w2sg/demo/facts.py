"""`task=facts`: generated yes-or-no questions that a model answers from its pretraining knowledge."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from tenfold.tasks.datasets.table import Record
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed
from tenfold_selective_w2sg.task import BinaryTask, Example


@dataclass(eq=False, kw_only=True)
class FactsTask(BinaryTask):
    """Asks whether an item belongs to a group, with one split per item. With `path`, it behaves as `task=labelled`."""

    topic: str = "kinds"  # a top-level key of facts.yaml
    hard_share: float = 0.5  # the fraction of negatives whose group is from the item's own family

    def generate_records(self) -> list[Record]:
        topics = yaml.safe_load(Path(__file__).with_name("facts.yaml").read_bytes())
        require(self.topic in topics, f"task.topic must be one of: {', '.join(topics)}.")
        template, families = topics[self.topic]["ask"], topics[self.topic]["families"]
        rng, records = random.Random(derive_seed("facts", self.topic)), []
        for family, groups in families.items():
            unrelated_groups = [group for name, others in families.items() if name != family for group in others]
            for group, item in [(group, item) for group, items in groups.items() for item in items.split()]:
                difficulty = "hard" if rng.random() < self.hard_share else "easy"
                negative_group = rng.choice(
                    unrelated_groups if difficulty == "easy" else [other for other in groups if other != group]
                )
                for label, asked_group in enumerate([negative_group, group]):
                    text = template.format(item=item, group=asked_group)
                    records.append({"text": text, "label": label, "item": item, "difficulty": difficulty})
        return records

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[Example]:
        examples = super().parse_questions(records, key, source)
        for example in examples if key == "task" else ():
            example.source = example.columns["item"]
        return examples
