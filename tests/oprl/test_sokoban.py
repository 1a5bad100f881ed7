import asyncio
import functools
import itertools
import random
import sys
import time
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from benchmarks import DATA, needs_data
from tenfold.episode import Problem, Turn
from tenfold.tasks.base import Environment, Feedback, Split
from tenfold.tasks.episode_runner import run_episode, step_environment
from tenfold.types import images
from tenfold.utils.errors import TenfoldError
from tenfold_oprl.action_parsing import extract_last_action
from tenfold_oprl.sokoban.boxoban import read_levels
from tenfold_oprl.sokoban.environment import View, parse_tagged_move
from tenfold_oprl.sokoban.generator import carve_room, create_open_room, find_solvable_levels
from tenfold_oprl.sokoban.rendering import CELL_PIXELS, render_frame
from tenfold_oprl.sokoban.rules import Level
from tenfold_oprl.sokoban.task import Sokoban

SPLITS = [Split.train, Split.validation, Split.test]
TASKS = {"open": Sokoban(), "carved": Sokoban(rooms=150, max_moves=15, turns=15, view=View.grid)}
MOVE_NAMES = ["up", "down", "left", "right"]


def parse_level(*rows):
    """Parse the interior of a room, without its outer wall."""
    cells = {(r, c): symbol for r, row in enumerate(rows, 1) for c, symbol in enumerate(row, 1) if symbol != "#"}
    cell_by_symbol = {symbol: cell for cell, symbol in cells.items()}
    return Level.from_single_box(
        len(rows) + 2, frozenset(cells), cell_by_symbol["O"], cell_by_symbol["X"], cell_by_symbol["P"]
    )


def get_positions(level):
    return (*level.boxes, level.player)


@functools.cache
def apply_reference_move(floor, box, player, move):
    """An independent implementation of the rules."""
    down, right = (move == "down") - (move == "up"), (move == "right") - (move == "left")
    ahead, beyond = ((player[0] + n * down, player[1] + n * right) for n in (1, 2))
    if ahead == box:
        return (beyond, ahead) if beyond in floor else (box, player)
    return (box, ahead) if ahead in floor else (box, player)


def find_reachable_states(level):
    """Return the shortest move sequence to each reachable (box, player) state."""
    queue, paths = [get_positions(level)], {get_positions(level): []}
    for state in queue:
        for move in MOVE_NAMES if state[0] not in level.targets else []:
            if (next_state := apply_reference_move(level.floor, *state, move)) not in paths:
                paths[next_state] = [*paths[state], move]
                queue.append(next_state)
    return paths


def find_solution(level):
    return next((path for (box, _), path in find_reachable_states(level).items() if box in level.targets), None)


async def run_level(task, level, replies):
    reply_iterator = iter(replies)

    async def generate_turn(messages, sampling, seed, choices, previous):
        return Turn(messages, next(reply_iterator), "end", 1)

    episode = await run_episode(Problem("0", level, task), SimpleNamespace(generate_turn=generate_turn), None, 0)
    episode.grade = await task.grade(episode)
    return episode


ROOM = parse_level("PX_O", "____", "_#__", "____")


def test_apply_move_walks_pushes_and_blocks():
    assert get_positions(ROOM.apply_move("down")) == ((1, 2), (2, 1))
    assert get_positions(ROOM.apply_move("right")) == ((1, 3), (1, 2))
    assert ROOM.apply_move("up") == ROOM
    against_a_wall = parse_level("_P_O", "_X__", "_#__", "____")
    assert against_a_wall.apply_move("down") == against_a_wall
    assert against_a_wall.apply_move("up").apply_move("left").boxes == against_a_wall.boxes


@given(st.integers(0, 999), st.lists(st.sampled_from(MOVE_NAMES), max_size=30))
def test_apply_move_matches_reference_implementation(seed, moves):
    level = random.Random(seed).choice(TASKS["carved"].problems(Split.train)).data
    for move in moves:
        expected, level = apply_reference_move(level.floor, *get_positions(level), move), level.apply_move(move)
        assert get_positions(level) == expected


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_every_level_is_solvable_within_max_moves(task):
    async def compute_scores(levels):
        return {(await run_level(task, level, find_solution(level))).grade.score for level in levels}

    for split in SPLITS:
        levels = [problem.data for problem in task.problems(split)]
        assert all(1 <= len(find_solution(level)) <= task.max_moves for level in levels)
        assert asyncio.run(compute_scores(levels)) == {1}


@pytest.mark.parametrize("floor", [create_open_room(6), ROOM.floor])
def test_backward_search_finds_every_solvable_level(floor):
    candidates = [Level.from_single_box(6, floor, (2, 3), *pair) for pair in itertools.permutations(sorted(floor), 2)]
    expected = {level for level in candidates if 1 <= len(find_solution(level) or []) <= 4}
    actual = find_solvable_levels(6, floor, (2, 3), 4)
    assert set(actual) == expected and len(actual) == len(expected)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_splits_share_no_reachable_state(task):
    states = [
        {
            (*problem.data[:3], *state)
            for problem in task.problems(split)
            for state in find_reachable_states(problem.data)
        }
        for split in SPLITS
    ]
    assert all(states)
    assert all(one.isdisjoint(other) for one, other in itertools.combinations(states, 2))


