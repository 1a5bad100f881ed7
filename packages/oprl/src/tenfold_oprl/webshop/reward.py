"""WebShop's task score: r_type * (matched attributes + matched options + price match) / number of requirements."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from tenfold_oprl.webshop.catalog import CATEGORY_SEPARATOR, Goal, Product

FUZZY_MATCH_THRESHOLD = 85
BASE_COLORS = (
    "beige black blue bronze brown burgundy charcoal coffee coral cream gold gray green grey ivory khaki lavender navy "
    "olive orange pink purple red rose silver tan teal turquoise violet white wine yellow"
)
# Instead of using a part-of-speech tagger, all words of a title count as nouns, except these and numbers.
STOP_WORDS = (
    "a an and as at by for from in into of on or the to up with without your adjustable big compatible extra fast "
    "great heavy high large light long low medium modern natural new non portable short slim small soft super "
    "thick thin ultra"
)


class RewardComponents(NamedTuple):
    """How well a purchase matches a goal. The floats are fractions of the goal's nouns, attributes and options."""

    query: bool
    category: bool
    title: float
    attributes: float
    options: float
    price: bool

    @property
    def type_reward(self) -> float:
        """r_type: how well the product type matches, from 0 to 1."""
        if self.title < 0.1:
            return 0.1 if self.title else 0.0
        return 1.0 if self.query or self.category or self.title > 0.2 else 0.5

    def compute_score(self, attribute_count: int, option_count: int) -> float:
        """Return the task score of a goal with these numbers of attributes and options."""
        match_count = self.attributes * attribute_count + self.options * option_count + self.price
        return self.type_reward * match_count / (attribute_count + option_count + 1)


def compute_task_score(goal: Goal, bought: Product, selected_options: Iterable[str]) -> float:
    """Return the score, from 0 to 1, of buying the product `bought` with `selected_options`."""
    target, selected = goal.product, list(map(_normalize_color, selected_options))
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    attributes = [
        _has_fuzzy_match(attribute, bought.attributes) or any(attribute in text for text in texts)
        for attribute in goal.instruction.attributes
    ]
    options = [_has_fuzzy_match(_normalize_color(option), selected) for option in goal.options]
    paths = [set(map(str.strip, product.categories.split(CATEGORY_SEPARATOR))) for product in (bought, target)]
    target_nouns = _extract_nouns(target.title)
    components = RewardComponents(
        query=bought.query == target.query,
        category=len(paths[0] & paths[1]) >= 2,
        title=len(target_nouns & _extract_nouns(bought.title)) / len(target_nouns) if target_nouns else 0.2,
        attributes=sum(attributes) / max(1, len(attributes)),
        options=sum(options) / max(1, len(options)),
        price=bought.price <= goal.price_limit,
    )
    return components.compute_score(len(attributes), len(options))


def _has_fuzzy_match(expected: str, candidates: Iterable[str]) -> bool:
    from rapidfuzz import fuzz, utils

    ratios = (
        100 if candidate == expected else fuzz.token_set_ratio(candidate, expected, processor=utils.default_process)
        for candidate in candidates
    )
    return any(round(ratio) > FUZZY_MATCH_THRESHOLD for ratio in ratios)


def _normalize_color(option: str) -> str:
    words = re.findall("[a-z]+", option.lower())
    return next((color for color in BASE_COLORS.split() if color in words), option)


def _extract_nouns(title: str) -> set[str]:
    return set(re.findall(r"\b[^\W\d_]{2,}\b", title.lower())) - set(STOP_WORDS.split())
