"""The model sees what the user wrote, and the reward sees what the model wrote."""

import json

import pytest
from openai import OpenAI

from asyncrl import ConfigError, LimitReached, Policy, Prompt, Sampling, SingleTurn, ToolUse
from asyncrl.pipelines import parse_flags
from asyncrl.testing import run_scripted
from tests.helpers.canned import CannedEngine, conversation
from tests.helpers.runs import pipeline
from tests.helpers.tiny_models import ANSWER_TAGS, TEMPLATE

PREFILL = "Step by step.\n<think>"
OPENS_REASONING = TEMPLATE.replace("[assistant]{%", "[assistant]<think>\n{%")
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Of a city.", "parameters": {"type": "object"}},
}
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


def engine_saying(*texts, **settings):
    """A text that ends its turn ends in "</s>"."""
    engine = CannedEngine(**settings)
    engine.turns = [list(engine.chat.encode(text)) for text in texts]
    engine.context_length = 4096
    return engine


def prompt_of(engine, turn=-1):
    return engine.chat.decode(engine.requests[turn].prompt, special=True)


async def test_a_reward_gets_special_tokens_but_for_end_and_padding_tokens():
    async def reward(completion, row):
        return completion == "<answer>7</answer>"

    engine = engine_saying("<answer>7</answer></s></s>", special=ANSWER_TAGS)
    assert len(engine.turns[0]) == 5
    assert await SingleTurn(reward).rollout({"prompt": "3 + 4?"}, engine.policy) == 1


@pytest.mark.parametrize("form", ["<|python_tag|>{}", "[TOOL_CALLS][{}]", "<tool_call>{}</tool_call>"])
async def test_a_call_is_read_among_special_tokens(form):
    special = ("<|python_tag|>", "[TOOL_CALLS]", "<tool_call>", "</tool_call>")
    engine = engine_saying(form.format(CALL) + "</s>", special=special)
    reply = await engine.policy.chat("hi", tools=[WEATHER])
    assert reply.text == form.format(CALL)
    assert [call.arguments for call in reply.tool_calls] == [{"city": "Oslo"}]


@pytest.mark.parametrize(
    ("template", "prefill", "end"),
    [
        (TEMPLATE, PREFILL, f"[assistant]{PREFILL}"),
        (TEMPLATE.replace("m.content", "m.content | trim"), "It is ", "[assistant]It is "),
        (OPENS_REASONING, PREFILL, f"[assistant]{PREFILL}"),
        (OPENS_REASONING.replace("<think>", "<think>\n</think>"), PREFILL, f"[assistant]{PREFILL}"),
        (OPENS_REASONING, "<answer>", "[assistant]<answer>"),
        (OPENS_REASONING, "Well.</think>", "[assistant]<think>\nWell.</think>"),
        (
            TEMPLATE.replace("{{ m.content }}", "{{ '(final)' * (m.role == 'assistant') }}{{ m.content }}"),
            "It is ",
            "[assistant](final)It is ",
        ),
        (None, PREFILL, f"hi{PREFILL}"),
    ],
)
async def test_the_model_goes_on_from_a_prefill(template, prefill, end):
    engine = engine_saying("7</s>", template=template)
    reply = await engine.policy.chat(conversation("hi", prefill))
    assert prompt_of(engine) == (f"<s>[user]hi</s>{end}" if template else f"<s>{end}")
    assert reply.text == "7"
    assert reply.message == {"role": "assistant", "content": f"{prefill}7"}


@pytest.mark.parametrize("history", [["It is 7"], ["It is ", "It is 7"], ["It is ", "7"]], ids=str)
async def test_a_conversation_goes_on_after_a_prefill_in_one_sequence(history):
    engine = engine_saying("7</s>", "8</s>")
    await engine.policy.chat(conversation("hi", "It is "))
    said = [{"role": "assistant", "content": text} for text in history]
    await engine.policy.chat([*conversation("hi"), *said, *conversation("more", "Now ")])
    assert prompt_of(engine) == "<s>[user]hi</s>[assistant]It is 7</s>[user]more</s>[assistant]Now "
    [sequence] = engine.policy.trajectory().sequences
    assert engine.chat.decode(sequence.tokens[sequence.mask], special=True) == "7</s>8</s>"


