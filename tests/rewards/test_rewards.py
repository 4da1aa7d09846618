"""Rewards that cannot hurt the run."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from msgspec.structs import replace

from asyncrl import Advantage, ConfigError, Prompt, Reward, RunError, SingleTurn
from asyncrl.envs import maths
from asyncrl.losses import ppo
from asyncrl.training.batching import Truncation, prepare
from asyncrl.utils.process_pool import ProcessPool
from asyncrl.utils.worker_process import WorkerError
from tests.helpers.batches import make_group
from tests.helpers.processes import gone, workers
from tests.helpers.runs import Run, pipeline, record_of, rows


async def test_a_reward_that_loops_exits_or_gives_nan_costs_only_its_rows(tmp_path):
    def reward(completion, row):
        signal.signal(signal.SIGALRM, print)  # only a main thread may
        while row["n"] == 1:
            pass
        if row["n"] == 2:
            os._exit(3)
        if row["n"] == 3:
            sys.exit(4)
        return {4: float("nan"), 5: None, 6: "1", 7: [1.0], 8: 10**400}.get(
            row["n"], np.float32(completion[0])
        )

    env = SingleTurn(Reward(reward, timeout=1, workers=2))  # fewer workers than hangs
    run = await Run(pipeline(40, env=env, retries=0), tmp_path)
    assert run.rows("failed") == list(range(1, 9))
    assert run.outcomes["trained"] == 32
    reasons = {line["row"]: line["reason"] for line in run.groups}
    assert "timed out after 1 s" in reasons[1]
    assert "exit code 3" in reasons[2]
    assert "gave nan" in reasons[4]
    assert run.metrics[-1]["reward_errors"] == 3 * 4
    assert run.metrics[-1]["rewards_invalid"] == 5 * 4
    assert workers() == []


async def test_an_invalid_value_leaves_the_baseline(tmp_path):
    seen, values = [], iter([1.0, float("inf"), 0.0, 3.0])

    async def reward(completion, row):
        return next(values)

    advantage = {"advantage": lambda group: seen.append(group.rewards) or group.rewards}
    run = await Run(pipeline(1, env=SingleTurn(reward), learner=advantage), tmp_path)
    assert seen == [[1, 0, 3]]
    assert run.metrics[0]["rewards_invalid"] == 1


async def test_a_high_error_rate_ends_the_run_with_the_first_traceback(tmp_path):
    async def reward(completion, row):
        return 1 / (row["n"] % 3 == 2)

    with pytest.raises(
        RunError, match=r"(?s)reward failed in 6\d% .*test_rewards.py.*in reward.*ZeroDivision"
    ):
        await Run(pipeline(200, env=SingleTurn(reward)), tmp_path / "strict")
    run = await Run(pipeline(60, env=SingleTurn(reward), max_error_rate=0.8), tmp_path / "lenient")
    assert run.outcomes == {"trained": 20, "failed": 40}


def test_a_trial_comes_before_the_run_and_forgives_one_bad_row(tmp_path):
    def run(reward, **settings):
        return pipeline(8, env=SingleTurn(Reward(reward, **settings))).run(
            out=tmp_path, dry_run=True, quiet=True
        )

    with pytest.raises(ConfigError, match=r"in a trial.*gave 'good', not a finite number"):
        run(lambda completion, row: "good")
    assert run(lambda completion, row: 1 / row["n"])
    assert run(lambda completion, row: "good", trial=False)
    assert workers() == []


async def test_a_finished_run_calls_no_reward(tmp_path):
    calls = []

    async def reward(completion, row):
        calls.append(completion)
        return 1

    graph = pipeline(4, env=SingleTurn(reward))
    await Run(graph, tmp_path, record=record_of(graph))
    calls.clear()
    assert len(graph.run(out=tmp_path, quiet=True).metrics) == 2
    assert calls == []
    graph.run(out=tmp_path, quiet=True, dry_run=True)
    assert len(calls) == 1


async def test_rewards_of_every_style_add_up_by_weight(tmp_path):
    def plain(completion, row, trajectory):
        trajectory.info["seen"] = 1
        return {"a": 1, "b": row["ANSWER"]}

    def ranked(completions, row):
        return np.arange(len(completions))

    def trl(prompts, completions, completion_ids, answer, **kwargs):
        assert prompts == [[{"role": "user", "content": "hi"}]] * 4
        assert [bytes(ids).decode() for ids in completion_ids] == [c[0]["content"] for c in completions]
        return answer

    async def not_for_this_row(completions, **kwargs):
        return [None] * len(completions)

    row = {"prompt": [{"role": "user", "content": "hi"}], "answer": 2}
    env = SingleTurn([Reward(plain, weight=0.5), Reward(ranked, weight=-1), trl, not_for_this_row])
    run = await Run(pipeline([row], env=env), tmp_path)
    assert [t["reward"] for t in run.groups[0]["trajectories"]] == [3.5, 2.5, 1.5, 0.5]
    parts = {name: value for name, value in run.metrics[0].items() if name.startswith(("reward/", "info/"))}
    assert parts == {
        "reward/plain/a": 0.5,
        "reward/plain/b": 1,
        "reward/ranked": -1.5,
        "reward/trl": 2,
        "info/seen": 1,
    }


async def test_verls_style_works_and_a_misleading_one_is_refused(tmp_path):
    async def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(data_source == "sums" and solution_str.isdigit()) * ground_truth, "acc": True}

    row = {"prompt": "hi", "data_source": "sums", "reward_model": {"ground_truth": 3}}
    assert (await Run(pipeline([row], env=SingleTurn(compute_score)), tmp_path)).metrics[0][
        "reward_mean"
    ] == 3
    for misleading in (lambda prompt, completion: 0, lambda completion, answer: 0):
        with pytest.raises(ConfigError, match=r"takes \(completion, row\)"):
            Reward(misleading)


async def test_a_system_prompt_does_not_change_what_a_trl_reward_sees(tmp_path):
    async def reward(completions, **kwargs):
        return [float(isinstance(each, str)) for each in completions]

    run = await Run(pipeline(1, env=SingleTurn(reward, prompt=Prompt(system="Hi"))), tmp_path)
    assert run.metrics[0]["reward_mean"] == 1


def test_two_reward_files_with_siblings_of_one_name_are_refused(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "clashing.py").write_text("")
        (tmp_path / name / "r.py").write_text("import clashing\ndef score(completion, row): return 0")
    Reward(f"{tmp_path}/a/r.py:score")
    with pytest.raises(ConfigError, match="which another reward imports"):
        Reward(f"{tmp_path}/b/r.py:score")


async def test_a_group_reward_of_the_wrong_length_fails_its_row(tmp_path):
    async def reward(completions, row):
        return [1.0] * (3 if row["n"] == 1 else 4)

    run = await Run(pipeline(3, env=SingleTurn(reward)), tmp_path)
    assert "must give a list of 4" in next(
        line["reason"] for line in run.groups if line["outcome"] == "failed"
    )


async def test_rewards_that_never_vary_end_a_filtering_run_with_a_sample(tmp_path):
    async def nothing(completion, row):
        return 0

    with pytest.raises(RunError, match=r"100 groups in a row.*no variance. This sample scored 0.0: '\d+'"):
        await Run(pipeline(rows(5), env=SingleTurn(nothing), filter_flat=True), tmp_path, steps=3)


async def test_a_worker_is_killed_with_what_it_started(tmp_path):
    def start_and_hang():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        time.sleep(100)

    pool = ProcessPool(start_and_hang, 1)
    with pytest.raises(WorkerError, match="timed out"):
        await pool.call(seconds=1)
    assert gone(int((tmp_path / "pid").read_text()))


def test_a_worker_that_is_stuck_dies_with_its_parent():
    code = """
