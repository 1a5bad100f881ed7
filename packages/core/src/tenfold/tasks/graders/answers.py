"""Locate the answer in a reply. Every grader uses this extractor, which runs in time linear in the reply's length."""

import re
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

MAX_PROSE_CHARACTERS = 4000  # read from the end of a reply that has no marked answer
MAX_STATEMENT_CHARACTERS = 600
MAX_GAP_CHARACTERS = 200  # between two marks of one answer

# A quoted tag is a string literal or a mention, and does not start reasoning.
REASONING = re.compile(r"(?<![\"'`])<(think|thinking|reasoning)>.*?(?:</\1>|\Z)|\[THINK\].*?(?:\[/THINK\]|\Z)", re.S)
BOX_TOKEN = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox) *\{)|\\boxed +(?P<bare>-?[\d.]*\d|\w\b)|\\.|[{}]", re.S)
ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.S)
JSON_ANSWER = re.compile(r'[{,]\s{0,20}"(?:final.?)?answer" ?: ?(?:"([^"\n]*+)"|([\w.+-]++)\s{0,20}(?=[,}]))', re.I)
BARE_NUMBER = re.compile(r"[-$*\s]*\d[\d,./]*[%*\s]*")
STATEMENT = re.compile(
    r"""
    (?: \banswer(?:\ to\ [^.\n]{1,60}?)?\ (?:is|would\ be|should\ be|must\ be)\b
        (?!\ (?:helpful|useful|clear|simple|easy|obvious|correct|right|wrong|incorrect|reasonable|consistent)\b)
      | \banswer[*_}]{0,3}\ ?[:=]
      | ^[#*\ ]{0,9}(?:final\ )?answer[*\ ]{0,9}$
      | ^(?-i:A):(?=\ ?[-$.]{0,2}\d[^\n]{0,80}\s{0,9}\Z) )
    (?:[\s:]|\*\*(?=\s))*+
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
DOUBT = re.compile(r"(?:\b(?:if|whether|doubt)|(?:\bnot|n't) (?:think|believe|say|sure|certain))\b[ a-z]{0,20}$", re.I)
SENTENCE_OPENING = re.compile(
    r"(?:^|[.!?] |\n)[#*\s]*(?:(?:so|thus|therefore|hence),? )?(?:the |my )?(?:final |correct )?$", re.IGNORECASE
)
# A sentence that starts with "Or" continues the one before it, and so does the word after an initial.
SENTENCE_END = re.compile(
    r"(?:(?<!\s[A-Z])(?<!\b[SM][tr])(?<!\bDr)(?<!\bvs)(?<!\bapprox)[.!?][*\"']{0,3}\s|\n|\N{IDEOGRAPHIC FULL STOP})"
    r"(?!\s{0,9}(?i:or|alternatively)\b)"
)
LATEX_LAYOUT = re.compile(r"\\(?:begin|end)\{[\w*]+\}|\\[a-zA-Z]+|\\.|_\{?\w\}?|\(?\b(?:[a-z]|i+|\d)\)")
CONNECTIVE = re.compile(
    r"\w|and|or|either|maybe|perhaps|possibly|alternatively|also|else|it|could|might|may|be|is|the|answer|respectively"
)
CORRECTION = re.compile(r"\b(?:no|not|wait|wrong|actually|rather|sorry|mistake|correction|so|thus|hence|therefore)\b")
_DELIMITERS = r"(?:[\s$*,(){}]|\\[()\[\]]|\\q?quad|\\text)*+"
_INTEGER = r"(?<![\w./{^-])(-?\d++)(?![.,/]\d|[\w%\\^])"
ALTERNATIVE_AFTER = re.compile(rf"{_DELIMITERS}or(?: maybe| perhaps| possibly)?{_DELIMITERS}{_INTEGER}(?! [a-z])")
ALTERNATIVE_BEFORE = re.compile(rf"{_INTEGER}{_DELIMITERS}or{_DELIMITERS}$")
NEGATION_BEFORE = re.compile(rf"(?:\bnot|n't|\bcannot|\\neq?)(?: be| equal to)?{_DELIMITERS}$")


class Source(StrEnum):
    """How a reply gives its answer, from the most explicit way to the least."""

    marked = "marked"  # in answer tags, in a box, after ####, or in a JSON field
    stated = "stated"  # after "the answer is" or "Answer:"
    implicit = "implicit"  # somewhere in the prose


@dataclass(frozen=True)
class AnswerSpan:
    """The part of a reply that holds its answer. A stated span runs on past the end of its sentence."""

    text: str
    source: Source


class _Mark(NamedTuple):
    start: int
    end: int
    content: str


def strip_reasoning(reply: str) -> str:
    """Return the reply without its reasoning. Reasoning that is never closed extends to the end of the reply."""
    return REASONING.sub("", reply.rpartition("</think>")[2])


def split_sentences(text: str) -> list[str]:
    """Split at sentence ends and line breaks. Each sentence keeps its punctuation."""
    ends = [0, *(match.end() for match in SENTENCE_END.finditer(text)), len(text)]
    return [sentence for start, end in pairwise(ends) if (sentence := text[start:end].strip())]


def find_last_answer_tag(text: str) -> str | None:
    """Return the content of the last complete `<answer>` element."""
    return next(reversed(ANSWER_TAG.findall(text)), None)


def _find_boxes(text: str) -> list[_Mark]:
    """Return the outermost boxes, or none if the last one is not closed."""
    boxes, depth, opening = [], 0, None
    for token in BOX_TOKEN.finditer(text):
        if token["box"]:  # of nested boxes, and after an unclosed one, the latest counts
            opening, depth = token, 1
        elif opening:
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if not depth:
                boxes.append(_Mark(opening.start(), token.end(), text[opening.end() : token.start()]))
                opening = None
        elif token["bare"] and token.end() < len(text):
            boxes.append(_Mark(token.start(), token.end(), token["bare"]))
    return [] if opening else boxes


def _is_conjunction(gap: str) -> bool:
    """Return whether `gap` joins two marks into one answer, as opposed to a correction or a derivation step."""
    if len(gap) > MAX_GAP_CHARACTERS or re.fullmatch(r"[\s$]*(?:=|\\approx|\\(?:Rightarrow|implies))[^,]*", gap):
        return False
    prose = LATEX_LAYOUT.sub(" ", gap).casefold()
    words = re.findall(r"\w+", prose)
    content_word_count = sum(not CONNECTIVE.fullmatch(word) for word in words)
    if "answer" in words and not {"or", "alternatively", "could", "might"}.intersection(words):
        return False  # a restatement
    if {"if", "otherwise"}.intersection(words) and "." not in prose:
        return True  # the cases of one answer
    if CORRECTION.search(prose):
        return False
    if {"or", "alternatively", "maybe", "perhaps", "possibly"}.intersection(words):
        return content_word_count <= 8
    if "=" in prose and "and" not in words and re.search(r"\b(?:[a-z] ?){2,}=|\d", prose):
        return False  # consecutive steps of a derivation
    return content_word_count <= (2 if "and" in words and "." not in prose else 0)


def _join_marks(text: str, marks: list[_Mark]) -> str:
    """Return the last mark, with the marks and alternatives beside it, as a comma-separated list."""
    first = len(marks) - 1
    while first and _is_conjunction(text[marks[first - 1].end : marks[first].start]):
        first -= 1
    parts = [mark.content.strip() for mark in marks[first:]]
    before, after = text[: marks[first].start][-60:], text[marks[-1].end :][:60]
    if NEGATION_BEFORE.search(before):
        if first and marks[first].start - marks[first - 1].end < 20 and first == len(marks) - 1:
            return marks[first - 1].content.strip()  # "this, not that"
        return f"not {parts[0]}"
    if re.fullmatch(r"-?\d+", parts[-1]):
        alternatives = ALTERNATIVE_BEFORE.search(before), ALTERNATIVE_AFTER.match(after)
        parts += [alternative[1] for alternative in alternatives if alternative]
    return ", ".join(dict.fromkeys(filter(None, parts)))


def _read_hash_line(text: str, truncated: bool) -> str | None:
    """Read GSM8K's mark. With more text below it, anything but a bare number is a Markdown heading."""
    _, mark, rest = text.rpartition("####")
    line, line_break, below = rest.lstrip().partition("\n")
    if not mark or not line or (truncated and not line_break):
        return None
    is_number = len(line) < 100 and BARE_NUMBER.fullmatch(line)
    return line.strip() if is_number or not (truncated or below.strip()) else None


def _read_json_field(text: str) -> str | None:
    """Read the `answer` field of a JSON object. Several different values become a comma-separated list."""
    values = (string.replace("\\\\", "\\") or literal for string, literal in JSON_ANSWER.findall(text))
    return ", ".join(dict.fromkeys(values)) or None


def find_marked_answer(text: str, truncated: bool = False) -> str | None:
    """Return what `text` marks as its answer with answer tags, a box, `####` or JSON, in that precedence."""
    if tags := [_Mark(tag.start(), tag.end(), tag[1]) for tag in ANSWER_TAG.finditer(text)]:
        text = _join_marks(text, tags)
    if boxes := _find_boxes(text):
        return _join_marks(text, boxes)
    return text if tags else _read_hash_line(text, truncated) or _read_json_field(text)


def _find_statement(text: str, truncated: bool) -> str | None:
    """Return what follows the last "the answer is". In a truncated reply, that must be a whole sentence."""
    for match in reversed(list(STATEMENT.finditer(text))):
        before, statement = text[: match.start()][-60:], text[match.end() :][:MAX_STATEMENT_CHARACTERS]
        if DOUBT.search(before):
            continue
        if truncated:
            is_complete = SENTENCE_END.search(statement) and not statement.rstrip().endswith("?")
            return statement if is_complete and SENTENCE_OPENING.search(before) else None
        return statement
    return None


def extract_answer_spans(reply: str, truncated: bool = False) -> list[AnswerSpan]:
    """Return the spans that may hold the answer. A grader uses the first one in which it finds a value.

    A reply that was `truncated` at the length limit has no implicit span: its last value is only an intermediate step.
    """
    text = strip_reasoning(reply)
    if (marked := find_marked_answer(text, truncated)) is not None:
        return [AnswerSpan(marked, Source.marked)] if marked else []
    text = text if len(text) <= MAX_PROSE_CHARACTERS else _get_tail(text)
    spans = [(_find_statement(text, truncated), Source.stated), ("" if truncated else text.strip(), Source.implicit)]
    return [AnswerSpan(span, source) for span, source in spans if span]


def _get_tail(text: str) -> str:
    """Return the end of a long reply, without the word that the cut may have split."""
    return "".join(text[-MAX_PROSE_CHARACTERS:].split(maxsplit=1)[1:])
