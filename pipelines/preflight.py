"""Everything that can be found wrong before Ray starts or a model loads."""

import itertools
from collections.abc import Sequence
from typing import Any

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.config.generator import check_env
from asyncrl.config.graph import Graph
from asyncrl.config.job import Job
from asyncrl.config.learner import rewards_needed
from asyncrl.data.rows import Rows
from asyncrl.data.sources import iterators_of
from asyncrl.errors import ConfigError, require
from asyncrl.models.hub import ModelShape, read_shape
from asyncrl.models.prompt_lengths import TEMPLATE_ALLOWANCE, find_too_long, size_in_bytes
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster.placement import require_vllm
from asyncrl.pipelines.runtime.actor_set import LeftOut, planned_steps
from asyncrl.types import Row, Sampling
from asyncrl.utils.event_loop import run_to_end
from asyncrl.weights.transport import resolve_transport

TRIAL_ROWS = 4


def check_wiring(graph: Graph) -> None:
    graph.check()
    generator, buffer, learner = graph.the(Generator), graph.the(Buffer), graph.the(Learner)
    require(
        generator.model == learner.model,
        f"the generator samples {generator.model}, but the learner trains {learner.model}",
    )
    require(
        buffer.group_size >= rewards_needed(learner),
        "a group of one cannot train: the advantage compares samples, so group_size must be 2 or more",
    )
    for task in graph.tasks():
        require(task.env is not None, f"{task.name} has no environment; give one to it or to the Generator")
        check_env(task.env)


def check_job(graph: Graph, job: Job) -> None:
    buffer, learner = graph.the(Buffer), graph.the(Learner)
    known = learner.schedule == "constant" or planned_steps(buffer, job, {})
    require(known, "the learning rate's schedule needs the run's length; give steps")
    require(
        learner.updates_per_batch <= buffer.groups_per_step,
        f"a batch of {buffer.groups_per_step} groups cannot make {learner.updates_per_batch} updates",
    )
    resolve_transport(graph.the(Broadcaster).transport, learner.lora)


def check_model(graph: Graph) -> ModelShape | None:
    """Gives its shape, unless it is scripted."""
    generator, learner = graph.the(Generator), graph.the(Learner)
    if generator.engine == "vllm":
        require_vllm()
    if callable(generator.engine) and learner.trainer:
        return None
    return read_shape(learner.model, learner.options)


def check_rows(graph: Graph, shape: ModelShape | None, progress: Progress) -> LeftOut:
    """Shows each row to its environment, and finds the prompts that leave too little room for a reply."""
    generator, buffer = graph.the(Generator), graph.the(Buffer)
    iterators = iterators_of(buffer.sources)
    require(
        not (iterators and buffer.max_prompt_tokens),
        "max_prompt_tokens cannot be held for an iterator's rows",
    )
    left_out: LeftOut = {}
    for task in graph.tasks():
        name, rows, env = task.name, task.rows, task.env
        longest = inspect_rows(name, rows, env)
        if shape and longest and name not in iterators:
            limit = prompt_limit(generator, shape, task.sampling, buffer.max_prompt_tokens)
            if numbers := too_long(name, rows, env, generator, limit, longest, buffer.on_too_long, progress):
                left_out[name] = numbers
    return left_out


def try_envs(graph: Graph) -> None:
    for task in graph.tasks():
        try_env(task.rows, task.env)


def try_env(rows: Sequence[Row], env: Any) -> None:
    if try_out := getattr(env, "try_out", None):
        spread = sorted({len(rows) * number // TRIAL_ROWS for number in range(TRIAL_ROWS)})
        run_to_end(try_out([rows[number] for number in spread]))


def inspect_rows(name: str, rows: Sequence[Row], env: Any) -> int:
    """Gives the size of the longest prompt in bytes, or 0 if the environment does not show its prompts."""
    check, prompt = (
        method if callable(method := getattr(env, n, None)) else None for n in ("check", "prompt")
    )
    longest = 0
    for number, row in enumerate(rows if check or prompt else ()):
        try:
            if prompt:
                longest = max(longest, size_in_bytes(prompt(row)))
            if check:
                check(row)
        except ValueError as error:
            where = (isinstance(rows, Rows) and rows.where(number)) or name
            raise ConfigError(f"{where}, row {number}: {error}") from None
    return longest


def prompt_limit(generator: Generator, shape: ModelShape, sampling: Sampling, most: int | None) -> int | None:
    chosen = generator.options.get("max_model_len")
    context = chosen if isinstance(chosen, int) and chosen > 0 else shape.context
    if context is None:
        return most
    room = context - sampling.max_new_tokens
    require(room > 0, f"max_new_tokens is {sampling.max_new_tokens}, and the model's context only {context}")
    return min(room, most or room)


def too_long(
    name: str,
    rows: Sequence[Row],
    env: Any,
    generator: Generator,
    limit: int | None,
    longest: int,
    policy: str,
    progress: Progress,
) -> frozenset[int]:
    tools = getattr(env, "tool_schemas", ())
    if limit is None or longest + len(str(tools)) + TEMPLATE_ALLOWANCE <= limit:
        return frozenset()
    numbers = run_to_end(
        find_too_long(
            rows, env.prompt, tools, limit, generator.model, generator.options, generator.template_options
        )
    )
    shown = ", ".join(map(str, itertools.islice(numbers, 10))) + ", ..." * (len(numbers) > 10)
    found = f"{len(numbers)} of {len(rows)} prompts in {name} have more than {limit} tokens (rows {shown})"
    advice = "the limit is the model's context less max_new_tokens, or max_prompt_tokens"
    require(not numbers or (policy == "skip" and len(numbers) < len(rows)), f"{found}; {advice}")
    if numbers:
        progress.warn(f"{found}, and are left out")
    return frozenset(numbers)
