"""Incremental tokenization and cached rendering, against rendering and tokenizing every prompt whole."""

import string
import threading
from functools import cache

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

import tiny
from tenfold.episode import Turn
from tenfold.sampling import template as template_module
from tenfold.sampling import text_encoder
from tenfold.sampling.bounded_cache import BoundedCache
from tenfold.sampling.chat import ChatRenderer
from tenfold.sampling.template import PROBE_CALL, PROBE_TOOL, TOKEN_BOUNDARY, ChatTemplate
from tenfold.sampling.text_encoder import TextEncoder, find_separator
from tenfold.types.images import encode_image
from tenfold.types.messages import get_images
from tenfold.types.model import ModelConfig
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold.utils.errors import RequestRejectedError

END, START = tiny.SPECIAL
MERGES = [("a", "b"), ("▁", "a"), ("\n", "\n"), ("\n", "a"), ("b", "<"), (">", "\n"), ("▁", "▁"), ("b", "\n")]
# The options of `create_tokenizer`, and the separator that they allow in `END + START`.
TOKENIZERS = {
    "merges_across_messages": ({}, END),
    "prefix_space_first": ({"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)}, END),
    "prefix_space_always": ({"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="always")}, END),
    "prepend_normalizer": ({"normalizer": normalizers.Prepend("▁")}, END),
    "strip_normalizer": ({"normalizer": normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])}, END),
    "rstrip": ({"rstrip": True}, END),
    "lstrip": ({"lstrip": True}, START),
    "single_word": ({"single_word": True}, START),
    "normalized": ({"normalized": True, "normalizer": normalizers.Prepend("▁")}, START),
    "token_ends_inside_separator": ({"added_token": AddedToken("b<|e", normalized=False)}, START),
    "token_contains_separator": ({"added_token": AddedToken(f"b{END}\n", normalized=False)}, START),
    "token_extends_separator": ({"added_token": AddedToken(f"{END}\n", normalized=False)}, END),
    "lstrip_token_extends_separator": ({"added_token": AddedToken(f"{END}\n", normalized=False, lstrip=True)}, START),
    "adjacent_single_word": ({"added_token": AddedToken("ab", normalized=False, single_word=True, rstrip=True)}, END),
    "split_special_tokens": ({"split_special_tokens": True}, None),
}
CONTENT = "m.content"
TEMPLATES = {
    "plain": tiny.TEMPLATE,
    "drops_reasoning": tiny.TEMPLATE.replace(
        CONTENT, "m.content if loop.revindex <= 2 else m.content.split('</think>')[-1]"
    ),
    "opens_thinking": tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n"),
    "trims_content": tiny.TEMPLATE.replace(CONTENT, "m.content | trim"),
    "counts_messages": "{{ messages | length // 4 }}" + tiny.TEMPLATE,
    "renders_tools": "{{ tools | tojson }}"
    + tiny.TEMPLATE.replace(CONTENT, "m.content ~ m.get('reasoning_content', '') ~ m.get('tool_calls', []) | tojson"),
    "no_special_tokens": tiny.TEMPLATE.replace(END, "").replace(START, ""),
    "missing": None,
}
FRAGMENTS = ["a", "b", "ab", " ", "\n", "é", "<", "<|e", "nd|>", END, START, "<think>", "</think>", TOKEN_BOUNDARY]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
EDITS = ["none", "none", "none", "prefill", "replace", "mutate", "delete", "tools", "tool_call", "reasoning"]
# For each turn: the reply, whether it has an end token, the next observation, and a change to the history.
scripts = st.lists(st.tuples(texts, st.booleans(), texts, st.sampled_from(EDITS)), min_size=2, max_size=6)


def create_tokenizer(pre_tokenizer=None, normalizer=None, added_token=None, split_special_tokens=False, **end_options):
    pieces = [END, START, "<unk>", *string.printable, "▁", "é", *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES, unk_token="<unk>"))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    end_token = AddedToken(END, special=True, **{"normalized": False} | end_options)
    backend.add_special_tokens([end_token, START])
    backend.add_tokens([added_token] if added_token else [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end_token, split_special_tokens=split_special_tokens
    )


def create_renderer(directory, template=tiny.TEMPLATE, context=4096, **tokenizer_options):
    tokenizer = create_tokenizer(**tokenizer_options)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(directory)
    transformers.LlamaConfig(eos_token_id=None, max_position_embeddings=context).save_pretrained(directory)
    return ChatRenderer(ModelConfig(str(directory)))


@pytest.fixture(scope="module")
def get_renderer(tmp_path_factory):
    """Examples share a renderer, so they also meet each other's cache entries."""

    @cache
    def get_renderer(tokenizer_name, template_name):
        directory = tmp_path_factory.mktemp("encoder")
        return create_renderer(directory, TEMPLATES[template_name], **TOKENIZERS[tokenizer_name][0])

    return get_renderer


def tokenize_whole(tokenizer, text):
    pieces = text.split(TOKEN_BOUNDARY)
    return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]


def encode_whole_prompt(renderer, messages, previous):
    """The specification of `encode_prompt`. A new `ChatTemplate` has an empty cache."""
    tokenizer = renderer.tokenizer
    control_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def encode(messages, reply=""):
        text = ChatTemplate(tokenizer, {}, control_tokens, renderer.has_vision).render_prompt(messages)
        ids, images = tokenize_whole(tokenizer, text + reply), get_images(messages)
        return renderer.image_processor.expand_placeholders(ids, images) if images else ids

    ids = encode(messages)
    if previous:
        history = encode(previous.messages, tokenizer.decode(previous.sample.response))
        if ids[: len(history)] == history:
            return previous.sample.prompt + previous.sample.response + ids[len(history) :]
    return ids


def create_turn(renderer, messages, prompt, reply, has_end_token=True):
    """The response has one token for each character, which is not how the tokenizer would encode `reply`."""
    tokenizer = renderer.tokenizer
    response = [token for character in reply or "a" for token in tokenize_whole(tokenizer, character)]
    response += [tokenizer.eos_token_id] if has_end_token or not response else []
    sample = TrainingSample(prompt, response, SamplingParams())
    return Turn(list(messages), renderer.decode_completion(response), "end", len(response), sample)


def edit_history(messages, edit, text):
    match edit:
        case "prefill":
            messages.append({"role": "assistant", "content": text})
        case "replace":
            messages[-3] = messages[-3] | {"content": text}
        case "mutate":
            messages[0]["content"] += text
        case "delete":
            del messages[:2]
        case "tools":
            messages[0].setdefault("tools", []).append(PROBE_TOOL | {"description": text})
        case "tool_call":
            messages[-2]["tool_calls"] = [PROBE_CALL]
        case "reasoning":
            messages[-2]["reasoning_content"] = text
        case "image" | "replace_image":
            index = -1 if edit == "image" else 0
            messages[index] = messages[index] | {"images": [encode_image(Image.new("L", (8, 8), len(text)))]}


def check_episode(renderer, script):
    messages, previous = [{"role": "user", "content": "ab"}], None
    for reply, has_end_token, observation, edit in script:
        prompt = renderer.encode_prompt(messages, previous)
        assert prompt == encode_whole_prompt(renderer, messages, previous)
        previous = create_turn(renderer, messages, prompt, reply, has_end_token)
        messages += [{"role": "assistant", "content": previous.text}, {"role": "user", "content": observation}]
        edit_history(messages, edit, observation)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_segments_have_the_ids_of_the_whole_text(name):
    options, expected_separator = TOKENIZERS[name]
    tokenizer = create_tokenizer(**options)
    encoder = TextEncoder(tokenizer, 4096, find_separator(tokenizer, END + START))
    assert encoder.separator == expected_separator

    @settings(max_examples=25)
    @given(st.lists(texts, min_size=2, max_size=4).map(END.join))
    def check_text(text):
        assert encoder.encode_cached(text) == tokenize_whole(tokenizer, text)

    check_text()


@pytest.mark.parametrize(
    "options",
    [{"split_special_tokens": True}, {"truncation": True, "max_length": 1}, {"padding": "max_length", "max_length": 9}],
)
def test_options_of_an_earlier_tokenizer_call_have_no_effect(options):
    tokenizer, text = tiny.create_byte_tokenizer(), f"a{END}b"
    expected = tokenize_whole(tokenizer, text)
    tokenizer("a", **options)
    assert TextEncoder(tokenizer, 4096, END).encode(text) == expected


def test_tokenizer_without_backend_has_no_separator():
    tokenizer, text = transformers.ByT5Tokenizer(), f"a </s> b<{TOKEN_BOUNDARY}/s>"
    assert find_separator(tokenizer, text) is None
    assert TextEncoder(tokenizer, 4096, None).encode_cached(text) == tokenize_whole(tokenizer, text)


@pytest.mark.parametrize("template_name", TEMPLATES)
@settings(max_examples=15)
@given(script=scripts)
def test_episode_has_the_ids_of_whole_prompts(get_renderer, template_name, script):
    check_episode(get_renderer("prefix_space_first", template_name), script)


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer_name", TOKENIZERS)
@settings(max_examples=100)
@given(template_name=st.sampled_from(list(TEMPLATES)), script=scripts)
def test_episode_has_the_ids_of_whole_prompts_for_each_tokenizer(get_renderer, tokenizer_name, template_name, script):
    check_episode(get_renderer(tokenizer_name, template_name), script)


@pytest.mark.download
def test_episode_has_the_ids_of_whole_prompts_for_a_real_tokenizer():
    renderer = ChatRenderer(ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"))
    observations = st.text() | st.lists(st.sampled_from([*FRAGMENTS, "<|im_end|>", "<|im_start|>"])).map("".join)

    @given(st.lists(st.tuples(st.text(), st.booleans(), observations, st.sampled_from(EDITS)), min_size=2, max_size=6))
    def check_script(script):
        check_episode(renderer, script)

    check_script()


def test_episode_with_images_has_the_ids_of_whole_prompts(tmp_path):
    renderer = ChatRenderer(ModelConfig(tiny.save_vision_model(tmp_path, "idefics3")))
    edits = ["none", "image", "none", "image", "replace_image", "replace_image", "delete", "none"]
    check_episode(renderer, [("ab", True, "a" * index, edit) for index, edit in enumerate(edits)])


@pytest.mark.parametrize("template_name", ["plain", "drops_reasoning"])
def test_each_turn_renders_once_and_tokenizes_only_new_text(tmp_path, monkeypatch, template_name):
    renderer = create_renderer(tmp_path, TEMPLATES[template_name])
    tokenized, rendered, tokenize, render = [], [], TextEncoder._tokenize, renderer.tokenizer.apply_chat_template
    monkeypatch.setattr(TextEncoder, "_tokenize", lambda self, text: tokenized.append(text) or tokenize(self, text))
    renderer.tokenizer.apply_chat_template = lambda *args, **kwargs: rendered.append(args) or render(*args, **kwargs)
    messages, previous = [], None
    for index in range(20):
        messages.append({"role": "user", "content": f"Observation {index}."})
        prompt = renderer.encode_prompt(messages, previous)
        renderer.template.get_prefill(messages)
        previous = create_turn(renderer, messages, prompt, f"<think>a</think>{index}")
        messages.append({"role": "assistant", "content": previous.text})
    assert len(rendered) == 20 + 1  # one probe for the separator
    assert max("".join(tokenized).count(f"Observation {index}.") for index in range(20)) == 1


def test_samples_of_a_group_share_one_prompt_list(get_renderer):
    renderer = get_renderer("prefix_space_first", "plain")
    first, second = (renderer.encode_prompt([{"role": "user", "content": "ab"}]) for _ in range(2))
    assert first is second


def test_eviction_does_not_change_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(text_encoder, "SEGMENT_CACHE_BYTES", 1000)
    monkeypatch.setattr(template_module, "RENDER_CACHE_BYTES", 1000)
    renderer = create_renderer(tmp_path, TEMPLATES["drops_reasoning"])
    check_episode(renderer, [("a</think>b", True, "ab" * index, "none") for index in range(12)])


def test_overlong_history_is_rejected_without_tokenizing_all_of_it(tmp_path):
    renderer = create_renderer(tmp_path, context=100)
    prompt = renderer.encode_prompt([{"role": "user", "content": f"{index:01000}"} for index in range(500)])
    assert len(prompt) <= text_encoder.CHUNK_CHARACTERS
    with pytest.raises(RequestRejectedError, match="over 200 tokens"):
        renderer.get_remaining_context(prompt)


def test_template_that_rejects_the_separator_probe_still_encodes(tmp_path):
    guard = "{% if messages[0].role != 'system' %}{{ raise_exception('No system message') }}{% endif %}"
    renderer, messages = create_renderer(tmp_path, guard + tiny.TEMPLATE), [{"role": "system", "content": "ab"}]
    assert renderer.encode_prompt(messages) == encode_whole_prompt(renderer, messages, None)


def render_with_value(template, value):
    return template.render_prompt([{"role": "user", "content": "", "value": value}])


def create_template(source):
    tokenizer = create_tokenizer()
    tokenizer.chat_template = source
    return ChatTemplate(tokenizer, {}, [], has_vision=False)


def test_render_cache_distinguishes_equal_values_and_accepts_unpicklable_ones():
    template = create_template("{{ messages[0].value is defined and messages[0].value }}")
    assert [render_with_value(template, value) for value in (1, True, 1.0, "1.")] == ["1", "True", "1.0", "1."]
    assert "lock" in render_with_value(template, threading.Lock())


def test_template_that_reads_the_clock_is_not_cached():
    template = create_template("{{ strftime_now('%f') }}")
    assert len({render_with_value(template, 0) for _ in range(3)}) > 1


def test_bounded_cache_evicts_least_recently_used_entries():
    bounded_cache, computed_keys = BoundedCache(max_bytes=25_000), []

    def get_value(key, size=10_000):
        return bounded_cache.get_or_compute(key, lambda key: computed_keys.append(key) or key * size)

    assert [get_value(key)[0] for key in "abacab"] == list("abacab")
    assert computed_keys == list("abcb")
    assert len(get_value("d", 30_000)) == 30_000  # exceeds max_bytes, so it must evict nothing
    assert [get_value(key)[0] for key in "ab"] == list("ab")
    assert computed_keys == list("abcbd") and 20_000 < bounded_cache.byte_count <= 25_000
