"""Select the number or expression that an answer span asserts, or detect that it hedges between several."""

import re
from itertools import pairwise
from typing import NamedTuple

from tenfold.tasks.graders.answers import CORRECTION, MAX_PROSE_CHARACTERS, AnswerSpan, Source, split_sentences
from tenfold.tasks.graders.notation import normalize_notation, strip_delimiters, unwrap_text_commands
from tenfold.tasks.graders.quantities import (
    DECIMAL,
    NOT_A_UNIT,
    SCALES,
    compare_quantities,
    find_unit,
    parse_quantity,
    replace_number_words,
)

NO_VALUE = ""  # the selection from a span that only denies or bounds values

_COMMAND = r"\\(?!(?:times|cdot|pm|cup|approx|in|[lg]eq?|neq?)\b)[a-zA-Z]+"
_OPERAND = rf"""(?:
    (?:[(\[]|\\?\{{)*+ -?(?:\\?\$|[€£¥₹])?-?
    (?: (?<![\d.])(?:{DECIMAL})(?:e[-+]?\d+)? | (?<=\.\.)\d+ | {_COMMAND} | (?<![a-zA-Z'])[a-zA-Z](?![a-zA-Z']) )
    (?:[)\]%]|\\?\}}|!(?=[^\s*]|\ [-+=/]))*+ )"""
_OPERATOR = (
    r"(?:\ ?(?:[-+/=<>^_]|\*\*?(?=\ ?(?:[\d($\\]|\.\d))|\\(?:times|cdot|pm|cup|approx|in|[lg]eq?|neq?)\b)\ ?|:|\ x\ )"
)
# A word consumes its digits and exponent, so that H2 and cm^2 hold no value.
TOKEN = re.compile(
    rf"""
    \\\((?P<inline>.{{1,400}}?)\\\) | (?:\\\[|\$\$)(?P<display>.{{1,400}}?)(?:\\\]|\$\$)
    | (?<!\\)\$(?P<dollars>(?:\\[a-zA-Z]+(?:\{{[\ a-zA-Z]+\}})?|[^$a-zA-Z]|[a-zA-Z]{{1,2}}\b){{1,400}}+)(?<!\\)\$(?!\d)
    | (?:[a-zA-Z]{{2,}}|(?<=\d\ )m)(?:-\d+|\d*)(?:\^\{{?-?\d\}}?)?(?![a-zA-Z]) | [a-zA-Z]\d+
    | (?P<plain>{_OPERAND}(?:(?:{_OPERATOR}|\ (?=\d+/\d|\\(?:frac|sqrt|pi))|(?<=pi)\ (?=\w\b))?{_OPERAND})*+)
    """,
    re.VERBOSE | re.DOTALL,
)
SUFFIX = re.compile(rf"(?: ?(?i:{'|'.join(SCALES)}|per ?cent)\b)*")
OPERATOR = re.compile(r"[-+*/]|\bx\b|\\(?:times|cdot)")
# Between a result and a number that only qualifies it, as in "3 * 30 = 90 miles in 30 days".
QUALIFIER = re.compile(
    r"(?: (?!(?:and|but|or|so|then|is|are|was|were|total|which)\b)[a-z]+){0,4}"
    r" (?:in|for|after|per)(?: the| those)? "
)
CALCULATOR_CALL = re.compile(r"<<[^<>]{0,200}>>")
ASIDE = re.compile(r"\d+ ?% (?:sure|certain|confident)|^ *(?:step )?\d+[.):] (?=\D)", re.I | re.M)
PARENTHETICAL = re.compile(r"(?<=[\w*$%)]) \((?!or\b|maybe|perhaps|possibly)[^()]*\)(?! ?[-+*/=^\\])")
REASON_CLAUSE = re.compile(r",? (?:because|since|after [a-z]+ing) [^,]*$")
_FILLER = r"(?:[\W_]|maybe|perhaps|possibly|even|else|also|about|it|is|be|could|might|the|answer)*+"
ALTERNATIVE = re.compile(
    rf".{{0,30}}\b(?:or|maybe|perhaps|possibly|alternatively|(?:might|could|may)(?: also)? be)\b{_FILLER}"
    r"|[*$ ]*(?:[,;/]|,? ?and|to)?[*$ ]*",
    re.IGNORECASE | re.DOTALL,
)
DENIAL_BEFORE = re.compile(
    r"(?:(?:\bnot|n't|\bcannot|\bnever|\bneither|\bnor)(?: be| equal| to| exactly| (?:think|believe) [a-z' ]{0,25})*"
    r"|\b(?:more|less|fewer|greater|other|rather) than|instead of|anything but|\bexcept"
    r"|(?:^|\b(?:is|be) )at (?:least|most)|\b(?:root|half|third|quarter|square|cube|reciprocal) of|\btwice)[*$ ]*$",
    re.IGNORECASE,
)
DENIAL_AFTER = re.compile(r"[*$ ]*(?:is(?: not|n't| wrong| incorrect)|or (?:more|less|fewer|so)\b)|\?", re.IGNORECASE)
ASSIGNMENT = re.compile(r"\w(?:_\{?\w\}?)? ?=")
OPERATOR_WORDS = {"plus": "+", "minus": "-", "times": "*", "divided by": "/", "equals": "="}
SPELLED_OPERATOR = re.compile(rf"(?<=\d) ({'|'.join(OPERATOR_WORDS)}) (?=\d)")
SPELLED_SIGN = re.compile(r"(?:\bnegative|(?:^|(?<=\bis ))minus) (?=\d)", re.IGNORECASE)
SPACED_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )[1-9]\d{0,2}(?: \d{3})+(?![\d/]| \d)")
RELATION = re.compile(r"[<>]|\\(?:[lg]eq?|neq?)\b")


