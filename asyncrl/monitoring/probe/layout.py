"""Lays out the probe's samples, statistics and findings, as text that is safe to print and as JSON."""

import statistics
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from asyncrl.monitoring.probe.diagnosis import ENOUGH_GROUPS, Finding
from asyncrl.monitoring.probe.samples import Statistics, mean_reward
from asyncrl.monitoring.transcript_layout import as_text, blocks, reward_text
from asyncrl.storage.plain_data import shorten
from asyncrl.storage.transcripts import Transcript
from asyncrl.utils.terminal import escape_control_chars

WIDTH = 100
BLOCK_LENGTH = 1200  # characters of a prompt, a reply or a traceback

_FAILED = {
    "raised": "whose reward raised",
    "timeout": "whose reward timed out",
    "invalid": "whose reward was not a finite number",
    "episode": "whose episode failed",
}


def examples(groups: Sequence[Sequence[Transcript]]) -> str:
    """The best and the worst sample, and one that failed."""
    everything = [each for group in groups for each in group]
    chosen = {}
    if scored := [each for each in everything if each.reward is not None]:
        # A reply that ended shows more. Two replies to one prompt show what training would compare.
        best = max(scored, key=lambda each: (each.reward, each.finish == "stop"))
        place = best.source, best.row
        others = [each for each in scored if each is not best] or [best]
        worst = min(others, key=lambda each: (each.reward, (each.source, each.row) != place))
        chosen = {"the best sample": best, "the worst sample": worst}
        if best.reward == worst.reward:
            chosen = {"a sample (all scored the same)": best, "another sample": others[-1]}
    if failed := [each for each in everything if each.finish == "error"]:
        chosen["a sample that failed"] = failed[0]
    return "\n".join(_example(label, each) for label, each in chosen.items())


def _example(label: str, transcript: Transcript) -> str:
    reward = reward_text(transcript.reward)
    content = (block._replace(text=shorten(block.text, BLOCK_LENGTH)) for block in blocks(transcript))
    return as_text(f"{label}: {reward}, {transcript.source} row {transcript.row}", content)


def table(stats: Statistics) -> str:
    rows = len({(sample.source, sample.row) for sample in stats.samples})
    groups = f"{len(stats.groups)} group{'s' * (len(stats.groups) > 1)}"
    lines = [f"=== {groups} of {len(stats.groups[0])} samples, from {rows} row{'s' * (rows > 1)}"]
    lines += [f"{label:<9}{_one_line(text)}" for label, text in _rows(stats)]
    return "\n".join(lines) + "\n"


def _rows(stats: Statistics) -> Iterator[tuple[str, str]]:
    count, (least, most) = len(stats.groups), stats.signal_interval
    share = f"{stats.signal_share:.0%}; 95% interval {least:.0%} to {most:.0%}"
    yield "signal", f"{stats.signal} of {count} groups have rewards that differ ({share})"
    values = Counter(group[0].reward for group in stats.flat).most_common()
    without = {f"with every reward {value:g}": groups for value, groups in values[:3]}
    without["with other equal rewards"] = sum(groups for _, groups in values[3:])
    without |= {"masked as truncated": stats.masked, "with under two rewards": count - len(stats.usable)}
    if stats.signal < count:
        yield "the rest", ", ".join(f"{groups} {words}" for words, groups in without.items() if groups)
    yield "reward", _spread(stats.rewards)
    for name, part in stats.parts().items():
        yield "part", f"{name}: {_spread(part)}; differs within {stats.groups_varied_in(name)} groups"
    replies, prompts = [s.tokens for s in stats.samples], [s.prompt_tokens for s in stats.samples]
    yield "replies", _lengths(replies)
    yield "prompts", _lengths(prompts)
    yield "cut off", f"{len(stats.cut_off)} of {len(stats.samples)} ({stats.share(stats.cut_off):.0%})"
    failures = Counter(sample.failure for sample in stats.failed if sample.failure)
    yield "failed", ", ".join(f"{n} {_FAILED[kind]}" for kind, n in failures.most_common()) or "none"
    if len(sources := stats.by_source()) > 1:
        for name, each in sources.items():
            reward = f"mean reward {mean_reward(each.samples):.3g}" if each.rewards else "no reward"
            shares = f"{each.share(each.cut_off):.0%} cut off, {each.share(each.failed):.0%} failed"
            signal = f"signal in {each.signal} of {len(each.groups)} groups"
            yield "source", f"{name}: {signal}, {reward}, {shares}"


def _spread(values: Sequence[float]) -> str:
    if not values:
        return "none"
    return f"mean {statistics.mean(values):.3g}, from {min(values):.3g} to {max(values):.3g}"


def _lengths(tokens: Sequence[int]) -> str:
    return f"median {statistics.median_low(tokens):,} tokens, from {min(tokens):,} to {max(tokens):,}"


def advice(findings: Sequence[Finding], stats: Statistics) -> str:
    """The findings, and then the verdict."""
    paragraphs = []
    for each in findings:
        where = "" if each.source is None else f" in {each.source}"
        paragraphs.append(f"{_wrap(f'{each.level}{where}: {each.text}', '')}\n{_wrap(each.advice, '  -> ')}")
    return "\n\n".join([*paragraphs, _wrap(_verdict(findings, stats), "", "")])


def _verdict(findings: Sequence[Finding], stats: Statistics) -> str:
    count, problems = len(stats.groups), sum(each.level == "problem" for each in findings)
    if problems:
        text = f"Not ready to train. Fix the {'first ' * (problems > 1)}problem, and probe again."
        if not stats.signal and stats.usable:
            most = stats.signal_interval[1]
            text += f" With only {count} groups seen, up to {most:.0%} of all groups may still have signal."
    else:
        text = "Ready to train" + (", if you accept the warnings." if findings else ": no problem found.")
        text += f" {stats.signal} of {count} groups have signal. A probe can miss rare faults, and cannot"
        text += " tell whether the reward favours the right replies: read the samples."
    if count < ENOUGH_GROUPS:
        text += f" So few groups are weak evidence; try --groups {ENOUGH_GROUPS}."
    return text


def _wrap(text: str, first: str, later: str = "     ") -> str:
    """Not at hyphens, which would split a flag."""
    indents: dict[str, Any] = {"initial_indent": first, "subsequent_indent": later}
    return textwrap.fill(_one_line(text), WIDTH, break_on_hyphens=False, break_long_words=False, **indents)


def _one_line(text: str) -> str:
    return escape_control_chars(text).replace("\n", "\\n")


def result_line(findings: Sequence[Finding], stats: Statistics) -> dict[str, Any]:
    return {
        "ready": all(each.level != "problem" for each in findings),
        "groups": len(stats.groups),
        "groups_with_signal": stats.signal,
        "reward_mean": mean_reward(stats.samples),
        "length_mean": statistics.fmean(sample.tokens for sample in stats.samples),
        "truncated_mean": stats.share(stats.cut_off),
        "failed_mean": stats.share(stats.failed),
        "findings": [{"level": each.level, "kind": each.kind, "source": each.source} for each in findings],
    }
