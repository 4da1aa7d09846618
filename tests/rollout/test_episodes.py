"""Turns, tools, limits and the endpoint, on a policy that says what it is told to."""

import asyncio
import json
import sqlite3
import threading
import time
from dataclasses import dataclass

import openai
import pytest
from openai import AsyncOpenAI, OpenAI

from asyncrl import ConfigError, Limits, RunError, Sampling, Stepwise, ToolUse
from asyncrl.actors import Map
from asyncrl.models.chat import Chat
from asyncrl.models.tool_calls import ToolCall
from asyncrl.testing import run_scripted
from asyncrl.testing.fakes import Bytes
from tests.helpers.runs import pipeline

ROW = {"prompt": "Add 2 and 3.", "answer": 5}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def call(name, **arguments):
    return (
        f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}</tool_call>"
    )


def play(env, replies, **generator):
    """The trajectories of one group of two."""
    seen = []
    stage = Map(lambda group: seen.extend(group.trajectories) or group)
    settings = {"group_size": 2, "retries": 0, "sampling": Sampling(max_new_tokens=600)}
    run_scripted(pipeline([ROW], stage, env=env, generator=generator, **settings), replies)
    assert len(seen) == 2
    return seen


def trained(sequence):
    return bytes(sequence.tokens[sequence.mask].tolist()).decode()


def add(a: int, b: int = 0) -> int:
    """Adds two numbers."""
    return a + b


def test_a_tool_is_called_and_only_the_models_tokens_carry_loss():
    def replies(messages):
        assert '"required": ["a"]' in messages[0]["content"]
        assert "Adds two numbers." in messages[0]["content"]
        return f"Hm. {call('add', a='2', b=3)}" if len(messages) == 2 else messages[-1]["content"][15]

    for trajectory in play(ToolUse([add], "gsm8k"), replies):
        [sequence] = trajectory.sequences
        assert trained(sequence) == f"Hm. {call('add', a='2', b=3)}5"
        assert trajectory.reward == 1
        assert trajectory.info["tool_calls"] == 1
        assert trajectory.truncated is False


def test_a_tool_that_fails_is_the_models_to_read():
    def hang():
        time.sleep(100)

    async def divide(n: int):
        return 1 / n

    calls = call("hang") + call("divide", n=0) + call("add", a="two") + call("add") + call("subtract")
    env = ToolUse([add, hang, divide], lambda completion, row: 0, timeout=1)
    trajectory, _ = play(env, lambda messages: calls if len(messages) == 2 else messages[-1]["content"])
    for cause in (
        "timed out",
        "ZeroDivisionError",
        "a: Input should be a valid integer",
        "a: Missing required",
        "no tool 'subtract'",
    ):
        assert cause in trajectory.text
    assert trajectory.info["tool_errors"] == 5


