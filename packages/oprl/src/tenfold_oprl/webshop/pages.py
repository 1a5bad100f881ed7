"""WebShop's pages as a state machine, in which each action leads to a new page."""

import re
from dataclasses import dataclass, replace

from tenfold_oprl.webshop.catalog import Catalog, Product

NEXT, PREVIOUS, BACK, BUY = "next >", "< prev", "back to search", "buy now"
DETAILS = ("description", "features", "reviews")
ACTION_PATTERN = re.compile(r"(search|click)\[(.+)\]", re.DOTALL)


@dataclass(frozen=True)
class Page:
    """The immutable state of one episode."""

    query: str | None = None  # None is the search page
    results: tuple[Product, ...] = ()
    page_index: int = 0  # of the search results, from 0
    product: Product | None = None
    selected_options: tuple[tuple[str, str], ...] = ()  # sorted (name, value) pairs
    detail: str | None = None
    bought: bool = False


@dataclass
class Shop:
    """The transitions between pages, and their text. It has no per-episode state."""

    catalog: Catalog
    page_size: int

    def get_visible_products(self, page: Page) -> tuple[Product, ...]:
        """Return the search results that `page` shows."""
        return page.results[page.page_index * self.page_size :][: self.page_size]

    def get_links(self, page: Page) -> dict[str, Page]:
        """Return the target page of each clickable label on `page`."""
        if page.query is None:
            return {}
        links = {BACK: Page()}
        if page.detail:
            return links | {PREVIOUS: replace(page, detail=None)}
        if page.product:
            links[PREVIOUS] = replace(page, product=None, selected_options=())
            links |= {detail: replace(page, detail=detail) for detail in DETAILS}
            for name, values in page.product.options.items():
                for value in values:
                    selected = dict(page.selected_options) | {name: value}
                    links.setdefault(value, replace(page, selected_options=tuple(sorted(selected.items()))))
            return links | {BUY: replace(page, bought=True)}
        if page.page_index:
            links[PREVIOUS] = replace(page, page_index=page.page_index - 1)
        if (page.page_index + 1) * self.page_size < len(page.results):
            links[NEXT] = replace(page, page_index=page.page_index + 1)
        return links | {
            product.id.lower(): replace(page, product=product) for product in self.get_visible_products(page)
        }

    def apply_action(self, page: Page, action: str) -> Page:
        """Return the next page, or `page` for an invalid action. As in the original, a search works on any page."""
        match = ACTION_PATTERN.fullmatch(action)
        if match and match[1] == "search":
            return Page(match[2], tuple(self.catalog.search(match[2])))
        return self.get_links(page).get(match[2].strip(), page) if match else page

    def render_page(self, page: Page) -> list[str]:
        """Return the page's text elements, from top to bottom."""
        product = page.product
        if page.query is None:
            return ["Search"]
        if product is None:
            navigation = [label.title() for label in (PREVIOUS, NEXT) if label in self.get_links(page)]
            rows = [
                text
                for result in self.get_visible_products(page)
                for text in (result.id, result.title, f"${result.price:.2f}")
            ]
            return [
                "Back to Search",
                f"Page {page.page_index + 1} (Total results: {len(page.results)})",
                *navigation,
                *rows,
            ]
        if page.detail:
            texts = dict(zip(DETAILS, [[product.description], product.bullets, product.reviews], strict=True))
            return ["Back to Search", "< Prev", *texts[page.detail]]
        options = [text for name, values in product.options.items() for text in (name, *values)]
        selected_options = [f"Chosen {name}: {value}" for name, value in page.selected_options]
        offer = [product.title, f"Price: ${product.price:.2f}", *selected_options]
        return ["Back to Search", "< Prev", *options, *offer, *map(str.title, DETAILS), "Buy Now"]
