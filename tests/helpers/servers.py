"""Servers on loopback, each a script that is given the descriptor of a listening socket."""

import socket
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(script, *arguments, port=0):
    """Yields the process and its URL. The socket listens at once, so clients need not wait for the start."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        descriptor, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [sys.executable, script, str(descriptor), *arguments], pass_fds=[descriptor]
        )
    try:
        yield process, url
    finally:
        process.kill()
        process.wait()


@contextmanager
def refusing():
    """Yields a URL at which connections are refused."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"
