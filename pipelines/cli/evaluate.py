"""`asyncrl eval`: one engine in this process scores a model or an adapter. It needs no Ray."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import structs

from asyncrl.actors import Generator
from asyncrl.config.evaluation import resolve_sampling
from asyncrl.config.graph import Task
from asyncrl.engines import EngineSettings
from asyncrl.errors import RunError, require
from asyncrl.models.folders import final_model
from asyncrl.models.hub import read_shape
from asyncrl.monitoring.progress import Progress, evaluation_line
from asyncrl.pipelines import preflight, row_checks
from asyncrl.pipelines.cli.local_engine import EPISODES_AT_ONCE, run_with_engine
from asyncrl.pipelines.cluster.engine_choice import choose_engine, has_gpu
from asyncrl.pipelines.flag_parser import Parser
from asyncrl.pipelines.flags import read_flags
from asyncrl.pipelines.image_checks import with_images_decided
from asyncrl.pipelines.starting_model import with_base_options
from asyncrl.rollout.group import GroupRollout, RolloutContext
from asyncrl.scheduling.evaluation import EvalRun
from asyncrl.types import Sampling
from asyncrl.utils.tasks import gather_or_cancel

FLAGS = """model reward reward_timeout data_config encoding prompt_column answer_column system_prompt
prompt_template max_prompt_tokens max_new_tokens temperature seed eval_data eval_split eval_samples engine
dtype tensor_parallel top_p top_k stop eval_pass_reward episode_timeout engine_options
template_options continue_final_message reward_on_timeout images image_options fetch_images""".split()


def main(argv: Sequence[str]) -> None:
    about = "Score a model, an adapter's folder or a run's folder. The last line printed is JSON."
    flags = read_flags(Parser("asyncrl eval", "--model MODEL --eval-data DATA [flags]", about), argv, FLAGS)
    require(flags.eval_data, "name what to score with --eval-data")
    model, gpu = final_model(flags.model), has_gpu()
    generator = with_base_options(Generator(model, flags.env(), **flags.settings(Generator)))
    generator = choose_engine(generator, gpu=gpu)
    sampling, shape = Sampling(**flags.settings(Sampling)), read_shape(model, generator.options, trains=False)
    progress, runs = Progress(None, quiet=False), []
    evaluations = flags.evaluations()
    tasks = [Task(e.name, e.rows, e.env or generator.env, resolve_sampling(e, sampling)) for e in evaluations]
    generator = with_images_decided(generator, tasks, shape)
    for each, task in zip(evaluations, tasks, strict=True):
        left_out = row_checks.check_task(task, generator, shape, flags.max_prompt_tokens, "skip", progress)
        preflight.try_envs([task])
        runs.append(EvalRun(structs.replace(each, sampling=task.sampling), 0, flags.retries, left_out))

    settings = EngineSettings(spec=generator, dtype=flags.dtype, gpu=gpu, trains=False)
    envs = [each.evaluation.env or generator.env for each in runs]
    lines = run_with_engine(settings, envs, partial(_score, generator, runs, flags.seed, progress))
    print(json.dumps(lines))
    if failed := [line["name"] for line in lines if not line["rows"]]:
        raise RunError(f"every row of {', '.join(failed)} failed")


async def _score(
    spec: Generator, runs: list[EvalRun], seed: int, progress: Progress, context: RolloutContext
) -> list[Any]:
    reasons: list[str] = []

    async def work(eval_run: EvalRun) -> None:
        while (row := eval_run.next_row()) is not None:
            lease = eval_run.lease(row, row, seed)
            result, group = await GroupRollout(lease, eval_run.evaluation.env or spec.env, context).result()
            eval_run.add(row, result.holding(group).summaries())
            if result.reason and not reasons:
                reasons.append(result.reason)
                progress.warn(f"row {row} met an error (later ones are only counted): {result.reason}")

    async def evaluate(eval_run: EvalRun) -> dict[str, Any]:
        workers = max(1, EPISODES_AT_ONCE // eval_run.evaluation.group_size)
        await gather_or_cancel(*(work(eval_run) for _ in range(workers)))
        line = {name: value for name, value in eval_run.result().items() if name != "version"}
        progress.say(evaluation_line(line))
        return line

    return [await evaluate(each) for each in runs]
