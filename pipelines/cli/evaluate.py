"""`asyncrl eval`: one engine in this process scores a model or an adapter. It needs no Ray."""

import asyncio
import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from asyncrl.actors import Generator
from asyncrl.config.evaluation import Evaluation, resolve_sampling
from asyncrl.engines import EngineSettings, build_engine
from asyncrl.errors import ConfigError, require
from asyncrl.models.hub import read_shape
from asyncrl.monitoring.progress import Progress, evaluation_line
from asyncrl.pipelines import preflight
from asyncrl.pipelines.cluster.loopback import LOOPBACK_ONLY
from asyncrl.pipelines.cluster.placement import choose_engine
from asyncrl.pipelines.flag_parser import Parser
from asyncrl.pipelines.flags import Flags, read_flags
from asyncrl.rollout.group import GroupRollout, RolloutContext
from asyncrl.rollout.openai_endpoint import Endpoints
from asyncrl.scheduling.evaluation import EvalRun
from asyncrl.types import Sampling
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.tasks import gather_or_cancel

FLAGS = """model reward reward_timeout data_config encoding prompt_column answer_column system_prompt
prompt_template max_prompt_tokens max_new_tokens temperature seed eval_data eval_split eval_samples engine
dtype tensor_parallel top_p top_k stop eval_pass_reward episode_timeout engine_options
template_options""".split()

EPISODES_AT_ONCE = 512


def main(argv: Sequence[str]) -> None:
    about = "Score a model, an adapter's folder or a run's folder. The last line printed is JSON."
    flags = read_flags(Parser("asyncrl eval", "--model MODEL --eval-data DATA [flags]", about), argv, FLAGS)
    require(flags.eval_data, "name what to score with --eval-data")
    base, adapter = _resolve(flags.model)
    import torch  # slow to import

    gpu = torch.cuda.device_count() > 0
    generator = Generator(base, flags.env(), **flags.settings(Generator))
    generator = structs.replace(generator, engine=choose_engine(generator, gpu=gpu))
    sampling = Sampling(**flags.settings(Sampling))
    progress, evaluations, left_out = Progress(None, quiet=False), flags.evaluations(), {}
    limit = preflight.prompt_limit(generator, read_shape(base, {}), sampling, flags.max_prompt_tokens)
    for each in evaluations:
        longest = preflight.inspect_rows(each.name, each.rows, generator.env)
        left_out[each.name] = preflight.too_long(
            each.name, each.rows, generator.env, generator, limit, longest, "skip", progress
        )
        preflight.try_env(each.rows, generator.env)

    for name, value in LOOPBACK_ONLY.items():
        os.environ.setdefault(name, value)
    settings = EngineSettings(spec=generator, adapter=adapter, dtype=flags.dtype, gpu=gpu)
    evaluations = [structs.replace(each, sampling=resolve_sampling(each, sampling)) for each in evaluations]
    print(json.dumps(run_to_end(_score(settings, evaluations, left_out, flags, progress))))


def _resolve(model: str) -> tuple[str, str | None]:
    """The base model, and the adapter if that is what `model` is. A run's folder stands for its model."""
    folder = Path(model, "model") if Path(model, "run.json").is_file() else Path(model)
    if not (config := folder / "adapter_config.json").is_file():
        return str(folder) if folder.is_dir() else model, None
    try:
        return str(json.loads(config.read_bytes())["base_model_name_or_path"]), str(folder.resolve())
    except (ValueError, LookupError, TypeError):
        raise ConfigError(f"{config} does not name the adapter's base model") from None


async def _score(
    settings: EngineSettings, evaluations: list[Evaluation], left_out: Any, flags: Flags, progress: Progress
) -> list[dict[str, Any]]:
    spec = settings.spec
    engine = await asyncio.to_thread(build_engine, settings)
    context = RolloutContext(engine, Endpoints(), spec.limits, spec.timeout)
    reasons: list[str] = []

    async def work(eval_run: EvalRun) -> None:
        while (row := eval_run.next_row()) is not None:
            result, group = await GroupRollout(
                eval_run.lease(row, row, flags.seed), spec.env, context
            ).result()
            eval_run.add(row, result.holding(group).summaries())
            if result.reason and not reasons:
                reasons.append(result.reason)
                progress.warn(f"row {row} met an error (later ones are only counted): {result.reason}")

    async def evaluate(evaluation: Evaluation, skipped: Collection[int]) -> dict[str, Any]:
        eval_run = EvalRun(evaluation, 0, flags.retries, skipped)
        workers = max(1, EPISODES_AT_ONCE // evaluation.group_size)
        await gather_or_cancel(*(work(eval_run) for _ in range(workers)))
        line = {name: value for name, value in eval_run.result().items() if name != "version"}
        progress.say(evaluation_line(line))
        return line

    try:
        async with asyncio.TaskGroup() as tasks:
            decoding = tasks.create_task(engine.run())
            results = [await evaluate(each, left_out[each.name]) for each in evaluations]
            decoding.cancel()
        return results
    finally:
        await spec.env.aclose()
        await asyncio.to_thread(engine.close)
