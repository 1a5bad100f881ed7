"""Select the option letter, or the yes or no, that a reply chooses."""

import re

from tenfold.tasks.graders.answers import AnswerSpan, Source, split_sentences
from tenfold.tasks.graders.notation import strip_delimiters, unwrap_text_commands

NO_CHOICE = ""  # the selection from a reply that picks several options, or only rules one out
POLAR_PAIRS = (("yes", "no"), ("true", "false"))

LEADING_LETTER = re.compile(
    r"(?:[\s*_$(\[]|\\[(\[])*+(?i:(?:option|choice|letter)\s+)?[*(]*([A-Z]|[a-z](?=\W*$|[).]))(?![\w'])"
)
# "A" and "I" before a lower-case word are English words.
LONE_LETTER = re.compile(r"(?<![\w'])(?<![Vv]itamin )(?:[B-HJ]|[AI](?! (?!or |and |is )[a-z]))(?![\w'])")
_OTHER_LETTER = r"(?:(?i:option|choice) )?[*(]*[A-J](?![\w'])(?! (?!or\b|and\b)[a-z])"
SECOND_LETTER = re.compile(
    rf"(?:[^\w\n.]|\b(?:and|or|maybe|perhaps|possibly)\b)*+{_OTHER_LETTER}"
    rf"|[^\n]*?\b(?i:or|maybe|perhaps|possibly|(?:could|might) (?:also )?be)\W+{_OTHER_LETTER}"
    r"|[^\n]*\n\s*\(?[A-J][).:] (?![\s\S]*\b(?:wrong|incorrect|not)\b)|[^\n.]*\b[A-J]\)"
)
CLOSING_REMARK = re.compile(r"I hope|Hope th|Let me know|Feel free", re.IGNORECASE)
AFTER_POLAR_WORD = r"[*\"']*(?:[.,;:!)/\n]| ?[-—(]| (?:or|and|because|it|he|she|they)\b|$)"  # not "no idea"
COMBINED_OPTION = re.compile(r"[).:*]+ +(?:both|either|neither|all|none|only)\b", re.IGNORECASE)
DENIAL = re.compile(r"(?:\bnot|n't|\bneither|\bnor|rather than|instead of) (?:be )?(?:option |choice )?[*(]*$")
DENIAL_AFTER = re.compile(r"[*)]* (?:is(?: not|n't| wrong| incorrect)|cannot|can't)")


def _select_leading_letter(text: str, source: Source) -> str | None:
    match = LEADING_LETTER.match(text)
    if not match or DENIAL_AFTER.match(text, match.end()):
        return None
    rest = text[match.end() :]
    is_word = match[1] in "AI" and re.match(r" (?!or\b|and\b|because|since|as\b)[a-z]", rest)
    if is_word or (source == Source.implicit and rest.startswith(" ")):
        return None
    return NO_CHOICE if SECOND_LETTER.match(rest) and not COMBINED_OPTION.match(rest) else match[1].upper()


def _select_lone_letter(sentence: str) -> str | None:
    matches = list(LONE_LETTER.finditer(sentence))
    letters = {
        match[0]
        for match in matches
        if not DENIAL.search(sentence[: match.start()][-40:]) and not DENIAL_AFTER.match(sentence, match.end())
    }
    is_doubted = re.search(r"(?:not|n't) (?:think|believe|sure)", sentence)
    if not matches:
        return None
    return letters.pop() if len(letters) == 1 and not is_doubted else NO_CHOICE


def select_letter(spans: list[AnswerSpan]) -> str | None:
    """Return the chosen option's letter in upper case, or None if the spans name none."""
    for span in spans:
        text = unwrap_text_commands(span.text[:4000])
        if (letter := _select_leading_letter(text, span.source)) is not None:
            return letter
        sentences = split_sentences(re.sub(r"(?<= [A-J])\. ", ".\n", text)) or [""]
        while len(sentences) > 1 and CLOSING_REMARK.match(sentences[-1]):
            sentences.pop()
        if (letter := _select_lone_letter(sentences[-1 if span.source == Source.implicit else 0])) is not None:
            return letter
        if span.source == Source.marked:
            return NO_CHOICE
    return None


def select_polarity(spans: list[AnswerSpan], pair: tuple[str, str]) -> str | None:
    """Return the word of `pair` that the reply asserts, or None if it uses neither as an answer."""
    word = re.compile(rf"(\bnot |n't )?[*\"']*\b({'|'.join(pair)})\b(?={AFTER_POLAR_WORD})")
    for span in spans:
        text = strip_delimiters(unwrap_text_commands(span.text)).casefold()
        text = "".join(split_sentences(text)[:1]) if span.source == Source.stated else text
        if matches := word.findall(text):
            asserted = {polarity for negation, polarity in matches if not negation}
            return asserted.pop() if len(asserted) == 1 else NO_CHOICE
        if span.source == Source.marked:
            return NO_CHOICE
    return None
