"""`task=webshop`: WebShop's data files, or a generated catalog."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.base import Environment, RewardPart, Split, Task
from tenfold.utils.errors import require
from tenfold_oprl.demo.webshop_catalog import generate_catalog
from tenfold_oprl.demo.webshop_menu import MenuEnvironment
from tenfold_oprl.webshop.environment import SUCCESS_REWARD, WebShopEnvironment
from tenfold_oprl.webshop.loader import read_catalog
from tenfold_oprl.webshop.pages import Shop

SHUFFLE_SEED = 233


@dataclass(eq=False)
class WebShop(Task):
    """Find and buy the product that an instruction describes."""

    path: str | None = None  # WebShop's data directory, or a product file in it; default: a generated catalog
    human_goals: bool = False  # use the crowdsourced instructions instead of those built from attributes and options
    test_goals: int = 500  # the size of the test split, and of the validation split; each at most a fifth of all goals
    turns: int = 10  # the maximum number of turns per episode
    history: int = 2  # the number of previous pages in the prompt
    page_size: int = 10  # the number of products per page of search results
    menu: bool = False  # short observations, and responses constrained to a list of actions

    def __post_init__(self) -> None:
        require(
            min(self.turns, self.page_size, self.test_goals) >= 1,
            "task.turns, task.page_size and task.test_goals must be at least 1.",
        )
        require(self.history >= 0, "task.history must be 0 or more.")

    @cached_property
    def shop(self) -> Shop:
        """The shop that all episodes share."""
        catalog = read_catalog(Path(self.path).expanduser(), self.human_goals) if self.path else generate_catalog()
        return Shop(catalog, self.page_size)

    def list_input_files(self) -> dict[str, list[Path]]:
        path = Path(self.path or "").expanduser()
        return {"path": [path, *sorted(path.parent.glob("items_*ins*.json"))]} if path.is_file() else {}

    @cached_property
    def _splits(self) -> dict[Split, list[Problem]]:
        problems = [Problem(str(index), goal, self) for index, goal in enumerate(self.shop.catalog.iterate_goals())]
        random.Random(SHUFFLE_SEED).shuffle(problems)
        held_out_count = min(self.test_goals, math.ceil(len(problems) / 5))
        splits = {
            Split.test: problems[:held_out_count],
            Split.validation: problems[held_out_count : 2 * held_out_count],
            Split.train: problems[2 * held_out_count :],
        }
        return splits | {Split.all: problems if self.path else splits[Split.test]}

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    def environment(self, problem: Problem) -> Environment:
        environment_class = MenuEnvironment if self.menu else WebShopEnvironment
        return environment_class(self.shop, problem.data, self.turns, self.history)

    async def grade(self, episode: Episode) -> Grade:
        """Only a perfect purchase is rewarded. The partial score is the metric `task_score`."""
        reward = sum(turn.reward for turn in episode.turns)
        return Grade(reward / SUCCESS_REWARD, reward)

    def compute_benchmark_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return {"webshop_score": 100 * means["task_score"]} if "task_score" in means else {}

    def get_reward_parts(self) -> list[RewardPart]:
        return [
            RewardPart(
                "purchase", {"it meets the whole instruction": SUCCESS_REWARD, "it does not, or there is none": 0}
            )
        ]
