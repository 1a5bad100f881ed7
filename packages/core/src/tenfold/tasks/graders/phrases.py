"""Decide whether a reply asserts a given word or phrase."""

import re
import unicodedata

from tenfold.tasks.graders.answers import AnswerSpan, Source, split_sentences
from tenfold.tasks.graders.notation import normalize_notation, strip_delimiters, unwrap_text_commands

QUOTES = " _\"'\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"
_ARTICLE = r"(?:(?:the|an?) )?"
ALTERNATIVE = re.compile(r"\b(?:or|either|nor|maybe|perhaps|possibly|(?:could|might|may) also)\b")
CONTRAST = re.compile(r"\b(?:but|however|actually|wait|instead|although|though|not|wrong|incorrect|never|no)\b|n't")
# Before the phrase, these deny it, make it one item of several, or make it part of another name.
EXCLUDING_PREFIX = re.compile(
    r"(?:(?:\bnot|n't|\bnever|\bcannot)(?: (?:be|in|by|really|(?:think|believe|sure) [\w' ]{0,40}))?"
    r"|\b(?:than|unlike|near|except|but|and|instead of|far from|north|south|east|west|new)"
    rf"|(?<!\bso)(?<!therefore)(?<!thus)(?<!well)(?<!yes)(?<!course)[,;/]) {_ARTICLE}$"
)
# After the phrase, these start an explanation. One appositive, as in "Paris, France", qualifies it.
EXPLANATION = re.compile(
    r"$|[.!] | ?\([^()]*\)|,? (?:which|who|where|because|since|as|located)\b|, (?:the|an?|not|with) | [-—] "
    r"| (?:in|around|circa) \d{4}$"
)
APPOSITIVE = re.compile(r", (?!and\b|but\b)\w+(?: \w+)?$")
PREDICATE = re.compile(r" (?:is|was|are|were) (?:the|its|our|my|correct)\b| (?:\w+ed|wrote|won|built|made|has the) ")
ELABORATION = re.compile(r"(?:it|its|he|his|she|her|they|their|this|the city)\b(?: \S+){3}|i hope|let me know")


def normalize_phrase(text: str) -> str:
    """Fold case, Latin accents, spacing, emphasis, quotation marks and final punctuation."""
    words = " ".join(unwrap_text_commands(normalize_notation(text)).casefold().split())
    words = re.sub("(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", words))
    plain = strip_delimiters(words).replace("**", "")
    return plain.lstrip(QUOTES).rstrip(QUOTES + ".!\N{IDEOGRAPHIC FULL STOP}") or words


def _compile_phrase(expected: str) -> re.Pattern[str]:
    """Match `expected` as whole words, with any leading article, list separator and spacing around symbols."""
    expected = re.sub(r"^(?:the|an?) (?=\w)", "", expected)
    items = [re.findall(r"\w+|\S", item) for item in re.split(r",? and |, ?", expected)]
    pattern = r"(?:,? and |, ?)".join(" ?".join(map(re.escape, tokens)) for tokens in items)
    quote = f"[{QUOTES[1:]}*]?"
    return re.compile(rf"(?<![^\s:(]){_ARTICLE}{quote}(?:{pattern}|\({pattern}\)){quote}(?![\w#+])")


def _is_asserted(sentence: str, phrase: re.Pattern[str], may_be_subject: bool) -> bool:
    for match in phrase.finditer(sentence):
        before, after = sentence[: match.start()], sentence[match.end() :]
        if ALTERNATIVE.search(f"{before} {after}") or EXCLUDING_PREFIX.search(before[-80:]):
            continue
        follows_copula = re.search(r"(?:^|\b(?:is|was|are|were|be|by|called)|'s|:) ?$", before)
        if not after or (follows_copula and (EXPLANATION.match(after) or APPOSITIVE.match(after))):
            return True
        if may_be_subject and not before and PREDICATE.match(after) and not CONTRAST.search(after):
            return True
    return False


def match_phrase(spans: list[AnswerSpan], gold: str) -> bool | None:
    """Return whether the first span asserts `gold`, or None if there is no span."""
    if not spans:
        return None
    span, expected = spans[0], normalize_phrase(gold)
    if normalize_phrase(span.text) == expected:
        return True
    phrase = _compile_phrase(expected)
    if span.source == Source.marked:
        text = re.sub(r"^(?:the (?:final )?answer is|answer):? ", "", normalize_phrase(span.text))
        return bool(phrase.fullmatch(text) or phrase.fullmatch(re.sub(r" \((?!or )[^()]*\)$", "", text)))
    unwrapped = re.sub(r"(?<=\w)\n(?=\w)", " ", span.text) if " " in expected else span.text
    sentences = [normalize_phrase(sentence) for sentence in split_sentences(unwrapped)] or [""]
    if span.source == Source.stated:
        return _is_asserted(sentences[0], phrase, may_be_subject=False)
    is_list = len(sentences) > 1 and all(re.match(r"[-•] |\d+[.)] ", line) for line in span.text.split("\n")[-2:])
    if not is_list and _is_asserted(sentences[-1], phrase, may_be_subject=True):
        return True
    is_elaborated = all(
        (ELABORATION.match(sentence) or phrase.search(sentence))
        and not (CONTRAST.search(sentence) or ALTERNATIVE.search(sentence))
        for sentence in sentences[1:]
    )
    return is_elaborated and _is_asserted(sentences[0], phrase, may_be_subject=True)
