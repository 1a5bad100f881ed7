"""`task.grader=maths`: mathematical equality. Expressions are compared in a `maths_worker` process."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum

from tenfold.tasks.graders.answers import extract_answer_spans
from tenfold.tasks.graders.notation import TEXT_COMMAND, normalize_notation, strip_delimiters, unwrap_text_commands
from tenfold.tasks.graders.quantities import NOT_A_UNIT, Quantity, compare_quantities, find_unit, parse_quantity
from tenfold.tasks.graders.text import extract_gold_answer, match_answer
from tenfold.tasks.graders.values import get_right_side, select_value
from tenfold.utils.errors import require
from tenfold.utils.machine import count_usable_cpus
from tenfold.utils.timeouts import suspend_timeout

MAX_PROCESSES = 16
MAX_EXPRESSION_CHARACTERS = 4000  # a longer answer is right only if it is spelled as the gold answer is
TEXT_ANSWER = re.compile(r"\(?[A-J]\)?|(?i:no)|[^\W\d_]{3,}(?:[ ,'-]+[^\W\d_]+)*")
LOWER_CASE_OPTIONS = ("a", "b", "c", "d")  # any other lower-case letter is a variable
VARIABLE_PRODUCT = re.compile(r"a?b?c?d?k?m?n?p?q?r?s?t?x?y?z?|ABC")
TRAILING_UNIT = re.compile(
    r"(?<=[\w})\]]) ?(?:\\(?:text|mathrm|mbox) *\{([ a-zA-Z./]+)\}| ([a-z]{2,}))(?:\^\{?\d\}?)?$"
)
MIXED_NUMBER = re.compile(r"(?<![\w.^/])(\d+) (\d+)/(\d+)")
E_NOTATION = re.compile(r"(?<![\w.])(\d++\.?\d*+)e\+?(-?\d+)(?![\w.])")  # LaTeX would read Euler's number
NUMBER_BASE = re.compile(r"(?<![a-z\\])\d[\dA-F]*\)?_\{?(\d+|\\text\{\w+)")

_thread_pool = ThreadPoolExecutor(min(count_usable_cpus(), MAX_PROCESSES))  # each starts its process on first use
_thread_state = threading.local()


class Verdict(StrEnum):
    """The result of comparing one reply with one gold answer."""

    right = "right"
    wrong = "wrong"
    no_answer = "no_answer"
    timeout = "timeout"  # caused by the reply
    error = "error"  # caused by the reply
    bad_gold = "bad_gold"  # the gold answer times out or raises whatever the reply is

    @classmethod
    def from_match(cls, is_match: bool | None) -> Verdict:
        """Convert a comparison's result, in which None means that the reply has no answer."""
        return {True: cls.right, False: cls.wrong, None: cls.no_answer}[is_match]


def _split_unit(expression: str) -> tuple[str, str]:
    """Separate a trailing unit. math-verify's own removal also drops variables, which makes `2ab` equal to `2`."""
    unit = ""
    while match := TRAILING_UNIT.search(expression, max(0, len(expression) - 80)):
        words = (match[1] or match[2]).casefold()
        if NOT_A_UNIT.search(words) or words in ("i", "e") or (match[2] and not find_unit(words) and words != "units"):
            break
        expression, unit = expression[: match.start()].rstrip(), find_unit(words) or unit
    return expression, unit


def _to_latex(expression: str) -> str:
    """Rewrite what math-verify misreads. Beside Hydra's version of ANTLR, it cannot parse a percent sign."""
    expression = re.sub(r"\\(?:textbf|mathbf)\{([^{}]*)\}", r"\1", expression)
    expression = TEXT_COMMAND.sub(lambda match: ", " if match[1].strip() in ("or", "and") else match[0], expression)
    expression = re.sub(r", +,", ",", re.sub(r" (?:or|and) ", ", ", expression))
    expression = MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", E_NOTATION.sub(r"\1 \\times 10^{\2}", expression))
    expression = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)\b", r"\\\1", expression)
    return re.sub(r"(?<=[\d}]) ?%", "", expression.replace("**", "^")).strip()