import asyncio, os
from asyncrl.utils.process_pool import ProcessPool
asyncio.run(ProcessPool(lambda: (print(os.getpid(), flush=True), eval("9**9**9**9")), 1).call(seconds=100))
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        parent.kill()
    assert gone(worker)


async def test_workers_are_added_for_calls_that_wait(tmp_path):
    def meet(name):
        (tmp_path / name).touch()
        while len(list(tmp_path.iterdir())) < 3:
            time.sleep(0.01)
        return os.getpid()

    pool = ProcessPool(meet, 3)
    assert len(set(await asyncio.gather(*(pool.call(str(n), seconds=50) for n in range(9))))) == 3
    await pool.close()


async def warm(pool):
    """After many quick calls, its batches are large."""
    await asyncio.gather(*(pool.call("quick", seconds=50) for _ in range(500)))
    return pool


async def test_quick_calls_do_not_take_a_turn_of_the_event_loop_each():
    async def engine():
        while True:
            turns.append(time.sleep(0.005))  # noqa: ASYNC251
            await asyncio.sleep(0)

    turns, pool = [], await warm(ProcessPool(str, 1))
    busy = asyncio.create_task(engine())
    assert await asyncio.gather(*(pool.call(n, seconds=50) for n in range(500))) == [*map(str, range(500))]
    busy.cancel()
    await pool.close()
    assert len(turns) < 250


