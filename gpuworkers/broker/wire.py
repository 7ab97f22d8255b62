"""Commands and replies on one of redis-py's connections, packed and parsed by hiredis alone.

redis-py still makes the connection, with its TLS, password and Sentinel. For one small command, its own
layers above the socket take longer than Redis does. Replies are as Redis gives them, such as 1 where
redis-py has True.
"""

import math
import select
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import hiredis
import redis

from ..settings.units import KiB, MiB
from .failover import is_not_the_master
from .sockets import parse_error, socket_of

Command = tuple[Any, ...]

_READ_BYTES = 64 * KiB
_WRITE_BYTES = 2 * MiB
"""A socket's timeout covers one whole write, however slow the network."""
_NOT_YET = object()


class Wire:
    """One of redis-py's connections. One thread at a time uses it."""

    def __init__(self, connection: Any) -> None:
        """`connection` comes straight from its pool, which has connected it."""
        self.connection = connection
        self._adopt()

    def fileno(self) -> int:
        return int(self._socket.fileno())

    def write(self, commands: Sequence[Command]) -> None:
        """It connects anew if the server has closed an idle connection, or has sent something to it."""
        data = b"".join(map(hiredis.pack_command, commands))
        if self._socket is not socket_of(self.connection) or self._poller.poll(0):
            self.connection.disconnect()
            self.connection.connect()
            self._adopt()
        began = time.monotonic()
        try:
            for start in range(0, len(data), _WRITE_BYTES):
                self._socket.sendall(data[start : start + _WRITE_BYTES])
        except OSError as error:
            _give_up(self.connection, error, began)

    def read(self, count: int, *, with_pushes: bool = False) -> list[Any]:
        """At least `count` replies, and any others that have come with them.

        An error that is one command's own takes the place of its reply. One of the server's is raised.
        """
        reader, began = self._reader, time.monotonic()
        replies: list[Any] = []
        while len(replies) < count:
            try:
                reader.feed(self._socket.recv(_READ_BYTES) or _closed())
            except OSError as error:
                _give_up(self.connection, error, began)
            while (reply := reader.gets()) is not _NOT_YET:
                if isinstance(reply, Exception):
                    self._raise_if_the_servers(reply)
                if with_pushes or type(reply) is not hiredis.PushNotification:
                    replies.append(reply)
        return replies

    def has_data(self, seconds: float) -> bool:
        """Whether a read would return within `seconds`."""
        return bool(self._poller.poll(seconds * 1000))

    def _adopt(self) -> None:
        self._reader = hiredis.Reader(redis.InvalidResponse, parse_error, notEnoughData=_NOT_YET)
        self._poller = select.poll()
        self._poller.register(socket_of(self.connection), select.POLLIN)
        self._socket = socket_of(self.connection)

    def _raise_if_the_servers(self, error: Exception) -> None:
        if is_not_the_master(error):
            error = redis.ConnectionError(str(error))
        if isinstance(error, redis.ConnectionError):
            self.connection.disconnect()  # The next connection may reach its successor.
            raise error


def _closed() -> bytes:
    raise ConnectionResetError("Connection closed by server")


def _give_up(connection: Any, error: OSError, began: float) -> NoReturn:
    connection.disconnect()
    if not isinstance(error, TimeoutError):
        raise redis.ConnectionError(str(error)) from error
    if error.errno or time.monotonic() - began >= (connection.socket_timeout or math.inf) / 2:
        raise redis.TimeoutError("Timeout waiting for Redis") from error
    raise error  # Too early for the socket's. It is from a signal handler, and no cause to send again.
