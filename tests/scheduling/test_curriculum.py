"""Curricula in whole pipelines, on a simulated clock."""

import copy
import hashlib
import itertools
import math
import random
import shutil
import threading
from collections import Counter, defaultdict

import pytest

from asyncrl import Evaluation, RunError, SignalCurriculum, SingleTurn, Source
from asyncrl.actors import Filter
from asyncrl.monitoring.progress import Progress
from asyncrl.report import write_report
from asyncrl.scheduling import curriculum, scheduler
from asyncrl.storage.audit import Violation, check_history, check_run
from asyncrl.testing.fakes import ScriptedTrainer
from tests.helpers.agents import show
from tests.helpers.paths import STORED
from tests.helpers.runs import UNEVEN, Run, crash_at, engine, pipeline, read, rows, varied

pytestmark = pytest.mark.usefixtures("simulated_clock")

STORED_CURRICULA = STORED.parent / "curricula-1"


async def every_fourth_varies(completion, row):
    return await varied(completion, row) if row["n"] % 4 == 0 else 0.0


def graph(sampler, data=16, *stages, **settings):
    usual = {"env": SingleTurn(every_fourth_varies), "learner": {"checkpoint_every": 1}, "step_seconds": 0.01}
    return pipeline(data, *stages, curriculum=sampler, **usual | settings)


def fates(run):
    return [(line["source"], line["epoch"], line["row"], line["outcome"]) for line in run.groups]


class Evens:
    def choose(self, candidate):
        return candidate.row["n"] % 2 == 0


class Restless:
    """Its state decides all that it does."""

    def __init__(self, share=0.7):
        self.share, self.rng, self.heard = share, random.Random(0), 0

    def rank(self, candidate):
        return self.rng.random()

    def choose(self, candidate):
        return self.rng.random() < self.share

    def observe(self, observation):
        self.heard += 1

    def metrics(self):
        return {"heard": self.heard, "share": self.share}


async def test_signal_skips_flat_rows_and_retries_each_in_its_turn(tmp_path):
    run = await Run(graph("signal", 40, max_staleness=0), tmp_path, epochs=9)
    trained = Counter(run.rows("trained"))
    assert trained == {n: 9 if n % 4 == 0 else 2 for n in range(40)}
    assert run.outcomes == {"trained": 150, "skipped": 210} == check_run(tmp_path)
    retries = Counter(
        epoch for _, epoch, n, outcome in fates(run) if epoch and n % 4 and outcome == "trained"
    )
    assert max(retries.values()) < 10
    last = run.metrics[-1]
    assert (last["rows_leased"], last["sampled_groups"], last["sampled_groups_varied"]) == (150, 150, 90)
    assert (last["curriculum"], last["curriculum/flat_rows"]) == ("signal", 30)


async def test_a_row_comes_back_when_a_retry_has_signal(tmp_path):
    async def reward(completion, row, trajectory):
        has_learned = trajectory.versions[0][0] >= 4
        return await varied(completion, row) if has_learned or row["n"] < 4 else 0.0

    sampler = SignalCurriculum(retry_every=3)
    run = await Run(graph(sampler, 8, env=SingleTurn(reward), max_staleness=0), tmp_path, epochs=6)
    assert {epoch for _, epoch, _, outcome in fates(run) if outcome == "skipped"} == {1, 2}
    assert run.metrics[-1]["curriculum/flat_rows"] == 0


async def test_signal_hears_the_groups_that_filter_flat_drops(tmp_path):
    run = await Run(graph("signal", filter_flat=True, max_staleness=0), tmp_path, epochs=9)
    assert run.outcomes == {"trained": 36, "filtered": 24, "skipped": 84}


async def test_a_sampler_that_wants_everything_changes_nothing(tmp_path):
    class Everything:
        def rank(self, candidate):
            return 0

        def choose(self, candidate):
            return True

    async def leases(sampler, out):
        data = [Source(rows(9), "a", 2), Source(rows(5), "b", 1)]
        run = await Run(graph(sampler, data, shuffle=True, generator=UNEVEN), tmp_path / out, epochs=2)
        return run.groups

    assert await leases(Everything, "with") == await leases(None, "without")


