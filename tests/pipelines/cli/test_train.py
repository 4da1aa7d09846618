import asyncio
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from asyncrl import ConfigError, RunError, Trajectory, load_rows
from asyncrl.pipelines import cli, parse_flags
from tests.helpers.commands import TRAIN, call, make_project
from tests.helpers.paths import EXAMPLES
from tests.helpers.runs import audit, read


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder to call `main` in. What that leaves in this interpreter is undone afterwards."""
    make_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # With Ray's address unusable, getting as far as Ray would give another error.
    monkeypatch.setenv("RAY_ADDRESS", "no://ray")
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("flags", "data", "cause"),
    [
        ("--max-stale 1", None, "unrecognized arguments: --max-stale"),
        ("--steps many", None, "--steps"),
        ("--steps 0", None, "steps must be"),
        ("--group-size 1", None, "a group of one"),
        ("--temperature 0", None, "temperature 0"),
        ("--max-staleness -1", None, "max_staleness"),
        ("--data nowhere.jsonl", None, "cannot read nowhere.jsonl"),
        ("--eval-data nowhere.jsonl", None, "cannot read nowhere.jsonl"),
        ("--data gsm8k", None, "pass --data FILE.jsonl"),
        ("--model nobody/nothing", None, "nobody/nothing is not a folder"),
        ("--model .", None, "no readable config.json"),
        ("--reward reward.py", None, "FILE.py:NAME"),
        ("--reward reward.py:other", None, "no function named other"),
        ("--reward nowhere.py:score", None, "does not exist"),
        ("--out data.jsonl/run", None, "cannot write to"),
        ("--out runtime_resources/working_dir_files/_ray_pkg_0/run", None, "which Ray may delete"),
        ("", b"", "has no rows"),
        ("", b'{"text": "a"}', "no 'prompt' or 'question' column; it has 'text'"),
        ("", b'{"prompt": "a"}', "no 'answer' column"),
        ("", b'{"prompt": "a", "answer": "Paris"}', "row 0: the answer must be a number"),
        ("", b'{"prompt": "a", "answer": 1}\n\n{"prompt": ', "data.jsonl, line 3 is not JSON"),
        ("", b'{"prompt": "a"}\n["b"]', "line 2 holds a list"),
        ("", '{"prompt": "é"}'.encode("cp1252"), "line 1 is not UTF-8"),
        ("--max-new-tokens 512", None, "the model's context only 512"),
        ("--prompt-template {city}", None, "line 1, row 0: no 'city' column"),
        ("--reward reward.py:broken", None, "the reward broken failed: KeyError: 'city'"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line(tiny, project, capfd, flags, data, cause):
    if data is not None:
        (project / "data.jsonl").write_bytes(data)
    arguments = ["train", "--model", tiny(), "--max-new-tokens", "8", *flags.split()]
    arguments += [] if "--data " in flags else ["--data", "data.jsonl"]
    capfd.readouterr()
    with pytest.raises((ConfigError, RunError)) as caught:
        cli.main(arguments)
    sys.excepthook(caught.type, caught.value, caught.tb)  # as the interpreter does before it exits with 1
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert not (project / "runs").exists()


def test_a_refusal_exits_with_1_and_shows_no_traceback(tiny, project):
    """This refusal comes late, and is caused by an exception in the user's code."""
    flags = "--data data.jsonl --max-new-tokens 8 --reward reward.py:broken".split()
    done = call([*TRAIN, "--model", tiny(), *flags], project)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert "the reward broken failed: KeyError: 'city'" in line


