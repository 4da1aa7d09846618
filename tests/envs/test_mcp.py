"""`Mcp` against real servers, over stdio and HTTP."""

import asyncio
import json
import re
import sys
from types import SimpleNamespace

import cloudpickle
import psutil
import pytest

from asyncrl import ConfigError, Policy, Reply, Sampling, ToolUse
from asyncrl.envs import Mcp
from asyncrl.envs.mcp_tools import ServerLost
from asyncrl.models.tool_calls import ToolCall
from tests.helpers.libraries import blocks, run_block, tool_call, trained
from tests.helpers.paths import ROOT
from tests.helpers.processes import gone
from tests.helpers.servers import refusing, serving

SERVER = ROOT / "tests/helpers/mcp_server.py"
COMMAND = [sys.executable, SERVER]


class Calling(Policy):
    """Makes one call a turn, and keeps the results. An event among the calls is waited for."""

    def __init__(self, *calls):
        super().__init__(SimpleNamespace(chat=SimpleNamespace(images=None)), Sampling(), seed=0)
        self.calls, self.results = list(calls), []

    async def chat(self, messages, tools):
        self.results = [each["content"] for each in messages if each["role"] == "tool"]
        if self.calls and isinstance(self.calls[0], asyncio.Event):
            await self.calls.pop(0).wait()
        calls = ()
        if self.calls:
            name, _, arguments = self.calls.pop(0).partition(" ")
            calls = (ToolCall(name, json.loads(arguments or "{}")),)
        return Reply("", [], [], "stop", 1, None, calls)


async def play(env, *calls):
    await env.rollout({"prompt": "Go."}, policy := Calling(*calls))
    return policy.results


async def count(env):
    """The server's process id, and the number of calls that it has counted."""
    [result] = await play(env, "count")
    return tuple(map(int, result.split()))


async def double(n: int):
    return 2 * n


@pytest.fixture(scope="module")
def pickled():
    return cloudpickle.dumps(ToolUse([double, Mcp(COMMAND, env={"SECRET": "s3"})]))


@pytest.fixture
async def env(pickled):
    yield (env := cloudpickle.loads(pickled))
    await env.aclose()
    assert not [each for each in psutil.Process().children(recursive=True) if str(SERVER) in each.cmdline()]


async def test_a_servers_tools_mix_with_functions_and_episodes_share_its_session(env):
    schemas = {each["function"]["name"]: each["function"] for each in env.tool_schemas}
    assert list(schemas)[:3] == ["double", "count", "divide"]
    assert schemas["divide"]["description"] == "Divides a by b."
    assert schemas["divide"]["parameters"]["required"] == ["a", "b"]

    calls = 'double {"n": 4}', 'divide {"a": 1, "b": 4}', "picture", "secret"
    wrong = 'divide {"a": 1, "b": 0}', 'divide {"a": 1}'
    await env.rollout({"prompt": "Go."}, policy := Calling(*calls, *wrong))
    assert policy.results[:4] == ["8", "0.25", "a dot\n[image]", "s3"]
    assert policy.results[4] == "Error: Error executing tool divide: b must not be 0"
    assert "Field required" in policy.results[5]
    assert (policy.info["tool_calls"], policy.info["tool_errors"]) == (6, 2)

    pids, counts = zip(*await asyncio.gather(*(count(env) for _ in range(50))), strict=True)
    assert len(set(pids)) == 1
    assert max(counts) == 50

    [child] = await play(env, "start_child")
    await env.aclose()
    assert gone(int(child))


async def test_a_server_that_dies_costs_only_the_episodes_that_used_it(env):
    first, _ = await count(env)
    died = asyncio.Event()
    used = asyncio.create_task(play(env, "count", died, "count"))
    unused = asyncio.create_task(play(env, died, "count"))
    [child] = await play(env, "start_child")
    with pytest.raises(ServerLost, match=r"stopped answering: .*closed; it last printed: out of luck"):
        await play(env, "die")
    assert gone(int(child))
    died.set()
    with pytest.raises(ServerLost):
        await used
    [result] = await unused
    assert int(result.split()[0]) != first


