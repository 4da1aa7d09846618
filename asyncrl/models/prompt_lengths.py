"""Finds prompts that are too long. A token is at least one byte, so most need not be tokenized."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.models.chat import Chat, Messages, Tools, load_tokenizer
from asyncrl.models.tool_calls import normalise
from asyncrl.types import Row
from asyncrl.utils.process_pool import ProcessPool
from asyncrl.utils.worker_process import WorkerError

TEMPLATE_ALLOWANCE = 1024  # an upper bound on the tokens that a template adds to a conversation
MESSAGE_ALLOWANCE = 16  # and to each message
_SECONDS = 3600


def size_in_bytes(prompt: str | Messages) -> int:
    if isinstance(prompt, str):
        return len(prompt.encode()) + MESSAGE_ALLOWANCE
    return sum(
        len(f"{each.get('content')}{each.get('tool_calls') or ''}".encode()) + MESSAGE_ALLOWANCE
        for each in prompt
    )


async def find_too_long(
    rows: Sequence[Row],
    prompt: Callable[[Row], str | Messages],
    tools: Tools,
    limit: int,
    model: str,
    options: Mapping[str, Any],
    template_options: Mapping[str, Any],
) -> list[int]:
    """Returns the indices of rows over `limit`. Uses a subprocess, since a tokenizer imports torch."""

    def find() -> list[int]:
        return _find(rows, prompt, tools, limit, Chat(load_tokenizer(model, options), template_options))

    worker = ProcessPool(find, 1)
    try:
        numbers: list[int] = await worker.call(seconds=_SECONDS)
    except WorkerError as error:
        raise ConfigError(f"the prompts cannot be tokenised for {model}: {error.last_line}") from error
    finally:
        await worker.close()
    return numbers


def _find(
    rows: Sequence[Row], prompt: Callable[[Row], str | Messages], tools: Tools, limit: int, chat: Chat
) -> list[int]:
    def tokens(asked: str | Messages) -> int:
        messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        return len(chat.start(chat.render([*map(normalise, messages)], tools)))

    room = limit - tokens("?")  # what is left after the template's own tokens
    prompts = enumerate(map(prompt, rows))
    return [number for number, asked in prompts if size_in_bytes(asked) > room and tokens(asked) > limit]
