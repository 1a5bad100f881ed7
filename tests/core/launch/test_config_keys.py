import pytest

import tiny
from tenfold.launch import compose
from tenfold.sampling.chat import ChatRenderer
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import TenfoldError


def build_experiment(overrides):
    return compose.build_experiment(compose.compose_config(f"experiment={overrides}".split()))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("grpo +train.learning_rate=1e-6", "no key 'train.learning_rate'. Did you mean 'lr'"),
        ("grpo +sampling.repetition_penalty=1.2", "no key 'sampling.repetition_penalty'.*top_p"),
        ("grpo +sampling.lr=1", "Did you mean 'train.lr'"),
        ("grpo ++task.hub.nam=a", "no key 'task.hub.nam'. Did you mean 'name'"),
        ("grpo +sed=1", "Did you mean 'seed'"),
        ("eval task=[gsm8k,humaneval] +task.tasks.humaneval.sandbox.second=1", "Did you mean 'seconds'"),
        ("eval task=[gsm8k,humaneval] +task.tasks.gsm8.path=a", "nearest is 'task.tasks.gsm8k'"),
        ("arena +contestants.a.modle=x", "no key 'contestants.a.modle'. Did you mean 'model'"),
        ("saber +compare.entropi.tokens=2", "no decoder at 'compare.entropi'. The nearest is 'compare.entropy'"),
        ("eval task=[gsm8k] +task.shared.sytem=a", "Did you mean 'system'"),
    ],
)
def test_unknown_key_is_rejected_with_nearest_key(overrides, expected):
    with pytest.raises(TenfoldError, match=expected):
        build_experiment(overrides)


def test_unread_template_variable_is_rejected(tmp_path):
    tiny.save_model(tmp_path)
    assert ChatRenderer(ModelConfig(str(tmp_path), template={"enable_thinking": False})).encode_prompt(
        [{"role": "user", "content": ""}]
    )
    (tmp_path / "chat_template.jinja").write_text("{{ reasoning_effort }}" + tiny.TEMPLATE)
    with pytest.raises(TenfoldError, match=r"template\.reasoning_efort.*'reasoning_effort'"):
        ChatRenderer(ModelConfig(str(tmp_path), template={"reasoning_efort": "low"}))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("grpo", 32),
        ("sft", 32),
        ("grpo task.path=a.csv", 1024),
        ("grpo task=gsm8k", 1024),
        ("eval task.path=a.csv", 1024),
        ("sft task.path=a.csv", 2048),
        ("sft task.path=a.csv sampling.max_tokens=7", 7),
    ],
)
def test_default_length_is_short_only_for_arithmetic_demo(overrides, expected):
    assert build_experiment(overrides).sampling.max_tokens == expected
