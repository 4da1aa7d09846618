"""The limit on nesting, and its use in the OpenAI endpoint. `test_requests.py` has the server's routes."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import ConfigError
from asyncrl.testing import run_scripted
from asyncrl.utils.json_depth import MAX_DEPTH, check_depth
from tests.helpers.runs import pipeline

TEXTS = st.text('\\"[]{}aé')
VALUES = st.recursive(
    TEXTS, lambda each: st.lists(each, max_size=2) | st.dictionaries(TEXTS, each, max_size=2), max_leaves=8
)


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES, st.booleans())
def test_brackets_count_unless_they_are_in_strings(value, escaped):
    text, spare = json.dumps(value, ensure_ascii=escaped).encode(), MAX_DEPTH - depth_of(value)
    check_depth(b"[" * spare + text + b"]" * spare, "it")
    with pytest.raises(ConfigError, match="it is nested 101 levels deep, and the limit is 100"):
        check_depth(b"[" * (spare + 1) + text + b"]" * (spare + 1), "it")


def test_the_openai_endpoint_names_the_limit():
    deep, causes = "[" * 5000 + "]" * 5000, []
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": deep}}
    bodies = [
        f'{{"messages": [{{"role": "user", "content": "hi"}}], "metadata": {deep}}}',
        json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}]}),
    ]

    async def rollout(row, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="x") as client:
            for body in bodies:
                with pytest.raises(openai.BadRequestError) as raised:
                    await client.post("chat/completions", cast_to=object, content=body.encode())
                causes.append(raised.value.message)
        await policy.chat("hi")
        return 0

    run_scripted(pipeline(1, env=rollout, groups_per_step=1, group_size=2, retries=0))
    assert len(causes) == 4
    assert all("levels deep, and the limit is 100" in cause for cause in causes)