async def test_sampled_tokens_count_every_training_group_and_no_evaluation(tmp_path):
    def keep(group):
        assert group.row["n"] != 1
        return group.row["n"] != 2

    settings = {"evaluations": [Evaluation(rows(3))], "filter_flat": True, "retries": 1, "max_staleness": 0}
    run = await Run(graph("none", 13, Filter(keep), **settings), tmp_path)
    assert run.outcomes == {"trained": 4, "filtered": 8, "failed": 1}
    last = run.metrics[-1]
    assert (last["sampled_groups"], last["sampled_groups_varied"]) == (14, 4)
    assert last["sampled_tokens"] == 14 * 4 * 8
    assert "curriculum" not in last


async def test_sampled_tokens_count_a_cancelled_group_as_far_as_it_came(tmp_path):
    slow = engine(seconds=lambda prompt: 0.2 if prompt == "row 0" else 0.001, chunks=8)
    run = await Run(graph("none", 20, on_stale="drop", generator=slow, step_seconds=0.03), tmp_path)
    assert run.rows("stale") == [0]
    assert 19 * 32 < run.metrics[-1]["sampled_tokens"] < 20 * 32


async def test_a_sampler_hears_what_the_log_says(tmp_path):
    heard = []

    class Listener(Evens):
        def observe(self, observation):
            heard.append(observation)

    def keep(group):
        assert group.row["n"] != 2
        return group.row["n"] != 4

    slow = engine(seconds=lambda prompt: 9 if prompt == "row 6" else 0.001)
    run = await Run(graph(Listener, 30, Filter(keep), on_stale="drop", generator=slow), tmp_path)
    assert set(run.outcomes) == {"trained", "filtered", "failed", "stale", "skipped"}
    lines = [line for line in run.groups if line["outcome"] != "skipped"]
    for each, line in zip(heard, lines, strict=True):
        assert (each.index, each.row["n"], each.outcome) == (line["row"], line["row"], line["outcome"])
        assert list(each.rewards) == [t["reward"] for t in line["trajectories"]]
        assert each.outcome != "trained" or (each.step, each.tokens) == (line["step"], 32)


async def test_ranks_order_each_list_of_a_mix_and_keep_its_share(tmp_path):
    class Backwards:
        def rank(self, candidate):
            return -candidate.index

    data = [Source(rows(6), "a", 2), Source(rows(4), "b", 1), Source(iter(rows(99)), "c", 1)]
    settings = {"shuffle": True, "groups_per_step": 1, "max_staleness": 0}
    run = await Run(graph(Backwards, data, **settings), tmp_path, steps=16, left_out={"a": frozenset({3})})
    order = {name: [n for source, _, n, _ in fates(run) if source == name] for name in "abc"}
    assert order == {"a": [5, 4, 2, 1, 0, 5, 4, 2], "b": [3, 2, 1, 0], "c": [0, 1, 2, 3]}


async def test_an_iterator_is_drawn_past_long_runs_of_skipped_rows_and_through_a_crash(tmp_path):
    class Rare:
        def choose(self, candidate):
            return candidate.repeats or candidate.index % 25 == 10

    def mixed():
        return graph(Rare, [Source(iter(rows(200)), "stream", 50), Source(rows(4), "list", 1)])

    await crash_at(Run(mixed(), tmp_path, steps=8), 3)
    run = await Run(mixed(), tmp_path, steps=8)
    stream = {n: outcome for source, _, n, outcome in fates(run) if source == "stream"}
    assert stream == {n: "trained" if n % 25 == 10 else "skipped" for n in range(200)}
    assert run.metrics[-1]["source/stream/rows_skipped"] == 192


async def test_signal_says_that_it_cannot_help_an_iterator_and_keeps_nothing_for_it(tmp_path):
    run = await Run(graph("signal", iter(rows(8))), tmp_path)
    assert run.warnings == ["the curriculum signal has no effect on the rows of an iterator"]
    assert (run.outcomes, run.metrics[-1]["curriculum/flat_rows"]) == ({"trained": 8}, 0)


