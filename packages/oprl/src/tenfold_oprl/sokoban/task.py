"""`task=sokoban`: generated levels, or levels from files."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.base import Environment, RewardPart, Split, Task
from tenfold.tasks.datasets.exclusions import Exclusions
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_fraction, derive_seed
from tenfold_oprl.sokoban.boxoban import read_levels
from tenfold_oprl.sokoban.environment import SokobanEnvironment, SokobanEnvironmentConfig, View
from tenfold_oprl.sokoban.generator import carve_room, create_open_room, find_solvable_levels
from tenfold_oprl.sokoban.rules import ON_TARGET_REWARD, SOLVED_REWARD, TURN_REWARD, Level

MAX_SIZE = 16
# The splits of every eight consecutive boards (a room with a target). The boards are in a fixed shuffled order.
SPLIT_CYCLE = [
    Split.test,
    Split.train,
    Split.train,
    Split.validation,
    Split.test,
    Split.train,
    Split.train,
    Split.train,
]


@dataclass(eq=False)
class Sokoban(SokobanEnvironmentConfig, Task):
    """Push every box onto a target. The score is 1 for a solved level, and the reward is gym-sokoban's."""

    path: str | None = None  # a level file or a directory of them; default: generated levels
    eval_path: str | None = None  # the test split; without it, a quarter of `path` is held out
    size: int = 6  # the side length of a generated room, including the outer wall
    rooms: int = 0  # the number of carved rooms to generate; 0 uses a single open room
    max_moves: int = 3  # the maximum length of a generated level's shortest solution

    def __post_init__(self) -> None:
        require(5 <= self.size <= MAX_SIZE, f"task.size must be from 5 to {MAX_SIZE}.")
        require(1 <= self.max_moves <= self.turns, "task.max_moves must be from 1 to task.turns.")
        require(min(self.rooms, self.history) >= 0, "task.rooms and task.history must be 0 or more.")
        has_inner_walls = self.rooms or self.path or self.eval_path
        require(
            not has_inner_walls or self.view != View.offsets, "Offsets do not show inner walls: set task.view=grid."
        )
        self._overlap_count = 0

    def _generate_boards(self) -> Iterator[list[Level]]:
        """Yield the levels of each distinct room and target. They do not depend on the run's seed."""
        rng = random.Random(derive_seed("sokoban"))
        if self.rooms:
            floors = [carve_room(self.size, rng) for _ in range(self.rooms)]
            boards = list(dict.fromkeys((floor, rng.choice(sorted(floor))) for floor in floors))
        else:
            floor = create_open_room(self.size)
            boards = [(floor, target) for target in rng.sample(sorted(floor), len(floor))]
        for floor, target in boards:
            if levels := find_solvable_levels(self.size, floor, target, self.max_moves):
                yield [rng.choice(levels)] if self.rooms else levels

    @cached_property
    def _splits(self) -> dict[Split, list[Problem]]:
        """The problems of each split. No move changes the room or the target, so no state occurs in two splits.

        The offsets view omits absolute positions, so in it different states can have the same observation.
        """
        splits: dict[Split, list[Problem]] = {split: [] for split in SPLIT_CYCLE}
        for board_index, levels in enumerate([] if self.path else self._generate_boards()):
            problems = splits[SPLIT_CYCLE[board_index % len(SPLIT_CYCLE)]]
            problems += [Problem(f"{board_index}.{index}", level, self) for index, level in enumerate(levels)]
        for problem in self._read_problems("path"):
            fraction = derive_fraction(sorted(problem.data.floor), sorted(problem.data.targets))
            split = SPLIT_CYCLE[int(fraction * len(SPLIT_CYCLE))]
            splits[Split.train if split == Split.test and self.eval_path else split].append(problem)
        if self.eval_path:
            splits[Split.test] = self._read_problems("eval_path")
            test_levels = {problem.data for problem in splits[Split.test]}
            for split in (Split.train, Split.validation):
                self._overlap_count += sum(problem.data in test_levels for problem in splits[split])
                splits[split] = [problem for problem in splits[split] if problem.data not in test_levels]
        return splits

    def get_exclusions(self) -> Exclusions:
        self.problems(Split.train)
        return Exclusions(overlap_count=self._overlap_count)

    def _read_problems(self, key: str) -> list[Problem]:
        if not (path := getattr(self, key)):
            return []
        levels = read_levels(Path(path).expanduser(), f"task.{key}")
        return [Problem(str(index), level, self) for index, level in enumerate(levels)]

    def problems(self, split: Split) -> Sequence[Problem]:
        if split == Split.all and self.path and not self.eval_path:
            return self._read_problems("path")
        return self._splits[Split.test if split == Split.all else split]

    def environment(self, problem: Problem) -> Environment:
        return SokobanEnvironment(self, problem.data)

    def get_reward_parts(self) -> list[RewardPart]:
        boxes = {"a box is pushed onto a target": ON_TARGET_REWARD, "one is pushed off": -ON_TARGET_REWARD}
        return [
            RewardPart("level", {"it is solved": SOLVED_REWARD}),
            RewardPart("boxes", boxes),
            RewardPart("time", {"a turn is taken": TURN_REWARD}),
        ]

    async def grade(self, episode: Episode) -> Grade:
        solved = episode.turns[-1].reward >= SOLVED_REWARD
        return Grade(score=float(solved), reward=sum(turn.reward for turn in episode.turns))