@pytest.mark.slow
async def test_a_slow_call_is_the_models_error_and_a_frozen_server_is_not(env):
    env._timeout = 2
    first, _ = await count(env)
    timed_out, counted = await play(env, "slow", "count")
    assert timed_out == "Error: TimeoutError: timed out after 2 s"
    assert counted == f"{first} 2"

    second, _ = await count(env)
    assert second != first
    with pytest.raises(ServerLost, match="stopped answering: TimeoutError"):
        await play(env, "freeze")
    assert gone(second)
    assert gone(first)


@pytest.mark.slow
async def test_a_session_for_each_episode_ends_with_it_even_if_it_is_cancelled():
    env = ToolUse([Mcp(COMMAND, per_episode=True, only=["count"])])
    assert [each["function"]["name"] for each in env.tool_schemas] == ["count"]
    waiting = Calling("count", asyncio.Event())
    cancelled = asyncio.create_task(env.rollout({"prompt": "Go."}, waiting))
    results = await play(env, "count", "count", "die")
    pid = results[0].split()[0]
    assert results == [f"{pid} 1", f"{pid} 2", "Error: LookupError: there is no tool 'die'; there are count"]
    while not waiting.results:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    other, counted = waiting.results[0].split()
    assert (other != pid, counted) == (True, "1")
    cancelled.cancel()
    assert await asyncio.to_thread(gone, int(pid))
    assert await asyncio.to_thread(gone, int(other))
    await env.aclose()


@pytest.mark.slow
async def test_a_server_at_a_url_may_die_and_come_back():
    with serving(SERVER) as (process, url):
        with pytest.raises(ConfigError, match="names of their own, and these repeat: count"):
            ToolUse([count_twice := Mcp(f"{url}/mcp", only=["count"]), count_twice])
        with pytest.raises(ConfigError, match="has no tool 'multiply'; it has count, divide"):
            ToolUse([Mcp(f"{url}/mcp", only=["multiply"])])
        env = ToolUse([Mcp(f"{url}/mcp", headers={"secret": "s4"})])
        assert await play(env, "count", "secret") == [f"{process.pid} 1", "s4"]
        with pytest.raises(ServerLost, match="stopped answering"):
            await play(env, "die")
    with pytest.raises(ServerLost, match="did not start: ConnectError"):
        await count(env)
    with serving(SERVER, port=int(url.rpartition(":")[2])) as (process, _):
        assert await count(env) == (process.pid, 1)
        await env.aclose()


@pytest.mark.parametrize(
    ("server", "options", "cause"),
    [
        ("no-such-server --stdio", {}, "'no-such-server --stdio' did not start: .*not found"),
        ([sys.executable, "-c", "import nothing"], {}, "last printed: .*No module named 'nothing'"),
        ("sh -c 'cat >/dev/null'", {"start_timeout": 0.2}, "did not start: .*no answer in 0.2 s"),
        ("", {}, "takes a command or a URL"),
        ("run 'this", {}, "No closing quotation"),
        ("true", {"headers": {"a": "b"}}, "headers with a URL"),
        ("true", {"only": "count"}, "only must be a list"),
    ],
)
def test_a_server_that_cannot_start_is_refused(server, options, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        ToolUse([Mcp(server, **options)])
    assert "\n" not in str(refusal.value)


def test_a_url_that_refuses_is_named_without_its_secrets():
    with refusing() as url, pytest.raises(ConfigError, match=f"'{url}/mcp' did not start: ConnectError"):
        ToolUse([Mcp(url.replace("//", "//me:s5@") + "/mcp?key=s6")])


def test_the_guide_runs(tmp_path, monkeypatch):
    server, script = blocks("MCP")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "atlas.py").write_text(server)

    def replies(messages):
        numbers = re.findall(r"\d+", messages[-1]["content"])
        if len(messages) == 2:
            return tool_call("height", mountain="Everest") + tool_call("height", mountain="K2")
        return tool_call("subtract", a=numbers[0], b=numbers[1]) if numbers[1:] else numbers[0]

    rows = [{"prompt": "How much higher is Everest than K2?", "answer": 238}]
    for trajectory in trained(run_block(script)["env"], rows, replies):
        assert (trajectory.reward, trajectory.info["tool_calls"], trajectory.info["tool_errors"]) == (1, 3, 0)
