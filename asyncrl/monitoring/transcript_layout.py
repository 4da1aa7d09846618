"""Lays a transcript out as labelled blocks of unescaped text, which `as_text` escapes for a terminal."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from asyncrl.data.columns import PROMPTS, find
from asyncrl.storage.transcripts import LoggedTurn, Transcript
from asyncrl.utils.terminal import escape_control_chars


class Block(NamedTuple):
    kind: Literal["heading", "given", "sampled", "note"]
    label: str
    text: str = ""
    images: tuple[str, ...] = ()  # digests


def title(transcript: Transcript) -> str:
    t = transcript
    place = f"{t.source} row {t.row}" + f", epoch {t.epoch}" * (t.epoch > 0)
    place += f", attempt {t.attempt}" * (t.attempt > 1)
    fate = {"error": "raised", "limit": "hit a limit", "length": "truncated"}.get(t.finish or "")
    outcome = t.outcome if t.finish != "error" and not t.dropped else f"its group: {t.outcome}"
    facts = (reward_text(t.reward), fate, "dropped by a stage" * t.dropped, outcome)
    return f"step {t.step}, {place}, episode {t.episode}: {', '.join(filter(None, facts))}"


def reward_text(reward: float | None) -> str:
    return "no reward" if reward is None else f"reward {reward:g}"


def blocks(transcript: Transcript) -> Iterator[Block]:
    turns = transcript.read_turns()
    for number, turn in enumerate(turns, 1):
        yield from _turn(number, turn)
    before, data = transcript.before_stages, transcript.data
    if turns and (prompt := find(data, PROMPTS)):  # the first turn shows it
        data = {name: value for name, value in data.items() if name != prompt[0]}
    earlier = f"{reward_text(before.reward)}\n{_fields(before.parts)}".strip() if before else ""
    notes = {
        "error" if transcript.finish == "error" else "limit": transcript.detail,
        f"why its group was {transcript.outcome}": transcript.reason,
        "reward parts": _fields(transcript.parts),
        "before the stages": earlier,
        "info": _fields(transcript.info),
        "row": _fields(data),
    }
    if notes := {label: text for label, text in notes.items() if text}:
        yield Block("heading", "result")
        yield from (Block("note", label, text) for label, text in notes.items())


def as_text(heading: str, content: Iterable[Block]) -> str:
    """A run's text is indented further than any label, so that it cannot pass for one."""
    lines = [f"=== {heading}"]
    for block in content:
        lines.append(f"--- {block.label}" if block.kind == "heading" else f"{block.label}:")
        lines += [f"    {line}" for line in block.text.split("\n") if block.text]
    return "".join(escape_control_chars(line).replace("\n", "\\n") + "\n" for line in lines)


def _turn(number: int, turn: LoggedTurn) -> Iterator[Block]:
    yield Block("heading", f"turn {number}{_history(number, turn)}{_size(turn)}")
    if turn.tools is not None:
        yield Block("given", "tools", "\n".join(map(_json, turn.tools)) or "none")
    for message in turn.messages:
        yield from _message("given", message)
    if turn.text:
        yield Block("given", "text to continue", turn.text)
    if turn.reply is not None:
        yield from _message("sampled", turn.reply)


def _history(number: int, turn: LoggedTurn) -> str:
    if turn.follows is None:
        return ", a new conversation" * (number > 1)
    if turn.shared is not None:
        kept = "message" if turn.shared == 1 else f"{turn.shared} messages"
        return f", keeping only the first {kept} of turn {turn.follows}"
    return f", going on from turn {turn.follows}" * (turn.follows != number - 1)


def _size(turn: LoggedTurn) -> str:
    sampled = ", ".join(f"{count:,} of version {version}" for version, count in turn.versions)
    reply = "no reply" if turn.reply is None else sampled + ", truncated" * (turn.finish == "length")
    return f" ({turn.prompt_tokens:,} prompt tokens, then {reply})" if turn.prompt_tokens else ""


def _message(kind: Literal["given", "sampled"], message: Mapping[str, Any]) -> Iterator[Block]:
    who = " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
    who += " (given)" * (kind == "given" and message.get("role") == "assistant")
    calls = message.get("tool_calls") or ()
    if reasoning := message.get("reasoning_content"):
        yield Block(kind, f"{who} reasons", str(reasoning))
    if message.get("content") or not (calls or reasoning):
        images = tuple(map(str, listed)) if isinstance(listed := message.get("images"), list) else ()
        yield Block(kind, who, str(message.get("content", "")), images)
    for call in calls if isinstance(calls, list | tuple) else [calls]:
        match call:
            case {"function": {"name": name, "arguments": dict(arguments)}}:
                yield Block(kind, f"{who} calls {name}", _fields(arguments))
            case _:
                yield Block(kind, f"{who} calls", _json(call))


def _fields(values: Mapping[str, Any]) -> str:
    """Text of several lines, such as code, keeps them. Other text is quoted, so that "7" is not read as 7."""
    return "\n".join(
        f"{name}:\n{value}".replace("\n", "\n  ")
        if isinstance(value, str) and "\n" in value
        else f"{name}: {_json(value)}"
        for name, value in values.items()
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
