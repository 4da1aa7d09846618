"""Says what to change in a set-up, from the statistics of a few groups.

Causes come before their effects. Replies that are cut off make rewards fail or come out equal, and rewards
that fail leave groups without signal. An effect that a cause explains gets no finding of its own.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct, structs

from asyncrl.config.generator import Limits
from asyncrl.monitoring.probe.samples import Failure, Sample, Statistics, mean_reward, rewards_of
from asyncrl.scheduling.health import DROPPED_SHARE_WARNING, FLAT_GROUPS_WARNING
from asyncrl.storage.plain_data import shorten
from asyncrl.types import Sampling

SOME, MOST = DROPPED_SHARE_WARNING, 0.5  # shares of the samples, or of a source's rows
WEAK_SIGNAL, SCARCE_SIGNAL = 0.25, 0.15  # shares of the groups; a run can still learn between the two
ENOUGH_GROUPS = FLAT_GROUPS_WARNING  # as many as a run waits for before it calls its rewards flat
LEAST_GROUPS = 4  # to judge one source of a mix
LEAST_ENDED = 16  # replies that were not cut off, to judge the reward by them alone
LEAST_TOKENS = 64  # that are advised as a limit

Level = Literal["problem", "warning"]

_FAILURES: dict[Failure, tuple[str, str, str]] = {
    "raised": (
        "reward_raises",
        "The reward raised an error",
        "Fix the function given to --reward, so that it returns a low score for a reply that it cannot read.",
    ),
    "timeout": (
        "reward_timeout",
        "The reward timed out",
        "Raise --reward-timeout. If a reply can cause the delay, give it a score with --reward-on-timeout 0.",
    ),
    "invalid": (
        "reward_invalid",
        "The reward was not a finite number",
        "Have the function given to --reward return a low score in place of None, NaN or infinity.",
    ),
    "episode": (
        "episode_fails",
        "The episode failed before it was scored",
        "Fix the cause of that error. If it is a timeout, raise --episode-timeout.",
    ),
}

_FORMAT = "ask for the format that the reward expects, with --system-prompt or --prompt-template"
_EASIER = "use easier --data or a stronger --model, or add a --reward for partial progress"
# For rewards that are all equal, by whether the rows' own answers score more.
_CONSTANT = {
    True: (
        "too_hard",
        " The reward does pay for the rows' own answers.",
        f"If the replies are wrong, the task is too hard: {_EASIER}. If some are right, {_FORMAT}.",
    ),
    False: (
        "constant_reward",
        " The rows' own answers score no more, bare, boxed or in <answer> tags, so suspect the reward.",
        f"Check --reward and --answer-column. If they are right, {_FORMAT}.",
    ),
    None: (
        "constant_reward",
        "",
        f"Read the samples. If one is right, check --reward, or {_FORMAT}. If none is, {_EASIER}.",
    ),
}


class Setup(Struct, frozen=True, kw_only=True):
    """What the advice depends on, besides the samples."""

    rows: dict[str, int]  # of each source
    too_long: dict[str, int] = {}  # of those, the ones that are left out
    sampling: Sampling = Sampling()
    limits: Limits = Limits()
    context: int | None = None
    max_prompt_tokens: int | None = None
    max_error_rate: float = 0.5
    pass_reward: float = 1.0
    filter_flat: bool = False
    has_curriculum: bool = False
    answer_rewards: dict[str, float] = {}  # the best that a source's own answers score, where that was tried


class Finding(Struct, frozen=True):
    level: Level  # a problem should be fixed before training
    kind: str
    text: str
    advice: str
    source: str | None = None  # if it concerns only this one

    @property
    def key(self) -> tuple[Level, str]:
        return self.level, self.kind


def diagnose(stats: Statistics, setup: Setup) -> list[Finding]:
    """Returns problems before warnings, and within each, causes before effects."""
    found = _causes(stats, setup)
    if len(setup.rows) > 1:
        found = _with_sources(found, stats, setup)
    found = [*_long_prompts(setup), *found, *_constant_parts(stats)]
    return sorted(found, key=lambda each: each.level != "problem")


def _causes(stats: Statistics, setup: Setup) -> list[Finding]:
    found = [*_truncation(stats, setup), *_failures(stats, setup), *_scored_timeouts(stats)]
    timed_out = [sample for sample in stats.samples if sample.timed_out]
    explained = max(map(stats.share, (stats.failed, timed_out))) >= MOST or _cut_off_explains(stats, setup)
    if stats.signal_share >= WEAK_SIGNAL or explained:
        return found
    flat = list(_flat_groups(stats, setup))
    return flat + found if _pays_for_answers(stats, setup) is False else found + flat


def _pays_for_answers(stats: Statistics, setup: Setup) -> bool | None:
    """If all samples score the same, whether the rows' own answers score more. None if that is unknown."""
    tried = [setup.answer_rewards.get(sample.source) for sample in stats.samples]
    if (reward := stats.only_reward) is None or None in tried:
        return None
    return any(each is not None and each > reward for each in tried)


