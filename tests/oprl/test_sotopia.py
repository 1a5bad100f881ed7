import asyncio
import json
from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import command
from benchmarks import DATA, needs_data
from scripted import attach_scripted_sampler, join_contents, run_scripted_episode
from tenfold.agents.agent import Agent
from tenfold.agents.judge import Judge
from tenfold.agents.registry import AgentRegistry
from tenfold.distributed.local_runner import LocalRunner
from tenfold.episode import Problem
from tenfold.launch import compose
from tenfold.tasks.base import Split
from tenfold_oprl.sotopia.environment import build_system_prompt
from tenfold_oprl.sotopia.scenarios import Character, Scenario
from tenfold_oprl.sotopia.task import SCALES, Sotopia

VERDICT = {
    "reasons": "",
    "goal": 7,
    "believability": 9,
    "knowledge": 2,
    "relationship": -1,
    "material_benefit": 0,
    "secret": -3,
    "social_rules": 0,
}
REASONING_TEMPLATES = [
    "<think>{}</think>{}",
    "<THINK>{}</THINK> {}",
    "{}</think>{}",
    "{1}<think>{0}",
    "<think><think>a</think>{}</think>{}",
    "{1} <think>\n{0}\n</think>",
]


def make_scenario(relationship=3):
    characters = [Character(*(f"{part}{side}" for part in ("NAME", "PUBLIC", "TRAITS", "SECRET"))) for side in (0, 1)]
    return Scenario("A pier.", characters, ["GOAL0", "GOAL1"], relationship)


def run_dialogue(scenario, policy_replies, partner_replies, verdict=VERDICT, **settings):
    task = Sotopia(
        partner=attach_scripted_sampler(Agent(), partner_replies),
        judge=attach_scripted_sampler(Judge(), lambda _: json.dumps(verdict)),
        **settings,
    )
    return run_scripted_episode(Problem("0", scenario, task), policy_replies), task


@given(st.integers(0, 1), st.integers(0, 5), st.sampled_from(REASONING_TEMPLATES))
def test_prompts_exclude_other_sides_goal_secret_and_reasoning(side, relationship, template):
    def make_speaker(speaker_side):
        n = count()
        return lambda _: template.format(f"THOUGHT{speaker_side}", f"SPEECH{speaker_side}-{next(n)}")

    scenario = make_scenario(relationship)
    scenario.side = side
    episode, task = run_dialogue(scenario, make_speaker(side), make_speaker(1 - side), turns=6)
    prompts = {side: [turn.messages for turn in episode.turns], 1 - side: task.partner.sampler.prompts}
    for speaker_side, side_prompts in prompts.items():
        text = "\n".join(map(join_contents, side_prompts))
        assert all(
            f"{part}{speaker_side}" in text and f"{part}{1 - speaker_side}" not in text
            for part in ("GOAL", "SECRET", "THOUGHT")
        )
        assert [f"{part}{1 - speaker_side}" in text for part in ("NAME", "PUBLIC", "TRAITS")] == [
            relationship > n for n in range(3)
        ]
    judge_prompt = join_contents(task.judge.sampler.prompts[0])
    assert "THOUGHT" not in judge_prompt and all(
        expected in judge_prompt for expected in ("GOAL0", "GOAL1", "NAME0: SPEECH0-0", "NAME1: SPEECH1-2")
    )


@needs_data
def test_dataset_loads_and_system_prompts_exclude_private_fields():
    problems = Sotopia(path=str(DATA / "sotopia"), sides=[0]).problems(Split.all)
    assert Counter(problem.benchmark for problem in problems) == {"hard": 70, "other": 380}
    assert len({problem.data.columns["env_id"] for problem in problems}) == 90
    for scenario, side in [(problem.data, side) for problem in problems for side in (0, 1)]:
        prompt = build_system_prompt(scenario, side, True)
        assert (
            "viewer=" not in prompt
            and "common friends:" not in prompt
            and prompt.lower().count("secret identity")
            <= scenario.characters[side].full_description.lower().count("secret identity")
        )
        assert scenario.goals[side] in prompt and scenario.characters[1 - side].secret not in prompt
        assert scenario.goals[1 - side] not in prompt or scenario.goals[1 - side] in scenario.goals[side]
    assert len(Sotopia(path=str(DATA / "sotopia"), hard=True).problems(Split.all)) == 140


@pytest.mark.parametrize(
    ("policy_reply", "partner_reply", "turns"),
    [
        ("I left it there, bye.", "Yes.", 10),
        ("Bye. [leave]", "Wait.", 1),
        ("Hi.", "[LEAVE]", 1),
        ("", "<think>Hm", 2),
        ("<think>[leave]</think>Hi.", "", 10),
    ],
)
def test_dialogue_ends_after_expected_turn_count(policy_reply, partner_reply, turns):
    assert len(run_dialogue(make_scenario(), lambda _: policy_reply, lambda _: partner_reply)[0].turns) == turns


def test_all_scales_are_metrics_and_goal_is_reward():
    episode, _ = run_dialogue(make_scenario(), ["<think>a</think>Hi.", "Hi."], ["Yo.", "Yo."], turns=4)
    assert (episode.reward, list(episode.metrics), [turn.shaping for turn in episode.turns]) == (
        7,
        list(SCALES),
        [0, -0.1],
    )
    assert run_dialogue(make_scenario(), ["Hi."], ["Yo."], VERDICT | {"secret": 3}, turns=2)[0].grade is None


def test_self_play_trains_only_policy_turns(tiny_model, tmp_path):
    settings = ["task=sotopia", "train.steps=1", "task.sides=[0,1]", "task.turns=4"]
    command.run_in_process(tmp_path, "experiment=oprl", "scale=smoke", f"model.name={tiny_model()}", *settings)
    step = command.read_metrics(tmp_path)[1]
    assert (step["train/turns"], step["train/unscored"], step["train/grad_norm"] > 0) == (2, 0, True)


@pytest.mark.slow
def test_laptop_judge_prefers_agreement_to_refusal(tmp_path):
    task = compose.build_experiment(compose.compose_config(["experiment=oprl", "task=sotopia"])).task
    episodes = []
    for problem in task.problems(Split.all)[::4]:
        for answer in ("Yes, of course. Let us do just that.", "No. I will not do that."):
            attach_scripted_sampler(task.partner, [answer])
            episodes.append(
                run_scripted_episode(problem, [f"Here is what I want: {problem.data.goals[0]}", "I see."], grade=False)
            )

    async def compute_scores():
        async with agents.generation_session():
            return [(await task.grade(episode)).score for episode in episodes]

    with LocalRunner(cpus=1).reserve_resources({}) as start_workers, start_workers() as placement:
        (agents := AgentRegistry({"judge": task.judge}, None)).start(
            SimpleNamespace(directory=tmp_path, log_message=print), placement
        )
        scores = asyncio.run(compute_scores())
    correct_count = sum(agreed > refused for agreed, refused in zip(scores[::2], scores[1::2], strict=True))
    print(correct_count, "of", len(scores) // 2, scores)
    assert correct_count >= 9
