"""A truncated reply without a marked answer scores 0, so a right reply of each demo must fit its length limit."""

import pytest

from tenfold.launch import compose
from tenfold.sampling.chat import ChatRenderer
from tenfold.tasks.base import Split


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo", "rl_plus", "coderl_plus"])
def test_reference_solutions_fit_the_length_limit(name):
    experiment = compose.build_experiment(compose.compose_config([f"experiment={name}", "scale=laptop"]))
    task, tokenizer = experiment.task, ChatRenderer(experiment.model).tokenizer
    solutions = [text for problem in task.problems(Split.test) for text in task.get_demonstration(problem)]
    assert 0 < max(map(len, tokenizer(solutions).input_ids)) < experiment.sampling.max_tokens
