"""An MCP server's tools for `ToolUse`, and which session each episode uses."""

import asyncio
import shlex
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from asyncrl.data.image_parts import Part
from asyncrl.envs.extras import needs_extra
from asyncrl.errors import ConfigError, require, require_positive
from asyncrl.rollout.policy import Policy
from asyncrl.utils.event_loop import run_to_end

if TYPE_CHECKING:
    from asyncrl.envs.mcp_session import Session


class ServerLost(Exception):
    """The server did not start, died or stopped answering. The episode is dropped."""


class ToolError(Exception):
    """The server's own message about a call that failed, for the model to read."""


class Mcp:
    """The tools of an MCP server, or `only` some of them. `server` is a URL, or a command that starts one.

    A generator's episodes share one session, unless `per_episode`. A command gets the variables in `env`, and
    of this process's only the basic ones, such as PATH and HOME. Requests to a URL carry `headers`.
    """

    def __init__(
        self,
        server: str | Sequence[str | PathLike[str]],
        *,
        per_episode: bool = False,
        only: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        start_timeout: float = 60.0,
    ) -> None:
        self._address = _parse(server)
        is_url = isinstance(self._address, str)
        require(not (env if is_url else headers), "Mcp takes env with a command, and headers with a URL")
        valid = only is None or (isinstance(only, list | tuple) and only)
        require(valid, f"only must be a list of tools' names, not {only!r}")
        require_positive(start_timeout=start_timeout)
        self._per_episode, self._only, self._start_timeout = per_episode, only, start_timeout
        self._env, self._headers = dict(env or {}), dict(headers or {})
        self._sessions: list[Session] = []  # oldest first
        self._in_use: dict[Policy, Session] = {}

    def _list_tools(self) -> list[dict[str, Any]]:
        """Starts a session to ask for the tools' schemas, and closes it."""

        async def ask() -> list[dict[str, Any]]:
            session = self._open()
            try:
                schemas = {each["function"]["name"]: each for each in await session.schemas()}
            except ServerLost as error:
                raise ConfigError(str(error)) from None
            finally:
                await self._close()
            require(schemas, f"{session.name} has no tools")
            for name in self._only or ():
                require(name in schemas, f"{session.name} has no tool {name!r}; it has {', '.join(schemas)}")
            return [schemas[name] for name in self._only or schemas]

        return run_to_end(ask())

    async def _call(
        self, episode: Policy, name: str, arguments: dict[str, Any], seconds: float
    ) -> str | list[Part]:
        """An episode keeps the session of its first call, since the server may hold state for it."""
        if episode not in self._in_use:
            shared = not self._per_episode and self._sessions and self._sessions[-1].healthy
            self._in_use[episode] = self._sessions[-1] if shared else self._open()
        return await self._in_use[episode].call(name, arguments, seconds)

    def _release(self, episode: Policy) -> None:
        session = self._in_use.pop(episode, None)
        if session and (self._per_episode or not (session.healthy or session in self._in_use.values())):
            session.close()

    def _open(self) -> "Session":
        with needs_extra("mcp"):
            from asyncrl.envs.mcp_session import Session

        session = Session(self._address, self._env, self._headers, self._start_timeout)
        self._sessions = [*(each for each in self._sessions if not each.task.done()), session]
        return session

    async def _close(self) -> None:
        sessions, self._sessions = self._sessions, []
        for session in sessions:
            session.close()
        if sessions:
            await asyncio.wait([session.task for session in sessions])


def _parse(server: Any) -> str | list[str]:
    """Returns a URL, or a command's words."""
    if isinstance(server, str) and server.startswith(("http://", "https://")):
        return server
    try:
        words = shlex.split(server) if isinstance(server, str) else server
    except ValueError as error:
        raise ConfigError(f"cannot read the command {server!r}: {error}") from None
    require(isinstance(words, list | tuple) and words, f"Mcp takes a command or a URL, not {server!r}")
    return list(map(str, words))
