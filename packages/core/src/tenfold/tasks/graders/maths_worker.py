"""A worker process that compares answers with math-verify. It reads JSON lines and writes one verdict for each.

math-verify's alarm cannot interrupt arithmetic in C. Here the kernel kills a child at its timeout, and the parent
reports that and forks a new child. The timeout is in CPU time, so system load changes no verdict.
"""

import json
import logging
import os
import re
import resource
import signal
import sys
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

from tenfold.tasks.graders.quantities import RELATIVE_TOLERANCE

MEMORY_BYTES = 2**32
NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
TARGETS = (LatexExtractionConfig(boxed_match_priority=0, normalization_config=NORMALIZATION),)
ELLIPSIS = re.compile(r"\\[lc]?dots[bc]?|\.\.\.")

# Commands, text and a final constant of integration are consumed whole, so that the group matches only variables.
VARIABLE = re.compile(r"\\(?:text|math|operatorname|mbox|begin|end)\w*\{[^{}]*\}|\\[a-zA-Z]+|\+ ?C$|([a-zA-Z])")
SPARE_SYMBOLS = ("zeta", "eta", "iota", "kappa", "nu", "xi", "upsilon", "chi", "psi", "rho", "tau", "omega")


@lru_cache(maxsize=4096)
def _parse(latex: str) -> list[Any]:
    """Parse the whole of `latex`. By default, math-verify falls back to any fragment that it can parse."""
    boxed = f"\\boxed{{{latex}}}"
    return parse(boxed, TARGETS, extraction_mode="first_match", parsing_timeout=None, raise_on_error=True)


def _rename_upper_case_variables(actual: str, expected: str) -> list[str]:
    """math-verify ignores case, so `R - r` would be 0. A letter used in both cases gets a Greek name for its upper."""
    letters = {*VARIABLE.findall(actual), *VARIABLE.findall(expected)}
    conflicts = sorted(letter for letter in letters if letter.isupper() and letter.lower() in letters)
    unused = [f"\\{name} " for name in SPARE_SYMBOLS if f"\\{name}" not in (actual + expected).lower()]
    renamed = dict(zip(conflicts, unused, strict=False))
    return [VARIABLE.sub(lambda match: renamed.get(match[1], match[0]), latex) for latex in (actual, expected)]


def _list_scalars(value: Any) -> list[Any]:
    if isinstance(value, sympy.Eq):
        return _list_scalars(value.rhs) if value.lhs.is_Symbol else []
    if isinstance(value, sympy.Interval):
        return [value.start, value.end]
    if isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase):
        return [scalar for item in value for scalar in _list_scalars(item)]
    return [value] if isinstance(value, sympy.Expr) else []


def _is_different(actual: Any, expected: Any) -> bool:
    """Evaluate the difference in arbitrary precision, with an arbitrary positive value for each variable."""
    if actual.free_symbols != expected.free_symbols:
        return False
    point = {symbol: index + 2 for index, symbol in enumerate(sorted(expected.free_symbols, key=str))}
    with suppress(ArithmeticError, TypeError, ValueError):  # includes a difference that cannot be told from zero
        difference = abs((actual - expected).subs(point).doit().evalf(strict=True))
        is_rounded = actual.has(sympy.Float) or expected.has(sympy.Float)
        tolerance = abs(expected.subs(point).doit().evalf()) * float(RELATIVE_TOLERANCE) if is_rounded else 0
        return bool(difference > tolerance)
    return False


def _has_rounding_error(actual: Any, expected: Any) -> bool:
    """Detect a false match by math-verify, whose absolute tolerances make all tiny numbers equal."""
    actual_scalars, expected_scalars = _list_scalars(actual), _list_scalars(expected)
    return len(actual_scalars) == len(expected_scalars) and any(
        all(_is_different(candidate, scalar) for candidate in actual_scalars) for scalar in expected_scalars
    )


def _is_equal(actual: str, expected: str) -> bool:
    if "".join(actual.split()) == "".join(expected.split()) and not re.search(r"\d +\d", f"{actual},{expected}"):
        return True
    if ELLIPSIS.search(actual + expected):  # math-verify cannot parse these, so the terms are compared in order
        terms = [re.split(r"[,+]", ELLIPSIS.sub("", latex)) for latex in (actual, expected)]
        separators = [re.findall(r"[,+@]", ELLIPSIS.sub("@", latex)) for latex in (actual, expected)]
        return separators[0] == separators[1] and all(map(_is_equal, *terms, strict=True))
    items, gold_items = (latex.replace(" ", "").split(",") for latex in (actual, expected))
    if re.fullmatch(r"[-\d., ]+", actual + expected) and len(set(gold_items)) < len(gold_items) > 2:
        return sorted(items) == sorted(gold_items)  # as sets, they would lose the multiplicity of a repeated root
    parsed, gold = map(_parse, _rename_upper_case_variables(actual, expected))
    is_interval = bool(gold) and isinstance(gold[0], sympy.Interval | sympy.Union)
    is_equal = verify(gold, parsed, allow_set_relation_comp=is_interval, timeout_seconds=None, raise_on_error=True)
    return is_equal and not _has_rounding_error(parsed[0], gold[0])


def compare_expressions(actual: str, expected: str) -> str:
    """Return the name of the verdict on two LaTeX expressions."""
    try:
        return "right" if _is_equal(actual, expected) else "wrong"
    except Exception:
        return "error"


def serve_requests() -> None:
    """Answer each `[actual, expected, timeout_seconds]` line of stdin. SIGPROF kills the process on a timeout."""
    for line in sys.stdin:
        actual, expected, timeout_seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
        verdict = compare_expressions(actual, expected)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, flush=True)


def main() -> None:
    """Fork a child that serves requests, and replace it whenever it is killed."""
    logging.disable()
    warnings.simplefilter("ignore")  # sympy warns about the expressions that malformed replies parse to
    for signal_number in (
        signal.SIGINT,
        signal.SIGTERM,
    ):  # the run finishes its step first; EOF on stdin ends this process
        signal.signal(signal_number, signal.SIG_IGN)
    with suppress(ValueError, OSError):  # macOS rejects this limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    compare_expressions(r"\frac{x}{2}+1", r"\sqrt{3}")  # warms up the parser, which the children inherit
    while True:
        if not (child_pid := os.fork()):
            serve_requests()
            return
        status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        if not status:
            return
        print("timeout" if status == -signal.SIGPROF else "error", flush=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        main()
