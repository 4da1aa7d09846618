"""Anthropic's Messages API."""

import json
from collections.abc import Iterator

from asyncrl.models.tool_calls import REASONING, Message, Tools, normalise
from asyncrl.rollout.conversation import Reply
from asyncrl.rollout.endpoint.episode import (
    Episode,
    Json,
    Request,
    call_id,
    event,
    function_tool,
    new_id,
    refuse_forcing,
    tool_call,
)


class TokenCount(Request, kw_only=True):
    messages: list[Json]
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None

    async def respond(self, episode: Episode) -> Json:
        chat = episode.policy._engine.chat.with_options(self.chat_template_kwargs)
        messages, tools = self._conversation()
        plain = [*map(normalise, await episode.with_marks(messages))]
        return {"input_tokens": len(chat.start(chat.render(plain, tools)))}

    def _conversation(self) -> tuple[list[Message], Tools]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += [converted for message in self.messages for converted in _converted(message)]
        offered = () if (self.tool_choice or {}).get("type") == "none" else self.tools or ()
        return messages, [function_tool(tool, "input_schema") for tool in offered]


class Messages(TokenCount, kw_only=True):
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    output_config: Json | None = None

    async def respond(self, episode: Episode) -> Json:
        output_format = (self.output_config or {}).get("format")
        refuse_forcing((self.tool_choice or {}).get("type"), output_format, "output_config.format")
        [reply] = await episode.chat(self, *self._conversation(), self.max_tokens, self.stop_sequences)
        reasoning, answer = episode.said(reply)
        blocks: list[Json] = []
        if reasoning:
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
        if answer or not reply.tool_calls:
            blocks.append({"type": "text", "text": answer})
        for call in reply.tool_calls:
            blocks.append({"type": "tool_use", "id": call_id(), "name": call.name, "input": call.arguments})
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "stop_reason": _stop_reason(reply),
            "stop_sequence": reply.stop,
            "usage": {"input_tokens": reply.prompt_length, "output_tokens": len(reply.tokens)},
        }

    def events(self, response: Json) -> Iterator[str]:
        ending = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        empty = {"content": [], "usage": response["usage"] | {"output_tokens": 0}} | dict.fromkeys(ending)
        yield event({"type": "message_start", "message": response | empty})
        for index, block in enumerate(response["content"]):
            start, delta = _in_two(block)
            yield event({"type": "content_block_start", "index": index, "content_block": start})
            yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": response["usage"]})
        yield event({"type": "message_stop"})


def _converted(message: Json) -> Iterator[Message]:
    """Tool results are blocks of a user's message here, and messages of their own in chat templates."""
    if not isinstance(blocks := message.get("content"), list):
        yield message
        return
    rest: Message = {"role": message.get("role"), "content": []}
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": number}:
                yield {"role": "tool", "tool_call_id": number, "content": block.get("content")}
            case {"type": "tool_use", "id": number, "name": name, "input": arguments}:
                rest.setdefault("tool_calls", []).append(tool_call(number, name, arguments))
            case {"type": "thinking", "thinking": text}:
                rest[REASONING] = rest.get(REASONING, "") + text
            case _:
                rest["content"].append(block)
    if rest["content"] or rest["role"] == "assistant":
        yield rest


def _in_two(block: Json) -> tuple[Json, Json]:
    """Returns the block while it is empty, and the delta that fills it."""
    if (kind := block["type"]) == "tool_use":
        return block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}


def _stop_reason(reply: Reply) -> str:
    if reply.tool_calls:
        return "tool_use"
    return "stop_sequence" if reply.stop else "max_tokens" if reply.finish == "length" else "end_turn"
