"""`asyncrl probe`: samples the first groups of a run in this process, and says what to change."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from msgspec import structs

from asyncrl.actors import Buffer, Generator, Learner
from asyncrl.config.graph import Graph
from asyncrl.config.job import Job
from asyncrl.config.learner import rewards_needed
from asyncrl.engines import EngineSettings
from asyncrl.errors import ConfigError, require
from asyncrl.models.hub import ModelShape
from asyncrl.monitoring.probe import layout
from asyncrl.monitoring.probe.diagnosis import ENOUGH_GROUPS, Setup, diagnose
from asyncrl.monitoring.probe.samples import Sample, Statistics
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines import preflight, row_checks
from asyncrl.pipelines.cli.answer_trial import best_answer_reward
from asyncrl.pipelines.cli.local_engine import EPISODES_AT_ONCE, run_with_engine
from asyncrl.pipelines.cli.output import print_text
from asyncrl.pipelines.cli.train import build_pipeline
from asyncrl.pipelines.cluster.engine_choice import choose_engine, has_gpu
from asyncrl.pipelines.cluster.placement import context_of
from asyncrl.pipelines.flag_parser import Parser
from asyncrl.pipelines.flags import Flags, read_values
from asyncrl.pipelines.runtime.plan import LeftOut, resolve_rules
from asyncrl.pipelines.starting_model import resolve_model
from asyncrl.rollout.group import GroupRollout, RolloutContext
from asyncrl.scheduling.row_sampler import SourceRows
from asyncrl.scheduling.scheduler import Scheduler, SchedulerConfig
from asyncrl.scheduling.state import LeaseState
from asyncrl.scheduling.transcripts import TranscriptSampler
from asyncrl.storage.transcripts import Transcript
from asyncrl.types import Lease
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.schema import COUNT, Setting, check, declared
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.wire import GroupResult


class ProbeFlags(Flags, frozen=True, kw_only=True):  # type: ignore[call-arg]
    groups: Annotated[int, Setting("task", "how many groups the probe samples", COUNT)] = ENOUGH_GROUPS


def main(argv: Sequence[str]) -> None:
    about = (
        "Sample the first groups of a run with train's flags, and say what to change. It trains and writes "
        "nothing, and exits with 1 if it finds a problem. The last line printed is JSON."
    )
    parser = Parser("asyncrl probe", "[--groups N] [train's flags]", about)
    flags = ProbeFlags(**read_values(parser, argv, declared(ProbeFlags)))
    check("--groups", declared(ProbeFlags)["groups"], flags.groups)
    require(not flags.branch_from, "the probe cannot sample a checkpoint; give an export as --model instead")
    preflight.check_wiring(graph := build_pipeline(flags)._graph)
    graph, progress = resolve_model(graph), Progress(None, quiet=flags.quiet)
    graph, shape, left_out = _check(graph, Job(**flags.settings(Job)), progress)
    leases = _first_leases(graph, left_out, flags.groups, flags.seed)
    sampling = f"{len(leases)} groups of {flags.group_size} from {flags.model}"
    if flags.dry_run:
        progress.say(f"the settings pass the checks; without --dry-run, this samples {sampling}")
        return
    if flags.address:
        progress.warn("the probe samples on this machine, and does not use --address")

    progress.say(f"sampling {sampling}, at temperature {flags.temperature:g}")
    gpu = has_gpu()
    spec, lora = choose_engine(graph.the(Generator), gpu=gpu), graph.the(Learner).lora
    settings = EngineSettings(spec=spec, lora=lora, dtype=flags.dtype, gpu=gpu, fast_path=flags.fast_path)
    envs = {task.name: task.env for task in graph.tasks()}
    results = run_with_engine(settings, envs.values(), partial(_sample, leases, envs, progress))
    for warning in sorted(frozenset[str]().union(*(result.warnings for result in results))):
        progress.show(("warning", warning))

    groups = [_transcripts(result, graph.the(Buffer)) for result in results]
    stats = Statistics([[*map(Sample.of, group)] for group in groups], mask_truncated=flags.mask_truncated)
    setup = _setup(graph, shape, left_out, flags.eval_pass_reward)
    findings = diagnose(stats, structs.replace(setup, answer_rewards=_answer_rewards(stats, leases, envs)))
    if not flags.quiet:
        print_text(f"\n{layout.examples(groups)}\n{layout.table(stats)}")
    print_text(layout.advice(findings, stats) + "\n")
    print(json.dumps(line := layout.result_line(findings, stats)))
    if not line["ready"]:
        raise SystemExit(1)


def _check(graph: Graph, job: Job, progress: Progress) -> tuple[Graph, ModelShape | None, LeftOut]:
    """Refuses what a run would refuse before it starts Ray."""
    preflight.check_job(graph, job)
    shape = preflight.check_model(graph)
    graph = preflight.decide_on_images(graph, shape)
    left_out = row_checks.check_rows(graph, shape, progress)
    preflight.try_envs(graph.tasks())
    preflight.check_tool_calls(graph, progress)
    return graph, shape, left_out


def _first_leases(graph: Graph, left_out: LeftOut, count: int, seed: int) -> list[Lease]:
    """Asks a run's scheduler for one batch of `count` groups, so the rows and seeds are the run's own."""
    spec = structs.replace(graph.the(Buffer), groups_per_step=count, evaluations=())
    config = SchedulerConfig(
        spec=spec,
        job=Job(steps=1, seed=seed),
        sources=[
            SourceRows(s.name, s.rows, s.weight, left_out.get(s.name, frozenset())) for s in spec.sources
        ],
        rules=resolve_rules(spec, 1, takes_turns=True),
        left_out=left_out,
        rewards_needed=rewards_needed(graph.the(Learner)),
    )
    scheduler = Scheduler(config)
    scheduler.join(0)
    scheduler.announce(0, version=0, paused=0, now=0)
    grant, fault = scheduler.grant(0, now=0), scheduler.curriculum.failure
    if fault or not grant:
        raise ConfigError(fault or "these settings leave no row to sample")
    return grant.leases


async def _sample(
    leases: Sequence[Lease], envs: Mapping[str, Any], progress: Progress, context: RolloutContext
) -> list[GroupResult]:
    waiting, results, size = iter(leases), list[GroupResult](), leases[0].group_size

    async def work() -> None:
        for lease in waiting:
            result, _ = await GroupRollout(lease, envs[lease.source], context, transcribe=size).result()
            results.append(result)
            if len(results) % 8 == 0 and len(results) < len(leases):
                progress.say(f"{len(results)} of {len(leases)} groups")

    await gather_or_cancel(*(work() for _ in range(max(1, EPISODES_AT_ONCE // size))))
    return sorted(results, key=lambda result: result.lease.id)


def _transcripts(result: GroupResult, buffer: Buffer) -> list[Transcript]:
    sampler = TranscriptSampler(structs.replace(buffer, transcripts="all"))
    sampler.add(LeaseState(result.lease, 0, 0, result=result), "evaluated", step=0, attempt=1)
    return sampler.lines


def _answer_rewards(stats: Statistics, leases: Sequence[Lease], envs: Mapping[str, Any]) -> dict[str, float]:
    """Only for the sources whose samples all scored the same."""
    rewards = {}
    for name, each in stats.by_source().items():
        if each.only_reward is not None:
            rows = [lease.row for lease in leases if lease.source == name][: preflight.TRIAL_ROWS]
            if (reward := run_to_end(best_answer_reward(envs[name], rows))) is not None:
                rewards[name] = reward
    return rewards


def _setup(graph: Graph, shape: ModelShape | None, left_out: LeftOut, pass_reward: float) -> Setup:
    generator, buffer = graph.the(Generator), graph.the(Buffer)
    return Setup(
        rows={source.name: len(source.rows) for source in buffer.sources},
        too_long={source.name: len(left_out.get(source.name, ())) for source in buffer.sources},
        sampling=buffer.sampling,
        limits=generator.limits,
        context=context_of(generator, shape) if shape else None,
        max_prompt_tokens=buffer.max_prompt_tokens,
        max_error_rate=buffer.max_error_rate,
        pass_reward=pass_reward,
        filter_flat=buffer.filter_flat,
        has_curriculum=buffer.curriculum != "none",
    )
