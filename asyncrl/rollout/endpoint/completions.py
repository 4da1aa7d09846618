"""OpenAI's chat completions and completions."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from asyncrl.rollout.conversation import Reply
from asyncrl.rollout.endpoint.episode import (
    MAX_CHOICES,
    Episode,
    Json,
    Request,
    arguments_of,
    call_id,
    event,
    new_id,
    refuse_forcing,
    tool_call,
)


class _Completion(Request, kw_only=True):
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream_options: Json | None = None

    @property
    def _count(self) -> int:
        return 1 if self.n is None else self.n

    def _response(self, kind: str, choices: list[Json], replies: Sequence[Reply]) -> Json:
        asked = sum(reply.prompt_length for reply in replies[:: self._count])
        said = sum(len(reply.tokens) for reply in replies)
        return {
            "id": new_id("chatcmpl-" if kind == "chat.completion" else "cmpl-"),
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
            "choices": [{"index": index} | choice for index, choice in enumerate(choices)],
            "usage": {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said},
        }

    def _chunks(self, response: Json, kind: str, choices: Sequence[Json]) -> Iterator[str]:
        head = {key: response[key] for key in ("id", "created", "model")} | {"object": kind}
        yield from (event(head | {"choices": [choice]}) for choice in choices)
        if (self.stream_options or {}).get("include_usage"):
            yield event(head | {"choices": [], "usage": response["usage"]})
        yield "data: [DONE]\n\n"


class ChatCompletion(_Completion, kw_only=True):
    messages: list[Json]
    tools: list[Json] | None = None
    functions: Any = None
    tool_choice: Any = None
    response_format: Json | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    continue_final_message: bool | None = None  # vLLM's name

    async def respond(self, episode: Episode) -> Json:
        if not self.messages:
            raise ValueError("messages is empty")
        if self.functions:
            raise ValueError("functions is not supported; pass tools")
        refuse_forcing(self.tool_choice, self.response_format, "response_format")
        if self.continue_final_message is not None:
            self.messages[-1]["prefix"] = self.continue_final_message
        tools = () if self.tool_choice == "none" else self.tools or ()
        max_tokens = self.max_completion_tokens or self.max_tokens
        replies = await episode.chat(self, self.messages, tools, max_tokens, self.stop, self._count)
        return self._response("chat.completion", [self._choice(reply, episode) for reply in replies], replies)

    def events(self, response: Json) -> Iterator[str]:
        pieces = []
        for choice in response["choices"]:
            delta = dict(choice["message"])
            if "tool_calls" in delta:
                delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(delta["tool_calls"])]
            base = {"index": choice["index"], "finish_reason": None}
            pieces.append(base | {"delta": {"role": delta.pop("role")}})
            pieces.append(base | {"delta": delta, "logprobs": choice["logprobs"]})
            pieces.append(base | {"delta": {}, "finish_reason": choice["finish_reason"]})
        return self._chunks(response, "chat.completion.chunk", pieces)

    def _choice(self, reply: Reply, episode: Episode) -> Json:
        reasoning, answer = episode.said(reply)
        message: Json = {"role": "assistant", "content": answer}
        if reasoning:
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}  # clients read either
        if reply.tool_calls:
            calls = [tool_call(call_id(), call.name, arguments_of(call)) for call in reply.tool_calls]
            message |= {"content": answer or None, "tool_calls": calls}
        logprobs = None
        if self.logprobs:
            pairs = zip(episode.token_texts(reply), reply.logprobs, strict=True)
            each = [{"token": t, "logprob": p, "bytes": [*t.encode()], "top_logprobs": []} for t, p in pairs]
            logprobs = {"content": each}
        finish = "tool_calls" if reply.tool_calls else reply.finish
        return {"message": message, "logprobs": logprobs, "finish_reason": finish}


class TextCompletion(_Completion, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    echo: bool | None = None
    suffix: str | None = None

    async def respond(self, episode: Episode) -> Json:
        if self.echo or self.suffix:
            raise ValueError("echo and suffix are not supported")
        is_batch = isinstance(self.prompt, list) and not all(isinstance(each, int) for each in self.prompt)
        given: Any = self.prompt if is_batch else [self.prompt]
        prompts = [episode.policy._engine.chat.start(p) if isinstance(p, str) else p for p in given]
        repeated = [prompt for prompt in prompts for _ in range(min(self._count, MAX_CHOICES + 1))]
        replies = await episode.sample(repeated, self.max_tokens, self.stop)
        return self._response("text_completion", [self._choice(reply, episode) for reply in replies], replies)

    def events(self, response: Json) -> Iterator[str]:
        return self._chunks(response, "text_completion", response["choices"])

    def _choice(self, reply: Reply, episode: Episode) -> Json:
        logprobs = None
        if self.logprobs is not None:
            tokens = episode.token_texts(reply)
            offsets = [0, *itertools.accumulate(map(len, tokens))][:-1]
            logprobs = {"tokens": tokens, "token_logprobs": reply.logprobs, "text_offset": offsets}
        text = reply.text.removesuffix(reply.stop or "")
        return {"text": text, "logprobs": logprobs, "finish_reason": reply.finish}
