"""The WebShop environment, with the paper's prompt format."""

import re
from collections.abc import Sequence

from tenfold.tasks.base import Environment, Feedback
from tenfold.types.messages import Message
from tenfold_oprl.action_parsing import MALFORMED_PENALTY, extract_last_action, has_reasoning
from tenfold_oprl.webshop.catalog import Goal
from tenfold_oprl.webshop.pages import Page, Shop
from tenfold_oprl.webshop.reward import compute_task_score

SUCCESS_REWARD = 10.0
MAX_PROMPT_CHARACTERS = 13_000  # a longer prompt omits the history
CHINESE_CHARACTER = re.compile("[\u4e00-\u9fff]")
SYSTEM_PROMPT = (
    "You are shopping in an online store for a customer. Reason inside <think></think>, then give exactly one of the "
    "allowed actions inside <action></action>. Buying ends the visit, so choose every option first."
)


class WebShopEnvironment(Environment):
    """One shopping episode, which ends with a purchase or after `turns` turns."""

    def __init__(self, shop: Shop, goal: Goal, turns: int, history: int) -> None:
        self.shop, self.goal, self.turns, self.history = shop, goal, turns, history
        self.page = Page()
        self.past_turns: list[tuple[Page, str]] = []
        super().__init__(*self.build_observation())

    @property
    def state(self) -> tuple[str, ...]:
        return tuple(self.shop.render_page(self.page))

    def build_observation(self) -> tuple[list[Message], Sequence[str]]:
        """Return the next turn's messages, and its allowed responses (empty for a free-form response)."""

        def format_page(page: Page) -> str:
            return " [SEP] ".join(self.shop.render_page(page))

        actions = [f"click[{label}]" for label in self.shop.get_links(self.page)] or ["search[your query]"]
        recent_turns = self.past_turns[max(0, len(self.past_turns) - self.history) :]
        history_texts = [
            f"Earlier page: {format_page(page)}\nYour action: {action or 'none'}" for page, action in recent_turns
        ]
        current_text = (
            f"Step {len(self.past_turns) + 1} of {self.turns}. Page: {format_page(self.page)}\n"
            f"Allowed actions: {', '.join(actions)}"
        )
        parts = [f"Instruction: {self.goal.text}", *history_texts, current_text]
        if len(SYSTEM_PROMPT) + sum(map(len, parts)) > MAX_PROMPT_CHARACTERS:
            parts = [parts[0], current_text]
        return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": "\n\n".join(parts)}], ()

    def parse_action(self, reply: str) -> tuple[str, bool]:
        """Return the action, and whether `reply` is well formed."""
        action = extract_last_action(reply, self.truncated) or ""
        return action, bool(action and has_reasoning(reply) and not CHINESE_CHARACTER.search(reply))

    async def step(self, reply: str) -> Feedback:
        action, well_formed = self.parse_action(reply)
        self.past_turns.append((self.page, action))
        page = self.page = self.shop.apply_action(self.page, action)
        score = 0.0
        if page.bought and page.product:
            score = compute_task_score(self.goal, page.product, dict(page.selected_options).values())
        self.messages, self.choices = self.build_observation()
        return Feedback(
            done=page.bought or len(self.past_turns) >= self.turns,
            reward=SUCCESS_REWARD if score > 1 - 1e-9 else 0.0,
            shaping=0.0 if well_formed else MALFORMED_PENALTY,
            metrics={"task_score": score, "bought": float(page.bought)},
        )
