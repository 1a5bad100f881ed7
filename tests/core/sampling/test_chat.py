import asyncio
import json
from dataclasses import dataclass

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tiny
from tenfold.sampling.base import TokenSampler
from tenfold.sampling.chat import ChatRenderer
from tenfold.sampling.config import SamplingConfig
from tenfold.types.model import ModelConfig
from tenfold.types.sampling import Completion
from tenfold.utils.errors import TenfoldError

END, START, OTHER_END = 0, 1, 2
DROPS_THINKING = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_THINKING = tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n")


def create_renderer(directory, template=tiny.TEMPLATE, context=None):
    """The tokenizer has `ab` as well as `a` and `b`, so a text has several tokenizations."""
    special = [*tiny.SPECIAL, "<|stop|>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("a", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[END])
    wrapped.chat_template = template
    wrapped.save_pretrained(directory)
    transformers.LlamaConfig(eos_token_id=None, max_position_embeddings=500).save_pretrained(directory)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [OTHER_END]}))
    return ChatRenderer(ModelConfig(str(directory), context=context))


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    return create_renderer(tmp_path_factory.mktemp("chat"))


@dataclass
class ScriptedTokenSampler(TokenSampler):
    renderer: ChatRenderer
    ids: list[int]

    def start(self, model, placement, policy):
        pass

    async def complete(self, request):
        length = next(
            length for length in range(1, len(self.ids) + 1) if request.params.get_finish_reason(self.ids[:length])
        )
        return Completion(self.ids[:length], [0.0] * length, request.params.get_finish_reason(self.ids[:length]))


def generate_turn(renderer, messages, ids, previous=None, choices=(), **sampling):
    return asyncio.run(
        ScriptedTokenSampler(renderer, ids).generate_turn(messages, SamplingConfig(**sampling), 0, choices, previous)
    )


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text):
    return {"role": "assistant", "content": text}


def encode_by_character(renderer, text):
    return [token for letter in text for token in renderer.tokenizer.encode(letter, add_special_tokens=False)]


def encode_with_transformers(renderer, messages):
    return renderer.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@given(st.lists(st.text("ab é😀\n<|>"), min_size=1, max_size=3))
def test_encode_prompt_matches_transformers(renderer, texts):
    messages = list(map(make_user_message, texts))
    assert renderer.encode_prompt(messages) == encode_with_transformers(renderer, messages)


@pytest.mark.parametrize("ending", [[END], []], ids=["ended", "truncated"])
def test_next_prompt_reuses_sampled_ids_despite_different_tokenization(renderer, ending):
    partial_character_ids = renderer.tokenizer.encode("é", add_special_tokens=False)[:1]
    ids = encode_by_character(renderer, "abab") + partial_character_ids + ending
    messages, turn = [make_user_message("Hi")], None
    for _ in range(3):
        previous, turn = turn, generate_turn(renderer, list(messages), ids, turn, max_tokens=len(ids))
        assert turn.sample.response == ids
        if previous:
            assert turn.sample.prompt[: len(previous.sample.prompt) + len(ids)] == previous.sample.prompt + ids
            assert turn.sample.prompt != encode_with_transformers(renderer, messages)
        assert renderer.tokenizer.decode(turn.sample.prompt) == renderer.tokenizer.decode(
            encode_with_transformers(renderer, messages)
        )
        messages += [make_assistant_message(turn.text), make_user_message("More")]


def test_template_that_drops_reasoning_retokenizes_history(tmp_path):
    renderer = create_renderer(tmp_path, DROPS_THINKING)
    first = generate_turn(
        renderer, [make_user_message("Hi")], [*encode_by_character(renderer, "<think>hm</think>ab"), END]
    )
    messages = [make_user_message("Hi"), make_assistant_message(first.text), make_user_message("Feedback")]
    prompt = renderer.encode_prompt(messages, first)
    assert prompt == encode_with_transformers(renderer, messages)
    assert "Feedback" in renderer.tokenizer.decode(prompt) and "hm" not in renderer.tokenizer.decode(prompt)


