"""Pipelines on a real, embedded Ray."""

import asyncio
import ipaddress
import json
import os
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

import psutil
import pytest
import ray
from openai import AsyncOpenAI

from asyncrl import Lora, Reward, RunError, Sampling, SingleTurn
from asyncrl.actors import Map, remote
from asyncrl.actors.stage import StageActor
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from tests.helpers.ray_runs import assert_no_actor_is_left, assert_parity, real
from tests.helpers.runs import audit, pipeline, read, varied
from tests.helpers.tiny_models import GPU, load, plain_logprobs

pytestmark = pytest.mark.usefixtures("embedded_ray")


def several_turns():
    async def rollout(row, policy):
        """Two turns, the first with stop strings; a third through the endpoint; and a new history."""
        messages = [{"role": "user", "content": row["prompt"]}]
        for stop in (tuple("abcdefgh>"), ()):
            reply = await policy.chat(messages, stop=stop)
            messages += [reply.message, {"role": "user", "content": "hello"}]
        async with AsyncOpenAI(base_url=policy.base_url, api_key="x") as client:
            for history in (messages, messages[-1:]):
                await client.chat.completions.create(model="m", messages=history, temperature=0.1)
        policy.info["sequences"] = len(policy.trajectory().sequences)
        return zlib.crc32(policy.trajectory().text.encode()) / 2**32

    return rollout


def assert_turns_were_joined(out):
    for line in read(out, "metrics"):
        assert line["info/sequences"] == 2
        assert line["episodes_lost"] == 0
        assert line["scored_tokens"] == line["completion_tokens"]
        assert line["forward_tokens"] > 0


@pytest.mark.skipif(GPU, reason="two ranks need two GPUs")
@pytest.mark.parametrize(
    ("architecture", "transport"),
    [
        ("llama", "auto"),
        pytest.param("qwen2", "object_store", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "tcp", marks=pytest.mark.slow),
        pytest.param("qwen3", "collective", marks=pytest.mark.slow),
    ],
)
def test_two_generators_and_two_ranks_agree_after_updates(tiny, tmp_path, architecture, transport):
    settings = {
        "max_staleness": 0,
        "sampling": Sampling(max_new_tokens=12, temperature=0.7),
        "transport": transport,
        "env": several_turns(),
    }
    graph = real(tiny, architecture, generator={"replicas": 2}, learner={"ranks": 2}, **settings)
    result = graph.run(steps=4, out=tmp_path)
    assert_parity(result)
    assert_turns_were_joined(tmp_path)
    assert {line["generator"] for line in read(tmp_path, "groups")} == {0, 1}
    before, after = (
        plain_logprobs(load(folder), range(5, 40)) for folder in (tiny(architecture), result.model)
    )
    assert (before - after).abs().max() > 0.1
    assert_no_actor_is_left()


@pytest.mark.vllm
@pytest.mark.parametrize("transport", ["auto", pytest.param("tcp", marks=pytest.mark.slow)])
def test_vllm_agrees_with_the_learner_after_updates(tiny, tmp_path, transport):
    generator = {"engine": "vllm", "replicas": 1}
    graph = real(tiny, env=several_turns(), max_staleness=0, generator=generator, transport=transport)
    assert_parity(graph.run(steps=4, out=tmp_path))
    assert_turns_were_joined(tmp_path)
    assert_no_actor_is_left()


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("variant", ["lora", "parallel"])
def test_vllm_agrees_under_lora_and_with_two_workers(tiny, tmp_path, variant):
    if GPU and variant == "parallel":
        pytest.skip("two workers need two GPUs")
    settings = {"learner": {"lora": Lora(4)}} if variant == "lora" else {"transport": "collective"}
    options = {"tensor_parallel_size": 2} if variant == "parallel" else {}
    graph = real(
        tiny, max_staleness=0, generator={"engine": "vllm", "replicas": 1, "options": options}, **settings
    )
    assert_parity(graph.run(steps=4, out=tmp_path))
    assert_no_actor_is_left()


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="two ranks need two GPUs")
def test_two_vllm_engines_take_weights_in_flight_from_two_ranks(tiny, tmp_path):
    async def rollout(row, policy):
        for _ in range(1 if row["n"] % 3 else 4):
            reply = await policy.chat(row["prompt"], max_new_tokens=8 if row["n"] % 3 else 100)
        return await varied(reply.text, row)

    generator = {"engine": "vllm", "replicas": 2}
    graph = real(tiny, env=rollout, max_staleness=4, generator=generator, learner={"ranks": 2})
    result = graph.run(steps=8, out=tmp_path)
    audit(tmp_path)
    assert sum(line["mixed_versions"] for line in result.metrics) > 0
    assert_no_actor_is_left()


def test_a_background_task_that_raises_ends_the_run_with_its_traceback(tmp_path):
    class Failing(ScriptedEngine):
        async def run(self):
            while self.version < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            raise MemoryError(type(asyncio.get_running_loop()).__module__)

    with pytest.raises(RunError, match=r"(?s)^generator failed.*test_ray.py.*in run.*MemoryError: uvloop"):
        pipeline(1000, generator={"engine": Failing}, step_seconds=0.02).run(out=tmp_path, max_restarts=0)
    audit(tmp_path)
    assert any(line["outcome"] == "unused" for line in read(tmp_path, "groups"))


