"""Reads the rows of supervised training: conversations, or prompts with their completions."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec import structs

from asyncrl.data.columns import find, require_column
from asyncrl.data.image_columns import images_in, place_images
from asyncrl.data.image_parts import without_images
from asyncrl.data.nested import as_list, parse_cell
from asyncrl.envs.prompts import Prompt, as_message, looks_like_messages, tools_in
from asyncrl.errors import ConfigError, require
from asyncrl.models.chat import Chat, as_messages
from asyncrl.models.demonstrations import demonstrate, sequence_texts
from asyncrl.models.tool_calls import Message, Tools, normalise
from asyncrl.rollout.conversation import Asked
from asyncrl.rollout.policy import Policy
from asyncrl.types import Row

CONVERSATIONS = ("messages", "conversations", "conversation")
COMPLETIONS = ("completion", "response", "output", "solution", "answer", "target")
_SHARE_GPT = {"human": "user", "gpt": "assistant"}
_ROLES = ("system", "user", "assistant", "tool")
_TOKENIZER = ThreadPoolExecutor(1, "tokenizer")  # one thread, so that rows end in the order of their leases


class Conversations:
    """The environment of a pipeline with no Generator. Only the assistant's tokens carry loss.

    A row has `messages`, or else a prompt and a completion, of which only the completion is trained on.
    A message whose `weight` is 0 is not trained on.
    """

    def __init__(
        self,
        *,
        prompt: Prompt | None = None,
        completion_column: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        images: bool | None = None,
        image_options: Mapping[str, Any] | None = None,
        fetch_images: bool = False,
    ) -> None:
        """`images`, `image_options` and `fetch_images` mean what they do on a Generator."""
        self._image_settings = {
            "images": images,
            "image_options": {**(image_options or {})},
            "fetch_images": fetch_images,
        }
        self._prompt, self._column = prompt or Prompt(), completion_column
        self._template_options = template_options
        self._settings_ = {"prompt": self._prompt, "completion": self._column, "options": template_options}

    def prompt(self, row: Row) -> list[Message]:
        """The whole conversation, so that every row is read before the run."""
        messages, places = self._read(row)
        return messages[: places[-1] + 1]

    async def rollout(self, row: Row, policy: Policy) -> None:
        chat, tools = policy._engine.chat.with_options(self._template_options), self._tools_for(row)
        messages, places = self._read(row)
        messages = await policy._with_marks(messages)
        turns = demonstrate(chat, messages, tools, places)
        for turn in await asyncio.get_running_loop().run_in_executor(_TOKENIZER, list, turns):
            policy._record(Asked(messages[: turn.place], tools, turn.rendered, chat), turn.prompt, turn.reply)

    def _texts(self, row: Row, chat: Chat) -> list[str]:
        messages, places = self._read(row)
        chat = chat.with_options(self._template_options)
        return sequence_texts(chat, without_images(messages), tools_in(row), places)

    def _tools_for(self, row: Row) -> Tools:
        return tools_in(row)

    def _read(self, row: Row) -> tuple[list[Message], list[int]]:
        """Returns the messages, and the places of those to train on."""
        names = (self._prompt.column,) if self._prompt.column else CONVERSATIONS
        found = None if self._column else find(row, names)
        history = _messages(*found) if found and looks_like_messages(found[1]) else []
        if not any(each["role"] == "assistant" for each in history):
            completion = self._completion(row)
            # Preference data repeats the prompt in `chosen`.
            is_whole = completion[0]["role"] in ("system", "user")
            prompt, completion = ([], self._whole(completion)) if is_whole else (self._asked(row), completion)
        elif history[-1]["role"] == "user" and find(row, COMPLETIONS):
            prompt, completion = self._whole(history), self._completion(row)
        else:
            prompt, completion = [], self._whole(history)
        messages, first = [*prompt, *completion], len(prompt)
        places = [n for n, each in enumerate(messages) if n >= first and _is_trained(each)]
        require(places, "it has no message of the assistant to train on")
        require(places[0], "it starts with the assistant's turn, which has no prompt")
        if images := images_in(row):
            messages = place_images(messages, images)
        return messages, places

    def _whole(self, messages: list[Message]) -> list[Message]:
        require(self._prompt.template is None, "a prompt template does not apply to a whole conversation")
        if self._prompt.system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._prompt.system}, *messages]

    def _asked(self, row: Row) -> list[Message]:
        """Lets `Prompt` accept a prefill, since its advice for one does not fit supervised training."""
        prompt = structs.replace(self._prompt, continue_final_message=True)._before_images(row)
        messages = [*map(normalise, as_messages(prompt))]
        fault = "its prompt ends with the assistant's turn; move that to the completion"
        require(messages[-1]["role"] != "assistant", fault)
        return messages

    def _completion(self, row: Row) -> list[Message]:
        names = (self._column,) if self._column else COMPLETIONS
        advice = "name it with --completion-column, or give `messages` that have the assistant's turns"
        column, value = require_column(row, names, advice)
        if looks_like_messages(value) and (messages := _messages(column, value)):
            return messages
        valid = isinstance(value, str | int | float) and str(value).strip()
        require(valid, f"{column!r} must be text or a list of messages, not {value!r:.60}")
        return [{"role": "assistant", "content": str(value)}]


def _messages(column: str, value: Any) -> list[Message]:
    listed = as_list(parse_cell(value) if isinstance(value, str) else value)
    is_list = isinstance(listed, list | tuple)
    require(is_list, f"{column!r} cannot be read as a list of messages: {value!r:.60}")
    messages = []
    for number, each in enumerate(listed):
        name = f"message {number} of {column!r}"
        if not (message := as_message(_from_share_gpt(parse_cell(each) if isinstance(each, str) else each))):
            raise ConfigError(f"{name} is not a message of text or images: {each!r:.60}")
        messages.append(message := normalise(message))
        known = f"its role must be one of {', '.join(_ROLES)}"
        require(message["role"] in _ROLES, f"{name} is from {message['role']!r}; {known}")
        require(message.get("weight", 1) in (0, 1), f"{name} has a weight that is not 0 or 1")
    return messages


def _from_share_gpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or "from" not in message or "role" in message:
        return message
    role = _SHARE_GPT.get(message["from"], message["from"])
    return {"role": role, "content": message.get("value"), "weight": message.get("weight")}


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))
