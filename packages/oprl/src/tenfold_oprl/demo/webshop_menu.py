"""`task.menu=true`: WebShop with short observations and a list of actions, for a small model."""

from collections.abc import Sequence

from tenfold.types.messages import Message
from tenfold_oprl.webshop.environment import WebShopEnvironment
from tenfold_oprl.webshop.pages import BACK, BUY, PREVIOUS


class MenuEnvironment(WebShopEnvironment):
    """Constrains the response to one of the page's actions. Products are selected by title instead of id."""

    def build_observation(self) -> tuple[list[Message], Sequence[str]]:
        page_text, self.actions = self._build_menu()
        messages = [
            {"role": "user", "content": f"Buy: {self.goal.text}"},
            {"role": "assistant", "content": f"{page_text} ->"},
        ]
        return messages, [f" {choice}" for choice in self.actions]

    def _build_menu(self) -> tuple[str, dict[str, str]]:
        """Return the page's text, and a mapping from each choice to its shop action."""
        page, goal = self.page, self.goal
        if page.query is None:
            queries = (goal.instruction.text, *goal.instruction.attributes, *goal.options)
            searches = [f"search[{query.lower()}]" for query in queries]
            return "Search page", {search: search for search in searches}
        if page.product is None:
            products = reversed(self.shop.get_visible_products(page))
            ids_by_title = {product.title.lower(): product.id.lower() for product in products}
            targets = ids_by_title or {BACK: BACK}
            actions = {f"click[{title}]": f"click[{label}]" for title, label in targets.items()}
            return f"Results: {', '.join(sorted(ids_by_title)) or 'none'}", actions
        selected, options = dict(page.selected_options), page.product.options
        lines = [
            f"Chosen: {selected[name]}" if name in selected else f"Pick {name}: {', '.join(values)}"
            for name, values in options.items()
        ]
        unselected = [value for values in options.values() for value in values if value not in selected.values()]
        clicks = [f"click[{label}]" for label in (*unselected, BUY, PREVIOUS)]
        return ". ".join([page.product.title, *lines]), {click: click for click in clicks}

    def parse_action(self, reply: str) -> tuple[str, bool]:
        action = self.actions.get(reply.strip().lower(), "")
        return action, bool(action)