def test_a_byte_order_mark_and_blank_lines_change_nothing(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(b'\xef\xbb\xbf{"answer": "007"}\r\n\r\n{"answer": 7}')
    assert load_rows(tmp_path / "rows.jsonl") == [{"answer": "007"}, {"answer": 7}]


def test_a_reward_file_travels_with_its_siblings_to_a_node_that_lacks_them(tmp_path):
    (project := tmp_path / "project").mkdir()
    make_project(project)
    dump = "import pickle, asyncrl; pickle.dump(asyncrl.SingleTurn('reward.py:score'), open('../env', 'wb'))"
    assert call([sys.executable, "-c", dump], project).returncode == 0
    shutil.rmtree(project)
    use = "import pickle; env = pickle.load(open('env', 'rb'))\n"
    use += "print(env._rewards.all[0]._function('queue', {})['vowels'])"
    assert call([sys.executable, "-c", use], tmp_path).stdout == "4\n"


def test_giving_one_limit_lifts_the_presets_other(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    flags = parse_flags(["--preset", "laptop", "--epochs", "2", "--lr", "1e-4"])
    assert flags.steps is None
    assert flags.epochs == 2
    assert flags.lr == 1e-4
    assert flags.max_new_tokens == 16


@pytest.mark.slow
def test_the_example_and_the_command_build_the_same_pipeline(tiny, tmp_path):
    flags = [*make_project(tmp_path), "--model", tiny(), "--dry-run"]
    flags += "--eval-data data.jsonl --steps 3 --epochs 2 --group-size 3 --temperature 0.5".split()
    flags += "--lora-rank 4 --loss cispo --kl 0.1 --reduction constant --filter-flat --eval-every 2".split()
    flags += "--lr 0.1 --seed 4 --checkpoint-every 7".split()
    flags += "--max-staleness 1 --on-stale drop --engine transformers --generators 2 --learners 2".split()
    example = call([sys.executable, EXAMPLES / "gsm8k_fully_async.py", *flags], tmp_path)
    assert json.loads(example.stdout) == json.loads(call([*TRAIN, *flags], tmp_path).stdout)


def test_train_writes_a_run_and_never_overwrites_one(tiny, tmp_path):
    command = [*TRAIN, *make_project(tmp_path), "--model", tiny(), "--eval-data", "data.jsonl"]
    done = call(command, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "step 3 | reward" in done.stdout
    assert "eval at version 3" in done.stdout
    out = tmp_path / "run"
    audit(out)
    assert [(line["version"], line["rows"]) for line in read(out, "evals")] == [(0, 6), (3, 6)]
    assert "reward/vowels" in read(out, "metrics")[0]
    assert json.loads((out / "run.json").read_text())["format"] == 1

    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    again = call(command, tmp_path)
    assert again.returncode == 0
    assert "finished already" in again.stdout
    (tmp_path / "fewer.jsonl").write_text('{"prompt": "?"}')
    changes = {
        "data was train: 6 rows": "--data=fewer.jsonl",
        "model was": f"--model={tiny('qwen2')}",
        "order was": "--seed=1",
    }
    for difference, flag in changes.items():
        kept = [word for word in command if word != "--data=data.jsonl" or "data" not in flag]
        other = call([*kept, flag], tmp_path)
        assert other.returncode == 1
        assert f"already holds a run: its {difference}" in other.stderr
    other = call([*command, "--lr=0.5", "--loss=cispo"], tmp_path)
    assert other.returncode == 1
    assert "learner.lr was 3e-06, and is now 0.5; learner.loss.function was ppo(" in other.stderr
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before
    assert out / "model/model.safetensors" in before


@pytest.mark.slow
def test_a_runs_config_repeats_it_from_another_directory(tiny, tmp_path):
    flags = [*make_project(tmp_path), "--model", tiny(), "--max-staleness=0", "--steps=2", "--seed=3"]
    flags += ["--lr=0.01", "--warmup-steps=0", "--weight-decay=0.1", "--checkpoint-every=0"]
    assert call([*TRAIN, *flags], tmp_path).returncode == 0
    (elsewhere := tmp_path / "elsewhere").mkdir()
    done = call([*TRAIN, "--config", "../run/config.toml", "--out", "run"], elsewhere)
    assert done.returncode == 0, done.stderr
    first, second = tmp_path / "run", elsewhere / "run"
    assert (second / "config.toml").read_text() == (first / "config.toml").read_text()
    assert [line["lr"] for line in read(second, "metrics")] == [0.01, 0.01]
    weights = (load_file(each / "model/model.safetensors") for each in (first, second))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("own_csv", "reward/correct"),
        pytest.param("calculator", "info/tool_calls", marks=pytest.mark.slow),
        ("openai_agent", "reward_mean"),
        pytest.param("agents_sdk", "reward_mean", marks=pytest.mark.slow),
        pytest.param("skyrl_env", "reward_mean", marks=pytest.mark.slow),
    ],
)
def test_a_short_example_runs(tiny, tmp_path, name, metric):
    example = EXAMPLES / f"{name}.py"
    done = call([sys.executable, example, tiny(max_position_embeddings=2048), "2"], tmp_path)
    assert done.returncode == 0, done.stderr
    [out] = (tmp_path / "runs").iterdir()
    audit(out)
    [_, last] = read(out, "metrics")
    assert metric in last
    assert last["episodes_lost"] == 0


@pytest.mark.slow
def test_the_example_that_starts_with_sft_runs(tiny, tmp_path):
    done = call([sys.executable, EXAMPLES / "sft_then_rl.py", tiny(), "2"], tmp_path)
    assert done.returncode == 0, done.stderr
    warm_up, out = sorted((tmp_path / "runs").iterdir())
    audit(warm_up)
    audit(out)
    assert (out / "best/model.safetensors").is_file()


@pytest.mark.slow
def test_the_lookup_example_runs(tiny, tmp_path):
    flags = ["--model", tiny(max_position_embeddings=4096), "--steps", "2", "--groups-per-step", "2"]
    done = call([sys.executable, EXAMPLES / "lookup.py", *flags, "--out", tmp_path / "run"], tmp_path)
    assert done.returncode == 0, done.stderr
    audit(tmp_path / "run")
    assert [line["episodes_lost"] for line in read(tmp_path / "run", "metrics")] == [0, 0]


@pytest.mark.slow
def test_the_distillation_example_moves_the_student_towards_its_teacher(tiny, tmp_path):
    teacher = tiny(initializer_range=0.02)
    done = call([sys.executable, EXAMPLES / "distillation.py", tiny(), teacher, "100"], tmp_path)
    assert done.returncode == 0, done.stderr
    kl = [line["loss/kl"] for line in read(next((tmp_path / "runs").iterdir()), "metrics")]
    assert sum(kl[-20:]) < sum(kl[:20])


def test_flags_mix_files_add_rewards_and_name_columns(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        Path(f"{name}.csv").write_text("Sum;Result\n2+2;4\n")
    flags = "--data a.csv@3 --data b.csv --eval-data a.csv --eval-data b.csv --reward math@0.5 --reward gsm8k"
    flags = parse_flags(
        [
            *flags.split(),
            "--prompt-column=sum",
            "--answer-column=result",
            "--system-prompt=Hi",
            r"--prompt-template=Add:\n{prompt}",
        ]
    )
    sources, env = flags.sources(), flags.env()
    assert [(source.name, source.weight) for source in sources] == [("a", 3), ("b", None)]
    assert [evaluation.name for evaluation in flags.evaluations()] == ["eval-a", "eval-b"]
    assert [message["content"] for message in env.prompt(sources[0].rows[0])] == ["Hi", "Add:\n2+2"]

    async def score():
        scores = await env._score([Trajectory((), "It is 4")], sources[0].rows[0])
        await env.aclose()
        return scores

    assert asyncio.run(score()) == [{"math": 0.5, "gsm8k": 1}]


@pytest.mark.slow
def test_the_hubs_own_error_is_shown(tmp_path):
    class BadGateway(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(502)

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), BadGateway) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        done = call([*TRAIN, "--preset", "laptop"], tmp_path, HF_HOME=str(tmp_path), **hub)
        server.shutdown()
    assert "502" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_judge_example_runs(tiny, tmp_path):
    done = call([sys.executable, EXAMPLES / "judge.py", tiny()], tmp_path)
    assert done.returncode == 0, done.stderr
    [out] = (tmp_path / "runs").iterdir()
    audit(out)
    assert "reward/brevity" in read(out, "metrics")[-1]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_laptop_preset_learns(tmp_path, seed):
    command = [sys.executable, EXAMPLES / "gsm8k_fully_async.py", "--preset", "laptop", "--seed", str(seed)]
    subprocess.run([*command, "--out", tmp_path], check=True)
    audit(tmp_path)
    rewards = [line["reward_mean"] for line in read(tmp_path, "metrics")]
    assert (sum(rewards[-4:]) - sum(rewards[:4])) / 4 >= 0.3


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_laptop_preset_rolls_back_from_too_high_a_rate_and_learns(tmp_path):
    command = [sys.executable, EXAMPLES / "gsm8k_fully_async.py", "--preset", "laptop", "--out", tmp_path]
    flags = ["--lr=1.6e-4", "--steps=64", "--on-collapse=rollback", "--checkpoint-every=8"]
    subprocess.run([*command, *flags], check=True)
    audit(tmp_path)
    metrics = read(tmp_path, "metrics")
    assert (tmp_path / "rollbacks/001").is_dir() and metrics[-1]["lr"] < 1.6e-4
    rewards = [line["reward_mean"] for line in metrics]
    assert sum(rewards[-8:]) / 8 - sum(rewards[:4]) / 4 >= 0.3
