"""What a run shows, with a terminal and without."""

import asyncio
import io
import os
import pty
import re
import subprocess
import sys

import pytest
from rich.cells import cell_len
from rich.console import Console

from asyncrl import RunError, SingleTurn
from asyncrl.actors import Map
from asyncrl.monitoring.dashboard import View
from asyncrl.monitoring.live import LiveProgress
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.runtime import queue_depths
from tests.helpers.paths import STORED
from tests.helpers.runs import Run, pipeline, read
from tests.helpers.terminal import screen

HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b1m[bold]x[/] :smile:"
SHOWN = r"\x1b[2J\x1b]0;title\x07\x9b1m[bold]x[/] :smile:"


@pytest.fixture
async def lines(tmp_path):
    metrics = (await Run(pipeline(8), tmp_path)).metrics
    return [line | {"seconds": 10, "elapsed": 10 * line["step"], "train_seconds": 9} for line in metrics]


def test_start_up_shows_each_phase_and_who_is_not_ready():
    view = View()
    view.enter("starting Ray", (), 0)
    view.enter("loading", ["learner", "generator[1]"], 5)
    shown = [line.strip() for line in screen(view, now=70).splitlines()]
    assert shown == ["0:05  starting Ray", "1:05  loading: waiting for learner, generator[1]"]
    view.starting = ["learner", *(f"generator[{n}]" for n in range(8))]
    assert screen(view, now=70).strip().endswith("waiting for learner, generator x8")


@pytest.mark.parametrize("width", [40, 80, 160])
def test_the_view_fits_and_model_output_stays_text(lines, width):
    view = View()
    view.begin([], 1000, 0)
    for line in lines:
        view.add(line, 100)
    trajectory = {"text": "漢" * 500 + "\n[/]\x1b", "reward": None, "lag": 1}
    view.sample = {"row": 0, "prompt": HOSTILE, "trajectories": [trajectory]}
    shown = screen(view, width, now=104)
    assert len(shown.splitlines()) < 24
    assert max(map(cell_len, shown.splitlines())) <= width
    assert SHOWN[: width - 8] in shown
    assert r"[/]\x1b" in re.sub(r"\s", "", shown)
    assert not set(shown) & set("\x1b\x07\x9b")
    if width >= 80:
        for expected in (
            "4/1,000",
            "0:44 gone, 2:45:56 left",
            "6 tokens/s",
            "bottleneck is the learner",
            "90%",
        ):
            assert expected in shown


def test_a_run_of_unknown_length_and_of_an_older_release_is_shown_in_ascii():
    view = View()
    view.begin(read(STORED / "run", "metrics"), None, 0)
    shown = screen(view, ascii_only=True)
    assert shown.isascii()
    assert "step    2  0:02 gone\n" in shown
    assert "reward  0.529" in shown


async def test_the_live_view_shows_the_queues_around_a_slow_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(queue_depths, "POLL_SECONDS", 0.01)
    progress = LiveProgress(None, Console(file=io.StringIO(), width=80, force_terminal=True))
    seen = asyncio.Event()

    async def judge(group):
        await seen.wait()
        return group

    stage = Map(judge, concurrency=1, replicas=2)
    task = asyncio.ensure_future(Run(pipeline(8, stage, groups_per_step=4), tmp_path, progress=progress))
    while not re.search("stage judge .* 2/2 in, 0/128 out", shown := screen(progress._view)):
        assert not task.done()
        await asyncio.sleep(0.01)
    seen.set()
    await task
    assert "8/8 groups leased" in shown
    assert "0/8 groups ready" in shown
    last = progress._console.file.getvalue()
    assert "2/2" in last
    assert "bottleneck is" in last
    assert "row 7" in last


async def test_without_a_terminal_it_is_a_line_a_step_and_errors_stay_text(tmp_path, capsys):
    async def reward(completion, row):
        if row["n"] == 0:
            raise ValueError(HOSTILE)
        return float(completion[0])

    await Run(pipeline(5, env=SingleTurn(reward)), tmp_path, progress=Progress(2, quiet=False))
    out, err = capsys.readouterr()
    _ready, first, second, diagnosis = out.splitlines()
    assert first[:17] == "step 1/2 | reward"
    assert second[:17] == "step 2/2 | reward"
    assert diagnosis.startswith("The bottleneck is")
    assert SHOWN in err
    assert "\x1b" not in err

    with pytest.raises(RunError, match=re.escape(SHOWN)):
        await Run(pipeline(1, env=SingleTurn(reward)), tmp_path / "hopeless")


@pytest.mark.slow
def test_a_run_on_a_terminal_draws_the_view_and_leaves_the_cursor_shown(tmp_path):
    code = "import sys; from tests.helpers.runs import pipeline\n"
    code += "pipeline(8, step_seconds=0.5).run(out=sys.argv[1])"
    ours, theirs = pty.openpty()
    env, output = os.environ | {"TERM": "xterm", "COLUMNS": "80"}, b""
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdout=theirs, stderr=theirs, env=env
    ) as run:
        os.close(theirs)
        try:
            while piece := os.read(ours, 4096):
                output += piece
        except OSError:  # how Linux says that the other end has closed
            os.close(ours)
    assert run.returncode == 0, output
    for expected in (b"starting Ray", b"4/4", b"groups leased", b"bottleneck is the learner", b"done;"):
        assert expected in output
    assert b"step 1 |" not in output
    assert output.index(b"\x1b[?25h") < output.index(b"ready after") > output.rindex(b"\x1b[?25l")
