"""Writes down an episode's conversation. A turn holds only what it adds to an earlier one."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from asyncrl.models.chat import Chat
from asyncrl.models.image_marks import Processed, numbers_in, replace_marks
from asyncrl.models.template import split_prefill
from asyncrl.models.tool_calls import Message, Tools
from asyncrl.rewards import RewardError
from asyncrl.rollout.conversation import Asked, Reply, Turn
from asyncrl.rollout.policy import LimitReached, Policy
from asyncrl.storage.plain_data import plain, valid_text
from asyncrl.storage.transcripts import INFO_LENGTH, LoggedTurn
from asyncrl.types import Trajectory
from asyncrl.utils.user_code import explain
from asyncrl.wire import Episode

MESSAGE_LENGTH = 1_000_000  # characters; a prompt that was too long for the context may have any number


class TranscribedPolicy(Policy):
    """Also remembers a last turn that got no reply, since only its prompt has the last tool results."""

    _unanswered: tuple[tuple[int, ...], Asked | None] | None = None

    async def _take_turn(self, prompt: tuple[int, ...], asked: Asked | None, *more: Any) -> Reply:
        self._unanswered = None
        try:
            return await super()._take_turn(prompt, asked, *more)
        except (LimitReached, asyncio.CancelledError):
            self._unanswered = prompt, asked
            raise


def transcribe(number: int, policy: TranscribedPolicy, ended: Trajectory | BaseException) -> Episode:
    conversation = _Conversation(policy._engine.chat, policy._images.by_number)
    turns = [conversation.add(turn.prompt, turn.asked, turn) for turn in list(policy._turns)]
    if policy._unanswered:
        turns.append(conversation.add(*policy._unanswered, None))
    encoded, thumbnails = msgspec.json.encode(turns), conversation.thumbnails
    info = plain(policy.info, INFO_LENGTH) if isinstance(policy.info, dict) else {}  # it may be reassigned
    if isinstance(ended, BaseException):
        error = str(ended) if isinstance(ended, RewardError) else explain(ended)
        return Episode(number, encoded, "error", plain(error, INFO_LENGTH), info, thumbnails=thumbnails)
    finish = "limit" if policy._at_limit else ended.sequences[-1].finish
    limit = "; ".join(sorted(policy._refusals)) if policy._at_limit else ""
    parts = {valid_text(name): value for name, value in ended.parts.items()}
    return Episode(number, encoded, finish, limit, info, ended.reward, parts, thumbnails)


class _Node(Struct):
    """A message in the tree of an episode's conversations."""

    message: Message
    number: int | None  # of the turn that added it
    reply_of: Turn | None = None
    children: list["_Node"] = []

    def child(self, message: Message) -> "_Node | None":
        for each in reversed(self.children):
            if each.message == message or (each.reply_of and each.reply_of.said(message)):
                each.message = message  # the agent's form of a reply, which later turns match faster
                return each
        return None


class _Conversation:
    def __init__(self, chat: Chat, images: Mapping[int, Processed]) -> None:
        self.thumbnails: dict[str, bytes] = {}
        self._chat, self._images = chat, images
        self._root = _Node({}, None)
        self._turns: list[Turn] = []
        self._tools: Tools = []

    def add(self, prompt: tuple[int, ...], asked: Asked | None, turn: Turn | None) -> LoggedTurn:
        logged = self._from_messages(asked, turn) if asked else self._from_tokens(prompt)
        logged.prompt_tokens = len(prompt)
        if turn:
            whole = logged.text is None  # otherwise `message` would repeat the text that was given
            message = turn.reply.message if whole else {"role": "assistant", "content": turn.reply.text}
            logged.reply = plain(message, MESSAGE_LENGTH)
            logged.finish, logged.versions = turn.reply.finish, turn.sample.versions
            self._turns.append(turn)
        return logged

    def _from_messages(self, asked: Asked, turn: Turn | None) -> LoggedTurn:
        messages, prefill = split_prefill(asked.messages)
        node, shared = self._root, 0
        while shared < len(messages) and (child := node.child(messages[shared])):
            node, shared = child, shared + 1
        logged = LoggedTurn(node.number, shared if shared and not node.reply_of else None)
        if asked.tools != self._tools:
            self._tools, logged.tools = asked.tools, plain(asked.tools, MESSAGE_LENGTH)

        number = len(self._turns) + 1
        for message in messages[shared:]:
            logged.messages.append(plain(self._naming_images(message), MESSAGE_LENGTH))
            node.children.append(node := _Node(message, number))
        if prefill:
            if continued := _continued(node.children, prefill):
                logged.follows, logged.shared, prefill = continued[0], None, continued[1]
            logged.text = plain(prefill, MESSAGE_LENGTH)
        if turn:
            node.children.append(_Node({}, number, turn))
        return logged

    def _naming_images(self, message: Message) -> Message:
        if not (images := [self._images[number] for number in numbers_in(message["content"])]):
            return message
        self.thumbnails |= {each.digest: each.thumbnail for each in images}
        text = replace_marks(message["content"], "[image]")
        return message | {"content": text, "images": [each.digest for each in images]}

    def _from_tokens(self, prompt: tuple[int, ...]) -> LoggedTurn:
        follows = None
        for number, turn in reversed(list(enumerate(self._turns, 1))):
            if prompt[: len(tokens := turn.tokens)] == tokens:
                follows, prompt = number, prompt[len(tokens) :]
                break
        return LoggedTurn(follows, text=plain(self._chat.decode(prompt, special=True), MESSAGE_LENGTH))


def _continued(nodes: Sequence[_Node], prefill: str) -> tuple[int | None, str] | None:
    """If `prefill` extends one of these replies, returns the number of its turn, and the text added."""
    for node in reversed(nodes):
        if (turn := node.reply_of) and prefill.startswith(said := turn.reply.prefill + turn.reply.text):
            return node.number, prefill.removeprefix(said)
    return None
