"""TCP sockets for other actors to connect to."""

import socket
import struct


def listen(host: str) -> socket.socket:
    """Listens on a free port of this address alone."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def set_timeout(peer: socket.socket, seconds: float) -> None:
    """Sets the kernel's timeout. Python's own would split each large transfer into many short calls."""
    peer.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))