@pytest.mark.parametrize("sampler", ["signal", Restless()])
async def test_a_synchronous_run_makes_the_same_choices_through_crashes(tmp_path, sampler):
    def start(out):
        data = [Source(rows(8), "a"), Source(rows(5), "b")]
        made = graph(sampler, data, max_staleness=0, shuffle=True, learner={"checkpoint_every": 2})
        return Run(made, tmp_path / out, steps=18)

    straight = await start("straight")
    for version in (1, 5, 9, 13):
        await crash_at(start("resumed"), version)
    resumed = await start("resumed")
    assert fates(resumed) == fates(straight)
    assert straight.outcomes["skipped"] > 5
    for name in ("rows_skipped", "sampled_tokens", "curriculum/heard", "curriculum/flat_rows"):
        assert [line.get(name) for line in resumed.metrics] == [line.get(name) for line in straight.metrics]


async def test_each_row_is_settled_once_while_the_curriculum_changes_at_every_crash(tmp_path):
    def start(sampler):
        return Run(graph(sampler, 15, shuffle=True, max_staleness=2, generator=UNEVEN), tmp_path, epochs=5)

    for version, sampler in enumerate(["none", Restless, "none", Restless, "signal", Restless, Evens], 1):
        await crash_at(start(sampler), 2 * version)
    run = await start("none")
    assert sorted(each[1:3] for each in fates(run)) == list(itertools.product(range(5), range(15)))
    assert set(run.outcomes) == {"trained", "skipped"}
    assert run.warnings == ["the state of the earlier curriculum, Evens, is dropped"]


async def test_a_new_curriculum_ranks_the_rest_of_the_epoch(tmp_path):
    class Backwards:
        def rank(self, candidate):
            return -candidate.index

    for sampler, steps in [("none", 2), (Backwards, 4), ("none", 10)]:
        run = await Run(graph(sampler, 8, groups_per_step=1, max_staleness=0), tmp_path, steps=steps)
    assert [line["row"] for line in run.groups] == [0, 1, 7, 6, 5, 4, 3, 2, 0, 1]


async def test_a_resume_takes_new_arguments_and_keeps_the_state(tmp_path):
    await Run(graph(Restless(0.5)), tmp_path, steps=2)
    run = await Run(graph(Restless(0.9)), tmp_path, steps=3)
    found = [(line["curriculum/share"], line["curriculum/heard"]) for line in run.metrics]
    assert found == [(0.5, 2), (0.5, 4), (0.9, 6)]


@pytest.mark.parametrize("every", [4, 100])
async def test_a_rollback_takes_the_sampler_back_too(tmp_path, every):
    class Diverging(ScriptedTrainer):
        updates, is_broken = 0, False

        def optim_step(self, lr, max_grad_norm):
            self.updates += 1
            self.is_broken = self.updates == 15 and lr > 0.5
            return 1.0

        def weight_rms(self):
            return math.inf if self.is_broken else 0.1

    learner = {"trainer": Diverging, "lr": 1.0, "checkpoint_every": every}
    run = await Run(graph(Restless(), learner=learner), tmp_path, steps=20, on_collapse="rollback")
    assert [each.to_version > 0 for each in run.folder.rollbacks.all().values()] == [every == 4]
    assert [line["curriculum/heard"] for line in run.metrics] == list(range(2, 41, 2))


async def test_the_schedule_and_the_last_evaluation_follow_skipped_rows(tmp_path):
    class FirstHalf:
        def choose(self, candidate):
            return candidate.index % 2 == 0 and candidate.index < 36

    learner = {"lr": 1.0, "schedule": "linear", "warmup_steps": 0}
    settings = {"evaluations": [Evaluation(rows(2))], "generator": {"replicas": 2}, "max_staleness": 0}
    run = await Run(graph(FirstHalf, 40, learner=learner, **settings), tmp_path)
    assert [line["version"] for line in read(tmp_path, "evals")] == [0, 9]
    assert run.metrics[-1]["lr"] < 0.3
    assert run.folder.model.exists()


async def test_a_sampler_that_waits_for_outcomes_gets_them_before_it_is_asked_on(tmp_path):
    class OneAtATime:
        def __init__(self):
            self.busy = set()

        def choose(self, candidate):
            is_free = candidate.key not in self.busy
            self.busy.add(candidate.key)
            return is_free

        def observe(self, observation):
            self.busy.remove(observation.key)

    run = await Run(graph(OneAtATime, 4, max_staleness=6, generator={"replicas": 2}), tmp_path, steps=12)
    assert run.outcomes["trained"] == 24
    assert run.outcomes["skipped"] <= 24


