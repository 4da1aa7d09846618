"""The checks of a graph and its models that run before Ray starts. `row_checks` has those of the rows."""

from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from msgspec import structs

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Model
from asyncrl.actors.model_node import calls_go_to
from asyncrl.config.generator import check_env
from asyncrl.config.graph import Graph, Task
from asyncrl.config.job import Job
from asyncrl.config.learner import rewards_needed
from asyncrl.engines import EngineSettings
from asyncrl.errors import ConfigError, NotStarted, require
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.models.hub import ModelShape, read_shape
from asyncrl.models.prompt_lengths import tools_of
from asyncrl.models.replies import MISREAD
from asyncrl.models.torch_process import call_in_subprocess
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster.engine_choice import has_gpu, require_vllm
from asyncrl.pipelines.image_checks import with_images_decided
from asyncrl.pipelines.runtime.plan import planned_steps
from asyncrl.scheduling.ranking import criterion_of
from asyncrl.storage.run_folder import RunFolder
from asyncrl.types import Row
from asyncrl.utils.event_loop import run_to_end
from asyncrl.weights.transport import resolve_transport

TRIAL_ROWS = 4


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
    fault = f"--early-stopping needs --eval-every, for {criterion.evaluation}"
    require(every or not job.early_stopping, fault)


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
    """Returns a copy in which the Generator says whether it shows images."""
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
    generator, learner, gpu = graph.the(Generator), graph.the(Learner), has_gpu()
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
    """A run from the first release may adapt experts without --lora-experts, and must go on doing so."""
    learner = graph.the(Learner)
    if learner.lora and folder.checkpoints.mention(".experts.lora_A."):
        structs.force_setattr(learner, "lora", structs.replace(learner.lora, experts=True))


def try_envs(tasks: Iterable[Task], models: Iterable[Model] = ()) -> None:
    """Has each environment's `try_out` run on a few rows, until it calls a Model, which has not started."""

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
