"""Parse and compare numbers as people write them: with separators, fractions, scale words, percent signs and units."""

import re
from dataclasses import dataclass
from fractions import Fraction

from tenfold.tasks.graders.notation import strip_delimiters, unwrap_text_commands

MAX_QUANTITY_CHARACTERS = 1000
# An approximate comparison allows rounding to six decimals, but keeps about three significant digits.
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = Fraction(5, 10**7), Fraction(2, 1000)
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
UNIT_SPELLINGS = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre | inch inches
    | ft foot feet | yd yard | mi mile | mg milligram | g gram | kg kilogram | lb pound | oz ounce | ton tonne
    | ml milliliter millilitre | l liter litre | gal gallon | ms millisecond | s sec second | min minute | h hr hour
    | day | week | month | yr year | am | pm | bc bce | ad ce | dollar usd | cent | euro eur | mph | kph kmh
    | degree deg | rad radian | celsius | fahrenheit | kelvin
"""
UNITS = {spelling: group.split()[0] for group in UNIT_SPELLINGS.split("|") for spelling in group.split()}
SMALL_NUMBER_WORDS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen
"""
TENS_WORDS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(SMALL_NUMBER_WORDS.split())} | {
    word: 10 * value for value, word in enumerate(TENS_WORDS.split(), 2)
}
_SMALL, _TENS, _SCALE = ("|".join(words) for words in (SMALL_NUMBER_WORDS.split(), TENS_WORDS.split(), SCALES))
_BELOW_100 = rf"(?:(?:{_TENS})(?:[ -](?:{_SMALL}))?|{_SMALL})\b"
SPELLED_NUMBER = re.compile(rf"\b{_BELOW_100}(?:(?: (?:{_SCALE})\b)+(?:(?: and)? {_BELOW_100})?)*", re.IGNORECASE)
DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
QUANTITY = re.compile(
    rf"""
    (?P<sign>[-+]?)\ ?[€£¥₹]?
    (?: (?P<hours>[0-2]?\d):(?P<minutes>[0-5]\d)
      | (?:(?P<integer>\d+)(?:\ and\ |\ |(?=\\)))?
        (?: (?P<numerator>\d+)\ ?/\ ?(?P<denominator>\d+)
          | \\frac\ ?(?P<top>\d|\{{-?\d+\}})\ ?(?P<bottom>\d|\{{\d+\}}) )
      | (?P<decimal>\d*\.(?=\\overline)|{DECIMAL})
        (?: (?:e|\ ?(?:\\times|\\cdot|x|\*)\ ?10\^\{{?)(?P<exponent>[-+]?\d{{1,4}})\}}?
          | \\overline\{{(?P<repetend>\d+)\}}
          | _\{{?(?P<base>\d+)\}}? )? )
    (?P<scales>(?:\ ?(?:{_SCALE})\b)*)
    (?:\ ?[€£¥₹])?
    (?P<percent>\ ?(?:%|per\ ?cent\b))?
    (?P<degrees>\ ?\^\\circ)?
    (?P<unit>\ ?(?:\(\ ?)?[a-z](?:[a-z./\ '-]|\^\{{?-?[123]\}}?|(?<=m)[23])*\)?)?
    """,
    re.VERBOSE,
)
# After a number, these words change or qualify its value.
NOT_A_UNIT = re.compile(
    r"\b(?:or|not|plus|minus|times(?! ?\)?$)|over|squared|cubed|factorial|pi|root|sqrt|sin|cos|tan|log|ln"
    r"|maybe|wrong|incorrect|base"
    rf"|half|halves|thirds?|quarters|(?:four|fif|six|seven|eigh|nin|ten|hundred)ths?|{_SCALE}|{_SMALL})\b"
)


@dataclass(frozen=True)
class Quantity:
    """A number with what was written around it."""

    value: Fraction
    digits: str = ""  # as written, if it is a plain decimal
    is_decimal: bool = False  # whether it may have been rounded
    is_percent: bool = False
    is_dozens: bool = False
    is_clock_time: bool = False
    is_money: bool = False
    base: int = 10
    unit: str = ""  # a value of UNITS
    label: str = ""  # any other words after the number, such as "apples"


def _evaluate_words(match: re.Match[str]) -> str:
    total = group = 0
    for word in re.findall(r"\w+", match[0].casefold()):
        if SCALES.get(word, 0) >= 1000:
            total, group = total + group * SCALES[word], 0
        else:
            group = group * SCALES.get(word, 1) + NUMBER_WORDS.get(word, 0)
    return str(total + group)


def replace_number_words(text: str) -> str:
    """Write English cardinal numbers in digits. "One" as a pronoun stays a word."""
    pronouns = r"(?i)(\b(?:no|this|that|which|each|any|every|the|some) one\b|\bone (?:of|moment|way|can|could|might)\b)"
    parts = re.split(pronouns, text)
    parts[::2] = [SPELLED_NUMBER.sub(_evaluate_words, part) for part in parts[::2]]
    return "".join(parts)


