"""Loggers: the user's own, and Weights & Biases with its real client."""

import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from asyncrl import ConfigError, Evaluation
from asyncrl.monitoring import loggers
from asyncrl.pipelines import Wandb, parse_flags
from asyncrl.testing.fakes import ScriptedTrainer
from tests.helpers.commands import TRAIN, call, make_project
from tests.helpers.docs import run_page
from tests.helpers.runs import Run, pipeline, rows


class Recorder:
    def __init__(self):
        self.calls = []

    def start(self, out, settings):
        self.calls.append(("start", out))

    def log(self, kind, line):
        self.calls.append((kind, line))

    def close(self):
        self.calls.append(("close", None))

    def lines(self, kind):
        return json.loads(json.dumps([line for each, line in self.calls if each == kind]))


async def test_a_logger_gets_every_line_whatever_another_does(tmp_path):
    class Vandal:
        def log(self, kind, line):
            line.clear()
            raise OSError("no route")

    class Stillborn(Recorder):
        def start(self, out, settings):
            sys.exit("no key")

    recorder, stillborn = Recorder(), Stillborn()
    graph = pipeline(6, evaluations=[Evaluation(rows(2))])
    run = await Run(graph, tmp_path, loggers=[Vandal(), stillborn, recorder])

    assert recorder.calls[0] == ("start", tmp_path)
    assert recorder.calls[-1] == ("close", None)
    assert recorder.lines("metrics") == run.metrics
    assert recorder.lines("evals") == run.folder.read("evals")
    assert [sample["step"] for sample in recorder.lines("samples")] == [1, 2, 3]
    for sample in recorder.lines("samples"):
        [group] = (line for line in run.groups if line["row"] == sample["row"])
        assert sample["prompt"] == f"row {sample['row']}"
        assert sample["trajectories"] == [
            {"text": t["text"], "reward": t["reward"], "lag": group["step"] - 1 - t["versions"][0][0]}
            for t in group["trajectories"]
        ]
    assert stillborn.calls == []
    assert sorted(run.warnings) == [
        "the logger Stillborn could not start, and the run goes on without it: SystemExit: no key",
        "the logger Vandal failed (later failures are not shown): OSError: no route",
    ]


async def test_the_guides_logger_runs(tmp_path):
    run = await Run(pipeline(8), tmp_path, loggers=run_page("docs/watching.md")["loggers"])
    best = max(run.metrics, key=lambda line: line["reward_mean"])
    assert (tmp_path / "best.txt").read_text() == f"step {best['step']}\n"


async def test_a_logger_that_hangs_holds_up_neither_the_run_nor_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "BACKLOG", 4)
    monkeypatch.setattr(loggers, "CLOSE_SECONDS", 0.05)
    released = threading.Event()

    class Stuck:
        def log(self, kind, line):
            released.wait()

    run = await Run(pipeline(20), tmp_path, loggers=[Stuck()])
    released.set()
    assert len(run.metrics) == 10
    slow, left = run.warnings
    assert "misses lines" in slow
    assert "is left behind" in left


async def test_a_logger_hears_of_each_export_once_it_is_whole_and_before_its_evaluation(tmp_path):
    class SlowExport(ScriptedTrainer):
        def export(self, folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
            seen.update(path.name for path in tmp_path.glob("exports/*") if not any(path.iterdir()))
            time.sleep(0.1)
            Path(folder, "weights").touch()

    class Uploader:
        def log(self, kind, line):
            if kind == "exports" or (kind == "evals" and line["version"]):
                folder = Path(line.get("path", tmp_path / f"exports/step-{line['version']:06}"))
                heard.append((kind, line["version"], folder.name, (folder / "weights").exists()))

    seen, heard = set(), []
    graph = pipeline(
        8, learner={"trainer": SlowExport, "export_every": 2}, evaluations=[Evaluation(rows(2), every=2)]
    )
    await Run(graph, tmp_path, loggers=[Uploader()])
    assert heard[:3] == [
        ("exports", 2, "step-000002", True),
        ("evals", 2, "step-000002", True),
        ("exports", 4, "step-000004", True),
    ]
    assert sorted(heard[3:]) == [("evals", 4, "step-000004", True), ("exports", 4, "model", True)]
    assert seen == set(), "a draft was in exports/"


async def test_a_slow_logger_misses_no_export_and_may_finish_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "BACKLOG", 1)
    monkeypatch.setattr(loggers, "CLOSE_SECONDS", 0.1)

    class Uploader(Recorder):
        def log(self, kind, line):
            time.sleep(0.3 * (kind == "exports"))
            super().log(kind, line)

    await Run(pipeline(8, learner={"export_every": 2}), tmp_path, loggers=[uploader := Uploader()])
    assert [line["version"] for line in uploader.lines("exports")] == [2, 4, 4]


