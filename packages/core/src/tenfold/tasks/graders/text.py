"""`task.grader=text`: the same number, option letter, word or phrase."""

import re
from collections.abc import Iterable
from enum import StrEnum

from tenfold.tasks.graders.answers import Source, extract_answer_spans, find_marked_answer, split_sentences
from tenfold.tasks.graders.choices import POLAR_PAIRS, select_letter, select_polarity
from tenfold.tasks.graders.notation import normalize_notation
from tenfold.tasks.graders.phrases import match_phrase, normalize_phrase
from tenfold.tasks.graders.quantities import compare_quantities, parse_quantity
from tenfold.tasks.graders.values import get_right_side, select_value

MAX_BARE_ANSWER_WORDS = 6
OPTION_LETTER = re.compile(r"\(?([a-z])\)?")


class AnswerKind(StrEnum):
    """The type of answer that a task expects."""

    number = "number"  # or an expression
    letter = "letter"
    text = "text"


def extract_gold_answer(answer: str) -> str:
    """Return the final answer of a gold cell, which may be a whole worked solution."""
    return find_marked_answer(answer) or answer


def infer_kind(answers: Iterable[str]) -> AnswerKind:
    """Return the most frequent kind among a task's gold answers."""
    kinds = [_classify_answer(answer) for answer in answers]
    return max(AnswerKind, key=kinds.count)


def _classify_answer(answer: str) -> AnswerKind:
    gold = normalize_phrase(extract_gold_answer(answer))
    if OPTION_LETTER.fullmatch(gold):
        return AnswerKind.letter
    return AnswerKind.number if re.match(r"[-(\[.]*[\d\\]", gold) else AnswerKind.text


def extract_final_answer(reply: str, kind: AnswerKind = AnswerKind.number, truncated: bool = False) -> str | None:
    """Return the reply's answer in a canonical spelling, for use where the gold answer is not known."""
    spans = extract_answer_spans(reply, truncated)
    if kind == AnswerKind.letter or not spans:
        return select_letter(spans) or None
    if kind == AnswerKind.number and (value := select_value(spans)) is not None:
        quantity = parse_quantity(get_right_side(value))
        if quantity and not (quantity.is_percent or quantity.is_clock_time or quantity.base != 10):
            return str(quantity.value) if abs(quantity.value) < 10**100 else value
        return (value if "\\" in value else normalize_phrase(value)) or None
    span = spans[0]
    phrase = normalize_phrase("".join(split_sentences(span.text)[:1]) if span.source == Source.stated else span.text)
    is_bare = kind == AnswerKind.text and len(phrase.split()) <= MAX_BARE_ANSWER_WORDS
    return phrase if phrase and (span.source != Source.implicit or is_bare) else None


def match_answer(reply: str, answer: str, truncated: bool = False) -> bool | None:
    """Return whether `reply` gives the gold `answer`, or None if it gives no answer at all."""
    spans, gold = extract_answer_spans(reply, truncated), extract_gold_answer(answer)
    expected = normalize_phrase(gold)
    if spans and normalize_phrase(spans[0].text) == expected:
        is_factorial = spans[0].source == Source.marked and re.fullmatch(r"\d+!", spans[0].text)
        return not is_factorial or "!" in gold
    if option := OPTION_LETTER.fullmatch(expected):
        letter = select_letter(spans)
        return None if letter is None else letter == option[1].upper()
    if pair := next((pair for pair in POLAR_PAIRS if expected in pair), None):
        polarity = select_polarity(spans, pair)
        return None if polarity is None else polarity == expected
    quantity = parse_quantity(normalize_notation(gold))
    if quantity is None:
        return match_phrase(spans, gold)
    if quantity.label:  # "12 apples" is given by "12", and not by "12 pears"
        return match_phrase(spans, gold) or match_phrase(spans, expected.removesuffix(quantity.label).strip())
    if (value := select_value(spans)) is None:
        return None
    actual = parse_quantity(get_right_side(value))
    return actual is not None and compare_quantities(actual, quantity, approximate=False)
