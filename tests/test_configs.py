"""Papers' configs take other tasks, and at the paper's scale say what they need."""

import pytest

from tenfold.launch import compose
from tenfold.utils.errors import TenfoldError


@pytest.mark.parametrize(
    ("overrides", "needed"),
    [("oprl task=webshop", "data/webshop"), ("oprl task=sotopia", "data/sotopia-pi"), ("reposearch_r1", r"task\.path")],
)
def test_paper_config_never_falls_back_on_toy_data(overrides, needed):
    with pytest.raises(TenfoldError, match=needed):
        compose.build_experiment(compose.compose_config(f"scale=paper experiment={overrides}".split())).prepare()


@pytest.mark.parametrize("scale", ["laptop", "paper"])
@pytest.mark.parametrize(
    ("overrides", "key", "task"),
    [
        ("selective_w2sg task=sst2 task@auxiliary=sciq", "task", "sst2"),
        ("selective_w2sg task=sst2 task@auxiliary=sciq", "auxiliary", "sciq"),
        ("format_adapter task=arc_challenge", "task", "arc_challenge"),
        ("saber task=mbpp_sanitized", "task", "mbpp_sanitized"),
        ("cpo task=character_bench", "task", "character_bench"),
    ],
)
def test_chosen_task_inherits_no_setting_from_the_papers_default_task(overrides, key, task, scale):
    config = compose.compose_config(f"scale={scale} experiment={overrides}".split())
    reference = compose.compose_config(["experiment=eval", f"task={task}"])
    assert compose.to_plain_dict(config)[key] == compose.to_plain_dict(reference)["task"]
    assert type(getattr(compose.build_experiment(config), key)) is type(compose.build_experiment(reference).task)


@pytest.mark.parametrize("scale", ["laptop", "paper"])
def test_visual_task_gives_policy_and_critic_a_vision_model(scale):
    config = compose.compose_config([f"scale={scale}", "experiment=oprl", "task=visual_sokoban", "advantage=ppo"])
    specs = compose.build_experiment(config).get_model_specs()
    assert {role: "VL" in model.name for role, (model, _) in specs.items()} == {"policy": True, "critic": True}


def test_model_override_takes_precedence_over_task_default():
    assert "360M" in compose.compose_config(["experiment=oprl", "task=visual_sokoban", "model=smollm2_360m"]).model.name
