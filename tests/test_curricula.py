"""Row samplers as users write them: what is refused, what is saved, and the guide's example."""

import pickle
import random
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pytest

from asyncrl import Candidate, ConfigError, Observation, SignalCurriculum, SingleTurn
from asyncrl.actors import Buffer
from asyncrl.config.curriculum import build_sampler
from asyncrl.scheduling.sampler_file import SamplerFile
from asyncrl.testing import run_scripted
from asyncrl.utils.attributes import Attributes
from tests.helpers.docs import run_page
from tests.helpers.runs import pipeline, rows


def test_the_guides_sampler_runs():
    buffer = run_page("docs/curricula.md")["buffer"]
    settings = {"env": SingleTurn("gsm8k"), "shuffle": True, "groups_per_step": 1, "max_staleness": 0}
    history = run_scripted(
        pipeline(buffer.sources, curriculum=buffer.curriculum, **settings), ["3"], epochs=2
    )
    assert [line["row"] for line in history.groups] == [*range(8)] * 2
    assert [(line["epoch"], line["row"]) for line in history.groups if line["outcome"] == "skipped"] == [
        (1, 2)
    ]


def sampler(base=object, **members):
    return type("Mine", (base,), {"choose": lambda self, candidate: True} | members)


async def observe_later(self, observation):
    pass


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("signl", "curriculum must be none, signal or a row sampler of your own, not 'signl'"),
        (True, "needs a method choose"),
        (lambda candidate: True, "could not be built: TypeError"),
        (sampler(__init__=lambda self, level: None), "could not be built: .*'level'"),
        (
            sampler(choose=lambda self: True),
            r"Mine must have choose as a plain def choose\(self, candidate\)",
        ),
        (sampler(rank=3), "Mine must have rank as"),
        (sampler(observe=observe_later), "Mine must have observe as a plain def"),
        (sampler(dict), "Mine cannot be saved: keep its state in attributes"),
        (
            sampler(__init__=lambda self: setattr(self, "lock", threading.Lock())),
            "Mine cannot be saved: its attribute lock cannot be pickled",
        ),
    ],
)
def test_an_unfit_sampler_is_refused_before_the_run(setting, said):
    with pytest.raises(ConfigError, match=said):
        Buffer(rows(2), curriculum=setting)


def test_signal_refuses_settings_under_which_it_cannot_work():
    with pytest.raises(ConfigError, match="signal needs a group_size of 2 or more"):
        Buffer(rows(2), group_size=1, curriculum="signal")
    with pytest.raises(ConfigError, match="retry_every must be"):
        SignalCurriculum(0)


def test_signal_learns_nothing_from_a_group_without_two_rewards():
    signal = SignalCurriculum()

    def epochs_chosen(index):
        return sum(signal.choose(Candidate(row={}, index=index, epoch=epoch)) for epoch in range(8))

    signal.observe(Observation(row={}, index=5, rewards=(1, 1)))
    for index in (4, 5):
        signal.observe(Observation(row={}, index=index, outcome="failed", rewards=(0,)))
    assert [epochs_chosen(index) for index in (4, 5, 6)] == [8, 1, 8]


def resumed(old, new, change):
    old, new = build_sampler(old), build_sampler(new)
    attributes = Attributes(old)
    change(old)
    state, faults = attributes.save()
    assert faults == []
    Attributes(new).restore(state)
    return new


class Varied:
    seen = set()

    def __init__(self, prior):
        self.prior, self.table, self.key = prior, np.full(3, prior), lambda row: prior
        self.level, self.rng, self.counts = 0, random.Random(0), np.zeros(2)
        self.scores = defaultdict(lambda: self.level + self.prior)

    def choose(self, candidate):
        return True


def test_what_has_changed_is_restored_and_the_rest_comes_from_the_new_object():
    def change(old):
        old.level, old.late = 10, "new"
        old.rng.random()
        old.seen.add(old.scores["a"])
        old.counts[1] += 1

    given = Varied(1)
    new = resumed(given, Varied(2), change)
    assert (new.prior, new.table[0], new.key({})) == (2, 2, 2)
    assert (new.level, new.late, new.seen, new.counts.tolist()) == (10, "new", {11}, [0, 1])
    assert (new.scores["a"], new.scores["b"]) == (11, 12)
    assert new.rng.random() != random.Random(0).random()
    assert (given.level, given.seen, Varied.seen, given.scores) == (0, set(), set(), {})


def test_a_frozen_dataclass_with_slots_is_restored():
    @dataclass(frozen=True, slots=True)
    class Slotted:
        least: int
        seen: list = field(default_factory=list)

        def choose(self, candidate):
            return True

    assert resumed(Slotted(1), Slotted(2), lambda old: old.seen.append(7)) == Slotted(2, [7])


def test_a_sampler_is_loaded_from_a_file_also_where_the_file_is_missing(tmp_path):
    (file := tmp_path / "odd_rows.py").write_text("class Odd:\n    def choose(self, c): return c.index == 1")
    sent = pickle.dumps(SamplerFile(f"{file}:Odd"))
    for source, said in [
        (f"{file}:Even", "has no class named Even"),
        (f"{file}:", "a curriculum is given as FILE.py:CLASS"),
        (f"{tmp_path}/no.py:Odd", "the curriculum file .* does not exist"),
    ]:
        with pytest.raises(ConfigError, match=said):
            SamplerFile(source)
    file.unlink()
    assert build_sampler(pickle.loads(sent)).choose(Candidate(row={}, index=1))
