"""Serves and reads ranges of a version's buckets over TCP.

A reader asks for a range. The server answers WAIT once a second until it has it, and then DATA and the
bytes, or GONE. So silence always means a peer that is frozen or cut off. No GPU kernel waits for a peer,
as it would under NCCL, and so the death or the hang of one side costs the other only a socket.
"""

import hmac
import itertools
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress

from asyncrl.utils.sockets import listen, set_timeout
from asyncrl.weights import Address

SILENCE_SECONDS = 5  # after which a reader gives up a server
IDLE_SECONDS = 60  # after which a server gives up a reader
_HELLO = struct.Struct("!16sQ")  # the token, and the version
_REQUEST = struct.Struct("!IQQ")  # the bucket, the start and the size
_WAIT, _DATA = b"w", b"d"  # for GONE, the server closes the connection
_MAX_BUFFERS = 1024  # for one system call

# Returns a bucket's range, or None if it has not arrived within about a second. Raises LookupError if gone.
Read = Callable[[int, int, int], memoryview | None]


class Server:
    """It runs on threads of its own, so a busy event loop or a training step delays no reader."""

    def __init__(self, host: str, open_version: Callable[[int], AbstractContextManager[Read]]) -> None:
        self._listener, self._open = listen(host), open_version
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(16))
        threading.Thread(target=self._accept, name="weight server", daemon=True).start()

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, reader: socket.socket) -> None:
        with reader, suppress(OSError, LookupError):
            _configure(reader, IDLE_SECONDS)
            token, version = _HELLO.unpack(_receive(reader, _HELLO.size))
            if not hmac.compare_digest(token, self.address.token):
                return
            with self._open(version) as read:
                while True:
                    request = _REQUEST.unpack(_receive(reader, _REQUEST.size))
                    while (data := read(*request)) is None:
                        reader.sendall(_WAIT)
                    reader.sendall(_DATA)
                    reader.sendall(data)


class Connection:
    """Reads one version from one server. Every failure is an OSError."""

    def __init__(self, address: Address, version: int) -> None:
        self._socket = socket.create_connection((address.host, address.port), SILENCE_SECONDS)
        _configure(self._socket, SILENCE_SECONDS)
        self._hello = _HELLO.pack(address.token, version)

    def read(self, bucket: int, start: int, into: list[memoryview]) -> None:
        self._socket.sendall(self._hello + _REQUEST.pack(bucket, start, sum(map(len, into))))
        self._hello = b""
        while _receive(self._socket, 1) == _WAIT:
            pass
        _fill(self._socket, into)

    def close(self) -> None:
        self._socket.close()


def _configure(peer: socket.socket, seconds: float) -> None:
    set_timeout(peer, seconds)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _receive(peer: socket.socket, size: int) -> bytearray:
    _fill(peer, [memoryview(data := bytearray(size))])
    return data


def _fill(peer: socket.socket, buffers: Iterable[memoryview]) -> None:
    """In as few system calls as it can, since each must get the GIL back from a busy process."""
    left = deque(buffers)
    while left:
        try:
            count = peer.recvmsg_into(itertools.islice(left, _MAX_BUFFERS), 0, socket.MSG_WAITALL)[0]
        except BlockingIOError:
            raise TimeoutError("it does not answer") from None
        if not count:
            raise ConnectionError("it closed the connection")
        while left and count >= len(left[0]):
            count -= len(left.popleft())
        if count:
            left[0] = left[0][count:]
