"""A call that a model's chat template writes is read back the same, and reasoning is kept apart."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import Reply, ToolUse
from asyncrl.models.argument_types import typed
from asyncrl.models.chat import Chat
from asyncrl.models.tool_calls import ToolCall
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.preflight import check_tool_calls
from tests.helpers.canned import conversation, serving
from tests.helpers.runs import pipeline
from tests.helpers.templates import TEMPLATES, chat_for
from tests.helpers.tiny_models import make_tokenizer

XML = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
JSON = '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
HARMONY = "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>"

# A template, the token that ends a call, a call of add(a=2), and the answer "So 3.", as models sample them.
FAMILIES = {
    "qwen2_5": ("<|im_end|>", JSON, "So 3."),
    "qwen3": ("<|im_end|>", f"<think>\nWhy.\n</think>\n\n{JSON}", "<think>\nWhy.\n</think>\n\nSo 3."),
    "qwen3_5_think": ("<|im_end|>", f"Why.\n</think>\n\n{XML}", "Why.\n</think>\n\nSo 3."),
    "qwen3_coder": ("<|im_end|>", XML, "So 3."),
    "glm4_7": (
        "<|observation|>",
        "Why.</think><tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value></tool_call>",
        "Why.</think>So 3.",
    ),
    "gemma4": (
        "<|tool_response>",
        "<|channel>thought\nWhy.\n<channel|><|tool_call>call:add{a:2}<tool_call|>",
        "<|channel>thought\nWhy.\n<channel|>So 3.",
    ),
    "llama3_1": ("<|eot_id|>", '{"name": "add", "parameters": {"a": 2}}', "So 3."),
    "mistral_medium_3_5": (
        "</s>",
        '[THINK]Why.[/THINK][TOOL_CALLS]add[ARGS]{"a": 2}',
        "[THINK]Why.[/THINK]So 3.",
    ),
    "olmo3_instruct": ("<|im_end|>", "<function_calls>add(a=2)</function_calls>", "So 3."),
    "gptoss": (
        "<|call|>",
        HARMONY + 'commentary to=functions.add <|constrain|>json<|message|>{"a":2}',
        HARMONY + "final<|message|>So 3.",
    ),
}
UNREAD = {"deepseekv4": "unknown syntax", "inkling": "unknown syntax", "muse": "unknown syntax"}
UNESCAPED = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")
WITHOUT_CALLS = ("lfm2", "lfm2_v3")

TEXTS = st.text("ab07 \n\t\"'\\{}[](),:=<é") | st.sampled_from(["007", "7", "true", "None", "[1]", "1e3"])
NAMES = st.sampled_from(["a", "from", "max-size", "file_path", "True_x"])
INNER = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.sampled_from([0.5, 1e-7]) | TEXTS,
    lambda each: st.lists(each, max_size=2) | st.dictionaries(NAMES, each, max_size=2),
    max_leaves=4,
)
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def tool(name, **kinds):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in kinds.items()}}
    return {"type": "function", "function": {"name": name, "description": "Does.", "parameters": parameters}}


ADD = tool("add", a="integer")


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_published_template_is_read_back_or_its_fault_is_named(name):
    expected = next((cause for start, cause in UNREAD.items() if name.startswith(start)), None)
    expected = "may change" if name in UNESCAPED else "never writes" if name in WITHOUT_CALLS else expected
    fault = chat_for(name).replies.fault
    assert expected in fault if expected else fault is None


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3_coder_v2", "glm4moe", "gemma4_v10", "lfm2_v2"])
@settings(max_examples=40)
@given(st.dictionaries(NAMES, INNER.filter(lambda value: value is not None), max_size=3))
def test_any_arguments_are_read_back(name, arguments):
    chat, call = chat_for(name), ToolCall("look-up", arguments)
    tools = [tool(call.name, **{key: KINDS[type(value)] for key, value in arguments.items()})]
    found = chat.replies.parse(chat.replies._written(call), tools).found
    assert (found.calls, found.broken) == ((call,), False)
    assert {key: type(value) for key, value in found.calls[0].arguments.items()} == {
        key: type(value) for key, value in arguments.items()
    }


async def play(name, *said):
    async def add(a: int) -> int:
        """Adds one."""
        return a + 1

    async with serving(*said, template=TEMPLATES[name], end=FAMILIES[name][0]) as engine:
        await ToolUse([add]).rollout({"prompt": "2 + 1?"}, engine.policy)
    return engine.policy, engine.chat.decode(engine.requests[-1].prompt, special=True)


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_calls_a_tool_and_answers_in_its_own_syntax(name):
    _, call, answer = FAMILIES[name]
    policy, prompt = await play(name, call, answer)
    first, second = (turn.reply for turn in policy._turns)
    reasoning = "Why." if "Why." in call else ""
    assert (first.reasoning, first.answer, first.tool_calls) == (reasoning, "", (ToolCall("add", {"a": 2}),))
    assert (second.reasoning, second.answer, second.text) == (reasoning, "So 3.", answer)
    assert policy.info["tool_errors"] == 0
    assert "3" in prompt.partition(call)[2]
    assert "<tool_call>{" not in prompt.rpartition("2 + 1?")[2]  # as it would be, had the template refused
    assert prompt.count("Why.") == bool(reasoning)
    assert len(policy.trajectory().sequences) == 1


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "llama3_1"])
async def test_a_call_that_is_cut_short_is_reported_to_the_model_and_never_run(name):
    _, call, answer = FAMILIES[name]
    policy, prompt = await play(name, call[: call.rindex("2")], answer)
    assert (policy.info["tool_calls"], policy.info["tool_errors"]) == (1, 1)
    assert "the call cannot be read" in prompt


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", f"Both.\n\n{XML}\n{XML}"),
        ("qwen3_coder", f"Both.{JSON}{JSON}"),
        ("olmo3_instruct", "Both.<function_calls>add(a=2)\nadd(a='2')</function_calls>"),
        ("mistral_medium_3_5", "Both." + '[TOOL_CALLS]add[CALL_ID]a1[ARGS]{"a": 2}' * 2),
    ],
)
def test_a_turn_may_have_words_and_several_calls(name, text):
    parsed = chat_for(name).replies.parse(text, [ADD])
    assert (parsed.answer, parsed.found.calls) == ("Both.", (ToolCall("add", {"a": 2}),) * 2)


@pytest.mark.parametrize(
    ("text", "opened", "reasoning", "answer", "calls"),
    [
        (" plain\n", False, "", " plain\n", 0),
        ("Still", True, "Still", "", 0),
        ("<think>Still", False, "Still", "", 0),
        ("A <think> tag", False, "", "A <think> tag", 0),
        (f"Maybe {JSON}</think>No.", True, f"Maybe {JSON}", "No.", 0),
        (f"Now {JSON}", True, "Now", "", 1),
        ("a</think>b</think>c", True, "a", "b</think>c", 0),
        ("a</thinking>b</think>c", True, "a</thinking>b", "c", 0),
        ("<q>x</q> <think>a</think>", False, "", "<q>x</q> <think>a</think>", 0),
        (JSON.replace("2", '"</think>"'), False, "", "", 1),
        (f"{HARMONY}analysis<|message|>So.<|end|><|channel|>final<|message|>Hi", False, "Why.\nSo.", "Hi", 0),
        ("<|channel|>final<|message|>Hi", False, "", "Hi", 0),
    ],
)
def test_reasoning_is_kept_apart(text, opened, reasoning, answer, calls):
    parsed = chat_for("qwen3").replies.parse(text, [ADD], "<think>" * opened)
    assert (parsed.reasoning, parsed.answer, len(parsed.found.calls)) == (reasoning, answer, calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "7", "7"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Point"}, "{'x': None}", {"x": None}),
        ({"$ref": "#/$defs/Cycle"}, "[1]", [1]),
        ({}, '"quoted"', '"quoted"'),
        (True, "3", 3),
    ],
)
def test_arguments_get_their_schemas_types(schema, text, value):
    definitions = {"Point": {"type": "object"}, "Cycle": {"$ref": "#/$defs/Cycle"}}
    result = typed({"a": text}, {"properties": {"a": schema}, "$defs": definitions}, has_types=False)["a"]
    assert (result, type(result)) == (value, type(value))


def test_a_call_in_reasoning_that_was_cut_off_is_not_made():
    assert not chat_for("qwen3").replies.parse(f"<think>Or {JSON}, but", [ADD], is_cut=True).found.calls


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm4_7", "<tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value>"),
        ("qwen3_coder", XML.replace("2\n", "2\n<parameter=b>\n3\n")),
        ("qwen2_5", JSON.replace("2", '"\\ud83d"')),
        ("llama3_1", '<|python_tag|>{"name": "add", "par'),
        ("olmo3_instruct", '<function_calls>add(a="' + 'a\\"' * 10**5),
        ("olmo3_instruct", "<function_calls>add(a=" + "a" * 10**6),
    ],
    ids=range(6),
)
def test_a_malformed_call_is_broken(name, text):
    found = chat_for(name).replies.parse(text, [ADD]).found
    assert (found.calls, found.broken) == ((), True)


@pytest.mark.parametrize(
    ("name", "before", "words"),
    [
        ("gemma4", "<|tool_call>", "On it."),
        (
            "gptoss",
            "<|channel|>commentary to",
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant",
        ),
    ],
)
async def test_words_before_a_call_change_nothing_after_it(name, before, words):
    _, call, answer = FAMILIES[name]
    _, plain = await play(name, call, answer)
    _, prompt = await play(name, call.replace(before, words + before), answer)
    assert prompt == plain.replace(call, call.replace(before, words + before))


async def test_each_result_is_named_after_its_own_call():
    calls = "<|tool_call>call:add{a:2}<tool_call|><|tool_call>call:other{}<tool_call|>"
    _, prompt = await play("gemma4", calls, "So 3.")
    assert [prompt.count(f"response:{name}{{") for name in ("add", "other")] == [1, 1]


def test_a_history_keeps_what_its_template_can_show():
    def render(name, said, tools=()):
        return chat_for(name).render(conversation("Hi.", said, "Go on."), tools)

    assert "<thinking>plan</thinking>Hi" in render("qwen3", "<thinking>plan</thinking>Hi")
    assert render("gptoss", "<|channel|>analysis<|message|>Cut") == render("gptoss", "")
    assert "namespace functions" in render("gptoss", "Hi", [{"name": "f", "parameters": {}}])


def test_a_tokenizers_response_template_reads_a_syntax_that_is_unknown_here():
    tokenizer = make_tokenizer(TEMPLATES["inkling"])
    function = {"name": "{content.name}", "arguments": "{content.args}"}
    calls = {"open": "<|content_invoke_tool_json|>", "close": "<|end_message|>", "content": "json"}
    calls |= {"repeats": True, "transform": {"type": "function", "function": function}}
    tokenizer.response_template = {"start_anchor": "<|message_model|>", "fields": {"tool_calls": calls}}
    replies = Chat(tokenizer).replies
    assert replies.fault is None
    text = 'add<|content_invoke_tool_json|>{"name":"add","args":{"a":2}}<|end_message|>'
    assert replies.parse(text, [ADD]).found.calls == (ToolCall("add", {"a": 2}),)
    assert replies.parse(text[:-20], [ADD]).found.broken


def test_a_reply_that_a_user_makes_keeps_its_words_beside_its_calls():
    reply = Reply(f"Adding.\n{JSON}", [], [], "stop", 1, None, (ToolCall("add", {"a": 2}),))
    assert reply.message["content"] == "Adding."


async def test_calls_that_cannot_be_read_back_are_named_at_the_first_turn_with_tools():
    async with serving("a", "b", template=TEMPLATES["inkling"]) as engine:
        await engine.policy.chat("hi")
        assert not engine.policy._warnings
        await engine.policy.chat("hi", tools=[ADD])
    assert "unknown syntax" in engine.policy._warnings.pop()


def test_and_before_a_run_whose_rows_have_tools(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny(max_position_embeddings=4096), tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATES["inkling"])
    graph = pipeline([{"prompt": "hi", "tools": [ADD]}], model=str(model))
    graph.run(out=tmp_path / "run", dry_run=True)
    warning = capsys.readouterr().err
    assert "tool calls may be misread: its chat template writes them in an unknown" in warning

    check_tool_calls(graph._graph, progress := Progress(None, quiet=True))
    progress.show(("warning", warning.strip().rpartition("warning: ")[2]))  # as an episode then reports it
    assert capsys.readouterr().err.count("may be misread") == 1