class _Value(NamedTuple):
    start: int
    end: int
    text: str  # with its unit, and without the left side of an equation


def get_right_side(expression: str) -> str:
    """Return the result of a chain of equations, or the whole of anything else."""
    is_compound = RELATION.search(expression) or re.search(r"(?:, |,(?!\d{3})|;|\bor\b|\band\b).*=", expression)
    is_false_equation = re.fullmatch(r"(\d+) ?= ?(?!\1$)\d+", expression)
    if is_compound or is_false_equation:
        return expression
    return re.split(r"=|\\approx", re.sub(r"(?<=\d) ?= ?[a-zA-Z]$", "", expression))[-1].strip()


def _find_values(sentence: str) -> list[_Value]:
    values: list[_Value] = []
    for token in TOKEN.finditer(sentence):
        text = (token[token.lastgroup] if token.lastgroup else "").strip()
        if not re.search(r"\d|\\(?:pi|infty|frac|sqrt)", text) and (token["plain"] or not re.search("[-+^]", text)):
            continue
        if token["plain"] and text.count("(") + text.count("[") != text.count(")") + text.count("]"):
            text = text.strip("()[]")
        if token["plain"] and text.count("{") != text.count("}"):
            text = text.strip("{}")
        if values and OPERATOR.search(sentence, values[-1].end, token.start()):
            text = re.sub(r"^\d+ ?= ?(?=\d+$)", "", text)  # in "22 votes * 3 = 66", 3 is only the end of the left side
        end = SUFFIX.match(sentence, token.end()).end()  # type: ignore[union-attr]  # it matches the empty string
        following_word = re.match(r" ?[a-z.]*", sentence[end:].casefold())[0]  # type: ignore[index]
        is_modifier = NOT_A_UNIT.search(following_word) and not re.search("or|not|times|maybe", following_word)
        unit = following_word if is_modifier or find_unit(following_word) else ""
        values.append(_Value(token.start(), end, text + sentence[token.end() : end] + unit))
    return values


def _are_equal(first: str, second: str) -> bool:
    actual, expected = (parse_quantity(get_right_side(text)) for text in (first, second))
    return compare_quantities(actual, expected, approximate=True) if actual and expected else first == second


def _group_alternatives(sentence: str, values: list[_Value]) -> list[list[_Value]]:
    """Group the neighbouring values that are offered as a list, a range or alternatives."""
    groups = [values[:1]]
    for previous, value in pairwise(values):
        gap = sentence[previous.end : value.start]
        is_change = gap.strip() == "to" and re.search(r"\b(?:from|by) \W*$", sentence[: previous.start])
        is_clause = (
            gap.strip() in (",", ", and") and len(groups[-1]) == 1 and re.match(r" [a-z]", sentence[value.end :])
        )
        is_derivation = "=" in value.text and "=" in previous.text and not ASSIGNMENT.match(previous.text)
        units = [find_unit(re.sub(r"^[^ ]*", "", part.text)) for part in (previous, value)]
        is_compound = all(units) and units[0] != units[1] and re.fullmatch(r" [a-z.]+,?(?: and)? ", gap)  # 2 h 30 min
        if is_compound or (ALTERNATIVE.fullmatch(gap) and not (is_change or is_clause or is_derivation)):
            groups[-1].append(value)
        else:
            groups.append([value])
    return groups


def _is_breakdown(sentence: str, total: _Value, parts: list[_Value]) -> bool:
    """Return whether `parts` itemize `total`, as in "3 bolts: 2 blue and 1 white"."""
    quantities = [parse_quantity(get_right_side(value.text)) for value in (total, *parts)]
    magnitudes = [quantity.value for quantity in quantities if quantity]
    is_itemized = len(parts) > 1 and "=" not in sentence[total.end :]
    has_separator = is_itemized and re.search(r"[:,;—-]|with|including", sentence[total.end : parts[0].start])
    return bool(has_separator) and len(magnitudes) == len(quantities) and magnitudes[0] == sum(magnitudes[1:])


