"""The checks that run before Ray starts or a model loads."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from msgspec import structs

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Model
from asyncrl.actors.model_node import calls_go_to
from asyncrl.config.generator import Tokenizer, check_env
from asyncrl.config.graph import Graph, Task
from asyncrl.config.job import Job
from asyncrl.config.learner import rewards_needed
from asyncrl.data.memory import enough_memory
from asyncrl.data.rows import name_of, place_of
from asyncrl.data.sources import iterators_of
from asyncrl.engines import EngineSettings
from asyncrl.errors import ConfigError, NotStarted, require
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.models.hub import ModelShape, read_shape
from asyncrl.models.prompt_lengths import (
    TEMPLATE_ALLOWANCE,
    find_too_long,
    size_in_bytes,
    tools_of,
    try_conversations,
)
from asyncrl.models.replies import MISREAD
from asyncrl.models.torch_process import call_in_subprocess
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster.engine_choice import require_vllm
from asyncrl.pipelines.image_checks import count_image_tokens, refuse_unshown, with_images_decided
from asyncrl.pipelines.runtime.actor_set import LeftOut, planned_steps
from asyncrl.scheduling.ranking import criterion_of
from asyncrl.storage.run_folder import RunFolder
from asyncrl.types import Row
from asyncrl.utils.event_loop import run_to_end
from asyncrl.weights.transport import resolve_transport

TRIAL_ROWS = 4
MOST_UNSHOWN = 0.1  # the share of supervised rows that the chat template may fail on


def check_wiring(graph: Graph) -> None:
    graph.check()
    generator, buffer, learner = graph.the(Generator), graph.the(Buffer), graph.the(Learner)
    same = generator.model == learner.model
    require(same, f"the generator samples {generator.model}, but the learner trains {learner.model}")
    why = "the advantage compares samples, so group_size must be 2 or more"
    require(buffer.group_size >= rewards_needed(learner), f"a group of one cannot train: {why}")
    for task in graph.tasks():
        require(task.env is not None, f"{task.name} has no environment; give one to it or to the Generator")
        check_env(task.env)


def check_job(graph: Graph, job: Job) -> None:
    buffer, learner = graph.the(Buffer), graph.the(Learner)
    known = learner.schedule == "constant" or planned_steps(buffer, job, {})
    require(known, "the learning rate's schedule needs the run's length; give steps")
    groups, updates = buffer.groups_per_step, learner.updates_per_batch
    require(updates <= groups, f"a batch of {groups} groups cannot make {updates} updates")
    resolve_transport(graph.the(Broadcaster).transport, learner.lora)
    _check_ranking(graph, job)


def _check_ranking(graph: Graph, job: Job) -> None:
    evaluations, keep_best = graph.the(Buffer).evaluations, graph.the(Learner).keep_best
    if not (keep_best or job.early_stopping):
        fault = "--best-metric and --best-mode need --keep-best or --early-stopping"
        require(not (job.best_metric or job.best_mode), fault)
        return
    if not (criterion := criterion_of(job, evaluations)):
        raise ConfigError(f"{'--keep-best' if keep_best else '--early-stopping'} needs --eval-data")
    every = next(each.every for each in evaluations if each.name == criterion.evaluation)
    require(
        every or not job.early_stopping, f"--early-stopping needs --eval-every, for {criterion.evaluation}"
    )


def check_model(graph: Graph) -> ModelShape | None:
    """Returns the model's shape, or None if the engine and the trainer are fakes."""
    generator, learner = graph.the(Generator), graph.the(Learner)
    if generator.engine == "vllm":
        require_vllm()
    if callable(generator.engine) and learner.trainer and not graph.is_supervised:
        return None
    if learner.trainer:  # it may train what the built-in one cannot
        return read_shape(learner.model, learner.options, trains=False)
    return read_shape(learner.model, learner.options, learner.lora)


def decide_on_images(graph: Graph, shape: ModelShape | None) -> Graph:
    """The user's nodes stay as they are."""
    generator = with_images_decided(graph.the(Generator), list(graph.tasks()), shape)
    fault = "--train-vision needs images, and the rows have none; if episodes bring them, pass --images"
    require(generator.images or not graph.the(Learner).train_vision, fault)
    return graph.replacing({graph.the(Generator): generator})


def check_frozen_models(graph: Graph) -> dict[Model, ModelShape]:
    """Returns the shapes of those whose engines are not fakes."""
    real = (each for each in graph.all(Model) if isinstance(each.engine, str))
    return {each: read_shape(each.model, each.options, trains=False) for each in real}


def check_vllm(graph: Graph) -> None:
    """For a dry run on this machine. A real run makes the same check as each engine starts."""
    generator, learner, gpu = graph.the(Generator), graph.the(Learner), bool(shutil.which("nvidia-smi"))
    if generator.engine != "vllm" and not (generator.engine == "auto" and gpu and find_spec("vllm")):
        return
    spec = Generator(generator.model, options=generator.options, images=generator.images)
    settings = EngineSettings(spec=spec, dtype=learner.dtype, gpu=gpu, lora=learner.lora)

    def check() -> None:
        from asyncrl.engines.vllm import check_supported

        check_supported(settings)

    call_in_subprocess(check, f"vLLM cannot serve {generator.model}")