def test_a_run_that_cannot_start_leaves_its_folder_free(tmp_path):
    def broken(settings):
        print("looking for weights")
        raise OSError("no such weights")

    with pytest.raises(RunError, match=r"(?s)^learner failed.*no such weights") as caught:
        pipeline(4, learner={"trainer": broken}).run(out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()
    logs = Path(str(caught.value).rpartition(" is in ")[2])
    assert "looking for weights" in (logs / "learner.log").read_text()
    shutil.rmtree(logs.parent)


def test_what_actors_print_goes_to_the_folder_and_an_error_shows_the_last_of_it(tmp_path, capfd):
    def reward(completion, row):
        print("scoring", row["prompt"])
        return float(completion[0])

    class Failing(ScriptedTrainer):
        def export(self, folder):
            os.write(2, b"\x1b[31mthe root cause\x1b[0m\n")
            raise RuntimeError("see above")

    graph = pipeline(2, env=SingleTurn(Reward(reward, trial=False)), learner={"trainer": Failing})
    with pytest.raises(RunError, match=r"(?s)^learner failed.*see above.*learner.log:.*\] the root cause\n"):
        graph.run(out=tmp_path, quiet=True)
    assert (tmp_path / "logs/generator.log").read_text().count("scoring row 1\n") == 4
    printed = "".join(capfd.readouterr())
    assert "scoring" not in printed
    assert "root cause" not in printed


async def test_blocked_puts_do_not_shut_out_other_calls():
    class Inspected(StageActor):
        async def take(self):
            return await self._inbox.take(2)

    stage = remote.spawn(Inspected, (Map(print, concurrency=2),))
    puts = [asyncio.create_task(stage.put([number])) for number in range(1100)]
    finishing = asyncio.as_completed(puts)
    await next(finishing), await next(finishing)
    assert await stage.ping()
    assert sum(put.done() for put in puts) == 2
    taken = []
    while len(taken) < 1100:
        taken += await stage.take()
    assert sorted(taken) == list(range(1100))
    await asyncio.gather(*puts)
    remote.kill(stage)


def test_a_reward_that_blocks_does_not_stop_the_others(tmp_path):
    def reward(completion, row):
        """Row 0 can end only once later rows have been sampled and trained."""
        while row["n"] == 0 and not read(tmp_path, "metrics"):
            time.sleep(0.01)
        return float(completion[0])

    graph = pipeline(
        8,
        env=SingleTurn(Reward(reward, trial=False)),
        group_size=2,
        max_staleness=2,
        generator={"timeout": 60},
    )
    graph.run(out=tmp_path, quiet=True)
    first = next(line for line in read(tmp_path, "groups") if line["row"] == 0)
    assert first["outcome"] == "trained"
    assert first["attempts"] == 1
    assert first["step"] > 1


def test_everything_listens_on_loopback_and_nothing_reports_home(tiny, tmp_path):
    driver, report = os.getpid(), tmp_path / "sockets.json"

    def look(group):
        ours = [psutil.Process(driver), *psutil.Process(driver).children(recursive=True)]
        listening = [
            (p.name(), c.laddr.ip) for p in ours for c in p.net_connections() if c.status == "LISTEN"
        ]
        report.write_text(
            json.dumps({"listening": listening, "commands": [" ".join(p.cmdline()) for p in ours]})
        )
        return group

    pipeline(2, Map(look, retries=3, concurrency=1), model=tiny()).run(out=tmp_path / "run", quiet=True)
    seen = json.loads(report.read_text())
    addresses = [(name, ipaddress.ip_address(ip)) for name, ip in seen["listening"]]
    assert len(addresses) > 5
    assert [
        pair for pair in addresses if not (getattr(pair[1], "ipv4_mapped", None) or pair[1]).is_loopback
    ] == []
    assert not [command for command in seen["commands"] if "dashboard/dashboard.py" in command]


def test_a_cluster_is_used_when_its_address_is_given(tmp_path):
    code = "import sys; from tests.helpers.runs import pipeline\n"
    code += "pipeline(4).run(out=sys.argv[1], address=sys.argv[2])"
    jobs = len(ray._private.state.jobs())
    command = [sys.executable, "-c", code, tmp_path, ray.get_runtime_context().gcs_address]
    subprocess.run(command, check=True, env=os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
    audit(tmp_path)
    assert len(ray._private.state.jobs()) == jobs + 1


@pytest.mark.slow
def test_runs_start_side_by_side_on_one_core_with_a_large_environment(tmp_path):
    code = """
import os, sys
from tests.helpers.runs import pipeline
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
os.environ["LARGE"] = "x" * 100_000  # two, since Linux starts no process with one above 128 KB
os.environ["LARGER"] = "x" * 100_000
pipeline(8, learner=dict(ranks=2)).run(out=sys.argv[1], quiet=True)
"""
    env = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    runs = [subprocess.Popen([sys.executable, "-c", code, tmp_path / name], env=env) for name in "ab"]
    assert [run.wait() for run in runs] == [0, 0]
    for name in "ab":
        audit(tmp_path / name)


@pytest.mark.slow
def test_a_variable_that_a_job_sets_too_is_no_conflict(tmp_path):
    """`ray job submit` hands its driver the job's runtime environment in this variable."""
    code = "import sys; from tests.helpers.runs import pipeline; pipeline(4).run(out=sys.argv[1])"
    shared = {"VLLM_HOST_IP": "127.0.0.1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": shared}})}
    env = os.environ | shared | job | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, env=env)
    audit(tmp_path)
