import json

import pytest
from pytest import approx

import command
from benchmarks import DATA, needs_data
from scripted import run_scripted_episode
from tenfold.tasks.base import Split
from tenfold.utils.errors import TenfoldError
from tenfold_oprl.webshop.catalog import Goal, Instruction, Product
from tenfold_oprl.webshop.pages import Page
from tenfold_oprl.webshop.reward import RewardComponents, compute_task_score
from tenfold_oprl.webshop.task import WebShop

SPLITS = [Split.train, Split.validation, Split.test]


def format_actions(*actions):
    return [f"<think>So.</think><action>{action}</action>" for action in actions]


def get_optimal_replies(goal):
    clicks = [goal.product.id, *goal.options, "Buy Now"]
    return format_actions(f"search[{goal.product.title}]", *(f"click[{label}]" for label in clicks))


@needs_data
def test_reward_formula_matches_recorded_trajectories():
    page_views = [
        json.loads(line) for file in (DATA / "webshop/all_trajs").iterdir() for line in file.read_text().splitlines()
    ]
    final_views = [view for view in page_views if view["page"] == "done"]
    assert len(final_views) == 9
    for final_view in final_views:
        info, goal = final_view["reward_info"], final_view["goal"]
        components = RewardComponents(
            info["query_match"],
            info["category_match"],
            info["title_score"],
            info["r_att"],
            info.get("r_option", 0),
            info["r_price"],
        )
        assert (
            components.type_reward,
            components.compute_score(len(goal["attributes"]), len(goal["goal_options"])),
        ) == approx((info["r_type"], final_view["reward"]))


@pytest.mark.parametrize("path", [None, pytest.param(str(DATA / "webshop"), marks=needs_data)])
def test_optimal_actions_score_one(path):
    task = WebShop(path=path)
    problems = [problem for split in SPLITS for problem in task.problems(split)]
    assert len({problem.data.product for problem in problems}) == (44 if path else 100)
    for problem in problems:
        episode = run_scripted_episode(problem, get_optimal_replies(problem.data))
        assert (episode.reward, episode.metrics["task_score"]) == (10, 1), problem.data.text
        assert not any(turn.shaping for turn in episode.turns)


def make_product(title, query="q", categories="a", **fields):
    return Product("X", title, query, categories, 20, **fields)


def test_task_score_matches_worked_example_with_fuzzy_matching():
    goal = Goal(
        make_product("wool scarf"), Instruction("", ["long lasting", "soft touch", "vegan"]), ["pink", "large"], 30, ""
    )
    bought = make_product("Scarf", attributes=["lasting long"], description="A Soft Touch")
    assert compute_task_score(goal, bought, ["z2-pink", "small"]) == approx(2 / 3)


@pytest.mark.parametrize(
    ("bought", "expected"),
    [
        (make_product("bolt"), 0),
        (make_product("ka", "other"), 0.1),
        (make_product("ka kb", "other"), 0.5),
        (make_product("ka kb"), 1),
        (make_product("ka kb kc", "other"), 1),
    ],
)
def test_type_reward_depends_on_title_and_query_match(bought, expected):
    target = make_product("the " + " ".join(f"k{letter}" for letter in "abcdefghijk"))
    assert compute_task_score(Goal(target, Instruction("", []), [], 30, ""), bought, []) == expected


def test_apply_action_navigates_between_pages():
    shop = WebShop(page_size=2).shop

    def click_labels(*labels):
        page = shop.apply_action(Page(), "search[scarf]")
        for label in labels:
            page = shop.apply_action(page, f"click[{label}]")
        return page

    item, color = "t0000", shop.catalog.products[0].options["color"][0]
    assert (
        click_labels("next >", "< prev")
        == click_labels()
        == click_labels("nothing")
        == click_labels("t0002")
        == click_labels(item, color, "< prev")
    )
    assert "next >" not in shop.get_links(click_labels("next >")) and len(click_labels().results) == 4
    assert click_labels(item, color, "features", "< prev").selected_options == (("color", color),)
    assert click_labels(item, color, "back to search") == Page()
    assert not click_labels(item, "description", "buy now").bought


def test_partial_purchase_has_expected_penalties_score_and_history():
    problem = WebShop().problems(Split.test)[0]
    search, item, _, buy = get_optimal_replies(problem.data)
    episode = run_scripted_episode(
        problem, [search.replace("<think>", ""), *format_actions("click[nothing]"), item.replace("So.", "好"), buy]
    )
    assert [turn.shaping for turn in episode.turns] == [-0.1, 0, -0.1, 0]
    assert (episode.reward, episode.metrics["task_score"]) == approx((0, 2 / 3))
    assert episode.turns[-1].messages[-1]["content"].count("Earlier page") == 2


def test_read_catalog_parses_raw_files(tmp_path):
    options = {"Color": [{"value": "Red/Black "}, {"value": "Blue"}], "Size": None}
    raw = {
        "asin": "B1",
        "name": "Mug",
        "query": "Mugs",
        "pricing": "$1,200.00$1,300.00",
        "small_description": "Clay",
        "customization_options": options,
    }
    (tmp_path / "items_shuffle_1000.json").write_text(
        json.dumps([raw, raw, {"asin": "B2", "name": "Hat", "pricing": ""}])
    )
    with pytest.raises(TenfoldError, match="items_ins_v2"):
        WebShop(path=str(tmp_path)).problems(Split.test)
    instruction = {"instruction": "Find me mugs.", "instruction_attributes": ["clay"]}
    (tmp_path / "items_ins_v2_1000.json").write_text(json.dumps({"B1": instruction | {"attributes": ["clay"]}}))
    (tmp_path / "items_human_ins.json").write_text(json.dumps({"B2": [instruction | {"instruction_options": ["red"]}]}))
    catalog = WebShop(path=str(tmp_path)).shop.catalog
    assert 1200 <= catalog.products[0].price <= 1300 and len(catalog.products) == 2
    assert [goal.text for goal in catalog.iterate_goals()] == [
        f"Find me mugs. with color: {color}" for color in ("red | black", "blue")
    ]
    (human,) = WebShop(path=str(tmp_path), human_goals=True).shop.catalog.iterate_goals()
    assert (human.options, human.product.price) == (["red"], 100) and human.price_limit in (120, 130, 140)


def test_menu_environment_trains(tiny_model, tmp_path):
    summary = command.run_in_process(
        tmp_path, "experiment=oprl", "task=webshop", "scale=smoke", f"model.name={tiny_model()}", "train.steps=1"
    )
    assert summary["figures"]["webshop_score"] == approx(100 * summary["metrics"]["task_score"])
    assert all(turn["reward"] >= 0 for row in command.read_transcripts(tmp_path) for turn in row["turns"])