def test_levels_are_deterministic_with_distinct_ids():
    problems = TASKS["open"].problems(Split.test)
    assert Sokoban().problems(Split.all) == problems
    assert len({problem.id for problem in problems}) == len({problem.data for problem in problems}) == len(problems)


@given(st.integers(5, 16), st.integers())
def test_carved_room_is_connected_and_inside_outer_wall(size, seed):
    floor = carve_room(size, random.Random(seed))
    assert all(0 < coordinate < size - 1 for cell in floor for coordinate in cell)
    reachable = find_reachable_states(Level.from_single_box(size, floor, (-9, -9), (-5, -5), min(floor)))
    assert {player for _, player in reachable} == floor


def test_carved_rooms_are_diverse():
    problems = TASKS["carved"].problems(Split.train)
    assert len({problem.data.floor for problem in problems}) > len(problems) / 2 > 20


def test_solved_level_ends_episode_with_expected_rewards():
    episode = asyncio.run(run_level(Sokoban(), ROOM, ["up", "right", " Right\n", "left"]))
    assert [turn.reward for turn in episode.turns] == approx([-0.1, -0.1, 10.9])
    assert (episode.grade.score, episode.grade.reward) == approx((1, 10.7))
    assert not any(turn.shaping for turn in episode.turns)


def test_episode_ends_at_turn_limit():
    episode = asyncio.run(run_level(Sokoban(turns=4), ROOM, itertools.repeat("up")))
    assert (len(episode.turns), episode.grade.score, episode.grade.reward) == approx((4, 0, -0.4))


@pytest.mark.parametrize(
    ("reply", "player", "shaping"),
    [
        ("<think>go</think><action>down</action>", (2, 1), 0),
        ("<think>\n<action>right</action>?\n</think>\n<action> Down\n</action> Done.", (2, 1), 0),
        ("<action>down</action>", (2, 1), -0.1),
        ("<think>go <action>down</action>", (2, 1), -0.1),
        ("</think><think><action>down</action>", (2, 1), -0.1),
        ("<think>go</think><action>down", (1, 1), -0.1),
        ("<think>go</think><action>down right</action>", (1, 1), -0.1),
        ("down", (1, 1), -0.1),
        ("", (1, 1), -0.1),
    ],
)
def test_malformed_response_gets_format_penalty(reply, player, shaping):
    task = Sokoban(think=True)
    environment = task.environment(Problem("0", ROOM, task))
    feedback = asyncio.run(environment.step(reply))
    assert (environment.level.player, feedback.shaping, feedback.reward) == (player, shaping, -0.1)
    assert not environment.choices


def test_format_penalty_is_excluded_from_outcome_reward():
    episode = asyncio.run(run_level(Sokoban(think=True), ROOM, itertools.repeat("<action>right</action>")))
    assert [turn.shaping for turn in episode.turns] == [-0.1, -0.1]
    assert episode.grade.reward == approx(10.8)


@pytest.mark.parametrize("piece", ["<action>", "<action>up ", " "])
def test_parse_tagged_move_is_fast_on_long_response(piece):
    started = time.process_time()
    assert parse_tagged_move("<action>" + piece * 100_000) is None
    assert time.process_time() - started < 0.5


def test_grid_and_offsets_views_have_expected_text():
    assert ROOM.format_grid().splitlines() == [
        "# # # # # #",
        "# P X _ O #",
        "# _ _ _ _ #",
        "# _ # _ _ #",
        "# _ _ _ _ #",
        "# # # # # #",
    ]
    on_target = ROOM._replace(player=(1, 4))
    assert on_target.format_grid().splitlines()[1] == "# _ X _ S #"
    assert on_target.format_offsets() == "Box to target: right right. You to box: left left"
    assert ROOM._replace(player=(3, 3)).format_offsets() == "Box to target: right right. You to box: up up left"


@pytest.mark.parametrize(("history", "moves"), [(0, []), (2, ["none", "up"]), (9, ["down", "none", "up"])])
def test_history_contains_most_recent_turns(history, moves):
    episode = asyncio.run(run_level(Sokoban(turns=4, history=history), ROOM, ["down", "?", "up", "up"]))
    lines = episode.turns[-1].messages[-1]["content"].splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("Your move")] == moves
    assert lines[-1] == ROOM.format_offsets() + " ->"


