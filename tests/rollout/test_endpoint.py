"""The endpoint's APIs, through the real clients. `test_episodes.py` has chat completions with tools."""

import json

import agents
import anthropic
import openai
import pytest
from openai.types.responses import Response

from asyncrl import Limits, Sampling
from asyncrl.testing import run_scripted
from tests.helpers.canned import serving
from tests.helpers.runs import Run, pipeline
from tests.helpers.templates import TEMPLATES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai client calls completions

agents.set_tracing_disabled(True)

CALL = "Add.\n</think>\n\nOn it.\n\n"
CALL += "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
ANSWER = "Done.\n</think>\n\nIt is 3."
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
ASKED = [{"role": "user", "content": "2 + 1?"}]
QWEN = {"template": TEMPLATES["qwen3_5_think"], "end": "<|im_end|>"}


def openai_client(engine):
    return openai.AsyncOpenAI(base_url=engine.policy.base_url, api_key="x", max_retries=0)


def anthropic_client(engine):
    return anthropic.AsyncAnthropic(base_url=engine.policy.base_url, api_key="x", max_retries=0)


def assert_one_sequence(engine):
    [sequence] = engine.policy.trajectory().sequences
    assert engine.chat.decode(sequence.tokens[sequence.mask]) == CALL + ANSWER
    given = engine.chat.decode(sequence.tokens[~sequence.mask])
    assert [given.count(text) for text in ("Be brief.", '"add"', "<tool_response>\n3\n")] == [1, 1, 1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
async def test_responses(stream, stored):
    async def ask(**request):
        request |= {"model": "m", "instructions": "Be brief."}
        request["tools"] = [{"type": "function", "name": "add", "parameters": SCHEMA}]
        if not stream:
            raw = await client.responses.with_raw_response.create(**request)
            return Response.model_validate_json(raw.text)
        async with client.responses.stream(**request) as events:
            deltas = [each.delta async for each in events if each.type == "response.output_text.delta"]
            response = await events.get_final_response()
        assert "".join(deltas) == response.output_text
        return response

    async with serving(CALL, ANSWER, **QWEN) as engine, openai_client(engine) as client:
        first = await ask(input="2 + 1?")
        thought, _, call = first.output
        assert (thought.content[0].text, first.output_text) == ("Add.", "On it.")
        assert (call.name, json.loads(call.arguments)) == ("add", {"a": 2})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
        second = await (
            ask(input=[result], previous_response_id=first.id)
            if stored
            else ask(input=[*ASKED, *first.output, result])
        )
        assert (second.output_text, second.status) == ("It is 3.", "completed")
        assert second.usage.output_tokens == len(ANSWER) + 1
    assert_one_sequence(engine)


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_messages(stream):
    request = {"model": "m", "system": [{"type": "text", "text": "Be brief."}]}
    request["tools"] = [{"name": "add", "input_schema": SCHEMA}]

    async def ask(messages):
        if not stream:
            return await client.messages.create(**request, max_tokens=500, messages=messages)
        async with client.messages.stream(**request, max_tokens=500, messages=messages) as events:
            return await events.get_final_message()

    async with serving(CALL, ANSWER, **QWEN) as engine, anthropic_client(engine) as client:
        first = await ask(ASKED)
        thought, words, call = first.content
        assert (thought.thinking, words.text, call.name, call.input) == ("Add.", "On it.", "add", {"a": 2})
        assert first.stop_reason == "tool_use"
        counted = await client.messages.count_tokens(**request, messages=ASKED)
        assert counted.input_tokens == first.usage.input_tokens == len(engine.requests[0].prompt)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "3"}]}
        turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = await ask([*ASKED, *turns])
        assert (second.content[1].text, second.stop_reason) == ("It is 3.", "end_turn")
    assert_one_sequence(engine)


