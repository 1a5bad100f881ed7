"""WebShop's products, their search index, and the goals that are derived from them."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tenfold.tasks.tools.retrieval import BM25Index
from tenfold.utils.seeds import derive_seed

MAX_SEARCH_RESULTS = 50
CATEGORY_SEPARATOR = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"  # in a path of categories
NO_PRICE_LIMIT = 1_000_000.0
PRICE_LIMITS = range(10, 1000, 10)


@dataclass
class Instruction:
    """An instruction for a product. If `options` is None, each combination of the product's options is a goal."""

    text: str
    attributes: list[str]
    options: list[str] | None = None


@dataclass(eq=False)
class Product:
    """One product of the catalog."""

    id: str
    title: str
    query: str  # the search query with which it was scraped
    categories: str  # the category path, from the root
    price: float
    description: str = ""
    bullets: list[str] = field(default_factory=list)
    reviews: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    options: dict[str, list[str]] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Goal:
    """The target purchase of one problem."""

    product: Product
    instruction: Instruction
    options: list[str]
    price_limit: float
    text: str  # the complete instruction in the prompt, with the options and the price limit


@dataclass
class Catalog:
    """The searchable list of products."""

    products: list[Product]

    @cached_property
    def index(self) -> BM25Index:
        """The BM25 index, with the k1 and b of the original's Lucene index."""

        def format_document(product: Product) -> str:
            options = [f"{name} {' '.join(values)}" for name, values in product.options.items()]
            return " ".join([product.title, product.description, *product.bullets[:1], *options]).lower()

        return BM25Index(map(format_document, self.products), k1=0.9, b=0.4)

    def search(self, query: str) -> list[Product]:
        """Return the best matches for `query`, in rank order."""
        return [self.products[index] for index in self.index.search(query, MAX_SEARCH_RESULTS)]

    def iterate_goals(self) -> Iterator[Goal]:
        """Yield every goal. Price limits do not depend on the run's seed."""
        for product in self.products:
            for instruction in product.instructions:
                limit = _sample_price_limit(product, instruction)
                price_clause = "" if limit == NO_PRICE_LIMIT else f", and price lower than {limit:.2f} dollars"
                if instruction.options is not None:
                    text = instruction.text.strip(".") + price_clause
                    yield Goal(product, instruction, instruction.options, limit, text)
                    continue
                names = sorted(product.options)
                for values in itertools.product(*(product.options[name] for name in names)):
                    options = [f"{name}: {value}" for name, value in zip(names, values, strict=True)]
                    option_clause = f" with {', and '.join(options)}" if options else ""
                    text = instruction.text + option_clause + price_clause
                    yield Goal(product, instruction, list(values), limit, text)


def _sample_price_limit(product: Product, instruction: Instruction) -> float:
    candidates = [limit for limit in PRICE_LIMITS if limit > product.price][:4]
    rng = random.Random(derive_seed("limit", product.id, instruction.text))
    return float(max(rng.sample(candidates, 2))) if len(candidates) > 1 else NO_PRICE_LIMIT
