"""`asyncrl show`."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest

from asyncrl import ConfigError, Limits, Sampling
from asyncrl.actors import Buffer, Generator
from asyncrl.testing.runner import _ReplyingEngine
from tests.helpers.agents import agent_pipeline, show, transcripts
from tests.helpers.docs import run_page
from tests.helpers.paths import ROOT, STORED
from tests.helpers.runs import Run, pipeline


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return asyncio.run(Run(agent_pipeline(), tmp_path_factory.mktemp("run")).finish()).folder.path


def shown(*flags):
    found = re.findall(r"^=== step (\d+), (\w+) row (\d+).* episode (\d+):", show(*flags)[0], re.MULTILINE)
    return [(int(step), source, int(row), int(episode)) for step, source, row, episode in found]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", lambda t: True),
        ("--step 4", lambda t: t["step"] == 4),
        ("--step 0-2", lambda t: t["step"] <= 2),
        ("--source eval", lambda t: t["evaluation"]),
        ("--source second --row 0", lambda t: (t["source"], t["row"]) == ("second", 0)),
        ("--max-reward 1", lambda t: t["row"] == 0),
        ("--min-reward 2 --max-reward 4", lambda t: t["row"] and t["finish"] != "error"),
        ("--finish error", lambda t: t["reward"] is None),
    ],
)
def test_the_filters_choose_episodes_in_the_order_of_their_steps(out, flags, wanted):
    found = shown(out, *flags.split(), "--last", 0)
    expected = [(t["step"], t["source"], t["row"], t["episode"]) for t in transcripts(out) if wanted(t)]
    assert expected
    assert sorted(found) == sorted(expected)
    assert [step for step, *_ in found] == sorted(step for step, *_ in found)


def test_by_default_it_prints_the_last_ten_and_says_so(out):
    assert shown(out) == shown(out, "--last", 0)[-10:]
    assert f"episodes that match: {len(transcripts(out))}; these are the last 10" in show(out)[1]
    assert show(out, "--step", 99) == ("", "no episode matches\n")


def test_it_shows_reasoning_errors_and_what_a_stage_changed(out):
    text = show(out, "--row", 1, "--last", 1)[0]
    assert "assistant (given) reasons:\n    I should add\n" in text
    assert 'calls add:\n    a: 3\n    b: "4"\n' in text
    now, before = map(float, re.findall(r"reward (\d\.\d+)", text))
    assert ("before the stages:" in text, now) == (True, pytest.approx(2 * before, abs=1e-4))
    text = show(out, "--finish", "error", "--last", 1)[0]
    assert re.search(
        r"no reward, raised.*user:\n    row 3\n.*error:\n    Traceback.*KeyError", text, re.DOTALL
    )


async def test_it_says_where_each_turn_starts_from(tmp_path):
    async def rollout(row, policy):
        task, again = {"role": "user", "content": "task"}, {"role": "\x1b\n=== user", "content": "again"}
        first = await policy.chat([task])
        await policy.chat([task, first.message, again])
        await policy.chat([task, first.message, task])
        await policy.chat([task, again])
        await policy.sample(policy.encode("tokens"))
        await policy.chat("one too many")

    await Run(pipeline(1, env=rollout, generator={"limits": Limits(turns=5)}), tmp_path)
    text = show(tmp_path, "--finish", "limit", "--last", 1)[0]
    assert re.findall(r"^--- (.*) \(", text, re.MULTILINE) == [
        "turn 1",
        "turn 2",
        "turn 3, going on from turn 1",
        "turn 4, keeping only the first message of turn 1",
        "turn 5, a new conversation",
        "turn 6, a new conversation",
    ]
    assert "text to continue:\n    tokens\n" in text
    assert (
        "then no reply)\nuser:\n    one too many\n--- result\nlimit:\n    the episode has had its 5" in text
    )
    assert "\n\\x1b\\n=== user:\n" in text


def test_text_stays_text_in_any_encoding_and_a_closed_pipe_is_no_error(out, tmp_path):
    log = shutil.copytree(out, tmp_path / "run") / "transcripts/training.jsonl"
    log.write_text(log.read_text().replace("row 0", "row \N{SNOWMAN}") * 20)
    command = (
        f"set -o pipefail; PYTHONIOENCODING=ascii {sys.executable} -m asyncrl show run --last 0 | head -99"
    )
    done = subprocess.run(["bash", "-c", command], cwd=tmp_path, capture_output=True)
    text = done.stdout.decode()
    assert (done.returncode, done.stderr) == (0, b"")
    assert "row \\u2603" in text
    assert "    \\x1b]0;title\\x07\\x1b[2J[bold]x[/bold] <script>alert(1)</script>\\r\\u202e\n" in text
    assert text.replace("\n", "").isprintable()
    assert "\n    === step 9\n    user:\n" in text


@pytest.mark.usefixtures("simulated_clock")
async def test_a_run_that_is_going_shows_its_steps_so_far(tmp_path):
    task = await Run(agent_pipeline(step_seconds=1), tmp_path).reach(2)
    await asyncio.sleep(0.5)
    steps = re.findall(r"^=== step (\d+).*, trained$", show(tmp_path, "--last", 0)[0], re.MULTILINE)
    assert (steps, task.done()) == (["1"] * 8 + ["2"] * 8, False)
    await task


def test_a_torn_last_line_is_left_out_and_a_damaged_one_is_named(out, tmp_path):
    log = shutil.copytree(out, tmp_path / "run") / "transcripts/training.jsonl"
    whole = log.read_text()
    log.write_text(whole + '{"step": 5, "so')
    assert show(tmp_path / "run") == show(out)
    log.write_text('{"step": "one"}\n' + whole)
    with pytest.raises(ConfigError, match=r"training\.jsonl, line 1 is damaged"):
        show(tmp_path / "run")
    log.write_text(json.dumps(transcripts(out, "training")[0] | {"turns": [7]}) + "\n")
    with pytest.raises(ConfigError, match="row 0 at step 1 is damaged"):
        show(tmp_path / "run")


async def test_deleted_transcripts_start_afresh_however_often_their_checkpoint_resumes(tmp_path):
    await Run(agent_pipeline(), tmp_path / "run", steps=1)
    shutil.rmtree(tmp_path / "run/transcripts")
    shutil.copytree(tmp_path / "run/checkpoints", tmp_path / "saved")
    for _ in range(2):
        await Run(agent_pipeline(), tmp_path / "run", steps=4)
        shutil.rmtree(tmp_path / "run/checkpoints")  # as if it was killed before its next save
        shutil.copytree(tmp_path / "saved", tmp_path / "run/checkpoints")
    titles = re.findall(r"^=== .*", show(tmp_path / "run", "--last", 0)[0], re.MULTILINE)
    assert len(titles) == len(set(titles))
    assert {title.split()[2] for title in titles if title.endswith(", trained")} == {"2,", "3,", "4,"}


def test_a_run_without_transcripts_shows_the_models_text():
    text, note = show(STORED / "run", "--step", 2, "--row", 2)
    assert text.count("=== step 2, train row 2, episode") == text.count("\nassistant:\n") == 4
    assert "the model's text alone, from groups.jsonl" in note


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 3-1", "needs a step, or a range such as 10-20, not '3-1'"),
        ("--step last", "needs a step"),
        ("--last -1", "--last must be a whole number of at least 0"),
        ("--min-reward 2 --max-reward 1", "no reward is from --min-reward 2 to --max-reward 1"),
        ("--min-reward nan", "no reward is from"),
        ("", "is not a run's folder"),
    ],
)
def test_wrong_input_is_refused(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        show(tmp_path, *flags.split())


def test_the_docs_commands_run_and_print_what_the_docs_say(out, tmp_path):
    page = (ROOT / "docs/watching.md").read_text()
    commands = re.findall(r"^asyncrl show RUN(.*?)#", page, re.MULTILINE)
    assert [bool(shown(out, *flags.split())) for flags in commands] == [True] * 4

    defined = run_page("docs/watching.md")
    graph = defined["graph"]._graph
    generator = {"engine": partial(_ReplyingEngine, replies=defined["reply"])}
    env, sources = graph.the(Generator).env, graph.the(Buffer).sources
    asyncio.run(Run(pipeline(sources, env=env, generator=generator, sampling=Sampling()), tmp_path).finish())
    before, after = page.partition("```text\n")[2].partition("```")[0].split("...")
    text = show(tmp_path)[0]
    assert text.startswith(before)
    assert after in text