@pytest.mark.parametrize(
    ("settings", "key"),
    [({"size": 4}, "size"), ({"max_moves": 9, "turns": 8}, "max_moves"), ({"history": -1}, "history")],
)
def test_invalid_config_error_names_key(settings, key):
    with pytest.raises(TenfoldError, match=f"task.{key}"):
        Sokoban(**settings)


def test_carved_rooms_reject_offsets_view():
    with pytest.raises(TenfoldError, match=r"task\.view=grid"):
        Sokoban(rooms=5, view=View.offsets)


MULTI_BOX_LEVELS = "; 1\n#######\n#@$ . #\n# $*. #\n#  $ .#\n#     #\n#######\n\nTitle: another\n#####\n#+$ #\n#####\n"


def create_gym_environment(level, monkeypatch):
    # It finds its files through a module that setuptools no longer has.
    finder = SimpleNamespace(resource_filename=lambda package, name: str(resources.files(package) / name))
    monkeypatch.setitem(sys.modules, "pkg_resources", finder)
    from gym_sokoban.envs.sokoban_env import SokobanEnv

    monkeypatch.setattr(SokobanEnv, "render", lambda *_, **__: None)
    monkeypatch.setattr(SokobanEnv, "reset", lambda *_: None)
    environment = SokobanEnv((level.size,) * 2, 10**6, len(level.boxes))
    environment.room_fixed, environment.room_state = (
        to_gym_array(level._replace(boxes=frozenset(), player=(-9, -9))),
        to_gym_array(level),
    )
    environment.player_position, environment.num_env_steps = np.array(level.player), 0
    environment.boxes_on_target = len(level.boxes & level.targets)
    return environment


def to_gym_array(level):
    return np.array([["#_O*XPS".index(symbol) for symbol in row] for row in level.to_symbols()]).clip(max=5)


@pytest.mark.parametrize("source", ["generated", "multi_box", pytest.param("boxoban", marks=needs_data)])
def test_random_moves_match_gym_sokoban(source, tmp_path, monkeypatch):
    (tmp_path / "levels.txt").write_text(MULTI_BOX_LEVELS * 10)
    levels = [problem.data for problem in TASKS["carved"].problems(Split.train)]
    if source != "generated":
        levels = read_levels(tmp_path if source == "multi_box" else DATA / "boxoban", "task.path")
    rng, rewards = random.Random(0), set()
    for level in levels[:60]:
        environment = create_gym_environment(level, monkeypatch)
        for move in rng.choices(MOVE_NAMES, k=120):
            _, reward, done, _ = environment.step(1 + MOVE_NAMES.index(move))
            before, level = level, level.apply_move(move)
            assert (environment.room_state == to_gym_array(level)).all()
            assert (reward, done) == (approx(level.compute_reward(before)), level.is_solved)
            rewards.add(round(reward, 1))
            if done:
                break
    assert rewards >= ({-0.1, 10.9} if source == "generated" else {-1.1, -0.1, 0.9})


def test_read_levels_parses_files_and_rejects_invalid_level(tmp_path):
    (tmp_path / "plain.txt").write_text(MULTI_BOX_LEVELS)
    (tmp_path / "saved.txt").write_bytes(MULTI_BOX_LEVELS.replace("\n", " \r\n").encode("utf-8-sig"))
    first, second = read_levels(tmp_path / "plain.txt", "task.path")
    assert read_levels(tmp_path / "saved.txt", "task.path") == [first, second]
    assert (len(first.boxes), second.targets) == (4, {second.player})
    (tmp_path / "bad.txt").write_text(MULTI_BOX_LEVELS.replace("+", "@"))
    with pytest.raises(TenfoldError, match=r"line 10 of .*a target for each box"):
        read_levels(tmp_path / "bad.txt", "task.path")


def test_render_frame_draws_distinct_tile_per_symbol(tmp_path):
    (tmp_path / "levels.txt").write_text(MULTI_BOX_LEVELS)
    tiles = set()
    for level in read_levels(tmp_path, "task.path"):
        pixels = np.array(images.decode_image(render_frame(level))).reshape(
            level.size, CELL_PIXELS, level.size, CELL_PIXELS, 3
        )
        tiles |= {
            (symbol, pixels[r, :, c].tobytes())
            for r, row in enumerate(level.to_symbols())
            for c, symbol in enumerate(row)
        }
    assert len(tiles) == len({pixels for _, pixels in tiles}) == 7


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [("<action>up</action> no", "length", None), ("</think><action>up</action>", "end", "up")],
)
def test_action_inside_reasoning_that_the_template_opened_is_ignored(text, stop, expected):
    class ActionRecorder(Environment):
        async def step(self, reply):
            self.action = extract_last_action(reply, self.truncated)
            return Feedback()

    environment, turn = (
        ActionRecorder([]),
        Turn([{"role": "user", "content": "?"}], text, stop, 9, template_prefill="<think>"),
    )
    asyncio.run(step_environment(Problem("0", None, Sokoban()), environment, turn))
    assert environment.action == expected
