"""What a transcript holds of an episode."""

import asyncio
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from asyncrl import Limits, Sampling, Trajectory
from asyncrl.actors import Filter, Generator, Map
from asyncrl.engines import EngineSettings
from asyncrl.envs import ToolUse
from asyncrl.rollout.transcript import TranscribedPolicy, transcribe
from asyncrl.testing import run_scripted
from asyncrl.testing.fakes import ScriptedEngine
from tests.helpers.agents import transcripts
from tests.helpers.runs import Run, engine, pipeline, varied

CALL = '<tool_call>{"name": "add", "arguments": {"a": 3, "b": 4}}</tool_call>'


async def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def user(text):
    return {"role": "user", "content": text}


def kept(env, *stages, replies=None, **settings):
    graph = pipeline(1, *stages, env=env, sampling=Sampling(max_new_tokens=99), **settings)
    return run_scripted(graph, replies).transcripts


def test_it_has_the_prompt_the_tools_the_calls_the_results_and_the_reward():
    async def reward(completion, row):
        return {"right": float(completion == "7"), "short": 0.5}

    def reply(messages):
        return CALL if messages[-1]["content"] == "row 0" else "7"

    lines = kept(ToolUse([add], reward), replies=reply)
    assert [line["episode"] for line in lines] == [0, 1, 2, 3]
    first, second = (line := lines[0])["turns"]
    assert first["tools"][0]["function"]["description"] == "Adds two numbers."
    assert first["messages"] == [user("row 0")]
    assert first["reply"]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 3, "b": 4}}
    assert (second["follows"], "shared" in second, "tools" in second) == (1, False, False)
    assert [(each["role"], each["content"]) for each in second["messages"]] == [("tool", "7")]
    assert (second["reply"]["content"], second["versions"]) == ("7", [[0, 1]])
    assert (line["reward"], line["parts"]) == (1.5, {"right": 1, "short": 0.5})
    assert (line["step"], line["outcome"], line["finish"]) == (1, "trained", "stop")
    assert (line["info"]["tool_calls"], line["data"]["n"], line["before_stages"]) == (1, 0, None)


def test_an_episode_at_its_limit_keeps_the_result_that_got_no_reply():
    line = kept(ToolUse([add], varied), replies=[CALL], generator={"limits": Limits(turns=2)})[0]
    assert (line["finish"], line["detail"]) == ("limit", "the episode has had its 2 turns")
    assert ["reply" in turn for turn in line["turns"]] == [True, True, False]
    assert (line["turns"][2]["follows"], line["turns"][2]["messages"][0]["content"]) == (2, "7")


@pytest.mark.usefixtures("simulated_clock")
async def test_an_episode_that_times_out_keeps_the_turn_that_it_waited_for(tmp_path):
    async def rollout(row, policy):
        reply = await policy.chat("quick")
        await policy.chat([user("quick"), reply.message, user("slow" * row["n"])])
        return await varied(reply.text, row)

    slow = engine(seconds=lambda prompt: 9 * prompt.count("slow")) | {"timeout": 1}
    await Run(pipeline(2, env=rollout, generator=slow, retries=1), tmp_path)
    lines = [line for line in transcripts(tmp_path) if line["row"] == 1 and line["episode"] == 0]
    assert [(line["attempt"], line["outcome"]) for line in lines] == [(1, "retried"), (2, "failed")]
    assert "timed out after 1 s" in lines[0]["detail"]
    assert lines[0]["turns"][1] == {"follows": 1, "messages": [user("slow")], "prompt_tokens": 17}


def new_policy():
    scripted = ScriptedEngine(EngineSettings(spec=Generator("scripted")))
    return TranscribedPolicy(scripted, Sampling(max_new_tokens=6), 0)


def turns_of(policy):
    return json.loads(transcribe(0, policy, policy.trajectory()).turns)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.text("ab", max_size=3)), max_size=8))
def test_every_turns_conversation_can_be_put_together_again_however_the_history_changes(edits):
    async def play():
        for earlier, length, added in [(0, 0, ""), *edits]:
            messages = [*whole[earlier % len(whole)][:length], *map(user, added), user("go")]
            whole.append([*messages, (await policy.chat(messages)).message])

    policy, whole, rebuilt = new_policy(), [[]], {None: []}
    asyncio.run(play())
    for number, turn in enumerate(turns := turns_of(policy), 1):
        before = rebuilt[turn.get("follows")][: turn.get("shared")]
        rebuilt[number] = [*before, *turn.get("messages", []), turn["reply"]]
    assert list(rebuilt.values()) == whole
    distinct = {repr(each[: end + 1]) for each in whole for end in range(len(each))}
    assert sum(len(turn.get("messages", [])) + 1 for turn in turns) == len(distinct), "nothing is repeated"