@pytest.mark.parametrize(
    ("text", "words", "calls"),
    [
        (f"So:\n{call('f', x=1)}\n{call('g')}", "So:", [("f", {"x": 1}), ("g", {})]),
        ('{"name": "f", "parameters": {"x": 1}}', "", [("f", {"x": 1})]),
        ('<tool_call>{"name": "f"', '<tool_call>{"name": "f"', []),
        (f"<think>{call('f')}</think>No.", f"<think>{call('f')}</think>No.", []),
        ("[1, 2]", "[1, 2]", []),
        ('{"name": "Alice", "age": 7}', '{"name": "Alice", "age": 7}', []),
        ('<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [("f", {})]),
    ],
)
def test_tool_calls_are_read(text, words, calls):
    found = Chat(Bytes()).replies.parse(text, [ADD]).found
    assert (found.words, found.calls) == (words, tuple(ToolCall(*each) for each in calls))


@pytest.mark.parametrize("said", [call("add", a=5), '<tool_call>{"name": "add", "a": 5</tool_call>'])
def test_a_call_is_never_taken_for_the_answer(said):
    trajectory, _ = play(ToolUse([add], "gsm8k"), [said], limits=Limits(turns=2))
    assert trajectory.reward == 0
    assert trajectory.info["tool_calls"] == 2
    assert trajectory.truncated is True


def test_a_tool_may_take_a_dataclass_and_one_that_cannot_travel_is_refused():
    @dataclass
    class Point:
        x: int

    def double(point: Point):
        return 2 * point.x

    def replies(messages):
        return call("double", point={"x": 4}) if len(messages) == 2 else messages[-1]["content"]

    env = ToolUse([double], lambda completion, row: float("8" in completion))
    assert "Point" in env.tool_schemas[0]["function"]["parameters"]["$defs"]
    assert play(env, replies)[0].reward == 1

    lock = threading.Lock()

    def locked():
        return lock.locked()

    with pytest.raises(ConfigError, match=r"the tool locked cannot be sent to a worker.*lock"):
        play(ToolUse([locked]), ["a"])


def test_a_bug_after_a_limit_is_not_a_reward():
    async def rollout(row, policy):
        with policy.until_limit():
            while True:
                await policy.chat("hi")
        return row["anwser"]

    with pytest.raises(RunError, match="anwser"):
        play(rollout, ["a"], limits=Limits(turns=2))


def test_turns_side_by_side_share_the_token_limit():
    async def rollout(row, policy):
        await asyncio.gather(*(policy.chat(str(n)) for n in range(3)))
        return 1

    assert [(t.reward, t.truncated) for t in play(rollout, ["a"], limits=Limits(tokens=500))] == [
        (1, False)
    ] * 2


def test_an_episode_of_steps_keeps_to_one_thread():
    class Database:
        def __init__(self, row):
            self.connection = sqlite3.connect(":memory:")

        def reset(self):
            return "Ask.", {}

        def step(self, text):
            return None, self.connection.execute(text).fetchone()[0], False, True, {}

    assert play(Stepwise(Database), ["select 3"])[0].reward == 3


class Endless:
    closed = 0

    def __init__(self, row):
        pass

    def reset(self):
        return "Go."

    async def step(self, text):
        await asyncio.sleep(0.02)
        return "More.", 1, False

    def close(self):
        Endless.closed += 1


@pytest.mark.parametrize(
    ("limits", "said"),
    [(Limits(turns=3), "abcd" * 3), (Limits(tokens=6), "abcdab"), (Limits(seconds=0.01), "abcd")],
)
def test_a_limit_ends_an_episode_with_the_reward_so_far(limits, said):
    Endless.closed = 0
    trajectory, _ = play(Stepwise(Endless), ["abcd"], limits=limits)
    assert trained(trajectory.sequences[0]) == said
    assert trajectory.reward == said.count("a")
    assert trajectory.truncated is True
    assert Endless.closed == 2


def test_an_agent_that_runs_into_a_limit_gets_the_limits_reward():
    def rollout(row, policy):
        client = OpenAI(base_url=policy.base_url, api_key="x")
        while True:
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}])

    trajectory, _ = play(rollout, ["a"], limits=Limits(turns=2, reward=-1))
    assert trajectory.reward == -1
    assert len(trajectory.sequences) == 2
    assert trajectory.truncated is True


@pytest.mark.parametrize("stream", [False, True])
def test_an_openai_agent_with_tools_makes_one_sequence(stream):
    async def ask(client, messages):
        request = {"model": "m", "messages": messages, "tools": [ADD], "temperature": 0, "stop": "!"}
        if not stream:
            return await client.chat.completions.create(**request)
        del request["tools"]  # the helper takes only strict ones
        more = {"stream_options": {"include_usage": True}, "extra_body": {"tools": [ADD]}}
        async with client.chat.completions.stream(**request, **more) as events:
            return await events.get_final_completion()

    async def rollout(row, policy):
        async with AsyncOpenAI(base_url=policy.base_url, api_key="x") as client:
            messages = [{"role": "user", "content": [{"type": "text", "text": row["prompt"]}]}]
            [first] = (await ask(client, messages)).choices
            [asked] = first.message.tool_calls
            assert first.finish_reason == "tool_calls"
            assert first.message.content is None
            result = str(add(**json.loads(asked.function.arguments)))
            messages += [first.message, {"role": "tool", "tool_call_id": asked.id, "content": result}]
            second = await ask(client, messages)
            assert second.choices[0].message.content == "5"
            assert second.usage.completion_tokens == 2
            await ask(
                client, [*messages, second.choices[0].message, {"role": "user", "content": "x" * 15 + "y"}]
            )
            return 1

    def replies(messages):
        return call("add", a=2, b=3) if len(messages) == 2 else f"{messages[-1]['content'][15]}! And more"

    for trajectory in play(rollout, replies):
        [sequence] = trajectory.sequences
        assert trained(sequence) == f"{call('add', a=2, b=3)}5!y!"
        assert (sequence.logprobs[sequence.mask] == -1).all()
        assert sequence.versions == ((0, sequence.mask.sum()),)


