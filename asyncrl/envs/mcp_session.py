"""One connection to an MCP server, and the server's process if it is started by a command."""

import asyncio
import json
import math
import os
import re
import shlex
import tempfile
from contextlib import AsyncExitStack
from typing import IO, Any

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from asyncrl.data.image_parts import Part, image_part, text_part
from asyncrl.envs.mcp_tools import ServerLost, ToolError
from asyncrl.errors import one_line
from asyncrl.utils.user_code import guarded

CLOSE_SECONDS = 5
# mcp gives the server a process group, but leaves its children alive if the server exits by itself.
_THEN_KILL_GROUP = '"$@"; kill -s KILL -- -$$'


class Session:
    """The connection has a task of its own: mcp's client must be closed by the task that opened it."""

    def __init__(
        self, address: str | list[str], env: dict[str, str], headers: dict[str, str], start_timeout: float
    ) -> None:
        self.name = f"the MCP server {_shown(address)!r}"
        self.healthy = True  # whether more episodes may use it
        self._start_timeout = start_timeout
        self._client: Client | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()  # settled: started, or failed to
        self._cause = self._stderr = ""
        # A native cancellation could interrupt mcp while it ends the process. One by anyio does not.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        self.task = asyncio.create_task(self._hold(address, env, headers))

    async def schemas(self) -> list[dict[str, Any]]:
        client, tools, cursor = await self._started(), [], None
        try:
            async with asyncio.timeout(self._start_timeout):
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        return list(map(_schema, tools))
        except Exception as error:
            raise await self._lost("did not list its tools", error) from error

    async def call(self, name: str, arguments: dict[str, Any], seconds: float) -> str | list[Part]:
        """Raises ServerLost if the call fails and the server does not answer another request either."""
        client = await self._started()
        try:
            result = await guarded(client.call_tool(name, arguments), seconds)
        except Exception as error:
            if isinstance(error, TimeoutError):  # the call may still hold one of the server's threads
                self.healthy = False
            try:
                await guarded(client.session.list_tools(), seconds)
            except Exception:
                raise await self._lost("stopped answering", error) from error
            raise
        text = "\n".join(map(_text, result.content))
        if result.is_error:
            raise ToolError(text)
        if any(block.type == "image" for block in result.content):
            return [part for block in result.content for part in (text_part("\n"), _part(block))][1:]
        structured = result.structured_content
        return text if text or structured is None else json.dumps(structured, ensure_ascii=False)

    def close(self) -> None:
        """Returns at once. `task` ends when the connection and the process have."""
        self.healthy = False
        self._closing.set()
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + CLOSE_SECONDS)

    async def _started(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise await self._lost("did not start", TimeoutError(f"no answer in {self._start_timeout:g} s"))
        return self._client

    async def _lost(self, what: str, error: BaseException) -> ServerLost:
        self.close()
        await asyncio.wait([self.task])
        printed = self._stderr and f"; it last printed: {self._stderr}"
        return ServerLost(f"{self.name} {what}: {self._cause or one_line(error)}{printed}")

    async def _hold(self, address: str | list[str], env: dict[str, str], headers: dict[str, str]) -> None:
        with tempfile.TemporaryFile("a+") as stderr, self._scope:
            try:
                async with AsyncExitStack() as stack:
                    if isinstance(address, str):
                        limits = httpx2.Limits(max_connections=None)  # every episode may be in a call
                        http = httpx2.AsyncClient(headers=headers, timeout=None, limits=limits)
                        await stack.enter_async_context(http)
                        transport = streamable_http_client(address, http_client=http)
                    else:
                        words = ["-c", _THEN_KILL_GROUP, "sh", *address]
                        command = StdioServerParameters(command="/bin/sh", args=words, env=env)
                        transport = stdio_client(command, stderr)
                    self._client = await stack.enter_async_context(Client(transport))
                    if not self._closing.is_set():
                        self._scope.deadline = math.inf
                    self._settled.set()
                    await self._closing.wait()
            except Exception as error:
                self._cause = one_line(_innermost(error))
            finally:
                self.healthy = False
                self._settled.set()
                self._stderr = _last_line(stderr)


def _shown(address: str | list[str]) -> str:
    """Leaves out a URL's login and query, which may be secrets."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", address) if isinstance(address, str) else shlex.join(address)


def _schema(tool: Any) -> dict[str, Any]:
    described = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": described}


def _part(block: Any) -> Part:
    return image_part(f"data:,{block.data}") if block.type == "image" else text_part(_text(block))


def _text(block: Any) -> str:
    """A block with no text is shown as its type."""
    return getattr(getattr(block, "resource", block), "text", f"[{block.type}]")


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _last_line(file: IO[str]) -> str:
    size = os.fstat(file.fileno()).st_size
    end = os.pread(file.fileno(), 300, max(0, size - 300)).decode(errors="replace")
    return end.strip().rpartition("\n")[2]
