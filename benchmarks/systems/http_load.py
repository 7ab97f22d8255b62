"""HTTP load that leaves the cores to the server: raw keep-alive sockets, and requests encoded only once."""

# mypy: disable-error-code="import-not-found, import-untyped"

import functools
import re
import selectors
import socket
from collections.abc import Iterable, Iterator

import msgpack

from ..harness.redis_server import LOOPBACK
from ..harness.waiting import PATIENCE_SECONDS, BenchmarkError
from ..workloads.items import Answer, Item

ROUTE = "/inference"
_CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_RECEIVE_BYTES = 65536


@functools.lru_cache(maxsize=1024)
def _request(item: Item) -> bytes:
    body: bytes = msgpack.packb(item)
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: {LOOPBACK}\r\nContent-Type: application/msgpack\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class _Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection((LOOPBACK, port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.place = 0
        self._received = b""

    def send(self, place: int, item: Item) -> None:
        self.place = place
        self.socket.sendall(_request(item))

    def receive(self) -> Answer | None:
        """The answer, once all of it has come."""
        if not (data := self.socket.recv(_RECEIVE_BYTES)):
            raise BenchmarkError("The server closed a connection.")
        self._received += data
        head, separator, body = self._received.partition(b"\r\n\r\n")
        length = _CONTENT_LENGTH.search(head)
        if not separator or (length and len(body) < int(length[1])):
            return None
        if not head.startswith(b"HTTP/1.1 200"):
            raise BenchmarkError(f"The server answered {self._received[:300]!r}.")
        self._received = b""
        answer: Answer = msgpack.unpackb(body)
        return answer


class HttpClient:
    """Keeps one request in flight on each of its connections."""

    def __init__(self, port: int, connections: int) -> None:
        self._connections = [_Connection(port) for _ in range(connections)]
        self._selector = selectors.DefaultSelector()
        for connection in self._connections:
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def stream(self, items: Iterable[Item]) -> Iterator[Answer]:
        numbered = enumerate(items)
        in_flight = 0
        for connection, request in zip(self._connections, numbered, strict=False):
            connection.send(*request)
            in_flight += 1
        early: dict[int, Answer] = {}
        due = 0
        while in_flight:
            if not (events := self._selector.select(PATIENCE_SECONDS)):
                raise BenchmarkError("The server stopped answering.")
            for key, _ in events:
                if (answer := key.data.receive()) is None:
                    continue
                early[key.data.place] = answer
                if following := next(numbered, None):
                    key.data.send(*following)
                else:
                    in_flight -= 1
            while due in early:
                yield early.pop(due)
                due += 1

    def close(self) -> None:
        self._selector.close()
        for connection in self._connections:
            connection.socket.close()
