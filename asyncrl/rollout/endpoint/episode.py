"""What the APIs share: a request's common fields, and taking turns in the episode that it addresses."""

import asyncio
import json
import secrets
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from msgspec import Struct

from asyncrl.data.image_parts import images_of, is_remote
from asyncrl.models.reasoning import opener_in
from asyncrl.models.tool_calls import Message, ToolCall, Tools
from asyncrl.rollout.conversation import Reply
from asyncrl.rollout.policy import Policy

Json = dict[str, Any]
MAX_CHOICES = 128


class Request(Struct, kw_only=True):
    """Has no temperature, top_p or the like: the learner must know how every token was sampled."""

    model: str = "policy"
    stream: bool | None = None
    chat_template_kwargs: Json | None = None

    async def respond(self, episode: "Episode") -> Json:
        raise NotImplementedError

    def events(self, response: Json) -> Iterator[str]:
        """Streams a turn in one piece: only when it ends is it known which text is a tool call."""
        raise NotImplementedError


class Episode:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.stored: dict[str, list[Message]] = {}  # conversations, by the id of their last response
        self._in_flight: set[asyncio.Task[Reply]] = set()

    async def chat(
        self,
        request: Request,
        messages: Sequence[Message],
        tools: Tools,
        max_tokens: int | None,
        stop: Sequence[str] | None = None,
        count: int = 1,
    ) -> list[Reply]:
        options, messages = self._options(max_tokens, stop), await self.with_marks(messages)
        options["template_options"] = request.chat_template_kwargs
        return await self._turns(lambda _: self.policy.chat(messages, tools=tools, **options), count)

    async def sample(
        self, prompts: Sequence[Sequence[int]], max_tokens: int | None, stop: Sequence[str] | None
    ) -> list[Reply]:
        options = self._options(max_tokens, stop)
        return await self._turns(lambda n: self.policy.sample(prompts[n], **options), len(prompts))

    async def with_marks(self, messages: Sequence[Message]) -> list[Message]:
        for image in images_of(messages):
            # A request must not read this machine's files.
            if not (isinstance(image, str) and (image.startswith("data:") or is_remote(image))):
                raise ValueError(f"an image must be a URL, a data URL or base64, not {image!r:.60}")
        return await self.policy._with_marks(messages)

    def token_texts(self, reply: Reply) -> list[str]:
        return [self.policy._engine.chat.decode([token], special=True) for token in reply.tokens]

    def said(self, reply: Reply) -> tuple[str, str]:
        """Returns the reasoning and the answer as the APIs give them: without prefill and stop string."""
        parts = reply.reasoning, reply.answer
        if reply.prefill:
            [turn] = (each for each in self.policy._turns if each.reply is reply)
            opener = opener_in(*self.policy._prompt_text(turn.prompt, turn.asked))
            given = self.policy._engine.chat.replies.parse(reply.prefill, (), opener)
            parts = _after(reply.reasoning, given.reasoning), _after(reply.answer, given.answer)
        return parts[0].removesuffix(reply.stop or ""), parts[1].removesuffix(reply.stop or "")

    def end(self) -> None:
        for turn in self._in_flight:
            turn.cancel()

    def _options(self, max_tokens: int | None, stop: Sequence[str] | None) -> Json:
        most = self.policy._sampling.max_new_tokens
        return {"max_new_tokens": min(max_tokens or most, most), "stop": stop or None}

    async def _turns(self, take: Callable[[int], Coroutine[Any, Any, Reply]], count: int) -> list[Reply]:
        if not 1 <= count <= MAX_CHOICES:
            raise ValueError(f"n must be from 1 to {MAX_CHOICES}, over all of a request's prompts")
        turns = [asyncio.create_task(take(n)) for n in range(count)]
        self._in_flight.update(turns)
        try:
            await asyncio.gather(*turns, return_exceptions=True)
        finally:
            self._in_flight.difference_update(turns)
        if any(turn.cancelled() for turn in turns):
            raise RuntimeError("the episode has ended")
        return [turn.result() for turn in turns]


def _after(text: str, start: str) -> str:
    return text.removeprefix(start if text.startswith(start) else start.strip())


def refuse_forcing(tool_choice: Any, output_format: Json | None, name: str) -> None:
    if tool_choice not in (None, "auto", "none"):
        raise ValueError("tool_choice must be 'auto' or 'none': a forced call would not be sampled")
    if output_format and output_format.get("type") != "text":
        raise ValueError(f"{name} must be text: forced tokens are not sampled from the policy")


def function_tool(tool: Json, parameters: str) -> Json:
    """Nests a tool as chat templates read it. `parameters` is the API's name for its schema."""
    if parameters not in tool and tool.get("type") != "function":
        raise ValueError(f"only functions can be tools, not {tool.get('type')!r}")
    function = {"name": tool.get("name"), "description": tool.get("description") or ""}
    return {"type": "function", "function": function | {"parameters": tool.get(parameters) or {}}}


def tool_call(call_id: str, name: str, arguments: Json | str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def call_id() -> str:
    return secrets.token_hex(5)[:9]  # some templates insist on nine characters


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def event(data: Json) -> str:
    """A server-sent event, named after its type if it has one."""
    return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"
