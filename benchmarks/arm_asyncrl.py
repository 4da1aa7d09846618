"""asyncrl's arms: the whole pipeline, and its engines and its learner each alone."""

import asyncio
import json
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from msgspec import structs
from workload import BLOCK, Workload, curve, reward, speed

from asyncrl import Group, Lease, Limits, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.actors.generator import GeneratorActor
from asyncrl.config.job import Job
from asyncrl.models.hub import read_shape
from asyncrl.pipelines import Pipeline
from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.pipelines.cluster.host import ActorSpec
from asyncrl.pipelines.cluster.placement import place
from asyncrl.pipelines.runtime.actor_pool import ActorPool
from asyncrl.pipelines.runtime.actor_set import ActorSet, Plan
from asyncrl.rollout.group import GroupRollout, RolloutContext
from asyncrl.storage.run_folder import RunFolder
from asyncrl.wire import Batch, GroupResult


def _pipeline(work: Workload, rows: list[dict[str, Any]], **pacing: int) -> Pipeline:
    """Whatever is not the workload is left at its default."""
    graph = Pipeline()
    generator = graph.add(Generator(work.model, SingleTurn(reward)))
    buffer = graph.add(
        Buffer(rows, work.groups_per_step, work.group_size, work.sampling, shuffle=False, **pacing)
    )
    learner = graph.add(Learner(work.model, lr=work.lr, checkpoint_every=0))
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
    return graph


def whole(work: Workload, real_steps: int, varying_steps: int, *, synchronous: bool) -> dict[str, Any]:
    """One run: the real reward, and then the varying one.

    Steps in which the pipeline fills, changes reward or drains are not measured.
    """
    edge = 1 if synchronous else BLOCK
    real, varying = edge + real_steps, varying_steps + (0 if synchronous else 2 * edge)
    graph = _pipeline(work, work.rows(real, varying), **({"max_staleness": 0} if synchronous else {}))
    with tempfile.TemporaryDirectory() as out:
        began = time.time()
        result = graph.run(out=out)
        # This log is made when the actors are ready, and left empty.
        ready = (result.out / "evals.jsonl").stat().st_mtime
        placement = json.loads((result.out / "run.json").read_text())["settings"]["placement"]
    steps = result.metrics
    return {
        "real": speed(steps[edge:real], edge),
        "varying": speed(steps[real:] if synchronous else steps[real + edge : -edge], edge),
        "startup_seconds": ready - began,
        "lag_max": max(step["lag_max"] for step in steps),
        "settings": placement,
        "curve": curve(steps[:real]),
    }


class _Saturated(GeneratorActor):
    async def saturate(self, leases: list[Lease], width: int, seconds: float) -> tuple[float, list[Group]]:
        """Keep `width` groups in flight. Gives tokens a second once warm, and the groups that finished."""
        rollouts: list[GroupRollout] = []
        groups: list[Group] = []
        first = asyncio.Event()
        env, context = SingleTurn(), RolloutContext(self._engine, self._endpoints, Limits(), 600)

        async def lane(waiting: Iterator[Lease]) -> None:
            for lease in waiting:
                rollouts.append(rollout := GroupRollout(lease, env, context))
                groups.append((await rollout.result())[1])
                first.set()

        def count() -> tuple[float, int]:
            return time.monotonic(), sum(rollout.tokens_sampled for rollout in rollouts)

        waiting = iter(leases)
        tasks = [
            asyncio.create_task(loop) for loop in (self._engine.run(), *(lane(waiting) for _ in range(width)))
        ]
        await first.wait()
        await asyncio.sleep(seconds / 3)
        began, before = count()
        await asyncio.sleep(seconds)
        ended, after = count()
        for task in tasks:
            task.cancel()
        return (after - before) / (ended - began), groups


class _Host(ray_cluster.RayHost):
    def spawn(self, spec: ActorSpec) -> Any:
        return super().spawn(structs.replace(spec, kind=_Saturated) if spec.kind is GeneratorActor else spec)


def ceiling(work: Workload, seconds: float) -> dict[str, Any]:
    """The same actors and placement, with no staleness bound, and never both sides at work."""
    rows = work.rows(200)
    graph = _pipeline(work, rows)._graph
    with ray_cluster.connect(), tempfile.TemporaryDirectory() as out, RunFolder(out).locked():
        shape = read_shape(work.model, {})
        placement = place(graph.the(Generator), graph.the(Learner), 0, shape, ray_cluster.survey())

        plan = Plan(graph, Job(None, 1, 0, max_restarts=0), placement, RunFolder(out))
        return asyncio.run(_each_alone(plan, work, rows, seconds))


async def _each_alone(
    plan: Plan, work: Workload, rows: list[dict[str, Any]], seconds: float
) -> dict[str, Any]:
    actor_set = ActorSet(plan, ActorPool(_Host(), plan.job, print))
    generators = list(map(actor_set.spawn_generator, actor_set.generator_names))
    await asyncio.gather(*(actor.start(actor_set.peers(name)) for name, actor in actor_set.actors.items()))
    common: Any = {"source": "", "epoch": 0, "group_size": work.group_size, "sampling": work.sampling}
    leases = [Lease(id=n, index=n, row=row, seed=n, **common) for n, row in enumerate(rows)]
    count = len(generators)
    width = -(-BLOCK * work.groups_per_step // count)
    results = await asyncio.gather(
        *(generator.saturate(leases[n::count], width, seconds) for n, generator in enumerate(generators))
    )
    engines = sum(rate for rate, _ in results)
    groups = sorted((group for _, some in results for group in some), key=lambda group: group.lease.id)

    figures: dict[str, Any] = {"engines": engines}
    step, size = 0, work.groups_per_step
    for name in ("real", "varying"):
        steps = []
        for number in range(1 + BLOCK):  # the first warms up
            batch = [
                _scored(groups[(number * size + n) % len(groups)], name == "varying") for n in range(size)
            ]
            began = time.monotonic()
            await actor_set.leader.step(Batch(step := step + 1, step, batch))
            steps.append(
                {"seconds": time.monotonic() - began, "completion_tokens": sum(p.sampled for p in batch)}
            )
            await actor_set.leader.free([step])
        learner = speed(steps[1:])["tokens_per_second"]
        figures[name] = {"tokens_per_second": min(engines, learner), "learner": learner}
    await asyncio.gather(*(generator.close() for generator in generators))
    return figures


def _scored(group: Group, varies: bool) -> GroupResult:
    row = {**group.row, "varies": varies}
    group = group.scored([reward(trajectory.text, row) for trajectory in group.trajectories])
    sampled = sum(count for trajectory in group.trajectories for _, count in trajectory.versions)
    return structs.replace(GroupResult(group.lease, "finished").holding(group), sampled=sampled)
