"""Only the assistant's own tokens carry loss, on the chat templates of published models."""

import re
from functools import cache

import pytest

from asyncrl.models.chat import Chat
from asyncrl.models.demonstrations import demonstrate
from asyncrl.models.tool_calls import ToolCall, normalise
from tests.helpers.templates import TEMPLATES
from tests.helpers.tiny_models import make_tokenizer

ADD = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}
ADD["parameters"]["properties"]["a"] = {"type": "integer", "description": "A number."}
TOOLS = [{"type": "function", "function": ADD}]
CALL = {"id": "123456789", "type": "function", "function": {"name": "add", "arguments": '{"a": 17}'}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


PLAIN = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
REASONED = [
    user("Q1"),
    assistant("<think>\nT1\n</think>\n\nA1"),
    user("Q2"),
    assistant("<think>\nT2\n</think>\n\nA2"),
]
RESULT = {"role": "tool", "name": "add", "tool_call_id": CALL["id"], "content": "R1"}
CALLED = [user("Q1"), assistant("", tool_calls=[CALL]), RESULT, assistant("A2")]


@cache
def chat_for(name):
    """With the template's markers as special tokens, as in the model's own tokenizer."""
    markers = re.findall(r"<\|[\w▁]+\|?>|<\uff5c[\w▁]+\uff5c>|<\w+\|>|<end_of_\w+>", TEMPLATES[name])
    return Chat(make_tokenizer(TEMPLATES[name], sorted(set(markers))))


def turns(chat, messages, tools=()):
    messages = [*map(normalise, messages)]
    places = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
    return list(demonstrate(chat, messages, tools, places))


def replies(chat, *conversation):
    return [chat.decode(turn.reply, special=True) for turn in turns(chat, *conversation)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_has_its_own_words_and_an_end_token_and_follows_the_history(name):
    chat = chat_for(name)
    cases = [(PLAIN, (), ["A1", "A2"]), (REASONED, (), ["T1 A1", "T2 A2"]), (CALLED, TOOLS, ["17", "A2"])]
    for messages, tools, expected in cases:
        for turn, words in zip(turns(chat, messages, tools), expected, strict=True):
            prompt, reply = (chat.decode(each, special=True) for each in (turn.prompt, turn.reply))
            assert re.findall(r"[QATR][12]|17", reply) == words.split()
            assert chat.is_marker(turn.reply[-1])
            assert prompt == turn.rendered
            assert messages[turn.place - 1]["content"] in prompt


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("qwen2_5", PLAIN, "A2<|im_end|>"),
        ("qwen3", PLAIN, "<think>\n\n</think>\n\nA2<|im_end|>"),
        ("qwen3_5_think", REASONED, "T2\n</think>\n\nA2<|im_end|>"),
        ("deepseek_r1_distill", REASONED, "T2\n</think>\n\nA2<\uff5cend▁of▁sentence\uff5c>"),
        ("glm4_7", PLAIN, "</think>A2<|user|>"),
        ("glm4_7", REASONED, "T2</think>A2<|user|>"),
        ("gptoss", PLAIN, "<|channel|>final<|message|>A2<|return|>"),
    ],
)
def test_the_last_turn_is_what_the_model_would_sample(name, messages, expected):
    assert replies(chat_for(name), messages)[-1] == expected


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_coder", "glm4_7", "gemma4", "llama3_1", "gptoss", "smollm2"]
)
def test_a_call_that_is_learned_is_read_back_in_an_episode(name):
    chat = chat_for(name)
    [first, _] = turns(chat, CALLED, TOOLS)
    text = chat.decode(first.reply[:-1], special=True)
    assert chat.replies.parse(text, TOOLS, "", is_cut=False).found.calls == (ToolCall("add", {"a": 17}),)


@pytest.mark.parametrize(("name", "extends"), [("qwen2_5", True), ("qwen3", False), ("lfm2_v3", True)])
def test_a_later_turn_sees_earlier_reasoning_only_if_it_would_in_an_episode(name, extends):
    chat = chat_for(name)
    first, second = turns(chat, REASONED)
    assert second.rendered == chat.render([*map(normalise, REASONED[:3])])
    assert (second.prompt[: len(first.prompt + first.reply)] == first.prompt + first.reply) == extends


def test_without_a_template_a_completion_gets_eos_and_the_prompt_bos():
    chat = Chat(make_tokenizer(None, ["</answer>"]))
    [turn] = turns(chat, [user("hel"), assistant("lo</answer>")])
    assert chat.decode(turn.prompt, special=True) == "<s>hel"  # though "hello" is one token
    assert chat.decode(turn.reply, special=True) == "lo</answer></s>"


def test_reasoning_that_the_template_has_no_place_for_is_refused():
    with pytest.raises(ValueError, match="leaves out the reasoning of message 1"):
        turns(chat_for("qwen2_5"), [user("Q1"), assistant("A1", reasoning_content="T1")])