def check_tool_calls(graph: Graph, progress: Progress) -> None:
    """Warns if an environment lists tools, and the calls of the model's chat template cannot be read."""
    generator = graph.the(Generator)
    model, options, template_options = generator.model, generator.options, generator.template_options
    first_rows = ((task.env, task.rows[0]) for task in graph.tasks() if len(task.rows))
    if callable(generator.engine) or not any(tools_of(env, row) for env, row in first_rows):
        return

    def find_fault() -> str | None:
        return Chat(load_tokenizer(model, options), template_options).replies.fault

    if fault := call_in_subprocess(find_fault, f"the tokenizer of {model} cannot be loaded"):
        progress.warn_early(MISREAD.format(fault))


def keep_expert_adapters(graph: Graph, folder: RunFolder) -> None:
    """The first release adapted the experts of some families unasked. Such a run goes on doing so."""
    learner = graph.the(Learner)
    if learner.lora and folder.checkpoints.mention(".experts.lora_A."):
        structs.force_setattr(learner, "lora", structs.replace(learner.lora, experts=True))


def check_rows(graph: Graph, shape: ModelShape | None, progress: Progress) -> LeftOut:
    """Has each environment check its rows, and finds the prompts that leave too little room for a reply."""
    generator, buffer = graph.the(Generator), graph.the(Buffer)
    iterators, limit = iterators_of(buffer.sources), buffer.max_prompt_tokens
    require(not (iterators and limit), "max_prompt_tokens cannot be held for an iterator's rows")
    left_out: LeftOut = {}
    for task in graph.tasks():
        has_all = task.name not in iterators
        if numbers := check_task(
            task, generator, shape, limit, buffer.on_too_long, progress, measures=has_all
        ):
            left_out[task.name] = numbers
    return left_out


def without_row_tools(
    graph: Graph, shape: ModelShape | None, left_out: LeftOut, progress: Progress
) -> LeftOut:
    """Returns the rows that the first release left out: it did not show the model a row's tools."""
    generator, limit, found = graph.the(Generator), graph.the(Buffer).max_prompt_tokens, {}
    for task in (task for task in graph.tasks() if task.name in left_out):
        env = SimpleNamespace(prompt=task.env.prompt, tool_schemas=getattr(task.env, "tool_schemas", ()))
        found[task.name] = check_task(
            structs.replace(task, env=env), generator, shape, limit, "skip", progress
        )
    return {name: numbers for name, numbers in found.items() if numbers}


def try_envs(tasks: Iterable[Task], models: Iterable[Model] = ()) -> None:
    async def refuse(*_: Any) -> None:
        raise NotStarted

    async def attempt(try_out: Any, rows: list[Row]) -> None:
        with calls_go_to(callers), suppress(NotStarted):
            await try_out(rows)

    callers = {each._key: refuse for each in models}
    for task in tasks:
        if try_out := getattr(task.env, "try_out", None):
            spread = sorted({len(task.rows) * number // TRIAL_ROWS for number in range(TRIAL_ROWS)})
            run_to_end(attempt(try_out, [task.rows[number] for number in spread]))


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


def check_task(
    task: Task,
    generator: Generator,
    shape: ModelShape | None,
    limit: int | None,
    policy: str,
    progress: Progress,
    *,
    measures: bool = True,
) -> frozenset[int]:
    """Returns the rows to leave out because their prompts are too long."""
    with enough_memory(name_of(task.rows, task.name)):
        check_prompt = partial(refuse_unshown, generator=generator, shape=shape)
        longest = inspect_rows(task.name, task.rows, task.env, check_prompt)
        image_tokens = count_image_tokens(task, generator) if shape and generator.images else {}
    if not (shape and longest and measures):
        return frozenset()
    chosen, reply = generator.options.get("max_model_len"), task.sampling.max_new_tokens
    if context := chosen if isinstance(chosen, int) and chosen > 0 else shape.context:
        require(context > reply, f"max_new_tokens is {reply}, and the model's context only {context}")
        limit = min(context - reply, limit or context)
    if isinstance(generator, Tokenizer):
        numbers, what = _check_conversations(task, generator, limit, image_tokens, progress), "rows"
        advice = "the limit is the model's context, or --max-tokens"
    else:
        if limit is None or longest + TEMPLATE_ALLOWANCE + max(image_tokens.values(), default=0) <= limit:
            return frozenset()
        numbers, what = find_too_long(task, generator, limit, image_tokens), "prompts"
        advice = "the limit is the model's context less max_new_tokens, or max_prompt_tokens"
    if numbers:
        advice += "; smaller images take fewer, see --image-options" * any(map(image_tokens.get, numbers))
        shown, total = ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10), len(task.rows)
        found = (
            f"{len(numbers)} of {total} {what} in {task.name} have more than {limit} tokens (rows {shown})"
        )
        require(policy == "skip" and len(numbers) < total, f"{found}; {advice}")
        progress.warn(f"{found}, and are left out")
    return frozenset(numbers)


def _check_conversations(
    task: Task, tokenizer: Tokenizer, limit: int | None, image_tokens: dict[int, int], progress: Progress
) -> list[int]:
    """Refuses rows of which the chat template cannot show many. Returns those that are too long."""
    trial = try_conversations(task, tokenizer, limit, image_tokens)
    if trial.faults:
        number, fault = min(trial.faults.items())
        found = f"{len(trial.faults)} of the {trial.tried} rows of {task.name} that were tried"
        found += f" would fail. The first is {place_of(task.name, task.rows, number)}: {fault}"
        is_few = len(trial.faults) <= MOST_UNSHOWN * trial.tried
        require(is_few, f"{found}; change those rows, or the model's chat template")
        progress.warn(f"{found}. Such rows are not trained on")
    return trial.too_long