def test_an_agent_that_rewrites_or_branches_its_history_gives_several_sequences():
    def rollout(row, policy):
        def ask(*contents):
            messages = [
                {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)
            ]
            return client.chat.completions.create(model="m", messages=messages).choices[0].message.content

        client = OpenAI(base_url=policy.base_url, api_key="x")
        first = ask("a")
        ask("aside")
        ask("a", first, "b")
        ask("a", "a summary", "c")
        return 0.5

    trajectory, _ = play(rollout, lambda messages: messages[-1]["content"].upper())
    assert [trained(sequence) for sequence in trajectory.sequences] == ["AB", "ASIDE", "C"]
    assert trajectory.reward == 0.5


def test_an_endpoint_is_private_refuses_plainly_and_closes_with_its_episode():
    urls, hello = [], {"model": "m", "messages": [{"role": "user", "content": "hi"}]}

    async def refused(url, error, cause, **request):
        async with AsyncOpenAI(base_url=url, api_key="x") as client:
            with pytest.raises(error, match=cause):
                await client.chat.completions.create(**hello | request)

    async def rollout(row, policy):
        urls.append(url := policy.base_url)
        await policy.chat("hi")
        await refused(url.replace("/v1", "x/v1"), openai.NotFoundError, "no episode")
        await refused(url, openai.BadRequestError, "tool_choice", tool_choice="required")
        await refused(url, openai.BadRequestError, "response_format", response_format={"type": "json_object"})
        await refused(
            url, openai.BadRequestError, "must be text", messages=[{"role": "user", "content": [{}]}]
        )
        if row["n"]:
            await refused(urls[0], openai.NotFoundError, "may have ended")
        return 0

    graph = pipeline(2, env=rollout, groups_per_step=1, max_staleness=0, retries=0)
    assert [line["outcome"] for line in run_scripted(graph).groups] == ["trained"] * 2
    assert len(set(urls)) == 8
    assert all(url.startswith("http://127.0.0.1:") and len(url.split("/")[3]) >= 32 for url in urls)


class Ranking:
    """It has the optional hooks, and is no SingleTurn."""

    def __init__(self, scores=(0, 1)):
        self.scores, self.calls = scores, []

    async def try_out(self, rows):
        self.calls.append(rows)

    async def rollout(self, row, policy):
        await policy.chat(row["prompt"])

    async def score_group(self, trajectories, row):
        self.calls.append([trajectory.text for trajectory in trajectories])
        return self.scores

    async def aclose(self):
        self.calls.append("closed")


def test_any_environment_may_have_the_hooks():
    env = Ranking()
    assert [trajectory.reward for trajectory in play(env, ["5"])] == [0, 1]
    assert env.calls == [[ROW], ["5", "5"], "closed"]

    env.aclose = lambda: None
    with pytest.raises(ConfigError, match="aclose must be `async def`"):
        play(env, ["5"])


@pytest.mark.parametrize(
    ("scores", "cause"), [([1], "a group's reward failed"), ([1, "good"], "finite number, not 'good'")]
)
def test_wrong_scores_for_a_group_cost_the_group_and_not_the_generator(scores, cause):
    with pytest.raises(RunError, match=f"(?s)before one group was trained.*{cause}"):
        play(Ranking(scores), ["5"])
