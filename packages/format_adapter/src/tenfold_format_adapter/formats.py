"""Formats of reasoning: invented by a model, read from a file, or our fixed few."""

import re
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Any

from tenfold.agents.judge import Judge, quote_untrusted
from tenfold.agents.structured import format_json_instruction, make_object_schema, parse_json_object
from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.table import read_table
from tenfold.tasks.graders.answers import strip_reasoning
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed

MAX_FORMATS = 256
CATEGORIES = ["notation", "level of detail", "order", "layout", "style", "language"]


@dataclass(frozen=True)
class Format:
    category: str
    name: str
    description: str
    instruction: str = ""  # the task's, rewritten for this format


PLAIN = Format("plain", "step by step", "Reason step by step.")
FIXED = [
    PLAIN,
    Format("notation", "equation", "Write the problem as an equation, and solve it."),
    Format("notation", "program", "Write a short Python program for it, and say what it prints."),
    Format("detail", "list", "List the given facts, and then use them."),
    Format("detail", "brief", "Reason in one short sentence."),
    Format("language", "French", "Reason in French."),
]


class Source(StrEnum):
    invented = "invented"
    one_by_one = "one_by_one"  # a sentence at a time, for a model that cannot write the list as JSON
    fixed = "fixed"  # for a model that cannot invent any


def distinct(formats: list[Format]) -> list[Format]:
    firsts: dict[str, Format] = {}
    for own in formats:
        firsts.setdefault(" ".join(own.name.casefold().split()), own)
    return list(firsts.values())


def read_formats(path: Path, key: str) -> list[Format]:
    formats = [
        Format(
            row.get_text("category", default=""),
            row.get_text("name"),
            row.get_text("description"),
            row.get_text("instruction", default=""),
        )
        for row in Fields.from_records(read_table(path, key, ["name", "description"]), key, path)
    ]
    require(len(formats) <= MAX_FORMATS, f"{key}: {path} has {len(formats)} formats, and the limit is {MAX_FORMATS}.")
    require(len(distinct(formats)) == len(formats), f"{key}: two formats of {path} have the same name.")
    return formats


@dataclass
class Formats:
    path: str | None = None  # a saved list, in place of new ones
    source: Source = Source.invented  # without a path
    categories: int = 4
    each: int = 4  # formats in a category
    rewrite: bool = True  # false adds a format's description to the task's instruction
    instruction: str | None = None  # the task's; by default task.system
    generator: Judge = field(default_factory=lambda: Judge(temperature=0.7, max_tokens=2048))  # by default the solver

    def __post_init__(self) -> None:
        require(
            1 <= self.categories * self.each < MAX_FORMATS and self.each > 0,
            f"There must be 1 to {MAX_FORMATS} formats.",
        )

    def saved(self) -> list[Format] | None:
        return read_formats(Path(self.path).expanduser(), "formats.path") if self.path else None

    def appended(self, own: Format) -> Format:
        return replace(own, instruction=f"{self.instruction} {own.description}")

    async def __call__(self, example: str, seed: int) -> list[Format]:
        invent = self._invent if self.source == Source.invented else self._invent_one_by_one
        formats = self.saved() or (FIXED if self.source == Source.fixed else await invent(example, seed))
        return await deterministic_batching.gather(self._instructed(own, seed) for own in formats)

    async def _invent(self, example: str, seed: int) -> list[Format]:
        text = {"type": "string", "pattern": r"\S"}
        schema = make_object_schema(
            formats={
                "type": "array",
                "minItems": 1,
                "items": make_object_schema(category=text, name=text, description=text),
            }
        )
        prompt = (
            f"A task has the instruction: {self.instruction}\nOne of its problems is: {quote_untrusted('problem', example)}\n\n"
            f"Do not solve it. Invent {self.categories} categories of ways to write out reasoning for such "
            f"problems, such as language, notation or level of detail, with {self.each} unlike formats in each. "
            f"Describe a format in one sentence, as an order to a solver.\n\n{format_json_instruction(schema)}"
        )
        found: Any = await self.generator.request_verdict(
            [{"role": "user", "content": prompt}],
            lambda reply: parse_json_object(reply, schema),
            seed,
            detect_outage=False,
        )
        require(
            found,
            "The generator wrote no valid list of formats. Give a larger formats.generator.model, or formats.path.",
        )
        listed = [
            Format(*(own[key].strip() for key in ("category", "name", "description"))) for own in found["formats"]
        ]
        return distinct([PLAIN, *listed])[: 1 + self.categories * self.each]

    async def _invent_one_by_one(self, example: str, seed: int) -> list[Format]:
        """The example is not shown, since a small model would write its answer into the rule."""

        async def one(category: str, number: int) -> list[Format]:
            prompt = (
                f"Students get problems with this instruction: {self.instruction}\n"
                f"Give them one short, general rule about the {category} of their reasoning."
            )
            start = [{"role": "assistant", "content": "Rule: Always"}] * self.generator.sampler.needs_weights
            messages = [{"role": "user", "content": prompt}, *start]
            rule = await self.generator.request_verdict(
                messages, _first_sentence, derive_seed(seed, number), detect_outage=False, reject_truncated=False
            )
            return [Format(category, f"{category} {number + 1}", "Always " * bool(start) + rule)] if rule else []

        found = await deterministic_batching.gather(
            one(own, n) for own in CATEGORIES[: self.categories] for n in range(self.each)
        )
        require(any(found), "The generator wrote no format. Give a larger formats.generator.model, or formats.path.")
        return list({own.description: own for own in [PLAIN, *chain(*found)]}.values())

    @property
    def needs_generator(self) -> bool:
        formats = self.saved() or (FIXED if self.source == Source.fixed else None)
        return not formats or (self.rewrite and not all(own.instruction or own == PLAIN for own in formats))

    async def _instructed(self, own: Format, seed: int) -> Format:
        if own == PLAIN or not self.rewrite:
            return self.appended(own)
        if own.instruction:
            return own
        prompt = (
            f"Rewrite this instruction so that it asks for reasoning in the given format.\n"
            f"Instruction: {self.instruction}\n"
            f"Format: {quote_untrusted('format', f'{own.name}: {own.description}')}\nReply with the new instruction alone."
        )
        small = self.source == Source.one_by_one and self.generator.sampler.needs_weights
        messages = [
            {"role": "user", "content": prompt},
            *[{"role": "assistant", "content": 'New instruction: "'}] * small,
        ]
        read = _up_to_quote if small else _instruction
        rewritten = await self.generator.request_verdict(
            messages, read, seed, detect_outage=False, reject_truncated=not small
        )
        return replace(own, instruction=rewritten) if rewritten else self.appended(own)


def _instruction(reply: str) -> str:
    if not (text := strip_reasoning(reply).strip().strip('"')):
        raise ValueError("it is empty")
    return text


def _first_sentence(reply: str) -> str:
    if not (found := re.match(r".+?[.!](?=\s|$)", _instruction(reply))):
        raise ValueError("it must be one short sentence")
    return found[0]


def _up_to_quote(reply: str) -> str:
    instruction, closing, _ = reply.partition('"')
    if not closing:  # what was cut off may be the format
        raise ValueError("it must end with a quotation mark")
    return _instruction(instruction)
