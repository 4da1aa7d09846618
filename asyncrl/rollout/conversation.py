"""Multi-turn episodes: reuses the tokens of earlier turns, and builds the training sequences."""

import io
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from asyncrl.engines import Sample
from asyncrl.models.chat import Chat
from asyncrl.models.reasoning import ends_reasoning
from asyncrl.models.replies import find_json
from asyncrl.models.template import split_prefill
from asyncrl.models.tool_calls import REASONING, Message, ToolCall, Tools, calls_of
from asyncrl.types import Finish, ImageSpan, Spans, TokenSequence, merge_spans

FindImages = Callable[[tuple[int, ...]], tuple[tuple[int, ...], tuple[ImageSpan, ...]]]


class Reply(Struct, frozen=True):
    """One turn of the model."""

    text: str  # without end and padding tokens, and cut at the end of a stop string
    tokens: list[int]  # exactly as sampled
    logprobs: list[float]
    finish: Finish
    prompt_length: int  # in tokens
    stop: str | None = None  # the stop string that ended it
    tool_calls: tuple[ToolCall, ...] = ()
    prefill: str = ""  # the start of the turn, which the prompt gave and `text` continues
    reasoning: str = ""  # of the whole turn, without its markers
    answer: str = ""  # the whole turn, without its reasoning and its calls
    broken_call: bool = False  # the model started a call that cannot be read

    @property
    def message(self) -> dict[str, Any]:
        """The whole turn as an assistant message, to append to the conversation."""
        if not self.tool_calls:
            return {"role": "assistant", "content": self.prefill + self.text}
        calls = [
            {"id": f"call{n:05}", "type": "function", "function": call.as_dict()}
            for n, call in enumerate(self.tool_calls)
        ]
        return {"role": "assistant", "content": self._without_calls, "tool_calls": calls}

    @property
    def _without_calls(self) -> str:
        return find_json(self.prefill + self.text, ()).words.strip()


class SampledReply(Reply, frozen=True):
    """Keeps what the model's own syntax leaves around its calls, which is no part of Reply's signature."""

    _without_calls: str = ""


class Asked(Struct, frozen=True):
    messages: list[Message]
    tools: Tools
    rendered: str
    chat: Chat  # with this turn's template options


class Turn(Struct, frozen=True):
    prompt: tuple[int, ...]  # an image's tokens are negative; see `image_marks`
    sample: Sample
    reply: Reply
    asked: Asked | None  # None if the prompt was given as tokens

    @property
    def tokens(self) -> tuple[int, ...]:
        return (*self.prompt, *self.sample.tokens)

    def said(self, message: Message) -> bool:
        """Whether `message` is this turn's reply, in any form in which an agent might send it back."""
        if message["role"] != "assistant":
            return False
        reply, calls = self.reply, calls_of(message)
        forms = [reply._without_calls, reply.answer] if calls == reply.tool_calls else []
        forms += [] if calls else [reply.prefill + reply.text]
        content, reasoning = message["content"], message.get(REASONING, "")
        return self._is_one_of(content, forms) and self._is_one_of(reasoning, ["", reply.reasoning])

    def _is_one_of(self, text: str, forms: Sequence[str]) -> bool:
        stop = self.reply.stop or ""
        return any(text.strip() in (form.strip(), form.removesuffix(stop).strip()) for form in forms)


def ask(messages: list[Message], tools: Tools, turns: Sequence[Turn], chat: Chat) -> Asked:
    """Renders the conversation. A prefill that extends an earlier reply keeps that reply's prompt."""
    messages = [_with_own_reasoning(each, turns) for each in _join_prefills(messages, turns)]
    finished, prefill = split_prefill(messages)
    for turn in reversed(turns) if prefill else ():
        extends = turn.reply.text and prefill.startswith(turn.reply.prefill + turn.reply.text)
        if (
            extends
            and turn.asked
            and (turn.asked.tools, turn.asked.chat) == (tools, chat)
            and _same(finished, split_prefill(turn.asked.messages)[0])
        ):
            rendered = turn.asked.rendered + prefill.removeprefix(turn.reply.prefill)
            return Asked(messages, tools, rendered, chat)
    return Asked(messages, tools, chat.render(messages, tools), chat)


def _with_own_reasoning(message: Message, turns: Sequence[Turn]) -> Message:
    """Puts reasoning that came back apart into the content again, for templates that read only that."""
    if message.get(REASONING) and (turn := next((each for each in turns if each.said(message)), None)):
        return message | {"content": turn.reply.message["content"]}
    return message