@pytest.mark.parametrize(("template", "start"), [(TEMPLATE, ""), (OPENS_REASONING, "<think>\n")])
async def test_an_environment_may_write_into_the_models_turn(template, start):
    engine = engine_saying("<q>a</q>", "7</s>", template=template)
    reply = await engine.policy.chat("hi", stop=["</q>"])
    await engine.policy.chat(conversation("hi", f"{reply.text} found "))
    assert prompt_of(engine) == f"<s>[user]hi</s>[assistant]{start}<q>a</q> found "
    [sequence] = engine.policy.trajectory().sequences
    assert engine.chat.decode(sequence.tokens[sequence.mask]) == "<q>a</q>7"


async def test_a_finished_turn_at_the_end_is_followed_by_another():
    engine = engine_saying("7</s>", "8</s>", "9</s>", "0</s>")
    messages = conversation("hi")
    for _ in range(3):
        messages.append((await engine.policy.chat(messages)).message)
    assert prompt_of(engine) == "<s>[user]hi</s>[assistant]7</s>[assistant]8</s>[assistant]"
    assert len(engine.policy.trajectory().sequences) == 1
    await engine.policy.chat([*conversation("hi"), {"role": "assistant", "content": "6", "prefix": False}])
    assert prompt_of(engine) == "<s>[user]hi</s>[assistant]6</s>[assistant]"


@pytest.mark.parametrize(("options", "last"), [({}, "It is"), ({"continue_final_message": False}, None)])
def test_an_agent_may_send_a_prefill(options, last):
    def agent(row, policy):
        with OpenAI(base_url=policy.base_url, api_key="unused") as client:
            client.chat.completions.create(
                model="m", messages=conversation("hi", "It is"), extra_body=options
            )
        [sequence] = policy.trajectory().sequences
        return bytes(sequence.tokens[~sequence.mask].tolist()).endswith(b"\2" + (last or "").encode())

    assert run_scripted(pipeline(1, env=agent), [" 7"]).metrics[0]["reward_mean"] == 1


def test_a_row_may_end_with_a_prefill_but_not_with_an_answer(monkeypatch):
    monkeypatch.setattr("sys.excepthook", None)
    for unfinished in (PREFILL, "<think>Well,", "<think>a</think><answer>"):
        assert Prompt()({"prompt": conversation("hi", unfinished)}) == conversation("hi", unfinished)
    for unclear in ("It is", "<think>a</think>7", "<answer>7</answer>", "7<eos>", "A <think> tag. So 7"):
        row = {"prompt": conversation("hi", unclear)}
        with pytest.raises(ConfigError, match=r"assistant's own turn.*--continue-final-message"):
            Prompt()(row)
        assert parse_flags(["--continue-final-message"]).env().prompt(row) == row["prompt"]
        row["prompt"][-1]["prefix"] = True
        assert Prompt()(row) == row["prompt"]


def test_a_prompt_template_goes_around_the_users_text():
    parts = [{"type": "text", "text": "3 + 4?"}]
    row = {"prompt": [{"role": "developer", "content": "own"}, *conversation(parts, PREFILL)]}
    filled = Prompt(template="Q: {prompt}", system="other")(row)
    assert filled == [row["prompt"][0], *conversation("Q: 3 + 4?", PREFILL)]


@pytest.mark.parametrize(
    ("template", "prompt"), [(OPENS_REASONING, "hi"), (TEMPLATE, conversation("hi", PREFILL))]
)
@pytest.mark.parametrize(
    ("said", "score"), [(r"Perhaps \boxed{12}, but", 0), (r"Hm.</think>\boxed{12}</s>", 1)]
)
async def test_reasoning_that_the_prompt_opened_and_the_reply_never_ended_is_no_answer(
    template, prompt, said, score
):
    engine, env = engine_saying(said, template=template), SingleTurn("gsm8k")
    assert await env.rollout({"prompt": prompt, "answer": 12}, engine.policy) == score
    assert engine.policy.trajectory().info["reasoning_ended"] is bool(score)
    await env.aclose()


