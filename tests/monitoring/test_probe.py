"""The probe's statistics, diagnosis and text, from made-up samples."""

import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from asyncrl import Limits, Sampling
from asyncrl.monitoring.probe import layout
from asyncrl.monitoring.probe.diagnosis import Setup, diagnose
from asyncrl.monitoring.probe.samples import Sample, Statistics
from asyncrl.pipelines.cli.probe import ProbeFlags
from asyncrl.utils.schema import declared

WRONG, RIGHT = {"reward": 0.0}, {"reward": 1.0}
CUT = WRONG | {"cut_off": True, "tokens": 64}
RAISED = {"reward": None, "failure": "raised", "error": "the reward f failed: KeyError: 'city'"}
MIXED = [RIGHT, WRONG, WRONG, WRONG]


def groups(count, samples, source="train"):
    usual = {"source": source, "tokens": 10, "prompt_tokens": 50}
    return [
        [Sample(**usual | {"row": row, "reply": str(n)} | each) for n, each in enumerate(samples)]
        for row in range(count)
    ]


def findings(made, mask=False, **setup):
    usual = {"rows": {group[0].source: 100 for group in made}, "sampling": Sampling(max_new_tokens=64)}
    return diagnose(Statistics(made, mask_truncated=mask), Setup(**usual | setup))


def kinds(*arguments, **setup):
    found = findings(*arguments, **setup)
    return [" ".join(filter(None, (each.level, each.kind, each.source))) for each in found]


def test_a_good_set_up_has_no_findings_and_says_so():
    made = groups(12, MIXED) + groups(19, [WRONG] * 4) + groups(1, [CUT] * 4)
    assert findings(made) == []
    text = layout.advice([], Statistics(made))
    assert text.startswith("Ready to train: no problem found. 12 of 32 groups have signal.")
    assert "weak evidence" not in text
    assert "weak evidence" in layout.advice([], Statistics(made[:4])).replace("\n", " ")


@pytest.mark.parametrize(
    ("answers", "kind", "words"),
    [
        ({"train": 0.0}, "constant_reward", "suspect the reward"),
        ({"train": 1.0}, "too_hard", "the task is too hard"),
        ({}, "constant_reward", "If one is right, check --reward"),
    ],
)
def test_the_rows_own_answers_tell_a_broken_reward_from_a_hard_task(answers, kind, words):
    [found] = findings(groups(32, [WRONG] * 4), answer_rewards=answers)
    assert (found.level, found.kind) == ("problem", kind)
    assert found.text.startswith("Every reward is 0")
    assert words in found.text + found.advice


@pytest.mark.parametrize("answers", [{}, {"train": 1.0}])
def test_rewards_of_0_are_put_down_to_replies_that_were_cut_off(answers):
    [found] = findings(groups(30, [CUT] * 4) + groups(2, [CUT, CUT, CUT, WRONG]), answer_rewards=answers)
    assert (found.level, found.kind) == ("problem", "truncated")
    assert "126 of 128 samples (98%) were cut off at --max-new-tokens 64" in found.text
    assert "the likely reason why every reward is 0" in found.text
    assert "--max-new-tokens 256" in found.advice


def test_truncation_does_not_hide_another_cause():
    both = ["problem truncated", "problem constant_reward"]
    assert kinds(groups(32, [CUT, CUT, CUT, WRONG])) == both
    assert kinds(groups(32, [CUT] * 4), answer_rewards={"train": 0.0}) == both[::-1]
    assert "problem too_easy" in kinds(groups(32, [CUT | RIGHT] * 4))


def test_truncation_is_only_a_warning_while_groups_have_signal():
    lucky = [CUT | RIGHT, CUT, CUT, CUT]
    for count, level in ((10, "warning"), (6, "warning"), (3, "problem")):
        assert kinds(groups(count, lucky) + groups(32 - count, [CUT] * 4)) == [f"{level} truncated"]


def test_cut_off_replies_are_compared_with_those_that_ended_only_if_there_are_enough():
    [found] = findings(groups(16, [CUT, CUT, CUT, RIGHT]))
    assert "Their mean reward is 0, against 1 for the 16 that ended" in found.text
    [found] = findings(groups(2, [CUT, CUT, CUT, RIGHT]))
    assert "mean reward" not in found.text


