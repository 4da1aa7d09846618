"""Finds prompts that are too long. A token is at least one byte, so most need not be tokenized."""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from asyncrl.config.generator import Generator
from asyncrl.config.graph import Task
from asyncrl.data.image_parts import without_images
from asyncrl.models.chat import Chat, Messages, as_messages, load_tokenizer
from asyncrl.models.tool_calls import Tools, normalise
from asyncrl.models.torch_process import call_in_subprocess
from asyncrl.types import Row

TEMPLATE_ALLOWANCE = 1024  # the most tokens that a template adds to a conversation, or to a list of tools
MESSAGE_ALLOWANCE = 16  # and to each message
_CUT_ALLOWANCE = 1024  # the most tokens that the start of a text has beyond those of the whole text
TRIED_CONVERSATIONS = 2000  # since all rows of a large data set would take minutes at each start


def tools_of(env: Any, row: Row) -> Tools:
    tools: Tools = env._tools_for(row) if hasattr(env, "_tools_for") else getattr(env, "tool_schemas", ())
    return tools


def size_in_bytes(prompt: str | Messages, tools: Tools) -> int:
    values = (value for message in without_images(as_messages(prompt)) for value in message.values() if value)
    size = sum(len(str(value).encode()) for value in values) + MESSAGE_ALLOWANCE * len(as_messages(prompt))
    return size + (len(json.dumps(tools, indent=4, default=str)) + TEMPLATE_ALLOWANCE if tools else 0)


def _count_tokens(chat: Chat, text: str, limit: int) -> int:
    """Stops counting well above `limit`, since a tokenizer needs hundreds of bytes for each token."""
    enough = limit + _CUT_ALLOWANCE
    size = 4 * enough
    while (count := len(chat.start(text[:size]))) <= enough and size < len(text):
        size *= 2
    chat.clear_caches()  # each prompt is seen once, and they would keep dozens of long ones
    return count


def find_too_long(
    task: Task, generator: Generator, limit: int, image_tokens: Mapping[int, int] = {}
) -> list[int]:
    """Returns the indices of rows over `limit`. Uses a subprocess, since a tokenizer imports torch."""
    rows, env = task.rows, task.env
    model, options, template_options = generator.model, generator.options, generator.template_options

    def find() -> list[int]:
        chat = Chat(load_tokenizer(model, options), template_options)

        def tokens(asked: str | Messages, tools: Tools) -> int:
            messages = [*map(normalise, without_images(as_messages(asked)))]
            return _count_tokens(chat, chat.render(messages, tools), limit)

        room = limit - tokens("?", ())  # what is left after the template's own tokens
        prompts = enumerate((env.prompt(row), tools_of(env, row)) for row in rows)
        measured = ((n, asked, image_tokens.get(n, 0)) for n, asked in prompts)
        return [
            n
            for n, asked, more in measured
            if size_in_bytes(*asked) + more > room and tokens(*asked) + more > limit
        ]

    return call_in_subprocess(find, f"the prompts cannot be tokenised for {model}")


class Trial(Struct):
    """What the chat template makes of the rows of supervised training."""

    tried: int = 0
    too_long: list[int] = []
    faults: dict[int, str] = {}  # by row


def try_conversations(
    task: Task, tokenizer: Generator, limit: int | None, image_tokens: Mapping[int, int] = {}
) -> Trial:
    """Renders an even sample of the rows, and counts the tokens of all that may be over `limit`."""
    rows, env, model, options = task.rows, task.env, tokenizer.model, tokenizer.options
    stride = -(-len(rows) // TRIED_CONVERSATIONS)

    def attempt() -> Trial:
        chat, trial = Chat(load_tokenizer(model, options)), Trial()
        for number, row in enumerate(rows):
            more = image_tokens.get(number, 0)
            most = size_in_bytes(env.prompt(row), tools_of(env, row)) + TEMPLATE_ALLOWANCE + more
            if number % stride and most <= (limit or most):
                continue
            trial.tried += 1
            try:
                texts = env._texts(row, chat)
            except Exception as error:  # a template may raise anything
                trial.faults[number] = str(error)
                continue
            if not limit or most <= limit:
                continue
            if any(_count_tokens(chat, text, limit) + more > limit for text in texts):
                trial.too_long.append(number)
        return trial

    return call_in_subprocess(attempt, f"the rows cannot be tokenised for {model}")
