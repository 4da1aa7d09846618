"""An OpenAI-compatible chat endpoint for each episode that asks for one, on one server per generator."""

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from asyncrl.errors import one_line
from asyncrl.models.tool_calls import parse_calls
from asyncrl.rollout.conversation import Reply
from asyncrl.rollout.policy import LimitReached, Policy
from asyncrl.utils.json_depth import check_depth

if TYPE_CHECKING:
    from aiohttp import web

MAX_REQUEST_BYTES = 32 << 20


class _Request(Struct):
    """Ignores temperature, top_p and the like: the learner must know how every token was sampled."""

    messages: list[dict[str, Any]]
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    functions: Any = None
    tool_choice: Any = None
    response_format: dict[str, Any] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    continue_final_message: bool | None = None  # vLLM's name

    def __post_init__(self) -> None:
        if not self.messages:
            raise ValueError("messages is empty")
        if self.continue_final_message is not None:
            self.messages[-1]["prefix"] = self.continue_final_message
        if self.functions:
            raise ValueError("functions is not supported; pass tools")
        if self.tool_choice not in (None, "auto", "none"):
            raise ValueError("tool_choice must be 'auto' or 'none': a forced call would not be sampled")
        if self.response_format and self.response_format.get("type") != "text":
            raise ValueError("response_format must be text: forced tokens are not sampled from the policy")
        if self.n is not None and not 1 <= self.n <= 128:
            raise ValueError("n must be from 1 to 128")
        for call in (call for message in self.messages for call in message.get("tool_calls") or ()):
            match call:
                case {"function": {"arguments": str(arguments)}}:  # JSON in a string, which is parsed later
                    check_depth(arguments.encode(), "the JSON of a tool call's arguments")


class Endpoints:
    """Listens on loopback, starting when an episode first asks. Each episode gets a secret URL path."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._secrets: dict[Policy, str] = {}
        self._policies: dict[str, Policy] = {}
        self._calls: dict[Policy, set[asyncio.Task[Any]]] = {}  # requests in flight, by running episode
        self._listener: socket.socket | None = None
        self._asked = asyncio.Event()
        self._lock = threading.Lock()  # an agent may ask from a thread

    async def run(self) -> None:
        await self._asked.wait()
        from aiohttp import web

        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{secret}/v1/{route:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            assert self._listener
            await web.SockSite(runner, self._listener, backlog=4096).start()
            await asyncio.Future()
        finally:
            await runner.cleanup()

    def begin(self, policy: Policy) -> None:
        self._calls[policy] = set()

    def url(self, policy: Policy) -> str:
        with self._lock:
            if policy not in self._calls:
                raise RuntimeError("the episode has ended")
            if self._listener is None:
                self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
                self._loop.call_soon_threadsafe(self._asked.set)
            secret = self._secrets.setdefault(policy, secrets.token_urlsafe(24))
            self._policies[secret] = policy
            return f"http://127.0.0.1:{self._listener.getsockname()[1]}/{secret}/v1"

    def end(self, policy: Policy) -> None:
        with self._lock:
            self._policies.pop(self._secrets.pop(policy, ""), None)
            for call in self._calls.pop(policy):
                call.cancel()

    async def _handle(self, http: "web.Request") -> "web.Response":
        from aiohttp import web

        try:
            body = await http.read()
            policy = self._policies.get(http.match_info["secret"])
            if policy is None:
                return _error(404, "no episode has this address; it may have ended")
            if http.match_info["route"] == "models":
                model = {"id": "policy", "object": "model", "created": 0, "owned_by": "asyncrl"}
                return web.json_response({"object": "list", "data": [model]})
            if (http.method, http.match_info["route"]) != ("POST", "chat/completions"):
                return _error(404, "this endpoint serves chat/completions and models")
            check_depth(body, "the request")
            request = msgspec.json.decode(body, type=_Request)
            completion = await self._complete(policy, request)
        except LimitReached as error:
            return _error(400, str(error), "context_length_exceeded")
        except Exception as error:  # 400, since clients retry a 5xx
            return _error(400, one_line(error))
        if not request.stream:
            return web.json_response(completion)
        chunks = _chunks(completion, usage=bool((request.stream_options or {}).get("include_usage")))
        events = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
        return web.Response(text=events, content_type="text/event-stream")

    async def _complete(self, policy: Policy, request: _Request) -> dict[str, Any]:
        wanted, most = request.max_completion_tokens or request.max_tokens, policy._sampling.max_new_tokens
        options: dict[str, Any] = {
            "tools": () if request.tool_choice == "none" else request.tools or (),
            "max_new_tokens": min(wanted or most, most),
            "stop": request.stop or None,
        }
        calls = self._calls[policy]
        turns = [asyncio.create_task(policy.chat(request.messages, **options)) for _ in range(request.n or 1)]
        calls.update(turns)
        try:
            replies = await asyncio.gather(*turns, return_exceptions=True)
        finally:
            calls.difference_update(turns)
        done: list[Reply] = []
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply if isinstance(reply, Exception) else RuntimeError("the episode has ended")
            done.append(reply)
        asked, said = done[0].prompt_length, sum(len(reply.tokens) for reply in done)
        return {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.model,
            "choices": [_choice(n, reply, policy, bool(request.logprobs)) for n, reply in enumerate(done)],
            "usage": {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said},
        }


def _choice(index: int, reply: Reply, policy: Policy, logprobs: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text.removesuffix(reply.stop or "")}
    if reply.tool_calls:
        words = parse_calls(reply.prefill + message["content"])[0]
        message["content"] = words.removeprefix(reply.prefill.strip()) or None
        message["tool_calls"] = [
            {
                "id": secrets.token_hex(5)[:9],  # some templates insist on nine characters
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in reply.tool_calls
        ]
    choice = {"index": index, "message": message, "logprobs": None}
    if logprobs:
        texts = (policy._engine.chat.decode([token], special=True) for token in reply.tokens)
        pairs = zip(texts, reply.logprobs, strict=True)
        each = [{"token": t, "logprob": p, "bytes": list(t.encode()), "top_logprobs": []} for t, p in pairs]
        choice["logprobs"] = {"content": each}
    return choice | {"finish_reason": "tool_calls" if reply.tool_calls else reply.finish}


def _chunks(completion: dict[str, Any], *, usage: bool) -> Iterator[dict[str, Any]]:
    """Streams a turn in one piece: only when it ends is it known which text is a tool call."""
    head = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for choice in completion["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(delta["tool_calls"])]
        base = {"index": choice["index"], "finish_reason": None}
        yield head | {"choices": [base | {"delta": {"role": delta.pop("role")}}]}
        yield head | {"choices": [base | {"delta": delta, "logprobs": choice["logprobs"]}]}
        yield head | {"choices": [base | {"delta": {}, "finish_reason": choice["finish_reason"]}]}
    if usage:
        yield head | {"choices": [], "usage": completion["usage"]}


def _error(status: int, message: str, code: str | None = None) -> "web.Response":
    from aiohttp import web

    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)
