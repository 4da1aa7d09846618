"""`asyncrl probe`, with scripted replies in this process, and as a command on a real engine."""

import json
import re
import sys
from functools import partial
from pathlib import Path

import pytest

from asyncrl import ConfigError
from asyncrl.pipelines import Pipeline, preflight
from asyncrl.pipelines.cli import local_engine, probe, train
from asyncrl.pipelines.flags import Flags
from asyncrl.testing import run_scripted
from asyncrl.testing.runner import _ReplyingEngine
from tests.helpers.commands import call

REWARDS = r"""
import asyncio

def zero(completion, row):
    return 0.0

def even(completion, row):
    return float(len(completion) % 2 == 0)

def long(completion, row):
    return float(len(completion) > 20 or completion == str(row["answer"]))

def often_raises(completion, row):
    return row["city"] if len(completion) % 3 == 0 and "boxed" not in completion else even(completion, row)

async def faulty(completion, row):
    if completion == "slow":
        await asyncio.sleep(60)
    if completion == "raises":
        raise KeyError("city")
    return float("nan") if completion == "nan" else float(completion == "7")

class Tires:
    def __init__(self):
        self.answers = [True] * 3

    def choose(self, candidate):
        return self.answers.pop()

class Refuses:
    def choose(self, candidate):
        return False

async def nasty(completion, row):
    if completion == "raises":
        raise ValueError(row["question"])
    return {row["question"]: len(completion), "\x1b[1m": 0}
"""
REPLIES = ["I think it is 7", "I think it is 8"]


def write_rows(name, count, **row):
    rows = ({"question": f"{name} {n}: 3 + 4?", "answer": 7} | row for n in range(count))
    Path(f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("rewards.py").write_text(REWARDS)
    write_rows("a", 40)


@pytest.fixture
def scripted(monkeypatch, capsys):
    """Runs the command with these replies in place of a model. Returns its text, and its last line."""
    monkeypatch.setattr(preflight, "check_model", lambda graph: None)
    monkeypatch.setattr(local_engine, "LOOPBACK_ONLY", {})

    def run(flags, replies=REPLIES):
        monkeypatch.setattr(local_engine, "build_engine", partial(_ReplyingEngine, replies=replies))
        code = 0
        try:
            probe.main(["--engine", "transformers", "--data", "a.jsonl", *flags.split()])
        except SystemExit as stop:
            code = stop.code
        return outcome(capsys.readouterr().out, code)

    return run


def outcome(printed, code):
    text, _, last = printed.rstrip().rpartition("\n")
    line = json.loads(last)
    assert code == (0 if line["ready"] else 1)
    return re.sub(r"\n {5}(?=\S)", " ", text), line


def kinds(line):
    return [each["kind"] for each in line["findings"]]


def test_a_good_set_up_shows_its_samples_and_writes_nothing(scripted, tmp_path):
    Path("run.toml").write_text('group_size = 6\nsteps = 1\nout = "run"\n')
    before = set(tmp_path.iterdir())
    text, line = scripted("--config run.toml")
    assert (line["ready"], line["groups"], line["findings"], line["length_mean"]) == (True, 32, [], 15)
    assert "32 groups of 6 samples, from 32 rows" in text
    assert "Ready to train: no problem found" in text
    best, worst = text.split("\n=== ")[1:3]
    assert re.match(r"the best sample: reward 1, (.|\n)*it is 7", best)
    assert re.match(r"the worst sample: reward 0, (.|\n)*it is 8", worst)
    assert set(tmp_path.iterdir()) == before
    quiet, same = scripted("--config run.toml --quiet")
    assert quiet.startswith("Ready to train")
    assert same == line


@pytest.mark.parametrize(
    ("flags", "replies", "expected"),
    [
        ("--reward rewards.py:zero", REPLIES, ["constant_reward"]),
        ("", ["8", "9"], ["too_hard"]),
        ("--max-new-tokens 8", REPLIES, ["truncated"]),
        ("--max-episode-tokens 8", REPLIES, ["truncated"]),
        ("--max-new-tokens 8 --reward rewards.py:zero", REPLIES, ["constant_reward", "truncated"]),
        ("", ["7", "It is 7"], ["too_easy"]),
    ],
)
def test_it_names_the_cause_of_equal_rewards(scripted, flags, replies, expected):
    _, line = scripted(f"--groups 8 {flags}", replies)
    assert not line["ready"]
    assert kinds(line) == expected


def test_rows_without_answers_leave_the_cause_open(scripted):
    Path("a.jsonl").write_text('{"prompt": "Why?"}\n')
    text, line = scripted("--groups 4 --reward rewards.py:zero")
    assert kinds(line) == ["constant_reward"]
    assert "own answers" not in text


def test_it_tells_the_ways_in_which_a_reward_fails(scripted):
    flags, replies = "--reward rewards.py:faulty --reward-timeout 0.2", ["7", "8", "slow", "raises", "nan"]
    text, line = scripted(flags, replies)
    assert sorted(kinds(line)) == ["reward_invalid", "reward_raises", "reward_timeout"]
    assert "the reward faulty failed: KeyError: 'city'" in text
    assert "=== a sample that failed" in text
    text, line = scripted(f"{flags} --reward-on-timeout 0", ["7", "slow"])
    assert (kinds(line), line["failed_mean"]) == (["reward_timeout"], 0)
    _, line = scripted("--reward rewards.py:faulty --episode-timeout 0.5", ["slow"])
    assert (kinds(line), line["reward_mean"]) == (["episode_fails"], None)


def test_no_text_can_act_on_the_terminal(scripted):
    nasty = "\x1b]0;title\x07\x1b[2J\r\u202e\n=== forged"
    write_rows("a", 4, question=nasty)
    text, _ = scripted("--reward rewards.py:nasty", [nasty, nasty * 500, "raises"])
    assert text.replace("\n", "").isprintable()
    assert "\\x1b[2J" in text
    assert "\n=== forged" not in text


def test_it_samples_what_training_samples_first(scripted, monkeypatch):
    write_rows("b", 3)
    flags = "--data b.jsonl@0.5 --seed 3 --group-size 3 --temperature 0.7 --max-new-tokens 20 --stop !"
    requests, sample = [], _ReplyingEngine.sample

    def recorded(engine, request):
        requests.append((request.prompt, request.sampling, request.seed))
        return sample(engine, request)

    monkeypatch.setattr(_ReplyingEngine, "sample", recorded)
    text, _ = scripted(f"{flags} --groups 12")
    assert "b: signal in" in text
    probed, requests[:] = set(requests), []

    def run(flags: Flags, graph: Pipeline):
        run_scripted(graph, REPLIES, steps=flags.steps, seed=flags.seed)

    monkeypatch.setattr(Flags, "run", run)
    train.main(f"--data a.jsonl {flags} --groups-per-step 6 --steps 2".split())
    assert len(probed) == 36
    assert probed == set(requests)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--groups 0", "--groups must be a whole number of at least 1"),
        ("--group-size 1", "a group of one cannot train"),
        ("--temperature 0", "temperature 0 cannot train"),
        ("--eval-data nowhere.jsonl", "cannot read nowhere.jsonl"),
        ("--keep-best", "--keep-best needs --eval-data"),
        ("--curriculum rewards.py:Tires", "(?s)Tires failed in choose, .*IndexError"),
        ("--curriculum rewards.py:Refuses", "the curriculum Refuses skipped .* rows in a row"),
    ],
)
def test_bad_flags_are_refused(scripted, flags, message):
    with pytest.raises(ConfigError, match=message):
        scripted(flags)


