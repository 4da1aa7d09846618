"""Each part is made slow in turn, and must be the one that is named. All durations are simulated."""

from functools import partial

import pytest

from asyncrl import Evaluation, Lora, SingleTurn
from asyncrl.actors import Generator, Learner, Map
from asyncrl.config.serialize import describe
from asyncrl.monitoring.bottleneck import Bottleneck
from asyncrl.monitoring.dashboard import View
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster.placement import Hardware, place
from asyncrl.report import write_report
from asyncrl.testing.fakes import ScriptedTrainer
from asyncrl.utils import timers
from tests.helpers.clock import spend, spend_in_thread
from tests.helpers.runs import Run, engine, pipeline, read, rows, varied
from tests.helpers.terminal import screen

SLOW, QUICK = 1, 0.02  # seconds


async def slow_reward(completion, row):
    await spend(SLOW)
    return await varied(completion, row)


async def slow_group_reward(completions, row):
    await spend(SLOW)
    return [await varied(completion, row) for completion in completions]


async def slow_env(row, policy):
    return await slow_reward((await policy.chat(row["prompt"])).text, row)


async def judge(group):
    await spend(SLOW)
    return group


async def quick(group):
    await spend(QUICK)
    return group


class SlowSaver(ScriptedTrainer):
    def save(self, folder):
        spend_in_thread(SLOW)
        super().save(folder)


def slow_rows():
    for row in rows(20):
        spend_in_thread(SLOW / 2)
        yield row


MAIN = {
    "reward": ({"env": SingleTurn(slow_reward)}, "Reward(workers=)"),
    "learner": ({"step_seconds": SLOW}, "--learners"),
    "engine": ({"generator": engine(seconds=lambda prompt: SLOW)}, "--generators"),
}


async def diagnose(out, *stages, data=40, steps=4, **settings):
    """The parts that are not made slow take some time too."""
    settings = {"step_seconds": QUICK, "generator": engine(seconds=lambda prompt: QUICK)} | settings
    return Bottleneck((await Run(pipeline(data, *stages, **settings), out, steps=steps)).metrics)


@pytest.mark.parametrize("bound", [0, 2])
@pytest.mark.parametrize("part", MAIN)
async def test_the_slow_part_is_named_with_its_setting(simulated_clock, tmp_path, part, bound):
    settings, remedy = MAIN[part]
    found = await diagnose(tmp_path, Map(quick), max_staleness=bound, **settings)
    sentence = found.diagnosis.sentence
    assert found.diagnosis.part == max(found.busy, key=found.busy.get) == part
    assert f"bottleneck is the {part}" in sentence
    assert remedy in sentence
    assert ("take turns" in sentence) == ("--max-staleness 1" in sentence) == (bound == 0)


@pytest.mark.parametrize(
    ("stage", "part", "remedy"),
    [
        (Map(judge, concurrency=1, name="quick"), "stage/quick-2", "raise its concurrency"),
        (Map(judge, concurrency=64), "stage/judge", "raise --max-staleness"),
        (Map(quick, name="api", concurrency=1, rate_limit=0.99), "rate_limit/api", "raise its rate_limit"),
    ],
    ids=["full", "with room", "limited"],
)
async def test_a_slow_stage_is_told_from_its_neighbour(simulated_clock, tmp_path, stage, part, remedy):
    small = {"steps": 2, "groups_per_step": 1} if stage.rate_limit else {}
    found = await diagnose(tmp_path, Map(quick, concurrency=1), stage, max_staleness=2, **small)
    assert found.diagnosis.part == part
    assert remedy in found.diagnosis.sentence


@pytest.mark.parametrize(
    ("part", "settings"),
    [
        ("reward", {"env": SingleTurn(slow_group_reward)}),
        ("environment", {"env": slow_env}),
        ("weights", {"generator": engine(load_seconds=SLOW)}),
        ("saving", {"learner": {"trainer": partial(SlowSaver, seconds=QUICK), "checkpoint_every": 1}}),
        ("data", {"data": slow_rows}),
        ("straggler", {"generator": engine(seconds=lambda prompt: 3 * SLOW * (prompt == "row 4"))}),
        (
            "evaluation",
            {
                "generator": engine(seconds=lambda prompt: SLOW * (prompt == "held out")),
                "evaluations": [Evaluation([{"prompt": "held out"}], every=1)],
            },
        ),
    ],
)
async def test_a_rarer_cause_is_named(simulated_clock, tmp_path, part, settings):
    data = {"data": settings["data"]()} if "data" in settings else {}
    assert (await diagnose(tmp_path, **settings | data)).diagnosis.part == part