async def test_harder_rows_are_no_collapse_and_skipped_rows_shorten_the_plan(tmp_path):
    class EasyFirst(Evens):
        def rank(self, candidate):
            return candidate.index

    async def reward(completion, row):
        return float(await varied(completion, row) < (0.9 if row["n"] < 80 else 0.05))

    made = graph(EasyFirst, 160, env=SingleTurn(reward), group_size=16, learner={})
    run = await Run(made, tmp_path, on_collapse="stop")
    assert run.metrics[-1]["reward_mean"] < 0.2 < 0.7 < run.metrics[0]["reward_mean"]
    assert run.supervisor._plan.steps == len(run.metrics) == 40


def faulty(fault):
    class Faulty:
        heard = 0

        def rank(self, candidate):
            return fault.get("rank", abs)(candidate.index) if candidate.epoch else -candidate.index

        def choose(self, candidate):
            return fault.get("choose", bool)(1) if self.heard > 4 else True

        def observe(self, observation):
            fault.get("observe", abs)(1) if self.heard > 4 else None
            self.heard += 1

        def metrics(self):
            return {"heard": fault.get("metrics", abs)(self.heard) if self.heard > 4 else self.heard}

    return Faulty


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"choose": lambda _: {}["level"]}, r"in choose, for train row \d+: Traceback.*KeyError: 'level'"),
        ({"choose": exit}, "in choose.*SystemExit"),
        ({"choose": lambda _: None}, "it returned None, and not True or False"),
        ({"choose": lambda _: {"n": 99}}, "it returned {'n': 99}, and not True or False"),
        ({"choose": lambda _: False}, "skipped 40 rows in a row"),
        ({"rank": lambda _: 1 / 0}, "in rank, for train row 0.*ZeroDivisionError"),
        ({"rank": lambda _: float("nan")}, "it returned nan, and not a number"),
        ({"rank": str}, "it returned '0', and not a number"),
        ({"observe": lambda _: next(iter(()))}, "in observe.*StopIteration"),
        ({"metrics": str}, "in metrics: it returned .* and not a dict of numbers"),
    ],
)
async def test_a_faulty_sampler_ends_the_run_and_a_mended_one_goes_on(tmp_path, monkeypatch, fault, said):
    monkeypatch.setattr(curriculum, "MIN_SKIPS", 40)
    settings = {"learner": {"checkpoint_every": 0}, "generator": UNEVEN}
    with pytest.raises(RunError, match=f"(?s)the curriculum Faulty .*{said}"):
        await Run(graph(faulty(fault), 12, **settings), tmp_path, epochs=5)
    steps = read(tmp_path, "metrics")
    run = await Run(graph(faulty({}), 12, **settings), tmp_path, epochs=5)
    assert run.metrics[: len(steps)] == steps != []
    assert run.outcomes == {"trained": 60}
    assert run.metrics[-1]["curriculum/heard"] == 60


@pytest.mark.parametrize("every", [3, 100])
async def test_a_sampler_that_can_no_longer_be_saved_costs_only_that_attribute(tmp_path, every):
    class Locking(Restless):
        def observe(self, observation):
            self.heard, self.lock = self.heard + 1, threading.Lock()

    with pytest.raises(RunError, match="Locking cannot be saved: its attribute lock cannot be pickled"):
        await Run(graph(Locking, learner={"checkpoint_every": every}), tmp_path, steps=8)
    steps = read(tmp_path, "metrics")
    run = await Run(graph(type("Locking", (Restless,), {})), tmp_path, steps=9)
    assert run.metrics[: len(steps)] == steps != []
    assert run.metrics[-1]["curriculum/heard"] == 18


async def test_a_state_that_cannot_be_loaded_is_left_as_it_is(tmp_path, monkeypatch):
    class Nesting(Restless):
        def observe(self, observation):
            self.heard, self.inner = self.heard + 1, Evens()

    await Run(graph(Nesting), tmp_path, steps=2)
    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"Nesting cannot load its state.*Evens"),
    ):
        patch.delitem(globals(), "Evens")
        await Run(graph(Nesting), tmp_path, steps=4)
    run = await Run(graph(Nesting), tmp_path, steps=4)
    assert run.metrics[-1]["curriculum/heard"] == 8


class Never:
    def choose(self, candidate):
        return False