def test_masking_can_take_the_signal_away():
    made = groups(32, [CUT | RIGHT, CUT, CUT, CUT])
    [found] = findings(made, mask=True)
    assert found.level == "problem"
    assert "With --mask-truncated they carry no loss, so 32 groups lose their signal" in found.text
    assert Statistics(groups(32, [RIGHT, CUT]), mask_truncated=True).signal == 32


@pytest.mark.parametrize(
    ("setup", "sample", "words"),
    [
        ({"limits": Limits(tokens=8)}, CUT, "Try --max-episode-tokens 64,"),
        ({"limits": Limits(tokens=100)}, CUT, "Try --max-new-tokens 256 --max-episode-tokens 256,"),
        ({"context": 150}, CUT, "Try --max-new-tokens 100,"),
        ({"context": 114}, CUT, "context has no room"),
        ({}, CUT | {"still_reasoning": True}, "enable_thinking"),
    ],
)
def test_the_advice_names_the_limit_that_binds(setup, sample, words):
    [found] = findings(groups(8, [sample] * 4), **setup)
    assert words in found.advice


@pytest.mark.parametrize(
    ("failure", "kind", "flag"),
    [
        ("raised", "reward_raises", "--reward"),
        ("timeout", "reward_timeout", "--reward-on-timeout"),
        ("invalid", "reward_invalid", "--reward"),
        ("episode", "episode_fails", "--episode-timeout"),
    ],
)
def test_each_kind_of_failure_has_its_advice(failure, kind, flag):
    failed = RAISED | {"failure": failure}
    [found] = findings(groups(32, [failed, RIGHT, WRONG, WRONG]))
    assert (found.level, found.kind) == ("problem", kind)
    assert "32 of 128 samples (25%)" in found.text
    assert "KeyError: 'city'" in found.text
    assert flag in found.advice
    assert kinds(groups(1, [failed, *MIXED[:3]]) + groups(31, MIXED)) == [f"warning {kind}"]


def test_failures_explain_a_lack_of_signal_and_would_stop_the_run():
    [found] = findings(groups(32, [RAISED, RAISED, RAISED, WRONG]))
    assert "--max-error-rate 0.5" in found.text
    assert kinds(groups(32, [RAISED] * 4)) == ["problem reward_raises"]


def test_failures_are_traced_to_truncation_or_to_rows():
    cause, effect = findings(groups(32, [CUT | RAISED, RIGHT, WRONG, WRONG]))
    assert (cause.level, cause.kind) == ("problem", "truncated")
    assert "Each of them was cut off, and none of the 96 that ended failed" in effect.text
    [found] = findings(groups(5, [RAISED] * 4) + groups(27, MIXED))
    assert "train row 0, train row 1, train row 2, ..." in found.text
    # With so few replies that ended, it may be chance that none of them failed.
    chance = groups(31, [CUT | RAISED, CUT | RIGHT, CUT, CUT]) + groups(1, MIXED)
    assert kinds(chance) == ["problem reward_raises", "warning truncated"]


def test_timeouts_that_were_scored_explain_equal_rewards():
    assert kinds(groups(32, [WRONG | {"timed_out": True}] * 4)) == ["problem reward_timeout"]


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (groups(32, [RIGHT] * 4), "problem too_easy"),
        (groups(29, [RIGHT] * 4) + groups(3, MIXED), "warning too_easy"),
        (groups(29, [WRONG] * 4) + groups(3, MIXED), "warning weak_signal"),
        (groups(16, [WRONG] * 4) + groups(16, [RIGHT] * 4), "problem reward_ignores_reply"),
        (groups(32, [WRONG | {"reply": "same"}] * 4), "problem identical_replies"),
    ],
)
def test_the_causes_of_flat_groups(made, expected):
    assert kinds(made) == [expected]


def test_a_passing_reward_is_not_too_easy_if_the_answers_score_more():
    made = groups(32, [RIGHT | {"parts": {"format": 1.0, "correct": 0.0}}] * 4)
    [found] = findings(made, answer_rewards={"train": 2.0})
    assert found.kind == "too_hard"
    assert "Every reward is 1 (format 1, correct 0)" in found.text


def test_a_part_that_never_varies_is_named():
    made = groups(32, [{"reward": n / 10, "parts": {"correct": 0.0, "short": n / 10}} for n in range(4)])
    [found] = findings(made)
    assert "part correct is 0 in all 128 samples, so training would follow only short" in found.text


