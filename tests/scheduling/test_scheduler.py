"""The staleness contract, on whole pipelines with a scripted engine."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from asyncrl import Advantage, Evaluation, Loss, RunError, SingleTurn
from asyncrl.actors import Filter, Map
from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from asyncrl.training.metrics import Totals
from asyncrl.wire import Batch, GroupResult
from tests.helpers.batches import make_group
from tests.helpers.runs import Run, engine, pipeline, read, rows, varied


async def test_filtered_groups_give_their_places_back(tmp_path):
    async def reward(completion, row):
        return await varied(completion, row) if row["n"] % 4 == 3 else 1.0

    has_signal = Filter(lambda group: len(set(group.rewards)) > 1)
    run = await Run(pipeline(40, has_signal, env=SingleTurn(reward), max_staleness=0), tmp_path)
    assert [line["groups"] for line in run.metrics] == [2] * 5
    assert run.outcomes == {"trained": 10, "filtered": 30}


async def test_rows_that_raise_or_hang_cost_only_themselves(tmp_path):
    calls, cleaned = Counter(), Counter()

    async def rollout(row, policy):
        calls[row["n"]] += 1
        call = calls[row["n"]]
        reply = await policy.chat(row["prompt"])
        if row["n"] == 3 or (row["n"] == 7 and call == 1) or (row["n"] == 8 and call % 4):
            raise KeyError("bad row")
        if row["n"] == 5:
            try:
                await asyncio.Future()
            finally:
                cleaned[5] += 1
        if row["n"] == 9:
            raise SystemExit(1)
        return await varied(reply.text, row)

    run = await Run(pipeline(12, env=rollout, max_staleness=0, generator={"timeout": 0.5}), tmp_path)
    lines = {line["row"]: line for line in run.groups}
    assert run.rows("failed") == [3, 5, 8, 9]
    assert len(run.rows("trained")) == 8
    assert calls[3] == calls[5] == cleaned[5] == 3 * 4
    assert "KeyError: 'bad row'" in lines[3]["reason"]
    assert "timed out after 0.5 s" in lines[5]["reason"]
    assert "1 of 4 episodes have a valid reward" in lines[8]["reason"]
    assert len(lines[7]["trajectories"]) == 3
    first_error, dropped = run.warnings
    assert "later ones are only counted" in first_error
    assert dropped.startswith("16 of the last")


@pytest.mark.parametrize(("steps", "said"), [(5, "100 groups in a row"), (None, "data ran out")])
async def test_a_run_that_trains_nothing_ends_with_the_reason(tmp_path, steps, said):
    async def rollout(row, policy):
        raise OSError("the sandbox is down")

    with pytest.raises(RunError, match=rf"(?s)buffer ended the run: .*{said}.*the sandbox is down"):
        await Run(pipeline(5, env=rollout), tmp_path, steps=steps)


@pytest.mark.parametrize("bound", [0, 2])
@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("size", [1, 3, 4, 5, 7])
async def test_every_row_trains_once_an_epoch(tmp_path, size, epochs, bound):
    last_is_slow = engine(seconds=lambda prompt: 0.02 * (prompt == f"row {size - 1}"))
    graph = pipeline(size, groups_per_step=4, max_staleness=bound, shuffle=True, generator=last_is_slow)
    run = await Run(graph, tmp_path, epochs=epochs)
    assert run.outcomes == {"trained": size * epochs}
    assert len(run.metrics) == -(-size * epochs // 4)


@pytest.mark.parametrize(("limits", "steps"), [((2, 5), 2), ((50, 2), 4), ((9, None), 9)])
async def test_a_run_ends_at_the_first_limit_and_samples_nothing_spare(tmp_path, limits, steps):
    run = await Run(pipeline(4, max_staleness=3), tmp_path, steps=limits[0], epochs=limits[1])
    assert run.outcomes == {"trained": 2 * steps}


ONE_IN_FIVE_IS_SLOW = engine(seconds=lambda prompt: 0.3 if int(prompt[4:]) % 5 == 0 else 0.001, chunks=8)


async def test_waiting_trains_every_slow_row(tmp_path):
    run = await Run(pipeline(50, generator=ONE_IN_FIVE_IS_SLOW, step_seconds=0.01), tmp_path)
    assert run.outcomes == {"trained": 50}
    assert run.metrics[-1]["drop_shortening"] == 0


async def test_dropping_cancels_slow_rows_and_reports_the_bias(tmp_path):
    cancelled = set()

    async def rollout(row, policy):
        reply = await policy.chat(row["prompt"])
        if row["n"] % 5 == 0 and row["n"] < 40:
            await policy.chat(row["prompt"], max_new_tokens=100)
            try:
                await asyncio.Future()
            finally:
                cancelled.add(row["n"])
        return await varied(reply.text, row)

    graph = pipeline(
        50, env=rollout, on_stale="drop", step_seconds=0.01, generator=engine(seconds=lambda _: 0.001)
    )
    run = await Run(graph, tmp_path)
    assert run.rows("stale") == sorted(cancelled) == list(range(0, 40, 5))
    assert run.outcomes == {"trained": 42, "stale": 8}
    assert run.metrics[-1]["drop_shortening"] == pytest.approx(1 - 8 / (8 + 100 * 8 / 50), abs=0.05)


async def test_a_stalled_learner_stops_generation(tmp_path):
    started = set()

    async def reward(completion, row):
        started.add(row["n"])
        return await varied(completion, row)

    class Stalled(ScriptedTrainer):
        def optim_step(self, lr, max_grad_norm):
            seen.append(len(started))
            return 0.0

    seen = []
    graph = pipeline(100, env=SingleTurn(reward), learner={"trainer": partial(Stalled, seconds=0.2)})
    await Run(graph, tmp_path, steps=4)
    assert all(count <= 2 * (step + 1) for step, count in enumerate(seen, 1))
    assert len(seen) == 4


async def test_sampling_overlaps_training_and_spans_versions(tmp_path):
    slow = engine(seconds=lambda prompt: 0.03 * (1 + int(prompt[4:]) % 4), chunks=8)
    run = await Run(pipeline(60, max_staleness=4, generator=slow, step_seconds=0.02), tmp_path)
    assert sum(line["overlapped_tokens"] for line in run.metrics) > 0
    assert sum(line["mixed_versions"] for line in run.metrics) > 0
    assert max(line["lag_max"] for line in run.metrics) > 0


async def test_a_slow_generator_skips_versions_and_its_snapshot_outlives_the_read(tmp_path):
    loads, kept = [[], []], []

    class Engine(ScriptedEngine):
        def __init__(self, settings):
            super().__init__(settings)
            self.slot = next(slots)

        async def load_weights(self, weights):
            snapshots = run.actor_set.leader._snapshots
            while self.slot and run.actor_set.leader._state.version < min(weights.version + 3, 20):  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            assert weights.version in snapshots
            kept.append(len(snapshots))
            loads[self.slot].append(weights.version)
            return await super().load_weights(weights)

    slots = iter([0, 1])
    run = Run(
        pipeline(40, max_staleness=4, step_seconds=0.005, generator={"engine": Engine, "replicas": 2}),
        tmp_path,
    )
    await run
    assert all(versions == sorted(set(versions)) for versions in loads)
    assert 0 < len(loads[1]) < len(loads[0])
    assert max(kept) <= 4


async def test_generators_share_the_leases(tmp_path):
    run = await Run(pipeline(24, groups_per_step=6, max_staleness=0, generator={"replicas": 3}), tmp_path)
    assert {line["generator"] for line in run.groups} == {0, 1, 2}


async def test_evaluations_see_exactly_the_first_and_the_last_version(tmp_path):
    async def version(completion, row, trajectory):
        if row.get("broken"):
            raise ValueError("broken row")
        [(sampled_by, _)] = trajectory.versions
        return sampled_by

    held_out = Evaluation([*rows(17), {"prompt": "x", "broken": True}], "held-out")
    generators = engine(seconds=lambda _: 0.002, load_seconds=0.02) | {"replicas": 2}
    graph = pipeline(
        6,
        Filter(lambda g: len(g.rewards) > 1),
        env=SingleTurn(version),
        evaluations=[held_out],
        generator=generators,
    )
    run = await Run(graph, tmp_path)
    fields = ("name", "version", "rows", "rows_failed", "reward_mean")
    results = [tuple(line[field] for field in fields) for line in read(tmp_path, "evals")]
    assert results == [("held-out", 0, 17, 1, 0), ("held-out", 3, 17, 1, 3)]
    assert run.outcomes == {"trained": 6}


async def test_stopping_settles_every_leased_row(tmp_path):
    run = Run(pipeline(1000, step_seconds=0.01), tmp_path)
    task = await run.reach(3)
    task.cancel()
    await asyncio.wait([task])
    assert run.outcomes["unused"] > 0
    assert sorted(line["row"] for line in run.groups) == list(range(len(run.groups)))


async def test_groups_are_told_apart_by_lease_and_not_by_prompt(tmp_path):
    seen = []

    def advantage(group):
        seen.append(group.rewards)
        return [0.0] * len(group.trajectories)

    twins = [{"prompt": "same", "worth": worth} for worth in (0.0, 1.0)]
    env = SingleTurn(lambda completion, row: row["worth"])
    await Run(pipeline(twins, env=env, learner={"advantage": advantage}), tmp_path)
    assert seen == [[0.0] * 4, [1.0] * 4]


async def test_equal_rewards_everywhere_are_warned_of_once(tmp_path):
    run = await Run(pipeline(80, env=SingleTurn(lambda completion, row: 0)), tmp_path)
    assert ["nothing is being learned" in warning for warning in run.warnings] == [True]


@pytest.mark.parametrize(
    ("reward", "learner"),
    [
        (varied, {"advantage": Advantage(lambda group: group.rewards, needs_group=False)}),
        (None, {"loss": Loss(lambda logprobs, batch: -logprobs, needs=())}),
    ],
)
async def test_a_single_sample_trains_where_nothing_needs_a_group(tmp_path, reward, learner):
    run = await Run(pipeline(4, env=SingleTurn(reward), group_size=1, learner=learner), tmp_path)
    assert run.outcomes == {"trained": 4}


async def test_the_learner_checks_the_bound_itself(tmp_path):
    from msgspec.structs import replace

    def backdate(group):
        old = [
            replace(t, sequences=(replace(t.sequences[0], versions=((0, 8),)),)) for t in group.trajectories
        ]
        return replace(group, trajectories=tuple(old))

    with pytest.raises(RunError, match=r"(?s)learner failed.*step 3 was given row \d at lag 2"):
        await Run(pipeline(10, Map(backdate)), tmp_path)


async def test_gradients_that_stay_broken_end_the_run(tmp_path):
    class Broken(ScriptedTrainer):
        def optim_step(self, lr, max_grad_norm):
            return float("nan")

    with pytest.raises(RunError, match="not finite in 5 steps in a row"):
        await Run(pipeline(20, learner={"trainer": Broken}), tmp_path)
    assert [line["skipped"] for line in read(tmp_path, "metrics")] == [True] * 4


async def test_an_engine_that_disagrees_with_the_learner_is_warned_of(tmp_path):
    class Disagreeing(ScriptedTrainer):
        def forward_backward(self, packs, loss):
            return Totals(tokens=2, gaps={0: (1.0, 2)})

    run = await Run(pipeline(4, learner={"trainer": Disagreeing}), tmp_path)
    assert ["differ by 0.50" in warning for warning in run.warnings] == [True]


async def test_the_learning_rate_warms_up(tmp_path):
    run = await Run(pipeline(10, learner={"lr": 1.0, "warmup_steps": 3}), tmp_path)
    assert [line["lr"] for line in run.metrics] == [0.25, 0.5, 0.75, 1, 1]


async def test_a_seed_fixes_the_samples(tmp_path):
    async def texts(name, seed, replicas):
        run = await Run(
            pipeline(8, shuffle=True, generator={"replicas": replicas}), tmp_path / name, seed=seed
        )
        return {line["row"]: [t["text"] for t in line["trajectories"]] for line in run.groups}

    first = await texts("a", 1, 1)
    assert first == await texts("b", 1, 2) != await texts("c", 2, 1)
    assert all(len(set(group)) == 4 for group in first.values())


async def test_a_line_of_a_log_is_one_line_to_every_reader(tmp_path):
    def separators(group):
        raise ValueError("a\x85b\u2028c\u2029d\ne")

    with pytest.raises(RunError):
        await Run(pipeline(1, Map(separators)), tmp_path)
    [line] = read(tmp_path, "groups")
    assert "a\x85b\u2028c\u2029d\ne" in line["reason"]


async def test_steps_that_are_asked_for_together_run_one_at_a_time(tmp_path):
    calls = []

    class Recording(ScriptedTrainer):
        def forward_backward(self, packs, loss):
            calls.append("backward")
            return super().forward_backward(packs, loss)

        def optim_step(self, lr, max_grad_norm):
            calls.append("update")
            return 0.0

    run = Run(pipeline(4, learner={"trainer": partial(Recording, seconds=0.02)}), tmp_path)
    actor_set, group = ActorSet(run.supervisor._plan, run.supervisor._pool), make_group([2, 3], [0, 1])
    results = [GroupResult(group.lease, "finished").holding(group)]
    with run.folder.locked():
        await actor_set.leader.start(actor_set.peers("learner"))
    await asyncio.gather(*(actor_set.leader.step(Batch(step, 1, results)) for step in (1, 2)))
    assert calls == ["backward", "update"] * 2