@pytest.mark.parametrize(
    ("given", "cause"), [([print], "it has no log"), ([Recorder], "not the class"), (Recorder(), "a list")]
)
def test_what_is_no_logger_is_refused(tmp_path, given, cause):
    with pytest.raises(ConfigError, match=cause):
        pipeline(2).run(out=tmp_path, loggers=given, dry_run=True)


def test_wandb_and_rich_are_imported_only_when_needed(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    assert parse_flags([]).loggers() == []
    assert [type(each) for each in parse_flags(["--wandb", "p"]).loggers()] == [Wandb]
    with pytest.raises(ConfigError, match="a W&B project needs a name"):
        parse_flags(["--wandb="]).loggers()
    code = "import sys, asyncrl.pipelines.cli; print({'wandb', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def records(path):
    """Of a .wandb file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces, block = path.read_bytes(), 7, b"", 32768
    while place + 7 <= len(data):
        if (left := block - place % block) < 7:
            place += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def read_wandb(folder):
    """The run's record, and each thing that was logged."""
    [path] = folder.glob("*.wandb")
    found = list(records(path))
    history = [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in found
        if record.HasField("history")
    ]
    return next(record.run for record in found if record.HasField("run")), history


def isolated(folder):
    """An environment with nothing of the user's own W&B, and no address but loopback."""
    names = ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    return dict.fromkeys(names, str(folder)) | quiet | {"NETRC": str(folder / "netrc")}


@pytest.fixture(autouse=True)
def no_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)


async def test_wandb_gets_everything_and_a_resumed_run_is_the_same_run(tmp_path, monkeypatch):
    for name, value in (isolated(tmp_path) | {"WANDB_MODE": "offline"}).items():
        monkeypatch.setenv(name, value)
    import wandb

    out, hook = tmp_path / "run", sys.excepthook
    try:
        for steps in (2, 4):
            logger = Wandb("trial", tags=["mine"])
            logger.check()
            run = Run(pipeline(20, evaluations=[Evaluation(rows(2))]), out, steps=steps, loggers=[logger])
            run.supervisor._record["settings"] = {"steps": steps}
            assert (await run).warnings == []
    finally:
        wandb.teardown()
    assert sys.excepthook is hook

    folders = sorted((out / "wandb").glob("offline-run-*"))
    (first, before), (second, after) = map(read_wandb, folders)
    assert first.run_id == second.run_id
    assert second.project == "trial"
    assert second.display_name == "run"
    assert list(second.tags) == ["mine"]
    assert {item.key: item.value_json for item in second.config.update}["steps"] == "4"
    steps = [line for line in before + after if "reward_mean" in line]
    for logged, line in zip(steps, run.metrics, strict=True):
        assert logged["step"] == line["step"]
        assert logged["reward_mean"] == line["reward_mean"]
        assert logged["lag._type"] == "histogram"
        assert logged["lag.values"] == line["lag_counts"]
    evals = [(line["version"], line["eval/eval/reward_mean"]) for line in before + after if "version" in line]
    assert evals == [(line["version"], line["reward_mean"]) for line in run.folder.read("evals")]
    tables = [json.loads(path.read_text()) for path in (out / "wandb").glob("offline-*/files/media/table/*")]
    shown = [dict(zip(table["columns"], row, strict=True)) for table in tables for row in table["data"]]
    said = {(g["step"], f"row {g['row']}", t["text"]) for g in run.groups for t in g["trajectories"]}
    assert {row["step"] for row in shown} == {1, 2, 3, 4}
    assert {(row["step"], row["prompt"], row["text"]) for row in shown} <= said


@pytest.mark.slow
@pytest.mark.parametrize(("project", "cause"), [("trial", "W&B has no key"), ("a/b", "cannot contain")])
def test_wandb_without_a_key_or_a_valid_name_is_refused_in_one_line(tiny, tmp_path, project, cause):
    command = [*TRAIN, *make_project(tmp_path), "--model", tiny(), "--wandb", project]
    done = call(command, tmp_path, **isolated(tmp_path))
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert cause in line


@pytest.mark.slow
def test_a_wandb_server_that_never_answers_keeps_neither_the_run_nor_its_process(tmp_path):
    code = """
import asyncio, sys
from asyncrl.monitoring import loggers
from asyncrl.pipelines import Wandb
from tests.helpers.runs import Run, pipeline
loggers.CLOSE_SECONDS = 10
(logger := Wandb("trial")).check()
run = asyncio.run(Run(pipeline(6), sys.argv[1], loggers=[logger]).finish())
print(len(run.metrics), run.warnings)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = os.environ | isolated(tmp_path) | {"WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40}
        out = subprocess.check_output([sys.executable, "-c", code, tmp_path / "run"], env=env, timeout=120)
    assert out.startswith(b"3 ['the logger Wandb did not finish")
