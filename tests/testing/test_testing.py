"""asyncrl.testing, and the audit."""

import copy
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import Advantage, SingleTurn, testing
from asyncrl.actors import Broadcaster, Buffer, Filter, Generator, Learner
from asyncrl.advantages import group_relative
from asyncrl.losses import ppo
from asyncrl.pipelines import Pipeline
from asyncrl.training.batching import prepare
from asyncrl.wire import GroupResult
from tests.helpers.commands import call
from tests.helpers.runs import Run, pipeline, rows, varied


@given(testing.groups())
def test_drawn_groups_can_travel_and_train(group):
    arrived = GroupResult(group.lease, "finished").holding(group).open()
    assert arrived.rewards == group.rewards
    data = prepare([arrived], Advantage(group_relative), ppo())
    assert sum(datum.mask.sum() for datum in data) == sum(
        n for t in group.trajectories for _, n in t.versions
    )


@settings(max_examples=15)
@given(size=st.integers(1, 9), batch=st.integers(1, 4), bound=st.integers(0, 3))
def test_a_graph_for_a_real_model_runs_without_it(size, batch, bound):
    graph = Pipeline()
    generator = graph.add(Generator("some/model", SingleTurn(varied), engine="vllm", replicas=2))
    even = graph.add(Filter(lambda group: group.row["n"] % 2 == 0, gpus=1))
    buffer = graph.add(Buffer(rows(size), batch, 2, max_staleness=bound))
    learner = graph.add(Learner("some/model", ranks=2))
    graph.chain(buffer.leases, generator, even, buffer, learner, graph.add(Broadcaster()), generator.weights)
    history = testing.run_scripted(graph, ["yes", "no", ""])
    assert sorted(line["row"] for line in history.groups if line["outcome"] == "trained") == list(
        range(0, size, 2)
    )
    assert {t["text"] for line in history.groups for t in line["trajectories"]} <= {"yes", "no", ""}


@pytest.fixture(scope="module")
def history():
    return testing.run_scripted(pipeline(12, Filter(lambda group: group.row["n"] != 0)))


@pytest.mark.parametrize(
    ("doctor", "violation"),
    [
        (lambda metrics, groups: groups.append(groups[3]), "settled a second time"),
        (lambda metrics, groups: groups.pop(), "step 6 trained 1 groups, and 0"),
        (lambda metrics, groups: groups.pop(0), "1 groups were filtered, and 0 are logged"),
        (lambda metrics, groups: metrics.pop(2), "line 3 of the metrics is step 4"),
        (lambda metrics, groups: metrics.pop(), "step 6, which never was"),
        (lambda metrics, groups: metrics[-1].update(rows_leased=13), "13 rows were leased"),
        (lambda metrics, groups: groups[-1]["trajectories"][2].update(versions=[[3, 1], [5, 7]]), "at lag 2"),
        (lambda metrics, groups: groups[1]["trajectories"][0].update(versions=[[1, 8]]), "at lag -1"),
        (lambda metrics, groups: groups[1].update(outcome="lost"), "unknown outcome"),
        (lambda metrics, groups: groups[1].pop("row"), "malformed"),
    ],
)
def test_a_doctored_history_fails(history, doctor, violation):
    metrics, groups = copy.deepcopy((history.metrics, history.groups))
    assert testing.check_history(metrics, groups) == {"trained": 11, "filtered": 1}
    doctor(metrics, groups)
    with pytest.raises(testing.Violation, match=violation):
        testing.check_history(metrics, groups)


async def test_the_command_audits_a_folder(tmp_path):
    def audit(folder="."):
        done = call([sys.executable, "-m", "asyncrl", "audit", folder], tmp_path)
        return done.returncode, done.stdout + done.stderr

    run = await Run(pipeline(6), tmp_path)
    status, output = audit()
    assert status == 0
    assert output == "the bound holds, and each row is settled once: 6 trained\n"
    with (tmp_path / "groups.jsonl").open("a") as log:
        print(json.dumps(run.groups[0]), file=log)
    status, output = audit()
    assert status == 1
    assert output == "violation: line 7 of the groups: train row 0 of epoch 0 is settled a second time\n"
    assert "has no run.json" in audit("nowhere")[1]
