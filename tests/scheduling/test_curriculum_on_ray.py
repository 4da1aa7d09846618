"""A sampler that is defined in a script reaches the buffer's process, and its state the checkpoint."""

import random
from collections import defaultdict

import pytest

from asyncrl.config.curriculum import build_sampler
from asyncrl.scheduling.state import SchedulerState
from asyncrl.utils.attributes import Attributes
from tests.helpers.runs import audit, pipeline, read


@pytest.mark.usefixtures("embedded_ray")
def test_a_sampler_runs_in_the_buffer_and_is_saved_for_another_process(tmp_path):
    class Local:
        def __init__(self, least):
            self.wanted, self.rng = lambda index: index >= least, random.Random(0)
            self.seen = defaultdict(lambda: 0)

        def rank(self, candidate):
            return self.rng.random()

        def choose(self, candidate):
            return self.wanted(candidate.index)

        def observe(self, observation):
            self.seen[observation.index] += 1

    pipeline(8, curriculum=Local(4)).run(epochs=2, out=tmp_path, quiet=True)
    audit(tmp_path)
    skipped = [line["row"] for line in read(tmp_path, "groups") if line["outcome"] == "skipped"]
    assert sorted(skipped) == [0, 0, 1, 1, 2, 2, 3, 3]

    saved = SchedulerState.decode((tmp_path / "checkpoints/step-000004/ledger.msgpack").read_bytes())
    Attributes(resumed := build_sampler(Local(1))).restore(saved.curriculum.attributes)
    assert resumed.seen == {4: 2, 5: 2, 6: 2, 7: 2}
    assert resumed.wanted(1)