@pytest.mark.parametrize(
    ("data", "limit", "said"),
    [
        (lambda: 16, {"epochs": 2}, "before one group was trained: the curriculum Never skipped the last 32"),
        (lambda: 16, {"steps": 2}, "the curriculum Never skipped 10,000 rows in a row"),
        (lambda: ({"prompt": "a"} for _ in itertools.count()), {"steps": 2}, "skipped 10,000 rows in a row"),
    ],
)
async def test_a_sampler_that_skips_everything_is_an_error(tmp_path, data, limit, said):
    with pytest.raises(RunError, match=said):
        await Run(graph(Never, data(), groups_per_step=256), tmp_path, **limit)


async def test_a_sampler_that_is_through_with_the_data_lets_the_run_finish_aloud(tmp_path):
    class Once:
        def choose(self, candidate):
            return candidate.epoch == 0

    run = await Run(graph(Once, 7), tmp_path, epochs=4)
    assert run.outcomes == {"trained": 7, "skipped": 21}
    assert run.warnings == ["the curriculum Once skipped the last 21 rows"]


async def test_lines_and_orders_do_not_pile_up(tmp_path, monkeypatch):
    class Rare:
        def rank(self, candidate):
            return 0

        def choose(self, candidate):
            return candidate.index % 50 == 0

    sizes, grant = defaultdict(list), scheduler.Scheduler.grant

    def watched(self, *arguments):
        granted = grant(self, *arguments)
        sizes["lines"].append(len(self.lines))
        sizes["orders"].append(len(self.curriculum.rows.save()))
        return granted

    monkeypatch.setattr(scheduler, "MAX_LINES", 100)
    monkeypatch.setattr(scheduler.Scheduler, "grant", watched)
    run = await Run(graph(Rare, 100, groups_per_step=16), tmp_path, steps=3)
    assert run.outcomes["trained"] == 48
    assert 100 <= max(sizes["lines"]) < 200
    assert max(sizes["orders"]) <= 2


async def test_skipped_rows_are_printed_audited_and_reported(tmp_path, capsys):
    run = await Run(graph(Evens, 11), tmp_path, progress=Progress(None, quiet=False))
    assert "| signal in 1 of 2 groups | 5 rows skipped" in capsys.readouterr().out
    assert "skipped" in write_report([tmp_path]).read_text()
    assert "row 4" in show(tmp_path)[0]

    skipped = next(line for line in run.groups if line["outcome"] == "skipped")
    trained = next(line for line in run.groups if line["outcome"] == "trained")
    for doctor, violation in [
        (lambda groups: groups.remove(skipped), "5 rows were skipped, and 4 are logged"),
        (lambda groups: groups.append(skipped | {"row": trained["row"]}), "settled a second time"),
        (
            lambda groups: groups[groups.index(trained)].update(outcome="skipped"),
            "is skipped, and was leased",
        ),
    ]:
        doctor(groups := copy.deepcopy(run.groups))
        with pytest.raises(Violation, match=violation):
            check_history(run.metrics, groups)
    with pytest.raises(Violation, match="7 rows were leased, and only 6 are settled"):
        check_history([*run.metrics[:-1], run.metrics[-1] | {"rows_leased": 7}], run.groups)


def test_the_stored_checkpoints_of_curricula_are_untouched():
    files = sorted(path for path in STORED_CURRICULA.rglob("*") if path.is_file())
    assert (
        hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16] == "9ae3a3d8c366f3b9"
    )


def stored_run(sampler, out, steps):
    made = graph(sampler, 8, max_staleness=0, transcripts="none", learner={"keep_checkpoints": 1})
    return Run(made, out, steps=steps)


@pytest.mark.parametrize(("name", "sampler"), [("signal", "signal"), ("own", Restless)])
async def test_the_stored_checkpoints_of_curricula_go_on_as_a_fresh_run_does(tmp_path, name, sampler):
    """Users have such folders. If this fails, migrate them; never write the sample anew."""
    stored = shutil.copytree(STORED_CURRICULA / name, tmp_path / "stored")
    before = read(stored, "metrics")
    resumed, fresh = await stored_run(sampler, stored, 12), await stored_run(sampler, tmp_path / "fresh", 12)
    assert resumed.metrics[:5] == before
    assert fates(resumed) == fates(fresh)