def test_a_dry_run_loads_no_model(scripted, monkeypatch, capsys):
    monkeypatch.setattr(local_engine, "build_engine", lambda settings: pytest.fail("it built an engine"))
    probe.main(["--data", "a.jsonl", "--dry-run"])
    assert "the settings pass the checks" in capsys.readouterr().out


def test_an_engine_that_breaks_ends_the_probe(scripted, monkeypatch):
    async def run(engine):
        raise MemoryError("no room")

    monkeypatch.setattr(_ReplyingEngine, "run", run)
    with pytest.raises(MemoryError, match="no room"):
        scripted("--reward rewards.py:faulty", ["slow"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected", "words"),
    [
        ("--reward rewards.py:even", [], "Ready to train: no problem found"),
        ("--reward rewards.py:zero", ["constant_reward"], "Every reward is 0"),
        ("--reward rewards.py:long --max-new-tokens 2", ["truncated"], "why every reward is 0"),
        ("--reward rewards.py:often_raises", ["reward_raises"], "KeyError: 'city'"),
        ("--reward rewards.py:even --max-prompt-tokens 99", ["long_prompts"], "more than 99 tokens"),
    ],
)
def test_the_command_on_a_real_engine(tiny, tmp_path, flags, expected, words):
    with Path("a.jsonl").open("a") as rows:
        rows.write((json.dumps({"question": "?" * 200, "answer": 7}) + "\n") * 50)
    stops = [f"--stop={letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]  # a random model seldom ends
    command = [sys.executable, "-m", "asyncrl", "probe", "--model", tiny(), "--engine", "transformers"]
    command += [*stops, *f"--data a.jsonl --groups 8 --out run --max-new-tokens 100 {flags}".split()]
    done = call(command, tmp_path)
    assert done.stdout.endswith("}\n"), done.stderr
    text, line = outcome(done.stdout, done.returncode)
    assert (kinds(line), line["ready"]) == (expected, not expected)
    assert words in text
    assert not Path("run").exists()