LISTS_TOOLS = "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
TEMPLATES = {
    "lists tools and drops calls": LISTS_TOOLS + TEMPLATE,
    "knows no tools": TEMPLATE,
    "names tools and ignores them": "{# tools #}" + TEMPLATE,
    "needs a system message": "{% if messages[0].role == 'system' %}"
    + LISTS_TOOLS
    + "{% endif %}"
    + TEMPLATE,
    "refuses tools": "{% if tools %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE,
    "refuses a system message": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    + TEMPLATE,
    "drops other roles": TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')"),
    "needs ids": LISTS_TOOLS
    + TEMPLATE.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.id + c.function.name }}{% endfor %}",
    ),
    "needs parts": TEMPLATE.replace(
        "{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"
    ),
    "none": None,
}


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("tool", [WEATHER, WEATHER["function"]], ids=["nested", "bare"])
async def test_a_rows_tools_calls_and_system_prompt_reach_the_model_whatever_the_template(
    template, system, tool
):
    called = {"role": "assistant", "content": None, "tool_calls": [{"function": json.loads(CALL)}]}
    messages = [*conversation("Cold?"), called, {"role": "tool", "content": "-3 degrees"}]
    engine = engine_saying("</s>", template=TEMPLATES[template])
    await SingleTurn(prompt=Prompt(system=system)).rollout(
        {"messages": messages, "tools": [tool]}, engine.policy
    )
    for text in ("Of a city.", "Cold?", "Oslo", "-3 degrees", system or "Cold?"):
        assert prompt_of(engine).count(text) == 1, text


async def test_a_template_that_shows_tools_gets_them_as_they_were_written():
    engine = engine_saying("</s>", template="{{ tools | tojson }}" + TEMPLATE)
    await SingleTurn().rollout({"messages": conversation("hi"), "tools": [WEATHER]}, engine.policy)
    assert prompt_of(engine) == f"{json.dumps([WEATHER])}<s>[user]hi</s>[assistant]"


async def test_tool_use_offers_a_rows_tools_beside_its_own():
    async def add(a: int):
        """Adds."""

    engine, tools = engine_saying("</s>"), [WEATHER, {"name": "add"}]
    await ToolUse([add]).rollout({"prompt": "hi", "tools": tools}, engine.policy)
    assert [prompt_of(engine).count(text) for text in ('"weather"', '"add"', "Adds.")] == [1, 1, 1]


async def test_a_tools_column_of_other_data_is_left_alone_and_a_broken_one_is_refused(tmp_path):
    for other in ("hammer, saw", ["hammer"], "['saw']", "", None, 3, [], "[]"):
        engine = engine_saying("</s>")
        await SingleTurn().rollout({"prompt": "hi", "tools": other}, engine.policy)
        assert prompt_of(engine) == "<s>[user]hi</s>[assistant]"
    with pytest.warns(UserWarning, match="'tools' holds no JSON schemas"):
        run_scripted(pipeline([{"prompt": "hi", "tools": [{"kind": "hammer"}]}]))
    for broken, cause in (
        ([WEATHER, {"title": "f"}], "a JSON schema with a name"),
        ('[{"name": ', "cannot be read"),
    ):
        with pytest.raises(ConfigError, match=f"row 0: .*'tools'.*{cause}"):
            run_scripted(pipeline([{"prompt": "hi", "tools": broken}]))
    with pytest.raises(ValueError, match="a JSON schema with a name"):
        await engine_saying().policy.chat("hi", tools=json.dumps([WEATHER]))


def test_a_rows_tools_count_toward_its_length(tiny, tmp_path, capsys):
    rows = [{"prompt": "hi"}, {"prompt": "hi", "tools": [{"name": "f", "description": "x" * 2100}]}]
    pipeline(rows, model=tiny(max_position_embeddings=2048)).run(out=tmp_path, dry_run=True, quiet=True)
    assert "1 of 2 prompts in train have more than 2040 tokens (rows 1)" in capsys.readouterr().err


async def test_an_episode_that_shortens_its_history_after_a_limit_is_not_truncated():
    engine = engine_saying("a</s>", "7</s>")
    await engine.policy.chat("hi")
    with pytest.raises(LimitReached):
        await engine.policy.chat(conversation("hi", "a", "x" * 5000))
    assert engine.policy.trajectory().truncated
    await engine.policy.chat(conversation("hi", "a", "x"))
    assert not engine.policy.trajectory().truncated


def test_a_limit_that_ends_an_episode_truncates_it_whatever_came_between():
    async def rollout(row, policy):
        try:
            await policy.sample([1] * (1 << 20))
        finally:
            await policy.chat("Sum up.")

    graph = pipeline(1, env=rollout, group_size=2)
    assert run_scripted(graph, ["a"]).metrics[0]["truncated_mean"] == 1


async def test_the_last_turn_says_whether_an_episode_was_truncated():
    engine = engine_saying("a</s>", "cut", "7</s>")
    policy = Policy(engine, Sampling(max_new_tokens=3), seed=0)
    for messages in ("hi", "An aside.", conversation("hi", "a", "more")):
        await policy.chat(messages)
    assert not policy.trajectory().truncated
