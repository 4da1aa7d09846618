"""Finds prompts that are too long. A token is at least one byte, so most need not be tokenized."""

from asyncrl.config.generator import Generator
from asyncrl.config.graph import Task
from asyncrl.errors import ConfigError
from asyncrl.models.chat import Chat, Messages, as_messages, load_tokenizer
from asyncrl.models.tool_calls import normalise
from asyncrl.utils.process_pool import ProcessPool
from asyncrl.utils.worker_process import WorkerError

TEMPLATE_ALLOWANCE = 1024  # an upper bound on the tokens that a template adds to a conversation
MESSAGE_ALLOWANCE = 16  # and to each message
_SECONDS = 3600


def size_in_bytes(prompt: str | Messages) -> int:
    texts = (f"{each.get('content')}{each.get('tool_calls') or ''}" for each in as_messages(prompt))
    return sum(len(text.encode()) + MESSAGE_ALLOWANCE for text in texts)


async def find_too_long(task: Task, generator: Generator, limit: int) -> list[int]:
    """Returns the indices of rows over `limit`. Uses a subprocess, since a tokenizer imports torch."""
    rows, prompt, tools = task.rows, task.env.prompt, getattr(task.env, "tool_schemas", ())
    model, options, template_options = generator.model, generator.options, generator.template_options

    def find() -> list[int]:
        chat = Chat(load_tokenizer(model, options), template_options)

        def tokens(asked: str | Messages) -> int:
            return len(chat.start(chat.render([*map(normalise, as_messages(asked))], tools)))

        room = limit - tokens("?")  # what is left after the template's own tokens
        prompts = enumerate(map(prompt, rows))
        return [number for number, asked in prompts if size_in_bytes(asked) > room and tokens(asked) > limit]

    worker = ProcessPool(find, 1)
    try:
        return list(await worker.call(seconds=_SECONDS))
    except WorkerError as error:
        raise ConfigError(f"the prompts cannot be tokenised for {model}: {error.last_line}") from error
    finally:
        await worker.close()