@pytest.mark.parametrize("template", [QWEN["template"], None], ids=["with a key for it", "without"])
@pytest.mark.parametrize("returned", [True, False])
async def test_reasoning_stays_in_the_history_only_if_the_agent_sends_it_back(template, returned):
    said = '<think>Add.</think><tool_call>{"name": "add", "arguments": {}}</tool_call>'
    served = serving(CALL if template else said, "3", template=template, end="<|im_end|>")
    async with served as engine, openai_client(engine) as client:
        request = {"model": "m", "tools": [{"type": "function", "function": {"name": "add"}}]}
        message = (await client.chat.completions.create(**request, messages=ASKED)).choices[0].message
        assert message.reasoning_content == message.reasoning == "Add."
        assert "Add." not in (message.content or "")
        sent = message.model_dump(exclude=set() if returned else {"reasoning", "reasoning_content"})
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
        await client.chat.completions.create(**request, messages=[*ASKED, sent, result])
    assert ("Add." in engine.chat.decode(engine.requests[1].prompt)) is returned
    assert len(engine.policy.trajectory().sequences) == (1 if returned else 2)


async def test_a_prefill_and_a_stop_string_are_left_out_and_a_cut_turn_says_so():
    async with serving(" 3! And", "m.</think>Hi", "Hm" * 9, "Hm" * 9, **QWEN) as engine:
        async with anthropic_client(engine) as client:
            request = {"model": "m", "max_tokens": 19}
            prefill = {"role": "assistant", "content": "It is"}
            reply = await client.messages.create(**request, messages=[*ASKED, prefill], stop_sequences=["!"])
            assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
                " 3",
                "stop_sequence",
                "!",
            )
            reply = await client.messages.create(
                **request, messages=[*ASKED, prefill | {"content": "<think>H"}]
            )
            assert (reply.content[0].thinking, reply.content[1].text) == ("m.", "Hi")
            assert (await client.messages.create(**request, messages=ASKED)).stop_reason == "max_tokens"
        async with openai_client(engine) as client:
            cut = await client.responses.create(model="m", input="Hi", max_output_tokens=19)
            assert (cut.status, cut.output_text) == ("incomplete", "")


@pytest.mark.parametrize(
    ("prompt", "count"), [("hi", 1), ([70, 71], 1), (["a", "b"], 2), ([[70], [71, 72]], 2)]
)
async def test_completions_take_text_or_tokens(prompt, count):
    async with serving(*["<think>a.b"] * 5) as engine, openai_client(engine) as client:
        reply = await client.completions.create(model="m", prompt=prompt, n=2, stop=".", logprobs=0)
        assert [(each.index, each.text) for each in reply.choices] == [
            (n, "<think>a") for n in range(2 * count)
        ]
        assert reply.choices[0].logprobs.token_logprobs[0] == -0.5
        assert reply.usage.prompt_tokens * 2 == sum(len(each.prompt) for each in engine.requests)
        chunks = await client.completions.create(model="m", prompt="hi", stream=True)
        assert [chunk.choices[0].text async for chunk in chunks] == ["<think>a.b"]


async def test_template_options_hold_for_one_request_and_an_ignored_parameter_is_named():
    async with serving("a", "b", **QWEN) as engine, openai_client(engine) as client:
        options = {"chat_template_kwargs": {"enable_thinking": False}}
        plain = await client.chat.completions.create(model="m", messages=ASKED, extra_body=options, seed=None)
        assert not engine.policy._warnings
        thinking = await client.responses.create(model="m", input=ASKED, temperature=0)
    prompts = [engine.chat.decode(request.prompt) for request in engine.requests]
    assert [prompt.rpartition("assistant\n")[2] for prompt in prompts] == [
        "<think>\n\n</think>\n\n",
        "<think>\n",
    ]
    assert (plain.choices[0].message.content, thinking.output[0].content[0].text) == ("a", "b")
    [warning] = engine.policy._warnings
    assert "ignores 'temperature'" in warning


async def test_instructions_and_a_developers_message_are_joined():
    async with serving("a", **QWEN) as engine, openai_client(engine) as client:
        await client.responses.create(
            model="m", instructions="A.", input=[{"role": "developer", "content": "B."}, *ASKED]
        )
    assert "system\nA.\n\nB." in engine.chat.decode(engine.requests[0].prompt)