def test_rewritten_history_is_retokenized(renderer):
    first = generate_turn(renderer, [make_user_message("Hi")], [*encode_by_character(renderer, "ab"), END])
    for messages in (
        [make_user_message("Next")],
        [make_user_message("Hi"), make_assistant_message("ba"), make_user_message("Next")],
    ):
        assert renderer.encode_prompt(messages, first) == encode_with_transformers(renderer, messages)


@given(st.lists(st.sampled_from(["<|end|>", "<|start|>", "<|stop|>", "<|", "<", "end|>", "assistant\n"])).map("".join))
def test_control_tokens_in_messages_are_escaped(renderer, text):
    ids = renderer.encode_prompt([make_user_message(text)])
    assert [token for token in ids if token <= OTHER_END] == [START, END, START]
    assert renderer.tokenizer.decode(ids) == f"<|start|>user\n{text}<|end|>\n<|start|>assistant\n"


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_each_end_id_ends_and_stays_in_completion(renderer, end):
    ids = [*encode_by_character(renderer, "ok"), end]
    turn = generate_turn(renderer, [make_user_message("Hi")], ids + encode_by_character(renderer, "more"))
    assert (turn.text, turn.stop, turn.sample.response, turn.tokens) == ("ok", "end", ids, 3)


@pytest.mark.parametrize("choice", ["no", "not", "nothing", "yes"])
def test_choices_that_are_prefixes_can_each_be_sampled(renderer, choice):
    choices = ["no", "not", "nothing", "yes", "yes"]
    turn = generate_turn(
        renderer, [make_user_message("Hi")], [*encode_by_character(renderer, choice), END], choices=choices
    )
    assert (turn.text, turn.stop) == (choice, "end")
    assert tuple(turn.sample.response) in turn.sample.params.choices and len(turn.sample.params.choices) == 4
    assert (END in turn.sample.response) == (choice in ("no", "not"))


@pytest.mark.parametrize("prefill", ["So", "t", "<think>"])
def test_final_assistant_message_is_a_prefill(renderer, prefill):
    assert renderer.tokenizer.decode(
        renderer.encode_prompt([make_user_message("Hi"), make_assistant_message(prefill)])
    ).endswith(f">assistant\n{prefill}")


@pytest.mark.parametrize("prefill", ["<think>", "<think>\n"])
def test_prefill_does_not_repeat_template_tag(tmp_path, prefill):
    renderer = create_renderer(tmp_path, OPENS_THINKING)
    assert renderer.encode_prompt(
        [make_user_message("Hi"), make_assistant_message(prefill)]
    ) == encode_with_transformers(renderer, [make_user_message("Hi")])


def test_missing_template_renders_plain_lines(tmp_path):
    renderer = create_renderer(tmp_path, None)
    assert (
        renderer.tokenizer.decode(renderer.encode_prompt([make_user_message("One"), make_user_message("Two")]))
        == "One\nTwo\n"
    )


def test_template_error_is_reported(tmp_path):
    with pytest.raises(TenfoldError, match="rejects these messages: No system role"):
        create_renderer(tmp_path, "{{ raise_exception('No system role') }}").encode_prompt([make_user_message("Hi")])


def test_context_length_truncates_completion_and_rejects_long_prompt(tmp_path, renderer):
    assert renderer.context_length == 500
    small, ids = create_renderer(tmp_path, context=30), encode_by_character(renderer, "x" * 50)
    turn = generate_turn(small, [make_user_message("Hi")], ids)
    assert (len(turn.sample.prompt) + turn.tokens, turn.stop) == (30, "length")
    with pytest.raises(TenfoldError, match=r"has 30 tokens.*context of 30.*model\.context"):
        generate_turn(small, [make_user_message("x" * 11)], ids)
    with pytest.raises(TenfoldError, match="no room"):
        generate_turn(small, [make_user_message("Hi")], ids, choices=["x" * 10])
