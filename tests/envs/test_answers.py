"""What both shipped rewards do with reasoning and special tokens."""

import pytest

from asyncrl import Trajectory
from asyncrl.envs import gsm8k, maths
from asyncrl.models.reasoning import REASONING_ENDED

pytestmark = pytest.mark.parametrize("task", [gsm8k, maths], ids=["gsm8k", "math"])


@pytest.mark.parametrize(
    "completion",
    [
        r"<think>Perhaps \boxed{12}. No.</think> There are \boxed{15}.",
        r"Perhaps \boxed{12}. No.</think> There are 15.",
        r"[THINK]The final answer is \boxed{12}[/THINK]15",
        r"<|channel|>analysis<|message|>\boxed{12}<|end|><|start|>assistant<|channel|>final<|message|>15",
        r"<|begin_of_thought|>\boxed{12}<|end_of_thought|><|begin_of_solution|>15<|end_of_solution|>",
        "<answer>15</answer> after 12 tries",
        "<answer>\n15\n</answer>",
        r"<answer>Of 12 bags, \boxed{15}</answer>",
        "<answer>The 12 bags hold 15 pears.</answer>",
        "<answer>12 bags and 3 more make 15.</answer>",
        "Not 12: <|begin_of_box|>15<|end_of_box|>",
        "It is 15<extra_id_12>",
        "It is 15 <|reserved_special_token_12|>",
        "It is 15[control_12]<unused12><SPECIAL_12>",
        "It is 15<\uff5cplace\u2581holder\u2581no\u258112\uff5c>",
    ],
)
def test_only_the_answer_counts(task, completion):
    assert (task.score(completion, 15), task.score(completion, 12)) == (1, 0)


@pytest.mark.parametrize(
    "completion",
    [
        r"<think>Perhaps \boxed{12}, but let me",
        r"<think>Perhaps \boxed{12}.</think>",
        r"<think>Hm.</think> \boxed{12} <think>Or",
        "<answer>12</answer> or <answer>15</answer>",
        "<extra_id_12>",
    ],
)
def test_a_reply_without_one_answer_does_not_pay(task, completion):
    assert task.score(completion, 12) == 0


@pytest.mark.parametrize(
    ("info", "expected"), [({REASONING_ENDED: False}, 0), ({REASONING_ENDED: True}, 1), ({}, 1)]
)
def test_reasoning_that_the_prompt_opened_must_end(task, info, expected):
    text = r"Perhaps \boxed{12}"
    assert task.reward(text, {"answer": 12}, Trajectory((), text, info=dict(info))) == expected


@pytest.mark.parametrize("gold", [r"<think>\boxed{12}</think> #### 15", "#### 12 </think> 15"])
def test_the_reasoning_in_a_gold_solution_is_skipped(task, gold):
    assert (task.score("15", gold), task.score("12", gold)) == (1, 0)