def _cut_off_explains(stats: Statistics, setup: Setup) -> bool:
    """Whether truncation alone accounts for a lack of signal."""
    alike_anyway = stats.only_reward is not None and len(rewards_of(stats.ended)) >= LEAST_ENDED
    solved = sum(reward >= setup.pass_reward for reward in stats.rewards) > MOST * len(stats.samples)
    other_cause = alike_anyway or solved or _pays_for_answers(stats, setup) is False
    return (stats.share(stats.cut_off) >= MOST and not other_cause) or _masking_explains(stats)


def _masking_explains(stats: Statistics) -> bool:
    return stats.masked > stats.signal


def _fails_when_cut_off(stats: Statistics, failed: Sequence[Sample]) -> bool:
    """Whether only cut-off replies fail. If few others were seen, some would fail too, but for chance."""
    rate = len(failed) / max(len(stats.cut_off), 1)
    return all(sample.cut_off for sample in failed) and (1 - rate) ** len(stats.ended) < 0.05


def _truncation(stats: Statistics, setup: Setup) -> Iterator[Finding]:
    share = stats.share(stats.cut_off)
    caused = stats.failed if stats.failed and _fails_when_cut_off(stats, stats.failed) else []
    if share < SOME and not _masking_explains(stats):
        return
    flag, limit = "--max-new-tokens", setup.sampling.max_new_tokens
    if setup.limits.tokens and setup.limits.tokens < limit:
        flag, limit = "--max-episode-tokens", setup.limits.tokens
    text = f"{_count(stats.cut_off, stats)} were cut off at {flag} {limit}."
    cut, ended = mean_reward(stats.cut_off), mean_reward(stats.ended)
    if cut is not None and ended is not None and cut != ended and len(stats.ended) >= LEAST_ENDED:
        text += f" Their mean reward is {cut:.3g}, against {ended:.3g} for the {len(stats.ended)} that ended."
    if stats.masked:
        text += f" With --mask-truncated they carry no loss, so {stats.masked} groups lose their signal."
    advice, reward = _more_room(stats, setup, limit), stats.only_reward
    matters = share >= MOST or _masking_explains(stats)
    if stats.signal_share >= WEAK_SIGNAL and not caused:
        text += " Groups have signal all the same, but training will favour what scores within the limit."
        advice = f"If you want short replies, change nothing. If not, {advice[0].lower()}{advice[1:]}"
    elif matters and stats.rewards and not caused:
        effect = "few groups have signal" if reward is None else f"every reward is {reward:g}"
        if not _cut_off_explains(stats, setup):
            text += f" That may be a second reason why {effect}."
        elif _pays_for_answers(stats, setup):
            text += f" That is the likely reason why {effect}: the reward does pay for the rows' own answers."
        else:
            text += f" That is the likely reason why {effect}. Judge the reward only once replies can end."
    is_problem = (matters and stats.signal_share < SCARCE_SIGNAL) or stats.share(caused) >= SOME
    yield Finding("problem" if is_problem else "warning", "truncated", text, advice)


