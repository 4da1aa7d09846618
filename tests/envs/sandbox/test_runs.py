"""The reward and the tool in whole runs, and the snippets of docs/sandbox.md."""

import csv
import json
import sys

import cloudpickle
import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from asyncrl import ConfigError, RunError, Sampling, SingleTurn, ToolUse, load_rows
from asyncrl.envs.sandbox import Bubblewrap, CodeReward, Execution, python_tool
from asyncrl.envs.sandbox.protocol import SandboxError
from asyncrl.pipelines import parse_flags
from asyncrl.testing import run_scripted
from asyncrl.utils.user_code import in_thread
from tests.helpers.docs import run_page
from tests.helpers.runs import pipeline

RIGHT = "```python\ndef double(x):\n    return 2 * x\n```"


@pytest.fixture(scope="module")
def page():
    return run_page("docs/sandbox.md")


def run(env, rows, replies):
    sizes = {"groups_per_step": 1, "group_size": 2, "sampling": Sampling(max_new_tokens=200)}
    [line] = run_scripted(pipeline(rows, env=env, retries=0, **sizes), replies).metrics
    assert line["episodes_lost"] == 0
    return line


def call(code):
    return f"<tool_call>{json.dumps({'name': 'python', 'arguments': {'code': code}})}</tool_call>"


def test_the_guides_reward_scores_a_csv_file(page, tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows(
            [page["row"], [page["row"]["prompt"], json.dumps(page["row"]["test_list"])]]
        )
    replies = iter([RIGHT, RIGHT.replace("2", "3")])
    line = run(page["coding"], load_rows(tmp_path / "rows.csv"), lambda _: next(replies))
    assert (line["reward_mean"], line["info/code_timed_out"]) == (0.5, 0)


def test_the_guides_agent_reads_the_tools_result(page):
    def reply(messages):
        return RIGHT if "5535" in messages[-1]["content"] else call("print(123 * 45)")

    line = run(cloudpickle.loads(cloudpickle.dumps(page["agent"])), [page["row"]], reply)
    assert (line["reward_mean"], line["info/tool_calls"], line["info/tool_errors"]) == (1, 1, 0)


async def test_the_guides_remote_sandbox_scores_and_its_failure_is_an_error(page):
    async def serve(request):
        return web.json_response(msgspec.to_builtins(await Bubblewrap().run(**await request.json())))

    app = web.Application()
    app.router.add_post("/", serve)
    async with Server(app, host="127.0.0.1") as server:
        reward = await in_thread(CodeReward, page["Remote"](server.make_url("/")))
        assert await reward(RIGHT, page["row"]) == 1
    with pytest.raises(SandboxError, match="ClientConnectorError"):
        await reward(RIGHT, page["row"])


@pytest.mark.parametrize("name", ["code", "unsandboxed-code"])
def test_on_the_command_line_a_timeout_scores_0(page, monkeypatch, name):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    env = parse_flags(["--reward", name, "--reward-timeout", "0.3", "--reward-on-timeout", "-1"]).env()
    line = run(env, [page["row"]], ["import time; time.sleep(5)"])
    assert (line["reward_mean"], line["info/code_timed_out"]) == (0, 1)


def test_a_row_without_tests_refuses_the_run(page):
    with pytest.raises(ConfigError, match="row 1: there are no tests"):
        run(page["coding"], [page["row"], {"prompt": "Why?"}], [RIGHT])


async def test_the_tool_puts_an_error_before_the_output():
    python = python_tool(Bubblewrap(output_mb=1))
    failed = await python("print('so far'); 1 / 0")
    assert failed.startswith("Error: exit code 1\nTraceback")
    assert failed.endswith("ZeroDivisionError: division by zero\nOutput:\nso far\n")
    assert (await python("print('x' * (2 << 20))")).startswith("Error: stopped at the output limit\n")
    assert await python("1 + 1") == "The program printed nothing."


class Failing:
    """It passes the trials before the run."""

    async def run(self, code, stdin, seconds):
        if "double" in code:
            raise OSError("the server is down")
        return Execution("hello\n")


@pytest.mark.parametrize("use", ["tool", "reward"])
def test_a_sandbox_that_fails_during_a_run_gives_no_score(use):
    env = ToolUse([python_tool(Failing())], "gsm8k") if use == "tool" else SingleTurn(CodeReward(Failing()))
    rows = [{"prompt": "Why?", "answer": 1, "inputs": ["1"], "outputs": ["2"]}] * 20
    with pytest.raises(RunError, match="the server is down"):
        run(env, rows, lambda messages: "1" if "Error" in messages[-1]["content"] else call("double(1)"))
