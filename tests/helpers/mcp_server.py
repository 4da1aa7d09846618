"""An MCP server with faults on request. It uses stdio, or HTTP on the socket whose descriptor it is given."""

import base64
import os
import signal
import socket
import subprocess
import sys
import time

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="ERROR")
counted = []


@server.tool()
def count() -> str:
    """Says which process this is, and how many calls it has counted."""
    counted.append(1)
    return f"{os.getpid()} {len(counted)}"


@server.tool()
def divide(a: int, b: int) -> float:
    """Divides a by b."""
    if not b:
        raise ToolError("b must not be 0")
    return a / b


@server.tool()
def picture(png: str = "Lg=="):
    return ["a dot", Image(data=base64.b64decode(png), format="png")]


@server.tool()
def secret(ctx: Context) -> str:
    return os.environ.get("SECRET") or ctx.request_context.request.headers["secret"]


@server.tool()
def start_child() -> int:
    return subprocess.Popen(["sleep", "100"]).pid


@server.tool()
def slow():
    time.sleep(100)


@server.tool()
def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@server.tool()
def die():
    print("out of luck", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        config = uvicorn.Config(server.streamable_http_app(), log_level="error")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
