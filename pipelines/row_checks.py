"""Reads every row before a run starts, and finds those that are too long for the model."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from msgspec import Struct, structs

from asyncrl.actors import Buffer, Generator
from asyncrl.config.generator import Tokenizer
from asyncrl.config.graph import Graph, Task
from asyncrl.data.memory import enough_memory
from asyncrl.data.rows import name_of, place_of
from asyncrl.data.sources import iterators_of
from asyncrl.errors import ConfigError, require
from asyncrl.models.hub import ModelShape
from asyncrl.models.prompt_lengths import (
    TEMPLATE_ALLOWANCE,
    find_too_long,
    size_in_bytes,
    tools_of,
    try_conversations,
)
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster.placement import context_of
from asyncrl.pipelines.image_checks import count_image_tokens, refuse_unexpected_images
from asyncrl.pipelines.runtime.plan import LeftOut
from asyncrl.types import Row

MOST_FAILING = 0.1  # the share of supervised rows that the chat template may fail on


class _Sizes(Struct, frozen=True):
    longest: int  # of the prompts, in bytes; 0 if the environment does not show them
    image_tokens: dict[int, int]  # by row


def check_rows(graph: Graph, shape: ModelShape | None, progress: Progress) -> LeftOut:
    """Has each environment check its rows, and finds the prompts that leave too little room for a reply."""
    generator, buffer = graph.the(Generator), graph.the(Buffer)
    iterators, limit = iterators_of(buffer.sources), buffer.max_prompt_tokens
    require(not (iterators and limit), "max_prompt_tokens cannot be held for an iterator's rows")
    left_out: LeftOut = {}
    for task in graph.tasks():
        if task.name in iterators:  # most of its rows are still to come, so none is left out
            _measure(task, generator, shape)
        elif numbers := check_task(task, generator, shape, limit, buffer.on_too_long, progress):
            left_out[task.name] = numbers
    return left_out


def without_row_tools(
    graph: Graph, shape: ModelShape | None, left_out: LeftOut, progress: Progress
) -> LeftOut:
    """Returns the rows that the first release left out: it did not show the model a row's tools."""
    generator, limit, found = graph.the(Generator), graph.the(Buffer).max_prompt_tokens, {}
    for task in (task for task in graph.tasks() if task.name in left_out):
        env = SimpleNamespace(prompt=task.env.prompt, tool_schemas=getattr(task.env, "tool_schemas", ()))
        without_tools = structs.replace(task, env=env)
        found[task.name] = check_task(without_tools, generator, shape, limit, "skip", progress)
    return {name: numbers for name, numbers in found.items() if numbers}


def check_task(
    task: Task,
    generator: Generator,
    shape: ModelShape | None,
    limit: int | None,
    on_too_long: str,
    progress: Progress,
) -> frozenset[int]:
    """Returns the rows to leave out because their prompts are too long."""
    sizes = _measure(task, generator, shape)
    if not (shape and sizes.longest):
        return frozenset()
    if context := context_of(generator, shape):
        reply = task.sampling.max_new_tokens
        require(context > reply, f"max_new_tokens is {reply}, and the model's context only {context}")
        limit = min(context - reply, limit or context)
    if isinstance(generator, Tokenizer):
        numbers, what = _long_conversations(task, generator, limit, sizes, progress), "rows"
        advice = "the limit is the model's context, or --max-tokens"
    else:
        numbers, what = _long_prompts(task, generator, limit, sizes), "prompts"
        advice = "the limit is the model's context less max_new_tokens, or max_prompt_tokens"
    if numbers:
        if any(map(sizes.image_tokens.get, numbers)):
            advice += "; smaller images take fewer, see --image-options"
        shown, total = ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10), len(task.rows)
        found = f"{len(numbers)} of {total} {what} in {task.name}"
        found += f" have more than {limit} tokens (rows {shown})"
        require(on_too_long == "skip" and len(numbers) < total, f"{found}; {advice}")
        progress.warn(f"{found}, and are left out")
    return frozenset(numbers)


def inspect_rows(
    name: str, rows: Sequence[Row], env: Any, check_prompt: Callable[[Any], None] = lambda _: None
) -> int:
    """Returns the size of the longest prompt in bytes, or 0 if the environment does not show its prompts."""
    check, prompt = (m if callable(m := getattr(env, name, None)) else None for name in ("check", "prompt"))
    longest = 0
    for number, row in enumerate(rows if check or prompt else ()):
        try:
            if prompt:
                check_prompt(asked := prompt(row))
                longest = max(longest, size_in_bytes(asked, tools_of(env, row)))
            if check:
                check(row)
        except ValueError as error:
            raise ConfigError(f"{place_of(name, rows, number)}: {error}") from None
    return longest


def _measure(task: Task, generator: Generator, shape: ModelShape | None) -> _Sizes:
    """Raises ConfigError for a row that the environment refuses, or whose images cannot be shown."""
    with enough_memory(name_of(task.rows, task.name)):
        check_prompt = partial(refuse_unexpected_images, generator=generator, shape=shape)
        longest = inspect_rows(task.name, task.rows, task.env, check_prompt)
        return _Sizes(longest, count_image_tokens(task, generator) if shape and generator.images else {})


def _long_prompts(task: Task, generator: Generator, limit: int | None, sizes: _Sizes) -> list[int]:
    most = sizes.longest + TEMPLATE_ALLOWANCE + max(sizes.image_tokens.values(), default=0)
    return [] if limit is None or most <= limit else find_too_long(task, generator, limit, sizes.image_tokens)


def _long_conversations(
    task: Task, tokenizer: Tokenizer, limit: int | None, sizes: _Sizes, progress: Progress
) -> list[int]:
    """Also raises ConfigError if the chat template fails on many rows."""
    trial = try_conversations(task, tokenizer, limit, sizes.image_tokens)
    if trial.faults:
        number, fault = min(trial.faults.items())
        found = f"{len(trial.faults)} of the {trial.tried} rows of {task.name} that were tried"
        found += f" would fail. The first is {place_of(task.name, task.rows, number)}: {fault}"
        is_few = len(trial.faults) <= MOST_FAILING * trial.tried
        require(is_few, f"{found}; change those rows, or the model's chat template")
        progress.warn(f"{found}. Such rows are not trained on")
    return trial.too_long