def _join_prefills(messages: list[Message], turns: Sequence[Turn]) -> list[Message]:
    """Makes one message of each prefill and the reply after it, and marks a turn that the model ended."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "assistant":
            start = joined[-1]["content"]
            continued = [turn for turn in turns if turn.reply.prefill == start]
            forms = (message, message | {"content": start + message["content"]})
            if whole := next((form for form in forms for turn in continued if turn.said(form)), None):
                joined[-1] = whole
                continue
        joined.append(message)
    if any(turn.reply.finish == "stop" and not turn.reply.stop and turn.said(joined[-1]) for turn in turns):
        joined[-1] = {"prefix": False} | joined[-1]
    return joined


def extend_prefix(turns: Sequence[Turn], asked: Asked, chat: Chat) -> tuple[int, ...] | None:
    """Returns the tokens of the earlier turn that `asked` continues plus its new text, or None."""
    messages, _ = split_prefill(asked.messages)
    for turn in reversed(turns):
        if turn.asked is None:
            continue
        before, _ = split_prefill(turn.asked.messages)
        # A template may rewrite earlier turns, as when it drops their reasoning.
        if not (_same(messages[: len(before)], before) and asked.rendered.startswith(turn.asked.rendered)):
            continue
        new = asked.rendered[len(turn.asked.rendered) :]
        if len(messages) == len(before):  # the same assistant turn goes on
            if new.startswith(sampled := chat.decode(turn.sample.tokens, special=True)):
                return turn.tokens + chat.encode(new.removeprefix(sampled))
            continue
        if turn.said(messages[len(before)]) and _is_shown(turn.reply, new):
            rest = chat.after_reply(asked.messages, len(before), asked.tools, turn.tokens[-1])
            rest = chat.after_end(new, turn.tokens[-1]) if rest is None else rest
            return None if rest is None else turn.tokens + rest
    return None


def _is_shown(reply: Reply, rendered: str) -> bool:
    """Whether the template, and the agent, kept all of the reply. Either may drop its reasoning."""
    whole = reply.prefill + rendered
    parts = (part.removesuffix(reply.stop or "").strip() for part in (reply.reasoning, reply.answer))
    return all(part in whole for part in parts) and (ends_reasoning(whole) or not ends_reasoning(reply.text))


def _same(messages: Sequence[Message], others: Sequence[Message]) -> bool:
    return [each | {"prefix": None} for each in messages] == [each | {"prefix": None} for each in others]


def sequences(turns: Sequence[Turn], find_images: FindImages) -> list[TokenSequence]:
    """Merges turns into sequences. A turn whose prompt extends no earlier sequence starts a new one."""
    if len(turns) == 1:
        return [_sequence(turns, find_images)]
    runs: list[list[Turn]] = []
    for turn in turns:
        extended = (run for run in reversed(runs) if turn.prompt[: len(t := run[-1].tokens)] == t)
        if run := next(extended, None):
            run.append(turn)
        else:
            runs.append([turn])
    runs.sort(key=lambda run: run[-1] is turns[-1])  # the last sequence says how the episode ended
    return [_sequence(run, find_images) for run in runs]


def text_versions(turns: Sequence[Turn], chat: Chat) -> Spans:
    """Returns (version, characters) spans of the newline-joined replies; empty if there is one version."""
    if len({version for turn in turns for version, _ in turn.sample.versions}) < 2:
        return ()
    runs = []
    for turn in turns:
        *earlier, (last, _) = turn.sample.versions or [(0, 0)]
        tokens = placed = 0
        for version, count in earlier:
            tokens += count
            # A character that two versions share belongs to the one that completes it.
            said = chat.decode(turn.sample.tokens[:tokens]).rstrip("\N{REPLACEMENT CHARACTER}")
            end = min(max(len(said), placed), len(turn.reply.text))
            runs.append((version, end - placed))
            placed = end
        runs.append((last, len(turn.reply.text) - placed + (turn is not turns[-1])))
    return merge_spans(runs)


def _sequence(turns: Sequence[Turn], find_images: FindImages) -> TokenSequence:
    last = turns[-1]
    prompt, images = find_images(last.prompt)
    # `array` converts Python numbers several times faster than numpy does.
    tokens = np.frombuffer(array("i", [*prompt, *last.sample.tokens]), np.int32)
    mask = np.zeros(len(tokens), bool)
    logprobs = np.zeros(len(tokens), np.float32)
    for turn in turns:
        sampled = slice(len(turn.prompt), len(turn.prompt) + len(turn.sample.tokens))
        mask[sampled] = True
        logprobs[sampled] = array("f", turn.sample.logprobs)
    versions = merge_spans([span for turn in turns for span in turn.sample.versions])
    finish, experts = last.sample.finish, _experts(turns)
    return TokenSequence(tokens, mask, logprobs, versions, finish, experts=experts, images=images)


def _experts(turns: Sequence[Turn]) -> bytes:
    """A later turn may compute a token again. Its experts are those of the turn that first did."""
    parts, done = [], 0
    for turn in turns:
        if turn.sample.experts is None:
            return b""
        parts.append(turn.sample.experts[done:])
        done = len(turn.sample.experts)
    np.save(file := io.BytesIO(), np.concatenate(parts))
    return file.getvalue()
