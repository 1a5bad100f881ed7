import asyncio

import pytest

import command
from tenfold.launch import compose
from tenfold.tasks.base import Split
from tenfold.tasks.replay import replay_episode
from tenfold.utils.errors import TenfoldError
from tenfold_merf.motivation import MotivatedProblem, Variant
from tenfold_oprl.sokoban.task import Sokoban

REWARDS = '''
def brief(completions, **_):
    """1 for a reply
    of under 20 letters."""
    return [float(len(text) < 20) for text in completions]

def undocumented(completions, **_):
    return [0.0] * len(completions)
'''


def prepare_experiment(*overrides):
    small_task = ["task.train_puzzles=8", "task.test_puzzles=2", "task.choose=false", "task.validation_share=0.2"]
    experiment = compose.build_experiment(compose.compose_config(["experiment=merf", *small_task, *overrides]))
    experiment.prepare()
    return experiment


def build_prompts(problems):
    return [problem.build_prompt(problem.task.environment(problem).messages) for problem in problems]


def get_system_prompt(*overrides):
    return build_prompts(prepare_experiment(*overrides).problems(1))[0][0]["content"]


def test_variants_differ_only_in_training_prompt():
    experiments = [prepare_experiment(f"problems.variant={variant}") for variant in Variant]
    train_prompts = [build_prompts(experiment.problems(1)) for experiment in experiments]
    assert len({prompts[0][0]["content"] for prompts in train_prompts}) == 4
    assert all(
        [messages[1:] for messages in prompts] == [messages[1:] for messages in train_prompts[0]]
        for prompts in train_prompts
    )
    for split in (Split.test, Split.validation):
        assert all(
            build_prompts(experiment.pipeline.present_split(split))
            == build_prompts(experiments[0].task.problems(split))
            for experiment in experiments
        )
    for experiment in experiments:
        problem = experiment.problems(1)[0]
        replies = [*problem.task.get_demonstration(problem), "</think><answer></answer>", ""]
        episodes = [asyncio.run(replay_episode(problem, [reply])) for reply in replies]
        asyncio.run(experiment.reward.grade(episodes, 0))
        assert [episode.reward for episode in episodes] == [3, -1, -3]


def test_motivation_matches_configured_points():
    assert "+2 if every role is right; -1.5 if" in get_system_prompt() and "- format: +1 if" in get_system_prompt()
    assert "+7 if every role is right" in get_system_prompt("task.points.right=7")
    assert "-2 if every role is right; +1.5 if" in get_system_prompt("problems.variant=adverse")
    assert "- format: -1 if" in get_system_prompt("problems.variant=adverse")
    assert "+2 if" in get_system_prompt("problems.variant=suboptimal") and "- format" not in get_system_prompt(
        "problems.variant=suboptimal"
    )


def test_in_evaluation_adds_motivation_to_test_prompts():
    experiment = prepare_experiment("problems.in_training=false", "problems.in_evaluation=true")
    assert "Your reward" in build_prompts(experiment.pipeline.present_split(Split.test))[0][0]["content"]
    assert "Your reward" not in build_prompts(experiment.problems(1))[0][0]["content"]


def test_motivation_uses_reward_function_docstring(tmp_path):
    (tmp_path / "my.py").write_text(REWARDS)
    path_override = f"reward.path={tmp_path}/my.py"
    assert get_system_prompt(path_override, "reward.name=brief").endswith("- brief: 1 for a reply of under 20 letters.")
    assert get_system_prompt(
        path_override, "reward.name=brief", "reward.weights=[2]", "problems.variant=adverse"
    ).endswith("by -2.")
    with pytest.raises(TenfoldError, match="Write one for undocumented"):
        prepare_experiment(path_override, "reward.name=[brief,undocumented]")


def test_motivation_composes_with_other_experiments(monkeypatch):
    experiment = compose.build_experiment(compose.compose_config(["experiment=grpo", "problems=merf"]))
    experiment.prepare()
    assert build_prompts(experiment.problems(1))[0][0]["content"].endswith("+0 if it is wrong or missing.")
    monkeypatch.delattr(Sokoban, "get_reward_parts")
    with pytest.raises(TenfoldError, match="describe itself"):
        compose.build_experiment(compose.compose_config(["experiment=oprl", "problems=merf"])).prepare()


def test_motivation_is_in_every_turn():
    problem = MotivatedProblem(**vars(Sokoban(turns=3).problems(Split.train)[0]), motivation="Why")
    episode = asyncio.run(replay_episode(problem, ["?"] * 3))
    assert [turn.messages[0] for turn in episode.turns] == [{"role": "system", "content": "Why"}] * 3


def test_run_shows_motivation_only_in_training(tiny_model, tmp_path):
    command.run_in_process(
        tmp_path, "experiment=merf", "scale=smoke", f"model.name={tiny_model()}", "sampling.max_tokens=80"
    )
    observed = {
        (row["split"], "Your reward" in str(row["turns"][0]["shown"])) for row in command.read_transcripts(tmp_path)
    }
    assert observed == {("train", True), ("test", False)}
    assert not command.find_unlogged_panel_metrics(tmp_path)


def test_motivation_exceeding_context_fails_before_first_step(tiny_model, tmp_path):
    overrides = ["experiment=merf", "scale=smoke", f"model.name={tiny_model()}"]
    with pytest.raises(TenfoldError, match="no room for a reply"):
        command.run_in_process(tmp_path, *overrides, "model.context=600")
    assert not command.read_transcripts(tmp_path)