async def test_a_hang_a_death_or_an_error_in_a_batch_costs_only_that_call(tmp_path):
    def act(name):
        with (tmp_path / "calls").open("a") as calls:
            print(name, file=calls)
        return {"hang": signal.pause, "die": lambda: os._exit(3), "raise": lambda: 1 / 0}.get(
            name, name.upper
        )()

    for bad, cause in {"hang": "timed out", "die": "exit code 3", "raise": "ZeroDivisionError"}.items():
        pool, names = await warm(ProcessPool(act, 1)), ["a", "b", bad, "c", "d"]
        (tmp_path / "calls").unlink()
        results = await asyncio.gather(
            *(pool.call(name, seconds=1) for name in names), return_exceptions=True
        )
        await pool.close()
        assert cause in str(results.pop(2))
        assert results == ["A", "B", "C", "D"]
        assert (tmp_path / "calls").read_text().split() == names  # each ran once


async def test_a_batch_that_turns_slow_is_shared_out(tmp_path):
    def meet(name):
        if name == "slow":
            time.sleep(0.1)
        elif name != "quick":
            (tmp_path / name).touch()
            while len(list(tmp_path.iterdir())) < 2:
                time.sleep(0.01)
        return os.getpid()

    pool = await warm(ProcessPool(meet, 2))
    _, a, b = await asyncio.gather(*(pool.call(name, seconds=50) for name in ("slow", "a", "b")))
    await pool.close()
    assert a != b


async def test_a_worker_that_died_while_idle_and_a_caller_that_gave_up_cost_no_call():
    pool = ProcessPool(lambda seconds: (time.sleep(seconds), os.getpid())[1], 1)
    os.kill(first := await pool.call(0, seconds=50), signal.SIGKILL)
    assert gone(first)
    second = await pool.call(0, seconds=50)
    for seconds in (0.3, 100):  # the first is left to finish, and the second never begins
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.call(seconds, seconds=200), 0.01)
    assert await pool.call(0, seconds=50) == second != first
    await pool.close()
    assert workers() == []


def test_a_pool_that_was_not_closed_works_on_the_next_event_loop():
    async def use():
        return [await asyncio.wait_for(pool.call(n, seconds=20), 20) for n in range(3)]

    pool = ProcessPool(str, 1)
    assert asyncio.run(use()) == asyncio.run(use()) == ["0", "1", "2"]
    assert workers() == []


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"So it is $\boxed{\frac{2}{4}}$.", "0.5", 1),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        ("The answer is 72.", "She sold 24.\n#### 72", 1),
        (r"\boxed{\sqrt{2}}", r"Thus $x = \boxed{\sqrt{2}}$", 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"\boxed{3}", 4, 0),
        ("", "4", 0),
    ],
)
def test_the_maths_reward(completion, answer, expected):
    assert maths.reward(completion, {"solution": answer}) == expected


def test_truncated_completions_can_be_masked_or_penalised():
    cut = make_group([2, 3, 4], [1, 1, 0])
    ended = replace(cut.trajectories[0].sequences[0], finish="stop")
    group = replace(
        cut, trajectories=(replace(cut.trajectories[0], sequences=(ended,)), *cut.trajectories[1:])
    )
    as_given = Advantage(lambda group: group.rewards)

    def trained(group, **truncation):
        data = prepare([group], as_given, ppo(), Truncation(**truncation))
        return [(datum.columns["advantages"][0], datum.columns["weights"].sum()) for datum in data]

    assert [advantage for advantage, _ in trained(group, penalty=0.5)] == [1, 0.5, -0.5]
    assert trained(group, mask=True) == [(1, 1)]
    assert [weight for _, weight in trained(cut, mask=True)] == [0, 0, 0]