def _more_room(stats: Statistics, setup: Setup, limit: int) -> str:
    wanted = max(LEAST_TOKENS, limit * (4 if stats.share(stats.ended) < SOME else 2))
    if setup.context:  # more would leave these prompts out as too long
        wanted = min(wanted, setup.context - max(sample.prompt_tokens for sample in stats.samples))
    advice = "Ask for shorter replies with --system-prompt, since the model's context has no room for more."
    if wanted > limit:
        limits = {
            "--max-new-tokens": setup.sampling.max_new_tokens,
            "--max-episode-tokens": setup.limits.tokens,
        }
        flags = " ".join(f"{name} {wanted}" for name, now in limits.items() if now and now < wanted)
        advice = f"Try {flags}, or ask for shorter replies with --system-prompt."
    if sum(sample.still_reasoning for sample in stats.cut_off) >= MOST * len(stats.cut_off):
        option = """--template-options '{"enable_thinking": false}'"""
        advice += f" Most were still reasoning, which some models turn off with {option}."
    elif not stats.ended:
        advice += " If the model answers and then goes on, end its replies with --stop."
    return advice


def _failures(stats: Statistics, setup: Setup) -> Iterator[Finding]:
    share = stats.share(stats.failed)
    level: Level = "problem" if share >= SOME or share > setup.max_error_rate else "warning"
    for failure, _ in Counter(sample.failure for sample in stats.failed if sample.failure).most_common():
        failed = [sample for sample in stats.failed if sample.failure == failure]
        kind, what, advice = _FAILURES[failure]
        [(error, _)] = Counter(sample.error for sample in failed).most_common(1)
        error = shorten(error.partition("; the episode is dropped")[0], 300)
        text = f"{what} in {_count(failed, stats)}. For example: {error.rstrip('.')}."
        whole = [group for group in stats.groups if all(sample.failure == failure for sample in group)]
        if _fails_when_cut_off(stats, failed):
            text += f" Each of them was cut off, and none of the {len(stats.ended)} that ended failed."
            advice = f"Give the replies room to end first. {advice}"
        elif sum(map(len, whole)) == len(failed) < len(stats.samples) and len(failed) > 3:
            rows = sorted({(group[0].source, group[0].row) for group in whole})
            listed = ", ".join(f"{source} row {row}" for source, row in rows[:3]) + ", ..." * (len(rows) > 3)
            text += f" Whole groups failed and no others, so the cause may be in their rows: {listed}."
            advice = f"Check those rows of --data. {advice}"
        elif not stats.ended and stats.cut_off:
            text += " Every reply was cut off, which may be the cause."
        text += " Training drops such samples, so it never penalises them."
        if failure != "episode" and share > setup.max_error_rate:
            text += f" It stops if rewards keep failing above --max-error-rate {setup.max_error_rate:g}."
        yield Finding(level, kind, text, advice)


def _scored_timeouts(stats: Statistics) -> Iterator[Finding]:
    timed_out = [sample for sample in stats.samples if sample.timed_out]
    if (share := stats.share(timed_out)) >= SOME:
        count = _count(timed_out, stats)
        text = f"The reward timed out in {count}, which got the score of --reward-on-timeout."
        advice = "Raise --reward-timeout, unless the replies are to blame."
        yield Finding("problem" if share >= MOST else "warning", "reward_timeout", text, advice)


def _flat_groups(stats: Statistics, setup: Setup) -> Iterator[Finding]:
    if not stats.flat:
        return
    count, flat, reward = len(stats.groups), [group[0] for group in stats.flat], stats.only_reward
    text = f"Only {stats.signal} of {count} groups have signal, so most sampling teaches nothing."
    if reward is not None:
        parts = ", ".join(f"{name} {value:g}" for name, value in flat[0].parts.items())
        text = f"Every reward is {reward:g}{f' ({parts})' if parts else ''}, so nothing would be learned."
    elif not stats.signal:
        text = "Rewards differ between rows, but never within a group, so nothing would be learned."
    solved = sum(each >= setup.pass_reward for each in rewards_of(flat))
    identical = sum(len({sample.reply for sample in group}) == 1 for group in stats.flat)
    pays = _pays_for_answers(stats, setup)
    if solved >= (1 - WEAK_SIGNAL) * len(flat) and not pays:
        kind = "too_easy"
        text += f" In {solved} of {count} groups, all reach --eval-pass-reward {setup.pass_reward:g}."
        advice = "If the replies are right, the task is too easy: use harder --data. If not, fix --reward."
    elif identical >= MOST * len(flat) and pays is not False:
        kind, temperature = "identical_replies", setup.sampling.temperature
        text += f" In {identical} of {count} groups, all the replies are the same text."
        advice = f"Raise --temperature from {temperature:g}, or use prompts that allow more than one reply."
    elif stats.signal:
        kind, advice = "weak_signal", "A larger --group-size, or --data nearer the model's level, gives more."
    elif reward is None:
        kind = "reward_ignores_reply"
        advice = "Check that --reward depends on the reply. If it does, each row is too easy or too hard."
    else:
        kind, evidence, advice = _CONSTANT[pays]
        text += evidence
        if stats.cut_off and (ended := len(rewards_of(stats.ended))):
            text += f" That includes the samples that were not cut off: {ended} of {len(stats.samples)}."
    if stats.signal and not setup.filter_flat:
        advice += " --filter-flat fills each batch with groups that have signal."
    if stats.signal and not setup.has_curriculum:
        advice += " From the second epoch on, --curriculum signal skips most rows that had none."
    yield Finding("warning" if stats.signal else "problem", kind, text, advice)


