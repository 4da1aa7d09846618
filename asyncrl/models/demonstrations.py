"""Tokenizes a recorded conversation for supervised training, turn by turn, as the model would have met it."""

import re
from collections.abc import Collection, Iterator, Sequence
from os.path import commonprefix

from msgspec import Struct

from asyncrl.models.chat import Chat
from asyncrl.models.reasoning import ends_reasoning, split_reasoning, without_channels, without_markers
from asyncrl.models.tool_calls import REASONING, Message, Tools, calls_of

_MARK, _OTHER_MARK = "m7310594", "m2846017"
_BEGUN_MARKER = re.compile(r"<[^<>\s]*\Z")
_ENDS = 24  # characters at each end of a text that must be in the rendered turn


class Demonstration(Struct, frozen=True):
    """One turn of the assistant. Only `reply` carries loss."""

    place: int  # of its message
    rendered: str  # the prompt
    prompt: tuple[int, ...]
    reply: tuple[int, ...]


def demonstrate(
    chat: Chat, messages: Sequence[Message], tools: Tools, places: Collection[int]
) -> Iterator[Demonstration]:
    """Yields the turns at `places`. Raises ValueError if the template cannot show one whole.

    A template may rewrite earlier turns, as when it drops their reasoning, so each is rendered by itself.
    """
    text, tokens = "", tuple[int, ...]()
    for place in sorted(places):
        rendered, reply = _split(chat, messages[:place], messages[place], tools)
        if not (text and rendered.startswith(text)):
            text, tokens = "", ()
        encode, new = chat.encode if text else chat.start, rendered[len(text) :]
        alone, joined = encode(new), encode(new + reply)
        # Encoded alone, a reply may gain a leading space. Joined, it may merge with the prompt's last token.
        said = joined[len(alone) :] if joined[: len(alone)] == alone else chat.encode(reply)
        content = messages[place]["content"].strip()
        if not (said and chat.is_marker(said[-1])) or (content and reply.endswith(content)):
            ending = _ending(chat, messages[: place + 1], tools, reply)
            said, reply = (*said, ending), reply + chat.decode([ending], special=True)
        yield Demonstration(place, rendered, tokens + alone, said)
        text, tokens = rendered + reply, tokens + alone + said


def sequence_texts(
    chat: Chat, messages: Sequence[Message], tools: Tools, places: Collection[int]
) -> list[str]:
    """Returns the text of each sequence that `demonstrate` makes, without the cost of tokenizing it."""
    texts: list[str] = []
    for place in sorted(places):
        text = "".join(_split(chat, messages[:place], messages[place], tools))
        if texts and text.startswith(texts[-1]):
            texts.pop()
        texts.append(text)
    return texts


def _split(chat: Chat, before: Sequence[Message], message: Message, tools: Tools) -> tuple[str, str]:
    """Returns the text up to the turn, and that of the turn up to its end token."""
    history = [each | {"prefix": False} if each["role"] == "assistant" else each for each in before]
    asked, whole = chat.render(history, tools), chat.render_finished([*history, message], tools)
    if whole.startswith(asked) and _shows(whole[len(asked) :], message):
        return asked, whole[len(asked) :].rstrip()

    marked = chat.render_finished([*history, {"role": "assistant", "content": _MARK}], tools)
    head, _, ending = marked.rpartition(_MARK)
    past = _shared_start(asked, chat.render_finished(history, tools))
    if not whole.startswith(past):  # it drops the reasoning of a turn only once another has followed
        cut = head.rfind(past[-_ENDS:]) + len(past[-_ENDS:])
        if past[-_ENDS:] not in head or whole[:cut] != head[:cut]:
            raise ValueError(f"the chat template changes earlier turns when it shows message {len(before)}")
        whole, head = past + whole[cut:], past + head[cut:]
    # The generation prompt may open or skip reasoning, where this turn does not.
    prompt = _shared_start(asked, whole, head)
    if not _shows(whole[len(prompt) :], message):
        if REASONING in message or "tool_calls" in message or not ends_reasoning(message["content"]):
            what = "the reasoning" if REASONING in message else "a part"
            raise ValueError(f"the chat template leaves out {what} of message {len(before)}")
        # DeepSeek-R1's template drops even the last turn's reasoning, so the turn is written as a prefill.
        whole = chat.render([*history, message | {"prefix": True}], tools) + ending
        prompt = _shared_start(asked, whole)
    return prompt, whole[len(prompt) :].rstrip()


def _shared_start(*texts: str) -> str:
    return _BEGUN_MARKER.sub("", commonprefix(texts))  # noqa: RUF071


def _shows(rendered: str, message: Message) -> bool:
    """By the ends of each text, which a template that shows all of it leaves as they are."""
    thoughts, said = split_reasoning(message["content"])
    texts = map(str.strip, (message.get(REASONING, ""), without_markers(thoughts), without_channels(said)))
    pieces = [piece for text in texts for piece in (text[:_ENDS], text[-_ENDS:])]
    return all(piece in rendered for piece in [*pieces, *(call.name for call in calls_of(message))])


def _ending(chat: Chat, messages: Sequence[Message], tools: Tools, reply: str) -> int:
    """Where a template has no end of turn, as GLM's: the marker that starts the next turn, or else EOS."""
    if calls := messages[-1].get("tool_calls"):
        result = {"role": "tool", "name": calls[0]["function"]["name"], "tool_call_id": calls[0].get("id")}
        longer, end = [*messages, result | {"content": _MARK}], reply[-_ENDS:]
    else:
        said = {"role": "assistant", "content": _OTHER_MARK}
        longer, end = [*messages[:-1], said, {"role": "user", "content": _MARK}], _OTHER_MARK
    _, found, between = chat.render(longer, tools).rpartition(_MARK)[0].rpartition(end)
    if found and (following := chat.encode(between.lstrip())) and chat.is_marker(following[0]):
        return following[0]
    if chat.eos is None:
        raise ValueError("the tokenizer has no end token, so the model could not learn where a turn ends")
    return chat.eos
