"""Keeps connections within the descriptors that the process may open, so that a new caller is heard."""

import resource
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .limits import HEAD_BYTES

OWN_DESCRIPTORS = 128
"""For the connections to Redis, and the app's files."""
SPARE_CONNECTIONS = 64
"""For health checks and refusals, once calls and streams have all the rest."""

_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n"


def most_connections() -> int:
    """Raises the process's limit on descriptors as far as it may. The usual one is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard - min(OWN_DESCRIPTORS, hard // 2)


def most_open_calls() -> int:
    connections = most_connections()
    return connections - min(SPARE_CONNECTIONS, connections // 2)


def bounded_protocol(limit: int) -> type[HttpToolsProtocol]:
    """The protocol of one server, which has at most `limit` connections."""

    class Protocol(_BoundedProtocol):
        most: ClassVar = limit
        idle: ClassVar = {}

    return Protocol


class _HeadWithBody:
    """A transport that sends an answer of known length in one packet, where uvicorn would make two."""

    def __init__(self, transport: Any) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self._head = b""

    def write(self, data: bytes) -> None:
        if not self._head and data.startswith(b"HTTP/") and b"\r\ncontent-length:" in data:
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""

    def flush(self) -> None:
        """For a head that no body has followed."""
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class _BoundedProtocol(HttpToolsProtocol):
    """uvicorn's fast parser keeps a request's head however long it grows, and any number of connections."""

    most: ClassVar[int]
    idle: ClassVar[dict["_BoundedProtocol", None]]
    """The connections with no request under way, the longest idle first."""
    _head_bytes = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._answers = _HeadWithBody(transport)
        if len(self.connections) > self.most:
            self._close_longest_idle()
        self.idle[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.idle.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > HEAD_BYTES and not self.transport.is_closing():
            self.transport.write(_HEAD_TOO_LARGE)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self.idle.pop(self, None)
        super().on_headers_complete()
        self.cycle.transport = self._answers  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._answers.flush()
        if not self.pipeline and not self.transport.is_closing():
            self.idle[self] = None
        super().on_response_complete()

    def _close_longest_idle(self) -> None:
        """One whose last answer is still on its way goes only if there is no other."""
        sent = (each for each in self.idle if not each.transport.get_write_buffer_size())
        if chosen := next(sent, None) or next(iter(self.idle), None):
            del self.idle[chosen]
            chosen.transport.abort()
