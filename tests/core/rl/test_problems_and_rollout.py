import asyncio
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from episode_builders import create_pipeline, make_turn
from tenfold.episode import Problem, turns_of
from tenfold.rl.config import RLTrainConfig
from tenfold.tasks.base import Environment, Feedback


def create_problems_stage(size, prompts, seed=0):
    task = SimpleNamespace(problems=lambda split: list(range(size)) if split == "train" else [])
    return create_pipeline(task=task, train=RLTrainConfig(prompts=prompts), seed=seed).problems


@given(st.integers(1, 12), st.integers(1, 15))
def test_every_epoch_has_each_problem_once(size, prompts):
    problems = create_problems_stage(size, prompts)
    order = [problem for step in range(1, 2 * size + 1) for problem in problems(step)]
    assert len(order) == 2 * size * prompts
    assert all(sorted(order[at : at + size]) == list(range(size)) for at in range(0, len(order), size))


def test_new_stage_resumes_within_and_between_epochs():
    unbroken = list(map(create_problems_stage(12, 4), range(1, 10)))
    assert [create_problems_stage(12, 4)(step) for step in range(9, 0, -1)] == unbroken[::-1]


def test_order_differs_by_epoch_and_by_seed():
    orders = {tuple(create_problems_stage(20, 20, seed)(step)) for seed in (0, 1) for step in (1, 2)}
    assert len(orders) == 4


class TwoTurns(Environment):
    async def step(self, reply):
        self.messages.append({"role": "assistant", "content": reply})
        return Feedback(done=len(self.messages) == 2, reward=1, shaping=-0.1)


def run_rollout(seed, step):
    async def generate_turn(messages, sampling, seed, choices, previous):
        return make_turn(notes={"seed": seed, "shown": messages, "previous": previous})

    rollout = create_pipeline(train=RLTrainConfig(group_size=3), seed=seed).rollout
    rollout.context.sampler = SimpleNamespace(generate_turn=generate_turn)
    task = SimpleNamespace(environment=lambda problem: TwoTurns([]))
    return asyncio.run(rollout([Problem(name, None, task) for name in "aab"], step))


def test_seeds_differ_by_run_step_prompt_sample_and_turn():
    def collect_seeds():
        runs = [run_rollout(seed, step) for seed in (0, 1, 2) for step in (1, 2)]
        return [turn.notes["seed"] for groups in runs for turn in turns_of(groups)]

    assert len(set(collect_seeds())) == 3 * 2 * 3 * 3 * 2
    assert collect_seeds() == collect_seeds()


def test_each_episode_has_a_separate_environment():
    groups = run_rollout(0, 1)
    assert [[episode.problem.id for episode in group] for group in groups] == [["a"] * 3, ["a"] * 3, ["b"] * 3]
    for episode in (episode for group in groups for episode in group):
        first, second = episode.turns
        assert (len(first.notes["shown"]), len(second.notes["shown"])) == (0, 1)
        assert second.notes["previous"] is first
        assert (second.reward, second.shaping) == (1, -0.1)
