"""OpenAI's Responses API."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from asyncrl.data.image_parts import images_of
from asyncrl.models.tool_calls import REASONING, Message, normalise
from asyncrl.rollout.conversation import Reply
from asyncrl.rollout.endpoint.episode import (
    Episode,
    Json,
    Request,
    arguments_of,
    call_id,
    event,
    function_tool,
    new_id,
    refuse_forcing,
    tool_call,
)

_TEXT_EVENTS = {"message": "output_text", "reasoning": "reasoning_text"}


class Response(Request, kw_only=True):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    text: Json | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    store: bool | None = None

    async def respond(self, episode: Episode) -> Json:
        if self.conversation or self.prompt:
            raise ValueError("conversation and prompt are not supported; pass input or previous_response_id")
        refuse_forcing(self.tool_choice, (self.text or {}).get("format"), "text.format")
        if (previous := self.previous_response_id) and previous not in episode.stored:
            raise ValueError(f"this episode has stored no response {previous}")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        history = [*episode.stored.get(previous or "", ()), *_messages(items)]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        offered = () if self.tool_choice == "none" else self.tools or ()
        tools = [function_tool(tool, "parameters") for tool in offered]
        messages = _one_system_message([*system, *history])
        [reply] = await episode.chat(self, messages, tools, self.max_output_tokens)
        response = self._response(reply, episode)
        if self.store is not False:
            episode.stored[response["id"]] = history + _messages(response["output"])
        return response

    def events(self, response: Json) -> Iterator[str]:
        started: Json = response | {"status": "in_progress", "output": [], "usage": None}
        opening: Json = {"response": started}
        events = [("created", opening), ("in_progress", opening)]
        for index, item in enumerate(response["output"]):
            events += [(name, data | {"output_index": index}) for name, data in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (name, data) in enumerate(events):
            yield event({"type": f"response.{name}", "sequence_number": number, **data})

    def _response(self, reply: Reply, episode: Episode) -> Json:
        reasoning, answer = episode.said(reply)
        status = "incomplete" if reply.finish == "length" and not reply.tool_calls else "completed"
        output: list[Json] = []
        if reasoning:
            thoughts = [{"type": "reasoning_text", "text": reasoning}]
            output.append({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": thoughts})
        if answer or not reply.tool_calls:
            words = [{"type": "output_text", "text": answer, "annotations": []}]
            output.append({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": words})
        for call in reply.tool_calls:
            made = {"call_id": call_id(), "name": call.name, "arguments": arguments_of(call)}
            output.append({"type": "function_call", "id": new_id("fc_"), **made})
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item | {"status": status} for item in output],
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "usage": {
                "input_tokens": reply.prompt_length,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": len(reply.tokens),
                "output_tokens_details": {"reasoning_tokens": len(episode.policy.encode(reasoning))},
                "total_tokens": reply.prompt_length + len(reply.tokens),
            },
        }


def _messages(items: list[Json]) -> list[Message]:
    """The reasoning, text and calls of one turn are items of their own, in that order."""
    messages: list[Message] = []

    def turn_without(*later: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & later:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                turn_without("content", "tool_calls")["content"] = content
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                text = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
                turn_without(REASONING, "content", "tool_calls")[REASONING] = text
            case {"type": "function_call", "call_id": number, "name": name, "arguments": arguments}:
                turn_without().setdefault("tool_calls", []).append(tool_call(number, name, arguments))
            case {"type": "function_call_output", "call_id": number, "output": output}:
                messages.append({"role": "tool", "tool_call_id": number, "content": output})
            case _:
                kinds = "a message, reasoning, a call or its output"
                raise ValueError(f"an input item must be {kinds}: {item!r:.80}")
    return messages


def _one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the instructions and the developer's first messages, since many templates show only one."""
    first = list(itertools.takewhile(lambda each: each["role"] in ("system", "developer"), messages))
    if images_of(first):
        raise ValueError("a system or developer message cannot hold an image")
    joined = {"role": "system", "content": "\n\n".join(normalise(each)["content"] for each in first)}
    return [joined, *messages[len(first) :]] if first else messages


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        [part], kind, place = item["content"], _TEXT_EVENTS[item["type"]], place | {"content_index": 0}
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{kind}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{kind}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
