"""Generates levels that are solvable by construction, by a backward search from the solved state."""

import random
from itertools import product

from tenfold_oprl.sokoban.rules import MOVES, Cell, Level, shift_cell

TURN_PROBABILITY = 0.35  # of a change of direction, per step of the random walk that carves a room


def create_open_room(size: int) -> frozenset[Cell]:
    """Return the floor of a `size` x `size` room without inner walls."""
    return frozenset(product(range(1, size - 1), range(1, size - 1)))


def carve_room(size: int, rng: random.Random) -> frozenset[Cell]:
    """Return a floor that consists of the cells on and next to a random walk."""
    interior = create_open_room(size)
    cell, move, floor = rng.choice(sorted(interior)), rng.choice(list(MOVES)), set()
    for _ in range(int(3.4 * size)):
        if rng.random() < TURN_PROBABILITY:
            move = rng.choice(list(MOVES))
        cell = shift_cell(cell, move) if shift_cell(cell, move) in interior else cell
        floor |= {cell, shift_cell(cell, rng.choice(list(MOVES)))}
    return interior & floor


def find_solvable_levels(size: int, floor: frozenset[Cell], target: Cell, max_moves: int) -> list[Level]:
    """Return every level with this floor and target whose shortest solution has at most `max_moves` moves."""
    frontier = [(target, player) for player in sorted(floor - {target})]
    visited, levels = set(frontier), []
    for _ in range(max_moves):
        predecessors = []
        for (box, player), move in product(frontier, MOVES):
            origin = shift_cell(player, move, -1)
            if origin not in floor or origin == box:
                continue
            walked, pushed = (box, origin), (player, origin)  # the two predecessor states with the player at `origin`
            for state in [walked, pushed] if shift_cell(player, move) == box else [walked]:
                if state not in visited:
                    visited.add(state)
                    predecessors.append(state)
        frontier = predecessors
        levels += [Level.from_single_box(size, floor, target, box, player) for box, player in frontier]
    return levels
