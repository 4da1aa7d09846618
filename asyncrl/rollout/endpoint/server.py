"""The HTTP server, which finds a request's episode and its API."""

import asyncio
import secrets
import socket
import threading
from typing import TYPE_CHECKING

import msgspec

from asyncrl.errors import one_line
from asyncrl.rollout.endpoint.anthropic import Messages, TokenCount
from asyncrl.rollout.endpoint.completions import ChatCompletion, TextCompletion
from asyncrl.rollout.endpoint.episode import Episode, Request
from asyncrl.rollout.endpoint.responses import Response
from asyncrl.rollout.policy import LimitReached, Policy
from asyncrl.utils.json_depth import check_depth
from asyncrl.utils.pacer import Pacer

if TYPE_CHECKING:
    from aiohttp import web

MAX_REQUEST_BYTES = 32 << 20
_PACE = 2, 0.005  # a client takes tens of milliseconds to create, and several for each turn
_APIS: dict[str, type[Request]] = {
    "chat/completions": ChatCompletion,
    "completions": TextCompletion,
    "responses": Response,
    "messages": Messages,
    "messages/count_tokens": TokenCount,
}
_IGNORED = "the endpoint ignores {!r:.60} in an agent's requests; the run's own settings apply"


class Endpoints:
    """Listens on loopback, starting when an episode first asks. Each episode gets a secret URL path."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._secrets: dict[Policy, str] = {}
        self._episodes: dict[Policy, Episode] = {}  # those that are running
        self._by_secret: dict[str, Episode] = {}
        self._listener: socket.socket | None = None
        self._asked = asyncio.Event()
        self._lock = threading.Lock()  # an agent may ask from a thread
        self._starts, self._responses = Pacer(*_PACE), Pacer(*_PACE)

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

    async def wait_to_start(self) -> None:
        """Once an episode has asked for its URL, the others are taken to be agents too."""
        if self._listener:
            await self._starts.wait()

    def begin(self, policy: Policy) -> None:
        self._episodes[policy] = Episode(policy)

    def url(self, policy: Policy) -> str:
        with self._lock:
            if policy not in self._episodes:
                raise RuntimeError("the episode has ended")
            if self._listener is None:
                self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
                self._loop.call_soon_threadsafe(self._asked.set)
            secret = self._secrets.setdefault(policy, secrets.token_urlsafe(24))
            self._by_secret[secret] = self._episodes[policy]
            return f"http://127.0.0.1:{self._listener.getsockname()[1]}/{secret}/v1"

    def end(self, policy: Policy) -> None:
        with self._lock:
            self._by_secret.pop(self._secrets.pop(policy, ""), None)
            self._episodes.pop(policy).end()

    async def _handle(self, http: "web.Request") -> "web.Response":
        from aiohttp import web

        route = http.match_info["route"].removeprefix("v1/")  # Anthropic's client adds its own
        try:
            body = await http.read()
            if (episode := self._by_secret.get(http.match_info["secret"])) is None:
                return _error(404, "no episode has this address; it may have ended")
            if route == "models":
                model = {"id": "policy", "object": "model", "created": 0, "owned_by": "asyncrl"}
                return web.json_response({"object": "list", "data": [model]})
            if http.method != "POST" or route not in _APIS:
                return _error(404, f"this endpoint serves {', '.join(_APIS)} and models")
            request = _read(body, _APIS[route], episode.policy)
            response = await request.respond(episode)
            await self._responses.wait()
            if request.stream:
                return web.Response(text="".join(request.events(response)), content_type="text/event-stream")
            return web.json_response(response)
        except LimitReached as error:
            return _error(400, str(error), "context_length_exceeded")
        except Exception as error:  # 400, since clients retry a 5xx
            return _error(400, one_line(error))


def _read(body: bytes, api: type[Request], policy: Policy) -> Request:
    check_depth(body, "the request")
    given = msgspec.json.decode(body, type=dict)
    ignored = (name for name in given.keys() - api.__struct_fields__ if given[name] not in (None, [], {}))
    policy._warnings.update(map(_IGNORED.format, ignored))
    return msgspec.convert(given, api)


def _error(status: int, message: str, code: str | None = None) -> "web.Response":
    """In a form that both OpenAI's and Anthropic's clients read."""
    from aiohttp import web

    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"type": "error", "error": error}, status=status)