async def test_tokens_and_prefills_show_only_the_text_that_was_added():
    policy = new_policy()
    first = await policy.sample(prompt := policy.encode("Q:"))
    await policy.sample([*prompt, *first.tokens, *policy.encode("<result>")])
    await policy.sample(policy.encode("other"))
    third = await policy.chat([user("hi"), {"role": "assistant", "content": "So"}])
    last = await policy.chat([user("hi"), {"role": "assistant", "content": f"So{third.text}<found>"}])
    turns = turns_of(policy)
    added = [(None, "Q:"), (1, "<result>"), (None, "other"), (None, "So"), (4, "<found>")]
    assert [(turn.get("follows"), turn["text"]) for turn in turns] == added
    assert [turns[n]["reply"]["content"] for n in (0, 3, 4)] == [first.text, third.text, last.text]


async def numbered(row, policy):
    policy.info["said"] = (await policy.chat(row["prompt"])).text
    return {"first": 1}


def test_a_stages_rewards_and_info_reach_the_right_episodes_when_it_drops_and_reorders_them():
    async def judge(group):
        judged = (t.scored(int(t.text[:4])) for t in reversed(group.trajectories[1:]))
        noted = (structs.replace(t, info=t.info | {"why": np.arange(2)}) for t in judged)
        return structs.replace(group, trajectories=tuple(noted))

    dropped, *lines = kept(numbered, Map(judge))
    assert (dropped["dropped"], dropped["reward"], len(lines)) == (True, 1, 3)
    for line in lines:
        assert line["reward"] == int(line["turns"][0]["reply"]["content"][:4])
        assert line["before_stages"] == {"reward": 1, "parts": {"first": 1}}
        assert (line["parts"], line["info"]["why"], line["dropped"]) == ({}, [0, 1], False)


def test_trajectories_that_a_stage_builds_anew_are_matched_by_their_order():
    async def rebuild(group):
        made = (Trajectory(t.sequences, t.text, float(t.text[:4])) for t in group.trajectories)
        return structs.replace(group, trajectories=tuple(made))

    lines = kept(numbered, Map(rebuild))
    assert [line["reward"] for line in lines] == [int(t["turns"][0]["reply"]["content"][:4]) for t in lines]
    assert len({line["reward"] for line in lines}) == 4


def test_a_group_that_is_scored_together_keeps_each_error_with_its_episode():
    class Together:
        async def rollout(self, row, policy):
            reply = await policy.chat(row["prompt"])
            if int(reply.text[0]) < 4:
                raise KeyError(reply.text[:4])

        async def score_group(self, trajectories, row):
            return [int(t.text[:4]) for t in trajectories]

    lines = kept(Together(), group_size=12)
    assert {line["finish"] for line in lines} == {"error", "length"}
    for line in lines:
        said = line["turns"][0]["reply"]["content"][:4]
        assert f"KeyError: '{said}'" in line["detail"] if said < "4" else line["reward"] == int(said)


def test_filtered_groups_and_those_that_a_stage_fails_say_why():
    def keep(group):
        if group.row["n"] == 2:
            raise OSError("no judge \ud800")
        return group.row["n"] == 0

    lines = run_scripted(pipeline(3, Filter(keep), retries=0)).transcripts
    fates = {line["row"]: (line["outcome"], line["reason"], line["dropped"]) for line in lines}
    assert (fates[0], fates[1]) == (("trained", "", False), ("filtered", "by the stage keep", False))
    assert fates[2][0] == "failed"
    assert fates[2][1].endswith("no judge \\ud800")


async def test_no_info_and_no_error_can_break_the_run_or_its_checkpoint(tmp_path):
    async def rollout(row, policy):
        reply = await policy.chat(row["prompt"])
        if row["n"] == 1:
            policy.info |= {"client": object(), "self": policy.info}
        elif reply.text < "2":
            policy.info |= {"big": 2**70, (1, 2): "x" * 10**6}
            raise ValueError("\udc80")
        return await varied(reply.text, row)

    def graph():
        return pipeline(12, env=rollout, group_size=8, retries=0, learner={"checkpoint_every": 1})

    await Run(graph(), tmp_path, steps=2)
    run = await Run(graph(), tmp_path)
    lines = transcripts(tmp_path)
    assert run.rows("failed") == [1]
    assert "cannot carry a object" in next(line for line in lines if line["row"] == 1)["reason"]
    error = next(line for line in lines if line["finish"] == "error")
    assert error["detail"].endswith("ValueError: \\udc80")
    assert error["info"]["big"] == str(2**70)
    assert max(len(json.dumps(line)) for line in lines) < 30_000
