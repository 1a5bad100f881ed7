"""Rewrite the equivalent spellings of mathematical text to one."""

import re
import unicodedata

REPLACEMENTS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{NON-BREAKING HYPHEN}": "-",
    "\N{FRACTION SLASH}": "/",
    "\N{DIVISION SIGN}": "/",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "\N{MIDDLE DOT}": r"\cdot ",
    "\N{HORIZONTAL ELLIPSIS}": r"\ldots ",
    "\N{UNION}": r"\cup ",
    "π": r"\pi ",
    "∞": r"\infty ",
    "±": r"\pm ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "≈": r"\approx ",
    "∈": r"\in ",
    "°": r"^\circ",
    r"^{\circ}": r"^\circ",
    r"\degree": r"^\circ",
    r"\dfrac": r"\frac",
    r"\tfrac": r"\frac",
    r"\varnothing": r"\emptyset",
    "∅": r"\emptyset",
    r"\displaystyle": "",
    r"\%": "%",
    "{,}": ",",
    r"\!": "",
}
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol) *\{([^{}]*)\}")
SPACING = re.compile(r"(?<!\\)\\(?:[,;: ]|q?quad\b)|~")
DIGIT_GROUP_SPACE = re.compile(r"(?<=\d)(?:\\,|[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}])(?=\d{3}(?!\d))")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴-⁹]+")
SUBSCRIPT = re.compile(r"(?<=\d)[₀-₉]+")  # of a number, its base; after a letter, as in H₂O, a plain digit
ROOT = re.compile(r"(?:√|(?<![\\a-z])sqrt) ?(?:\(([^()]{1,80})\)|\{([^{}]{1,80})\}|(\d+(?:\.\d+)?|[a-z]))")


def _normalize_match(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def normalize_notation(text: str) -> str:
    """Return `text` with Unicode mathematics as LaTeX, ASCII digits, and LaTeX spacing as spaces."""
    text = VULGAR_FRACTION.sub(lambda match: f" {_normalize_match(match)}", DIGIT_GROUP_SPACE.sub("", text))
    text = SUPERSCRIPT.sub(lambda match: f"^{{{_normalize_match(match)}}}", text)
    text = SUBSCRIPT.sub(lambda match: f"_{{{_normalize_match(match)}}}", text)
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    for spelling, replacement in REPLACEMENTS.items():
        text = text.replace(spelling, replacement)
    text = ROOT.sub(lambda match: rf"\sqrt{{{match[1] or match[2] or match[3]}}}", text)
    text = re.sub(r"∛ ?(\d+|[a-z])", r"\\sqrt[3]{\1}", text)
    return SPACING.sub(" ", re.sub(r"\\(?:left|right)(?![a-z])", "", unicodedata.normalize("NFKC", text)))


def unwrap_text_commands(text: str) -> str:
    """Replace `\\text{...}` and the font commands by their content."""
    return TEXT_COMMAND.sub(r"\1", TEXT_COMMAND.sub(r"\1", text))


def strip_delimiters(text: str) -> str:
    """Remove math delimiters, dollar signs, Markdown emphasis and a final period. `$1$,$2$` stays a list of two."""
    text = re.sub(r"\\?\$|(?<!\\)\\[()\[\]]|`", "", re.sub(r"\$ ?, ?\$", ", ", text))
    return text.strip().removesuffix(".").strip("* \n").removesuffix(".")