def _with_sources(overall: list[Finding], stats: Statistics, setup: Setup) -> list[Finding]:
    """A finding moves to the sources that have it, unless they all do."""
    sources = {name: each for name, each in stats.by_source().items() if len(each.groups) >= LEAST_GROUPS}
    own = {name: _causes(each, setup) for name, each in sources.items()}
    shared = {each.key for each in overall}.intersection(*({each.key for each in f} for f in own.values()))
    local = [
        structs.replace(each, source=name, level=_level_in_mix(each, stats))
        for name, found in own.items()
        for each in found
        if each.key not in shared
    ]
    moved = {each.key for each in local}
    if any(each.signal_share < WEAK_SIGNAL for each in sources.values()):  # its own findings say why
        moved |= {each.key for each in _flat_groups(stats, setup)} - shared
    found = [*(each for each in overall if each.key not in moved), *local]
    if few := [name for name in setup.rows if name not in sources]:
        text = f"Too few groups came from {', '.join(few)} to judge: under {LEAST_GROUPS}."
        found.append(Finding("warning", "source_unseen", text, "Raise --groups, or probe that --data alone."))
    return found


def _level_in_mix(finding: Finding, whole: Statistics) -> Level:
    """A source without signal only wastes its share, as long as the others have some."""
    is_failure = any(finding.kind == kind for kind, _, _ in _FAILURES.values())
    return finding.level if is_failure or whole.signal_share < WEAK_SIGNAL else "warning"


def _long_prompts(setup: Setup) -> Iterator[Finding]:
    limit, reply = setup.max_prompt_tokens, setup.sampling.max_new_tokens
    advice = "Raise --max-prompt-tokens."
    if setup.context and not (limit and limit < setup.context - reply):
        limit = setup.context - reply
        advice = f"Lower --max-new-tokens, which takes {reply} of the context's {setup.context} tokens, "
        advice += "or use a --model with a longer context."
    for name, count in setup.too_long.items():
        if (share := count / setup.rows[name]) >= SOME:
            text = f"{count} of {setup.rows[name]} prompts ({share:.0%}) have more than {limit} tokens. "
            text += "Training leaves them out, and so did the probe."
            source = name if len(setup.rows) > 1 else None
            yield Finding("problem" if share >= MOST else "warning", "long_prompts", text, advice, source)


def _constant_parts(stats: Statistics) -> Iterator[Finding]:
    parts = stats.parts()
    if not (varied := [name for name in parts if stats.groups_varied_in(name)]):
        return  # the whole reward is flat, which has its own finding
    for name, values in parts.items():
        if name not in varied:
            what = "never differs within a group"
            if len(set(values)) == 1:
                what = f"is {values[0]:g} in all {len(values)} samples"
            text = f"The reward's part {name} {what}, so training would follow only {', '.join(varied)}."
            advice = "Unless you expect that, check that part of --reward against the samples."
            if stats.share(stats.cut_off) >= MOST:
                advice = f"Most replies were cut off, which may be the cause. {advice}"
            yield Finding("warning", "constant_part", text, advice)


def _count(samples: Sequence[Sample], stats: Statistics) -> str:
    return f"{len(samples)} of {len(stats.samples)} samples ({stats.share(samples):.0%})"
