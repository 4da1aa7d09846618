import json
import subprocess
import sys

import pytest

from asyncrl import ConfigError, Evaluation, Loss, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map
from asyncrl.pipelines import Pipeline
from tests.helpers.runs import nodes, pipeline, rows


def same(group):
    return group


def loose_end(graph, generator, buffer):
    graph.chain(generator, graph.add(Map(same)))


def unfed_stage(graph, generator, buffer):
    graph.chain(generator, buffer)
    graph.chain(graph.add(Map(same)), buffer)


def no_default(graph, generator, buffer):
    graph.connect(generator, buffer, when=bool)


def two_paths(graph, generator, buffer):
    graph.chain(generator, buffer)
    graph.chain(generator, graph.add(Map(same)), buffer)


def cycle(graph, generator, buffer):
    first, second = graph.add(Map(same)), graph.add(Map(same))
    graph.chain(generator, first, second, buffer)
    graph.connect(second, first, when=bool)


@pytest.mark.parametrize(
    ("wire", "cause"),
    [
        (loose_end, "loose end: nothing gives buffer its groups"),
        (unfed_stage, "loose end: nothing gives same its groups"),
        (no_default, "generator's groups go nowhere when no condition holds"),
        (two_paths, "already leave by another edge"),
        (cycle, "round for ever: same.* -> same.* -> same"),
        (
            lambda graph, generator, buffer: graph.chain(buffer, generator),
            "gives batches, the other takes leases",
        ),
        (lambda graph, generator, buffer: graph.chain(generator, Map(same)), "add it first"),
        (lambda graph, generator, buffer: graph.chain(generator, same), "wrap a function in Map"),
        (lambda graph, generator, buffer: graph.chain(generator, buffer.leases), "wrong way round"),
        (lambda graph, generator, buffer: graph.add(Broadcaster()), "exactly one Broadcaster"),
        (lambda graph, generator, buffer: graph.add(buffer), "already"),
    ],
)
def test_a_wrong_graph_is_refused(tmp_path, wire, cause):
    graph, generator, buffer = nodes(4)
    with pytest.raises(ConfigError, match=cause):
        wire(graph, generator, buffer)
        graph.run(out=tmp_path, dry_run=True)


def test_weights_must_pass_the_broadcaster():
    graph = Pipeline()
    with pytest.raises(ConfigError, match="to the broadcaster"):
        graph.connect(graph.add(Learner("m")), graph.add(Generator("m", SingleTurn())).weights)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Buffer([]), "no rows"),
        (lambda: Buffer("train.jsonl"), "load_rows"),
        (lambda: Buffer(["why?"]), "row 0 is a str"),
        (lambda: Buffer(rows(1), sampling=Sampling(temperature=0)), "temperature 0"),
        (lambda: Buffer(rows(1), sampling=Sampling(top_k=5)), "bias"),
        (lambda: Buffer(rows(1), sampling=Sampling(top_p=0.8)), "bias"),
        (lambda: Buffer(rows(1), max_staleness=1, run_ahead=2), "run_ahead"),
        (lambda: Buffer(rows(1), on_stale="keep"), "wait, drop"),
        (lambda: Buffer(rows(1), evaluations=[Evaluation(rows(1))] * 2), "names of their own"),
        (lambda: Sampling(stop="</a>"), "tuple"),
        (lambda: Generator("m", lambda completion: 0), "async def"),
        (lambda: Generator("m", SingleTurn), "instance"),
        (lambda: Generator("m", SingleTurn(), options={"logprobs_mode": "raw_logprobs"}), "logprobs_mode"),
        (lambda: SingleTurn(lambda completion: 0), r"takes \(completion, row\)"),
        (lambda: Learner("m", lr=float("nan")), "lr"),
        (lambda: Loss(same, needs=("values",)), "values"),
        (lambda: Map(same, rate_limit=0), "rate_limit"),
        (lambda: pipeline(2, group_size=1).run(dry_run=True), "a group of one"),
        (lambda: pipeline([{"prompt": " "}]).run(dry_run=True), "train, row 0: 'prompt' must be text"),
    ],
)
def test_a_wrong_setting_is_refused(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


def test_a_dry_run_shows_the_settings_without_secrets_and_makes_nothing(tmp_path, capsys):
    graph = pipeline(
        7, Map(same), max_staleness=4, learner={"options": {"token": "hf_123", "hf_token": "hf_4"}}
    )
    graph.run(out=tmp_path / "run", dry_run=True)
    printed = capsys.readouterr().out
    buffer = json.loads(printed)["nodes"]["buffer"]
    assert buffer["rows"][0]["rows"] == 7
    assert buffer["run_ahead"] == 2
    assert buffer["sampling"]["max_new_tokens"] == 8
    assert "generator -> same: groups" in printed
    assert "hf_123" not in printed
    assert not list(tmp_path.iterdir())


def test_the_driver_and_the_buffer_import_no_torch():
    code = "import sys, asyncrl.pipelines.cli, asyncrl.pipelines.launch; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