def line(step, training, **more):
    """A step of one second, in which the learner otherwise waits for the engine."""
    return {
        "step": step,
        "seconds": 1,
        "train_seconds": training,
        "max_staleness": 4,
        "run_ahead": 2,
        "wait_seconds": {"groups": 1 - training},
        "busy_seconds": {"engine": 1},
        "group_seconds": {"engine": 9, "reward": 1},
    } | more


def test_a_learner_that_waits_is_the_bottleneck_only_when_they_take_turns():
    assert Bottleneck([line(2, 0.6)]).diagnosis.part == "engine"
    diagnosis = Bottleneck([line(2, 0.6, run_ahead=0)]).diagnosis
    assert diagnosis.part == "learner"
    assert "take turns" in diagnosis.sentence
    assert "60% of the time" in diagnosis.sentence
    assert "max-staleness" not in diagnosis.sentence


async def test_no_overlap_is_suggested_where_they_take_turns_on_one_device(simulated_clock, tmp_path, capsys):
    graph = pipeline(4, max_staleness=0, learner={"take_turns": True}, **MAIN["engine"][0])
    placement = place(graph._graph.the(Generator), graph._graph.the(Learner), 0, None, Hardware(cores=2))
    record = {"identity": {}, "settings": {"placement": describe(placement)}}
    await Run(graph, tmp_path, record=record, progress=Progress(None, quiet=False))
    view = View()
    view.begin([], None, 0, record["settings"])
    view.add(read(tmp_path, "metrics")[-1], 0)
    for shown in capsys.readouterr().out, write_report([tmp_path]).read_text(), screen(view, width=200):
        assert "take turns" in shown
        assert "--max-staleness" not in shown
        assert "--generators" not in shown


def test_an_idle_engine_needs_more_work_before_more_engines():
    assert ": raise --generators" in Bottleneck([line(2, 0.5)]).diagnosis.sentence
    idle = {"busy_seconds": {"engine": 0.5}}
    assert "raise --max-staleness" in Bottleneck([line(2, 0.5, **idle)]).diagnosis.sentence
    assert "raise Buffer(run_ahead=)" in Bottleneck([line(2, 0.5, run_ahead=1, **idle)]).diagnosis.sentence


@pytest.mark.parametrize(("engines", "gpus", "more"), [(4, 0.2, False), (2, 0.33, True), (4, 1, True)])
def test_no_more_engines_are_suggested_for_a_gpu_that_has_enough(engines, gpus, more):
    settings = {"placement": {"generators": engines, "generator_gpus": gpus}}
    for busy in (0.5, 1):
        diagnosis = Bottleneck([line(2, 0.5, busy_seconds={"engine": busy})], settings=settings).diagnosis
        assert ("--generators" in diagnosis.sentence) == more


@pytest.mark.parametrize(("lora", "advice"), [(None, "try --lora-rank"), (Lora(), "lower --lora-rank")])
def test_lora_is_not_suggested_to_a_run_that_has_it(lora, advice):
    settings = {"nodes": {"learner": describe(Learner("model", lora=lora))}}
    assert advice in Bottleneck([line(2, 1)], settings=settings).diagnosis.sentence


def test_the_diagnosis_forgets_the_first_step_and_follows_a_change():
    found = Bottleneck([{"step": 1}])
    assert found.diagnosis is None
    assert found.busy == {}
    found = Bottleneck([line(1, 0, seconds=100), line(2, 1)])
    assert found.diagnosis.part == "learner"
    for step in range(3, 10):
        found.add(line(step, 0.2))
    assert found.diagnosis.part == "engine"


def test_a_timer_counts_overlapping_work_once(monkeypatch):
    whole = timers.Timer()
    first, second = timers.Timer(whole), timers.Timer(whole)

    def at(now, call):
        monkeypatch.setattr(timers, "monotonic", lambda: now)
        return call()

    at(1, first.__enter__), at(2, first.__enter__), at(3, second.__enter__)
    at(4, first.__exit__), at(5, first.__exit__)
    assert at(6, first.take) == 4
    assert at(6, whole.take) == 5
    at(8, second.__exit__)
    assert at(20, first.take) == 0
    assert at(20, second.take) == 5
    assert at(20, whole.take) == 2
