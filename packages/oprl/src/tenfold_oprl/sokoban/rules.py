"""The rules of gym-sokoban."""

from typing import NamedTuple

Cell = tuple[int, int]  # row and column

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
TURN_REWARD, ON_TARGET_REWARD, SOLVED_REWARD = -0.1, 1.0, 10.0


def shift_cell(cell: Cell, move: str, steps: int = 1) -> Cell:
    """Return the cell that is `steps` cells from `cell` in the direction of `move`."""
    return cell[0] + steps * MOVES[move][0], cell[1] + steps * MOVES[move][1]


class Level(NamedTuple):
    """An immutable game state."""

    size: int  # the side length of the square room, including its outer wall
    floor: frozenset[Cell]
    targets: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    @classmethod
    def from_single_box(cls, size: int, floor: frozenset[Cell], target: Cell, box: Cell, player: Cell) -> Level:
        return cls(size, floor, frozenset([target]), frozenset([box]), player)

    @property
    def is_solved(self) -> bool:
        return self.boxes == self.targets

    def apply_move(self, move: str) -> Level:
        """Return the next state. A blocked move returns this state."""
        player, box_destination = shift_cell(self.player, move), shift_cell(self.player, move, 2)
        if player not in self.boxes:
            return self._replace(player=player) if player in self.floor else self
        is_free = box_destination in self.floor and box_destination not in self.boxes
        return self._replace(player=player, boxes=self.boxes - {player} | {box_destination}) if is_free else self

    def compute_reward(self, previous: Level) -> float:
        """Return the reward of the transition from `previous` to this state."""
        on_target_change = len(self.boxes & self.targets) - len(previous.boxes & self.targets)
        return TURN_REWARD + (ON_TARGET_REWARD * on_target_change + SOLVED_REWARD * self.is_solved)

    def to_symbols(self) -> list[list[str]]:
        """Return each cell's symbol, as [rows][columns]."""
        symbols = dict.fromkeys(self.floor, "_") | dict.fromkeys(self.targets, "O")
        symbols |= {box: "*" if box in self.targets else "X" for box in self.boxes}
        symbols[self.player] = "S" if self.player in self.targets else "P"
        return [[symbols.get((r, c), "#") for c in range(self.size)] for r in range(self.size)]

    def format_grid(self) -> str:
        """Return the character grid."""
        return "\n".join(map(" ".join, self.to_symbols()))

    def format_offsets(self) -> str:
        """Return the offsets with one word per step, which a small model parses far better than numbers."""

        def format_offset(start: Cell, end: Cell) -> str:
            rows, columns = end[0] - start[0], end[1] - start[1]
            return " ".join(["up"] * -rows + ["down"] * rows + ["left"] * -columns + ["right"] * columns)

        (box,), (target,) = self.boxes, self.targets
        return f"Box to target: {format_offset(box, target)}. You to box: {format_offset(self.player, box)}"
