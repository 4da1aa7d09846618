"""Chat templates and tokenization for one model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

import msgspec

from asyncrl.models.folders import tokenizer_source
from asyncrl.models.image_marks import encode_marked, has_marks
from asyncrl.models.replies import ReplyParser
from asyncrl.models.template import Template
from asyncrl.models.tool_calls import Message, Tools

if TYPE_CHECKING:
    from asyncrl.models.image_processor import ImageProcessor

Messages = Sequence[Mapping[str, Any]]

_MARK = "\0reply\0"


def as_messages(prompt: str | Messages) -> list[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


class Chat:
    """A tokenizer with its chat template. Results are cached, since a group's episodes share a prompt."""

    def __init__(
        self,
        tokenizer: Any,
        template_options: Mapping[str, Any] | None = None,
        end_tokens: Iterable[int] = (),
        images: "ImageProcessor | None" = None,
    ) -> None:
        """`end_tokens` are those that the model has besides its tokenizer's EOS."""
        self._tokenizer, self._options = tokenizer, dict(template_options or {})
        self.images = images
        if images:
            tokenizer.chat_template = images.chat_template
        self._template = Template(tokenizer, self._options, images.syntax if images else None)
        self.replies = ReplyParser(tokenizer, self._template)
        self._not_text = {tokenizer.eos_token_id, tokenizer.pad_token_id, *end_tokens}
        self._render = lru_cache(maxsize=64)(self._render_json)
        self._variant = lru_cache(maxsize=16)(self._make_variant)
        self._encode = lru_cache(maxsize=64)(self._encode_text)

    def with_options(self, template_options: Mapping[str, Any] | None) -> "Chat":
        return self._variant(_ENCODER.encode(template_options)) if template_options else self

    def render(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        return self._render(_ENCODER.encode([messages, tools]))

    def render_finished(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        return self._template.render_finished(*json.loads(_ENCODER.encode([messages, tools])))

    @property
    def eos(self) -> int | None:
        token: int | None = self._tokenizer.eos_token_id
        return token

    def is_marker(self, token: int) -> bool:
        """Whether it is a special token, such as those that end and start turns."""
        return token in self._not_text or not self._tokenizer.decode([token], skip_special_tokens=True)

    def after_reply(
        self, messages: Sequence[Message], place: int, tools: Tools, last_token: int
    ) -> tuple[int, ...] | None:
        """Returns the tokens after the reply at index `place`, which ended in `last_token`, or None."""
        marked = [
            *messages[:place],
            {"role": "assistant", "content": _MARK, "prefix": False},
            *messages[place + 1 :],
        ]
        try:
            _, found, rest = self.render(marked, tools).partition(_MARK)
        except Exception:  # some templates refuse a tool result that has no call
            return None
        if not self._tokenizer.decode([last_token], skip_special_tokens=True):
            rest = rest.removeprefix(self.decode([last_token], special=True))  # do not end the turn twice
        # How a tool's result is written may depend on the call that the mark replaced.
        return self.encode(rest) if found and self.render(messages, tools).endswith(rest) else None

    def after_end(self, text: str, last_token: int) -> tuple[int, ...] | None:
        """Returns the tokens that follow `last_token` in `text`, if it is an end token that occurs once."""
        parts = text.split(self.decode([last_token], special=True)) if last_token in self._not_text else []
        return self.encode(parts[1]) if len(parts) == 2 else None

    def start(self, text: str) -> tuple[int, ...]:
        """Encodes the start of a sequence. Adds special tokens only if there is no template to add BOS."""
        return self._encode(text, not self._tokenizer.chat_template)

    def encode(self, text: str) -> tuple[int, ...]:
        """Encodes text without adding special tokens."""
        return self._encode(text, False)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """Leaves out end and padding tokens, unless `special`. Other special tokens are text."""
        kept = tokens if special else list(filterfalse(self._not_text.__contains__, tokens))
        text: str = self._tokenizer.decode(
            kept, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return text

    def clear_caches(self) -> None:
        self._render.cache_clear()
        self._encode.cache_clear()

    def _make_variant(self, dumped: bytes) -> "Chat":
        return Chat(self._tokenizer, self._options | json.loads(dumped), self._not_text, self.images)

    def _render_json(self, dumped: bytes) -> str:
        return self._template.render(*json.loads(dumped))

    def _encode_text(self, text: str, add_special: bool) -> tuple[int, ...]:
        encode = partial(self._tokenizer.encode, add_special_tokens=add_special)
        if self.images and has_marks(text):
            return tuple(encode_marked(text, encode, self.images.syntax))
        return tuple(encode(text))


def _plain(value: Any) -> Any:
    """Converts the message objects of an agent's client library to dicts."""
    return value.model_dump() if hasattr(value, "model_dump") else dict(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model options that also apply to its tokenizer and config."""
    return {name: options[name] for name in ("revision", "trust_remote_code", "token") if name in options}


def load_tokenizer(model: str, options: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_source(model), **hub_options(options))