def _is_earlier_value_derived(sentence: str, earlier: list[_Value]) -> bool:
    """Return whether a final equation shows which value is meant, as in "5 more to reach 8 because 8 - 3 = 5"."""
    result = re.search(r"\bbecause\b[^=]*= ?(\$?[\d,.]*\d)\W*$", sentence)
    is_plain = not re.search(r"\b(?:or|not|maybe|perhaps|possibly)\b|n't", sentence)
    return bool(result and is_plain and any(_are_equal(value.text, result[1]) for value in earlier[:-1]))


def _select_in_sentence(sentence: str, source: Source) -> str | None:
    """In order, prefer a leading value, an itemized total, the only bold value, a qualified result, the last value."""
    for aside in (PARENTHETICAL, REASON_CLAUSE):
        remaining_values = _find_values(shortened := aside.sub("", sentence))
        if remaining_values and not _is_earlier_value_derived(sentence, remaining_values):
            sentence = shortened
    if not (values := _find_values(sentence)):
        return None
    groups = [
        group
        for group in _group_alternatives(sentence, values)
        if not DENIAL_BEFORE.search(sentence[: group[0].start][-60:])
        and not DENIAL_AFTER.match(sentence, group[-1].end)
    ]
    if not groups:
        return NO_VALUE
    is_leading = source != Source.implicit and re.fullmatch(
        r"\W*(?:about|approximately|exactly)?\W*", sentence[: groups[0][0].start]
    )
    bold_spans = [match.span() for match in re.finditer(r"\*\*.+?\*\*", sentence)]
    bold = [group for group in groups if any(start < group[0].start < end for start, end in bold_spans)]
    if (is_leading and "=" not in sentence[groups[0][-1].end :]) or _is_breakdown(sentence, values[0], values[1:]):
        gap = sentence[groups[0][-1].end : groups[-1][0].start]
        group = values if source == Source.marked and re.search(r",|\band\b", gap) else groups[0]
    else:
        is_qualified = (
            len(groups) > 1
            and "=" in groups[-2][-1].text
            and "=" not in sentence[groups[-2][-1].end :]
            and QUALIFIER.fullmatch(sentence, groups[-2][-1].end, groups[-1][0].start)
        )
        group = bold[0] if len(bold) == 1 else groups[-2 if is_qualified else -1]
    if all(_are_equal(value.text, group[0].text) for value in group[1:]):
        return group[0].text
    return ", ".join(value.text for value in group)


def _select_in_prose(text: str, source: Source) -> str | None:
    text = re.sub(r"\\\[.{1,400}?\\\]|\$\$.{1,400}?\$\$", lambda match: " ".join(match[0].split()), text, flags=re.S)
    text = SPELLED_SIGN.sub("-", SPACED_THOUSANDS.sub(lambda match: match[0].replace(" ", ","), text))
    text = SPELLED_OPERATOR.sub(lambda match: f" {OPERATOR_WORDS[match[1]]} ", CALCULATOR_CALL.sub("", text))
    sentences = split_sentences(ASIDE.sub("", text) if source == Source.implicit else text)
    # A number alone on the first line is the answer, if an explanation in words follows without a correction.
    is_explained = len(sentences) > 1 and re.match(r"\W*(?:[A-Z]\w* [a-z]|Explanation|Reason)", sentences[1])
    is_derived = CORRECTION.search(text.casefold()) or re.search("[=?]", text)
    is_headline = is_explained and not is_derived and parse_quantity(sentences[0])
    sentences = sentences[:1] if source == Source.stated or is_headline else sentences[::-1]
    if not any(map(_find_values, sentences)):
        sentences = [replace_number_words(sentence) for sentence in sentences]
    selections = (_select_in_sentence(sentence, source) for sentence in sentences)
    return next((selection for selection in selections if selection is not None), None)


def select_value(spans: list[AnswerSpan]) -> str | None:
    """Return the asserted number or expression in normalized notation, or None if the spans have none.

    Alternatives come back as a comma-separated list, which equals no single value.
    """
    for span in spans:
        text = normalize_notation(span.text)
        plain = re.sub(" +", " ", unwrap_text_commands(text))
        if span.source == Source.marked:
            has_words = re.search(r"(?<![\\a-zA-Z{])(?!sin|cos|tan|log)[a-zA-Z]{3,}|\b(?:or|is)\b", plain)
            is_prose = has_words and not re.search(r"\\(?!\$)|[\^<>]|\w\(", plain) and len(text) < MAX_PROSE_CHARACTERS
            if not is_prose or parse_quantity(text):
                return text.strip()
        if (value := _select_in_prose(plain, span.source)) is not None:
            return value
        if span.source == Source.marked:
            return strip_delimiters(text)
    return None
