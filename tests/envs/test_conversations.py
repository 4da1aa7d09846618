"""The rows of supervised training, in the forms in which data sets have them."""

import json

import pandas
import pytest

from asyncrl import ConfigError, load_rows
from asyncrl.envs import Conversations, Prompt

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED, SAID = {"role": "user", "content": "3 + 4, é?"}, {"role": "assistant", "content": "It's 7."}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 3}'}}
WITH_TOOL = [ASKED, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "7"}, SAID]


def read(row, **settings):
    messages, places = Conversations(**settings)._read(row)
    return [(each["role"], each["content"], n in places) for n, each in enumerate(messages)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, SAID]},
        {"Messages": json.dumps([ASKED, SAID])},
        {"prompt": "unused", "messages": [ASKED, SAID]},
        {
            "conversations": [
                {"from": "human", "value": ASKED["content"]},
                {"from": "gpt", "value": "It's 7."},
            ]
        },
        {"prompt": ASKED["content"], "completion": "It's 7."},
        {"prompt": [ASKED], "completion": [SAID]},
        {"messages": [ASKED], "response": "It's 7."},
        {"question": ASKED["content"], "answer": "It's 7."},
        {"problem": ASKED["content"], "answer": "7", "solution": "It's 7."},
        {"prompt": ASKED["content"], "completion": [ASKED, SAID]},
        {"instruction": ASKED["content"], "input": "", "output": "It's 7."},
    ],
)
def test_each_usual_form_gives_the_same_conversation(row):
    expected = [("user", ASKED["content"], False), ("assistant", "It's 7.", True)]
    assert read(row) == expected
    assert read(row, prompt=Prompt(system="Be brief.")) == [("system", "Be brief.", False), *expected]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_conversation_with_calls_survives_each_file_format(tmp_path, suffix):
    rows, path = [{"messages": WITH_TOOL}, {"messages": [SYSTEM, ASKED, SAID]}], tmp_path / f"rows.{suffix}"
    frame = pandas.DataFrame(rows)
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    env = Conversations()
    assert [env._read(row) for row in load_rows(path)] == [env._read(row) for row in rows]
    assert env._read(rows[0])[1] == [1, 3]


def test_turns_of_the_prompt_and_those_of_weight_0_carry_no_loss():
    paired = read({"prompt": [ASKED, SAID, ASKED], "completion": 7})
    weighted = read({"messages": [ASKED, SAID | {"weight": 0}, ASKED, SAID | {"content": "7"}]})
    assert paired == weighted == read({"messages": [ASKED, SAID, ASKED], "response": 7})
    assert [is_trained for *_, is_trained in paired] == [False, False, False, True]


def test_a_completion_that_is_json_stays_text():
    completion = '[{"name": "add"}]'
    assert read({"prompt": "?", "completion": completion})[-1] == ("assistant", completion, True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "no 'completion' column; it has 'text'; name it with --completion-column"),
        ({"messages": [ASKED]}, "give `messages` that have the assistant's turns"),
        ({"prompt": "?", "completion": None}, "'completion' has no value"),
        ({"prompt": "?", "completion": " "}, "'completion' must be text or a list of messages"),
        ({"messages": [ASKED, SAID | {"weight": 0}]}, "no message of the assistant to train on"),
        (
            {"messages": [ASKED, SAID | {"weight": 0.5}]},
            "message 1 of 'messages' has a weight that is not 0 or 1",
        ),
        ({"prompt": "?", "completion": []}, "'completion' must be text or a list of messages"),
        ({"prompt": [ASKED, SAID], "completion": "7"}, "ends with the assistant's turn; move that"),
        ({"prompt": [ASKED, SAID | {"content": "<think>"}], "completion": "7"}, "ends with the assistant's"),
        ({"messages": [SAID]}, "starts with the assistant's turn"),
        ({"messages": [ASKED, {"role": "model", "content": "7"}]}, "message 1 of 'messages' is from 'model'"),
        ({"messages": [ASKED, {"role": "assistant"}]}, "message 1 of 'messages' is not a message of text"),
        ({"messages": json.dumps([ASKED, SAID])[:-9]}, "cannot be read as a list of messages"),
    ],
)
def test_a_row_that_cannot_be_learned_names_its_cause(row, cause):
    with pytest.raises(ConfigError, match=cause):
        Conversations().prompt(row)
