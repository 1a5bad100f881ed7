"""Converts between chat messages and token ids."""

import json
import shutil
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from tenfold.episode import Turn
from tenfold.sampling.template import TOKEN_BOUNDARY, ChatTemplate
from tenfold.sampling.text_encoder import TextEncoder, find_separator
from tenfold.types.images import ImageProcessor, supports_images
from tenfold.types.messages import CALL_END, CALL_START, THINK_END, THINK_START, Message, get_images
from tenfold.types.model import ModelConfig
from tenfold.types.prefix_tree import count_shared_tokens
from tenfold.types.sampling import TokenIds
from tenfold.utils.errors import RequestRejectedError, TenfoldError, require

PROBE_CONVERSATION = [("user", "?"), ("assistant", "A reply."), ("user", "?")]
CONTENT_TAGS = (THINK_START, THINK_END, CALL_START, CALL_END)  # part of a reply's text, even as special tokens


class ChatRenderer:
    """A model's tokenizer, chat template and context length. It needs no weights."""

    def __init__(self, model: ModelConfig) -> None:
        files = model.get_files(weights=False)
        self.files, self.has_vision = files, supports_images(files.load_config())
        self.tokenizer = tokenizer = files.load_tokenizer()
        processor_template = files.base / "chat_template.json"  # unlike the tokenizer's, it renders images
        if self.has_vision and processor_template.exists():
            tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
        self.end_ids = tuple(sorted((files.read_end_ids() | {tokenizer.eos_token_id}) - {None}))
        limits = [model.context, getattr(files.load_config().get_text_config(), "max_position_embeddings", None)]
        self.context_length: int = min((limit for limit in limits if limit), default=2**31)
        special_tokens = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        control_tokens = {index: text for index, text in special_tokens.items() if text not in CONTENT_TAGS}
        self._control_ids = set(control_tokens)
        self.template = ChatTemplate(tokenizer, model.template, list(control_tokens.values()), self.has_vision)
        # Each sample of a group encodes the same choices.
        self.encode_choices = lru_cache(maxsize=256)(self._encode_choices)

    @cached_property
    def image_processor(self) -> ImageProcessor:
        return ImageProcessor(self.files)

    def save_pretrained(self, directory: Path) -> None:
        """Write the tokenizer and any image processor config."""
        self.tokenizer.save_pretrained(directory)
        for file in self.files.base.glob("*processor_config.json"):
            shutil.copyfile(file, directory / file.name)

    @cached_property
    def _encoder(self) -> TextEncoder:
        """Its separator ends a reply, so that a turn's new segments hold only text that the model did not generate."""
        try:
            separator = find_separator(self.tokenizer, self._render_text_after_reply())
        except TenfoldError:  # the template may still accept other conversations
            separator = None
        return TextEncoder(self.tokenizer, 2 * self.context_length, separator)

    def _render_text_after_reply(self) -> str:
        messages = [{"role": role, "content": content} for role, content in PROBE_CONVERSATION]
        return self.template.render_prompt(messages).rpartition(PROBE_CONVERSATION[1][1])[2]

    def _encode_with_images(self, text: str, images: Sequence[str]) -> list[int]:
        ids = self._encoder.encode_cached(text)
        if images and len(ids) <= self._encoder.max_tokens:
            return self.image_processor.expand_placeholders(ids, images)
        return ids

    def encode_prompt(self, messages: Sequence[Message], previous: Turn | None = None) -> list[int]:
        """Return the prompt's ids. If the template renders `previous` unchanged, its sampled ids are reused."""
        text, images = self.template.render_prompt(messages), get_images(list(messages))
        if not previous or not previous.sample:
            return self._encode_with_images(text, images)
        reply = self.tokenizer.decode(previous.sample.response, clean_up_tokenization_spaces=False)
        history, history_images = self.template.render_prompt(previous.messages) + reply, get_images(previous.messages)
        # Text that both share cannot affect the comparison, unless its placeholders stand for images.
        offset = 0 if images or history_images else self._encoder.find_shared_offset(text, history)
        ids = self._encode_with_images(text[offset:], images)
        history_ids = self._encode_with_images(history[offset:], history_images)
        if ids[: len(history_ids)] == history_ids:
            return [*previous.sample.prompt, *previous.sample.response, *ids[len(history_ids) :]]
        return self._encode_with_images(text, images) if offset else ids

    @cached_property
    def _turn_end_ids(self) -> list[int]:
        """The end token that the template appends to an assistant message. It may differ from the EOS token."""
        suffix_ids = self._encoder.encode(self._render_text_after_reply())
        return [token for token in [*suffix_ids, self.tokenizer.eos_token_id, *self.end_ids] if token in self.end_ids][
            :1
        ]

    def encode_completion(self, text: str, choices: tuple[TokenIds, ...] = ()) -> list[int]:
        """Return the ids of `text` with an end token, or the element of `choices` that encodes it."""
        ids = self._encoder.encode(self.template.escape(text))
        if not choices:
            return ids + self._turn_end_ids
        matches = [candidate for candidate in (ids, ids + list(self.end_ids[:1])) if tuple(candidate) in choices]
        require(matches, f"The completion {text!r} is not one of the allowed choices.")
        return matches[0]

    def encode_reply(self, messages: Sequence[Message], reply: Message) -> tuple[str, list[int]]:
        """Return the text and the ids that the model would generate for the assistant message `reply`."""
        text = self.template.render_reply(messages, reply, self.tokenizer.convert_ids_to_tokens(list(self.end_ids)))
        ids = self._encoder.encode(text)
        if not ids or ids[-1] not in self.end_ids:
            return text.replace(TOKEN_BOUNDARY, ""), ids + self._turn_end_ids
        return text.removesuffix(self.tokenizer.convert_ids_to_tokens(ids[-1])).replace(TOKEN_BOUNDARY, ""), ids

    def get_remaining_context(self, prompt: list[int], min_tokens: int = 1, name: str = "A prompt") -> int:
        """Return the tokens left after `prompt`. Raise `RequestRejectedError` if fewer than `min_tokens`."""
        if len(prompt) + min_tokens > self.context_length:
            count = f"over {2 * self.context_length}" if len(prompt) > 2 * self.context_length else len(prompt)
            raise RequestRejectedError(
                f"{name} has {count} tokens, which leaves no room for a reply in the context of {self.context_length}. "
                "Shorten it, or use a model (or a model.context) with a longer one."
            )
        return self.context_length - len(prompt)

    def _encode_choices(self, choices: tuple[str, ...]) -> tuple[TokenIds, ...]:
        """A completion ends once it equals a choice, so a choice that is a prefix of another gets an end token."""
        encoded = {tuple(self._encoder.encode_cached(choice)) for choice in choices}
        proper_prefixes = {ids[:length] for ids in encoded for length in range(len(ids))} | {()}
        require(
            self.end_ids or not encoded & proper_prefixes,
            "The model has no end token, so no choice may be a prefix of another.",
        )
        return tuple(sorted(ids + self.end_ids[:1] if ids in proper_prefixes else ids for ids in encoded))

    def encode_choice_prefixes(self, answers: tuple[str, ...]) -> tuple[list[int], list[int]]:
        """Return the common prefix of `answers`, and each answer's next token, which must be distinct."""
        encoded = list(map(self._encoder.encode_cached, answers))
        shared_count = min(count_shared_tokens(encoded[0], ids) for ids in encoded)
        next_tokens = [token for ids in encoded for token in ids[shared_count : shared_count + 1]]
        require(
            len(set(next_tokens)) == len(answers), f"No single token of this model distinguishes the answers {answers}."
        )
        return encoded[0][:shared_count], next_tokens

    def decode_completion(self, ids: list[int]) -> str:
        """Return the text of `ids`, without the final end token and control tokens."""
        ids = ids[:-1] if ids[-1] in self.end_ids else ids
        content_ids = [token for token in ids if token not in self._control_ids]
        return self.tokenizer.decode(content_ids, clean_up_tokenization_spaces=False)