def _evaluate_magnitude(match: re.Match[str]) -> Fraction | None:
    if match["hours"]:
        return int(match["hours"]) + Fraction(int(match["minutes"]), 60)
    if repetend := match["repetend"]:
        integer_part, point, decimals = match["decimal"].replace(",", "").partition(".")
        tail = Fraction(int(repetend), (10 ** len(repetend) - 1) * 10 ** len(decimals))
        return Fraction(f"0{integer_part}.{decimals}0") + tail if point else None
    if match["decimal"]:
        return Fraction(match["decimal"].replace(",", "")) * Fraction(10) ** int(match["exponent"] or 0)
    numerator = int(match["numerator"] or match["top"].strip("{}"))
    denominator = int(match["denominator"] or match["bottom"].strip("{}"))
    if not denominator or (match["integer"] and not 0 < numerator < denominator):
        return None
    return int(match["integer"] or 0) + Fraction(numerator, denominator)


def find_unit(words: str) -> str:
    """Return the canonical name of the unit that `words` start with, or an empty string."""
    match = re.match(r"[ (]*(?:(?:square|sq|cubic|degrees(?= [cfk])) )?([a-z]+)", words.replace(".", ""))
    if not match:
        return ""
    word = match[1]
    singular = word.removesuffix("s") if len(word) > 2 else word
    return UNITS.get(word) or UNITS.get(singular, "")


def parse_quantity(text: str) -> Quantity | None:
    """Parse text in normalized notation that is one number and nothing else, apart from its unit."""
    if len(text) > MAX_QUANTITY_CHARACTERS:
        return None
    plain = " ".join(strip_delimiters(unwrap_text_commands(text)).casefold().split())
    plain = re.sub(r" \(?(?:in )?base (\d+)\)?$", r"_\1", plain)
    plain = re.sub(r"^[({](-?[\d.]+)[)}] ?$", r"\1", plain)
    plain = re.sub(r"^(-?)(?=10\^\{?-?\d)", r"\g<1>1*", plain)
    match = QUANTITY.fullmatch(replace_number_words(plain) if re.search(r"^\D*$|_\{[a-z]", plain) else plain)
    if not match or (magnitude := _evaluate_magnitude(match)) is None:
        return None
    words = match["unit"] or ""
    unit = find_unit(words)
    if words.lstrip().startswith("(") and not re.search(r"\b(?:or|not|maybe|wrong|incorrect)\b|\(.\)", words):
        words = ""  # a remark, as in "9 (quarters)"
    is_variable = re.match(r" ?\(?(?:[a-z](?![a-z.-])|[a-z]{2}(?:$|\^))|[a-z]{3}$", words) and not unit
    is_ordinal = words in ("st", "nd", "rd", "th")
    is_in_text_command = re.search(r"\\(?:text|mathrm|mbox) *\{ *[a-zA-Z]", text)
    if NOT_A_UNIT.search(words) or (is_variable and not (is_ordinal or is_in_text_command or match["degrees"])):
        return None
    for scale in match["scales"].split():
        magnitude *= SCALES[scale]
    digits = (match["decimal"] or "").replace(",", "")
    return Quantity(
        -magnitude if match["sign"] == "-" else magnitude,
        digits="" if match["exponent"] or match["scales"] or match["repetend"] else digits,
        is_decimal="." in digits or bool(match["exponent"]),
        is_percent=bool(match["percent"]),
        is_dozens=match["scales"].split() == ["dozen"],
        is_clock_time=match["minutes"] not in (None, "00"),
        is_money=bool(re.search(r"[€£¥₹]|^[^$]*\$[^$]*$", text)),
        base=int(match["base"] or 10),
        unit=unit or ("degree" if match["degrees"] and not words else ""),
        label="" if unit else words.strip(" ()"),
    )


def _has_conflicting_digits(actual: Quantity, expected: Quantity) -> bool:
    """Return whether the zeros of an identifier differ: 007 is not 7, and version 3.10 is not 3.1."""
    if any(re.match(r"0\d", quantity.digits) for quantity in (actual, expected)):
        return actual.digits != expected.digits
    is_amount = any(quantity.is_money or quantity.unit or quantity.is_percent for quantity in (actual, expected))
    is_version = re.search(r"\.\d*[1-9]0+$", expected.digits) and not is_amount
    return bool(is_version and actual.digits and not actual.digits.startswith(expected.digits))


def compare_quantities(actual: Quantity, expected: Quantity, approximate: bool) -> bool:
    """Return whether they are equal. A unit or percent sign may be omitted on one side, but may not conflict.

    With `approximate`, a decimal may be rounded and zero padding is ignored.
    """
    if actual.is_clock_time != expected.is_clock_time or actual.base not in (10, expected.base):
        return False
    if actual.unit and expected.unit and actual.unit != expected.unit:
        return False
    if not approximate and _has_conflicting_digits(actual, expected):
        return False
    values = [actual.value]
    if actual.is_percent != expected.is_percent:
        values.append(actual.value / 100 if actual.is_percent else actual.value * 100)
    if actual.is_dozens and not expected.is_dozens:  # the question may ask for the number of dozens
        values.append(actual.value / SCALES["dozen"])
    is_rounded = approximate and (actual.is_decimal or expected.is_decimal)
    tolerance = min(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * abs(expected.value)) if is_rounded else 0
    return any(abs(value - expected.value) <= tolerance for value in values)
