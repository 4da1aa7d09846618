"""reasoning-gym's tasks, from the flags and from Python."""

import pickle
import re
import shlex
import sys
from pathlib import Path

import pytest
from reasoning_gym.factory import DATASETS

from asyncrl import ConfigError, Sampling, Trajectory
from asyncrl.data.sources import fingerprint
from asyncrl.envs.reasoning_gym import load, reward
from asyncrl.envs.reasoning_gym_rows import generate
from asyncrl.models.reasoning import REASONING_ENDED
from asyncrl.pipelines import parse_flags
from asyncrl.testing import run_scripted
from tests.helpers.commands import TRAIN, call
from tests.helpers.libraries import blocks, run_block
from tests.helpers.runs import audit, pipeline, read


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.chdir(tmp_path)


def test_the_guides_command_brings_rows_and_scoring_to_a_mix():
    Path("own.csv").write_text("task,result\nOne more than 6?,7\n")
    [command] = blocks("reasoning-gym", "sh")
    own = ["--data", "own.csv@1", "--prompt-column", "task", "--answer-column", "result"]
    flags = parse_flags([*shlex.split(command)[2:], *own, "--system-prompt", "Be brief."])
    Path("config.toml").write_text(flags._config())
    repeated = parse_flags(["--config", "config.toml"])
    assert (repeated.data[0], repeated.eval_data) == (flags.data[0], flags.eval_data)

    sources, [evaluation] = repeated.sources(), repeated.evaluations()
    asked, held_out = ({row["question"] for row in each.rows} for each in (sources[0], evaluation))
    assert (len(sources[0].rows), len(evaluation.rows), asked & held_out) == (200, 100, set())
    assert {row["metadata"]["num_terms"] for row in sources[0].rows} == {2, 3}

    def replies(messages):
        assert messages[0]["content"] == "Be brief."
        if terms := re.findall(r"[+-]? \d+", messages[1]["content"].partition(":")[2]):
            # The gsm8k reward would read the box.
            return rf"<answer>{sum(int(term.replace(' ', '')) for term in terms)}</answer> Not \boxed{{0.5}}"
        return "It is 7."

    settings = {"evaluations": [evaluation], "groups_per_step": 4, "sampling": Sampling(max_new_tokens=64)}
    history = run_scripted(pipeline(sources, env=repeated.env(), **settings), replies, steps=1)
    [line] = history.metrics
    assert line["source/chain_sum/reward_mean"] == line["source/own/reward_mean"] == 1
    assert [(each["rows"], each["reward_mean"]) for each in history.evals] == [(100, 1), (100, 1)]


def test_another_seed_gives_other_questions():
    first, second = ({row["question"] for row in generate("gcd", False, 20, seed, {})} for seed in (0, 1))
    assert first & second == set()


def test_the_last_answer_after_the_reasoning_is_scored():
    page = run_block(*blocks("reasoning-gym"))
    row = page["rows"][0]
    right = f"<answer>\n{row['answer']}\n</answer>"
    for text in (right, row["answer"], f"<answer>no</answer>{right}", f"<think>no</think>{row['answer']}"):
        assert reward(text, row) == 1
    for text in ("", "<answer></answer>", f"{right}<answer>no</answer>", f"<think>{right}"):
        assert reward(text, row) == 0
    assert reward(right, row, Trajectory((), right, info={REASONING_ENDED: False})) == 0
    unparsable = {"task": "prime_factorization", "options": {}, "answer": "2", "metadata": {"number": 2}}
    assert (reward("2", unparsable), reward("two", unparsable)) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("reasoning-gym:chainsum", "no task 'chainsum'; the nearest is chain_sum"),
        ("reasoning-gym:chain_sum,terms=3", "no option 'terms'; it has min_terms"),
        ("reasoning-gym:chain_sum,size", "cannot read the options"),
        ("reasoning-gym:countdown", "outside any sandbox; to allow it, add unsandboxed=true"),
        ("reasoning-gym:chain_sum,size=0", "size must be a whole number"),
        ("reasoning-gym:chain_sum --reward math", "--reward would score nothing"),
        pytest.param("reasoning-gym:chain_sum,max_terms=1", "max_terms must be", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_task_is_refused(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_flags(["--data", *arguments.split()]).sources()


@pytest.mark.slow
def test_a_task_with_few_questions_still_holds_some_out():
    options = {"max_terms": 2, "max_digits": 1}  # 200 questions
    train, test = ({row["question"] for row in load("chain_sum", s, **options)} for s in ("train", "test"))
    assert (len(train) > 150, len(test) > 10, train & test) == (True, True, set())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["word_ladder", "list_functions"])
def test_rows_depend_on_neither_the_hash_seed_nor_the_global_random_state(task, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    rows = load(task, unsandboxed=True, size=10)
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    assert fingerprint(load(task, unsandboxed=True, size=10)) == fingerprint(rows)


@pytest.mark.slow
@pytest.mark.parametrize("task", sorted(DATASETS.keys() - {"composite"}))
def test_every_task_scores_its_own_answers(task, monkeypatch):
    monkeypatch.setattr("asyncrl.envs.reasoning_gym._generate", generate)  # saves a process for each
    for row in pickle.loads(pickle.dumps(load(task, unsandboxed=True, size=3))):
        assert reward("", row) == 0
        if row["answer"] is not None:  # a task with many solutions may give none
            assert reward(f"<answer>{row['answer']}</answer>", row) == 1


@pytest.mark.slow
def test_a_run_resumes_from_its_config_file(tiny, tmp_path):
    task = "reasoning-gym:ransom_note,size=4"  # its rows depend on the hash seed
    flags = f"--data {task} --eval-data {task} --groups-per-step 2 --max-new-tokens 4 --steps 1 --out run"
    first = call([*TRAIN, "--model", tiny(max_position_embeddings=2048), *flags.split()], tmp_path)
    assert first.returncode == 0, first.stderr
    second = call([*TRAIN, "--config", "run/config.toml", "--out", "run", "--steps", "2"], tmp_path)
    assert second.returncode == 0, second.stderr
    audit("run")
    assert len(read("run", "metrics")) == 2
    assert {line["rows"] for line in read("run", "evals")} == {4}
    assert "asyncrl.envs.reasoning_gym.reward" in Path("run/run.json").read_text()