async def test_what_cannot_be_served_is_refused_by_name():
    image = {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "x"}}]}
    document = {"role": "user", "content": [{"type": "document", "source": {"type": "url", "url": "x"}}]}
    async with serving() as engine:
        async with openai_client(engine) as client:
            for cause, request in {
                "text.format": {"text": {"format": {"type": "json_object"}}},
                "tool_choice": {"tool_choice": "required"},
                "not 'web_search'": {"tools": [{"type": "web_search"}]},
                "no response resp_1": {"previous_response_id": "resp_1"},
                "item_reference": {"input": [{"type": "item_reference", "id": "1"}]},
            }.items():
                with pytest.raises(openai.BadRequestError, match=cause):
                    await client.responses.create(**{"model": "m", "input": "hi"} | request)
            with pytest.raises(openai.BadRequestError, match="n must be from 1 to 128"):
                await client.completions.create(model="m", prompt="hi", n=10**9)
        async with anthropic_client(engine) as client:
            for cause, request in {
                "tool_choice": {"tool_choice": {"type": "any"}},
                "must be text or images": {"messages": [document]},
                "an image must be a URL": {"messages": [image]},
                "not 'bash_20250124'": {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            }.items():
                with pytest.raises(anthropic.BadRequestError, match=cause):
                    await client.messages.create(
                        **{"model": "m", "max_tokens": 9, "messages": ASKED} | request
                    )
    assert not engine.requests


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_agent_of_the_openai_agents_package(api, stream):
    @agents.function_tool
    def add(a: int) -> int:
        return a + 1

    async with serving(CALL, ANSWER, **QWEN) as engine, openai_client(engine) as client:
        agent = agents.Agent(
            "adder", instructions="Be brief.", tools=[add], model=getattr(agents, api)("m", client)
        )
        if stream:
            result = agents.Runner.run_streamed(agent, "2 + 1?")
            assert [each async for each in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "2 + 1?")
    assert result.final_output == "It is 3."
    assert "<tool_response>\n3\n" in engine.chat.decode(engine.requests[1].prompt)
    if api == "OpenAIResponsesModel":  # the other sends reasoning back to only some models
        assert_one_sequence(engine)


async def test_such_an_agent_trains_with_parity(tiny, tmp_path):
    async def rollout(row, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="x") as client:
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            first = await agents.Runner.run(agent := agents.Agent("a"), row["prompt"], run_config=config)
            await agents.Runner.run(agent, [*first.to_input_list(), *ASKED], run_config=config)
        return 1 + len(first.final_output)

    settings = {
        "max_staleness": 0,
        "sampling": Sampling(max_new_tokens=12, stop=tuple("abcdefghijklmnopqrstuvwxyz")),
    }
    learner = {"lr": 1e-2, "dtype": "float32"}
    run = await Run(pipeline(4, model=tiny(), env=rollout, learner=learner, **settings), tmp_path)
    assert [line["episodes_lost"] for line in run.metrics] == [0, 0]
    assert all(line["grad_norm"] > 0 and line["logprob_gap_mean"] < 1e-4 for line in run.metrics)


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_an_agent_that_raises_at_a_cut_off_turn_gets_the_limits_reward(api):
    async def rollout(row, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="x") as client:
            await agents.Runner.run(agents.Agent("a", model=getattr(agents, api)("m", client)), "hi")
        return 1

    graph = pipeline(1, env=rollout, group_size=2, generator={"limits": Limits(reward=-1)})
    [line] = run_scripted(graph, ["<think>On and on"]).metrics
    assert (line["reward_mean"], line["truncated_mean"], line["episodes_lost"]) == (-1, 1, 0)


def test_a_run_names_each_ignored_parameter_once(capsys):
    async def rollout(row, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="x") as client:
            await client.chat.completions.create(model="m", messages=ASKED, temperature=0, seed=1)
        return 0

    run_scripted(pipeline(2, env=rollout, group_size=2))
    printed = capsys.readouterr().err
    assert [printed.count(f"ignores {name!r}") for name in ("temperature", "seed", "model")] == [1, 1, 0]