def _format_expression(text: str, quantity: Quantity | None) -> tuple[str, str]:
    """Return the LaTeX and the unit of a value."""
    is_scaled = quantity and (quantity.label or re.search("illion|thousand|hundred|dozen", text))
    if quantity and is_scaled and quantity.value.numerator.bit_length() < 1000 and not quantity.is_decimal:
        return str(quantity.value), quantity.unit
    expression, unit = _split_unit(strip_delimiters(text))
    return _to_latex(expression), unit


async def verify_answer(reply: str, answer: str, timeout_seconds: float, truncated: bool = False) -> Verdict:
    """Compare `reply` with the gold `answer`, within `timeout_seconds` of CPU time."""
    gold = normalize_notation(extract_gold_answer(answer)).strip()
    expected, plain_gold = parse_quantity(gold), strip_delimiters(unwrap_text_commands(gold))
    is_text = TEXT_ANSWER.fullmatch(plain_gold) and not VARIABLE_PRODUCT.fullmatch(plain_gold)
    if not expected and (is_text or plain_gold in LOWER_CASE_OPTIONS):
        return Verdict.from_match(match_answer(reply, answer, truncated))
    spans = extract_answer_spans(reply, truncated)
    if spans and strip_delimiters(normalize_notation(spans[0].text)) == strip_delimiters(gold):
        return Verdict.right
    if (value := select_value(spans)) is None:  # an expression without digits, such as "n", reads as a phrase
        is_stated = not expected and match_answer(reply, answer, truncated)
        has_same_case = not plain_gold.isalpha() or (spans and re.search(rf"\b{plain_gold}\b", spans[0].text))
        return Verdict.right if is_stated and has_same_case else Verdict.no_answer
    if len(value) > MAX_EXPRESSION_CHARACTERS:
        return Verdict.wrong
    actual = parse_quantity(get_right_side(value))
    if expected and actual:
        return Verdict.from_match(compare_quantities(actual, expected, approximate=True))
    actual_latex, actual_unit = _format_expression(value, actual)
    gold_latex, gold_unit = _format_expression(gold, expected)
    actual_bases, gold_bases = (set(NUMBER_BASE.findall(latex)) - {"10"} for latex in (actual_latex, gold_latex))
    has_conflict = (actual_unit and gold_unit and actual_unit != gold_unit) or not actual_bases <= gold_bases
    if not actual_latex or has_conflict or (expected and expected.is_clock_time):
        return Verdict.wrong
    if expected and "=" in get_right_side(value):  # several equations, or a false one
        return Verdict.wrong
    if actual_latex == gold_latex:
        return Verdict.right
    with suspend_timeout():  # the comparison has its own time limit, and may be queued
        return await asyncio.get_running_loop().run_in_executor(
            _thread_pool, _compare, actual_latex, gold_latex, timeout_seconds
        )


def _compare(actual: str, gold: str, timeout_seconds: float) -> Verdict:
    """On a timeout or an error, compare the gold answer with a harmless value, to find which side caused it."""
    faults = (Verdict.timeout, Verdict.error)
    verdict = _query_worker(actual, gold, timeout_seconds)
    return Verdict.bad_gold if verdict in faults and _query_worker("7", gold, timeout_seconds) in faults else verdict


def _query_worker(actual: str, gold: str, timeout_seconds: float) -> Verdict:
    process = getattr(_thread_state, "process", None)
    if process is None or process.poll() is not None:
        command = [sys.executable, "-P", "-m", f"{__name__}_worker"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        _thread_state.process = process
    assert process.stdout
    print(json.dumps([actual, gold, timeout_seconds]), file=process.stdin, flush=True)
    verdict = process.stdout.readline().strip()
    require(verdict, "The maths grader's process ended. The same command resumes the run.")
    return Verdict(verdict)