def test_a_finding_names_its_source_unless_all_have_it():
    good = groups(16, MIXED, "a")
    assert kinds(good + groups(16, [WRONG] * 4, "b")) == ["warning constant_reward b"]
    assert kinds(good + groups(16, [CUT] * 4, "b")) == ["warning truncated b"]
    assert kinds(good + groups(16, [RAISED] * 4, "b")) == ["problem reward_raises b"]
    assert kinds(groups(16, [CUT] * 4, "a") + groups(16, [CUT] * 4, "b")) == ["problem truncated"]
    assert kinds(good + groups(1, [WRONG] * 4, "b"), rows={"a": 9, "b": 9, "c": 9}) == [
        "warning source_unseen"
    ]
    opposite = groups(16, [RIGHT] * 4, "a") + groups(16, [WRONG] * 4, "b")
    assert kinds(opposite) == ["problem too_easy a", "problem constant_reward b"]


def test_prompts_that_are_too_long_name_the_limit_that_binds():
    made = groups(32, MIXED)
    assert findings(made, too_long={"train": 3}, context=100) == []
    [found] = findings(made, too_long={"train": 60}, context=100, max_prompt_tokens=90)
    assert found.level == "problem"
    assert "60 of 100 prompts (60%) have more than 36 tokens" in found.text
    assert "Lower --max-new-tokens" in found.advice
    [found] = findings(made, too_long={"train": 20}, context=100, max_prompt_tokens=30)
    assert (found.level, found.advice) == ("warning", "Raise --max-prompt-tokens.")


@pytest.mark.parametrize(("signal", "interval"), [(0, (0, 0.107)), (16, (0.336, 0.664)), (32, (0.893, 1))])
def test_the_interval_is_wilsons(signal, interval):
    stats = Statistics(groups(signal, MIXED) + groups(32 - signal, [WRONG] * 4))
    assert stats.signal_interval == pytest.approx(interval, abs=0.001)


NASTY = "\x1b[2J\r\nproblem: \u202e"
SAMPLES = st.sampled_from(
    [
        *(WRONG, RIGHT, CUT, CUT | RIGHT, CUT | RAISED, RAISED | {"error": NASTY}),
        *(RAISED | {"failure": failure} for failure in ("timeout", "invalid", "episode")),
        WRONG | {"timed_out": True, "reply": "same"},
        CUT | {"still_reasoning": True},
        {"reward": 0.5, "parts": {NASTY: 0.5, "other": 0.0}},
        {"reward": 1.7e308, "parts": {NASTY: 1.7e308, "other": 0.0}},
    ]
)
BLOCKS = st.tuples(
    st.integers(1, 20), st.lists(SAMPLES, min_size=2, max_size=4), st.sampled_from(["a", NASTY])
)
ANSWERS = st.dictionaries(st.sampled_from(["a", NASTY]), st.sampled_from([0.0, 1.0]))


@given(st.lists(BLOCKS, min_size=1, max_size=4), st.booleans(), ANSWERS, st.integers(0, 99))
@example([(31, [WRONG] * 4, "a"), (1, [RAISED] * 4, "a")], False, {}, 0)
def test_any_samples_give_safe_text_real_flags_and_no_pass_without_signal(blocks, mask, answers, too_long):
    made = [group for block in blocks for group in groups(*block)]
    stats = Statistics(made, mask_truncated=mask)
    found = findings(made, mask, answer_rewards=answers, too_long={made[0][0].source: too_long}, context=200)
    text = layout.table(stats) + layout.advice(found, stats)
    assert text.replace("\n", "").isprintable()
    assert len(re.findall("^(?:problem|warning)", text, re.MULTILINE)) == len(found)
    assert {flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", text)} <= set(declared(ProbeFlags))
    line = json.loads(json.dumps(layout.result_line(found, stats), allow_nan=False))
    assert line["ready"] == ("Ready to train" in text)
    assert stats.signal or not line["ready"]


@pytest.mark.parametrize("has_one", [False, True])
def test_weak_signal_suggests_a_curriculum_unless_there_is_one(has_one):
    [found] = findings(groups(29, [WRONG] * 4) + groups(3, MIXED), has_curriculum=has_one)
    assert ("--curriculum signal" in found.advice) != has_one
