# mypy: allow-untyped-calls
"""Connections that leave a master which has been replaced, and that lose no write to it.

Sentinel promotes a replica first, and tells the old master some ten seconds later. Until its last replica
has left, even `min-replicas-to-write` lets it take writes, which nobody will ever read. So behind Sentinel
a write counts only once every replica has it, or once the Sentinels have said that no failover is under way.

All of it raises redis-py's ConnectionError, which kombu, Celery and `through_outage` answer by trying again.
"""

import contextlib
import math
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import redis
from redis.sentinel import SentinelManagedConnection

from .sockets import socket_of

REPLICATION_MILLISECONDS = 500
"""How long a write waits for the replicas before it asks the Sentinels."""
RECOUNT_SECONDS = 2.0

_NOT_THE_MASTER = (
    "NOREPLICAS",
    "MASTERDOWN",
    "read only replica",
    "read-only replica",
    "WAIT cannot be used",
)
_WRITES = frozenset({"LPUSH", "RPUSH", "SET", "SETEX", "APPEND", "ZADD", "EVAL", "EVALSHA"})
"""The commands that carry a task, a payload or a result. Losing any other only repeats work."""


def is_not_the_master(error: Exception) -> bool:
    return any(words in str(error) for words in _NOT_THE_MASTER)


def confirm_writes(connection: Any, commands: Sequence[Sequence[Any]]) -> None:
    """For commands that have gone past redis-py, once their replies have been read."""
    if isinstance(connection, _Confirming) and any(command[0] in _WRITES for command in commands):
        connection.confirm()


class _Reconnecting(redis.connection.AbstractConnection):
    """Hangs up on a server that refuses writes, since the next connection may reach its successor."""

    def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            return super().read_response(*args, **options)
        except redis.ResponseError as error:
            if not is_not_the_master(error):
                raise
            self.disconnect()
            raise redis.ConnectionError(str(error)) from error


class _Confirming(_Reconnecting, SentinelManagedConnection):
    """Holds back the last reply to a command or pipeline that writes, until the write would survive."""

    _to_send = 0
    _to_read = 0
    _replicas = 0
    _counted = -math.inf

    def send_command(self, *args: Any, **options: Any) -> None:
        self._to_send = int(args[0] in _WRITES)
        super().send_command(*args, **options)

    def pack_commands(self, commands: Iterable[Sequence[Any]]) -> Any:
        commands = list(commands)
        self._to_send = len(commands) if any(command[0] in _WRITES for command in commands) else 0
        return super().pack_commands(commands)

    def send_packed_command(self, *args: Any, **options: Any) -> None:
        # Connecting and health checks send commands of their own through here.
        replies, self._to_send = self._to_send, 0
        if socket_of(self) is None:
            self.connect()  # redis-py would dial the last address again, and not ask Sentinel.
        super().send_packed_command(*args, **options)
        self._to_read = replies

    def read_response(self, *args: Any, **options: Any) -> Any:
        is_last, self._to_read = self._to_read == 1, max(0, self._to_read - 1)
        response = super().read_response(*args, **options)
        if is_last:
            self.confirm()
        return response

    def connect_to(self, address: tuple[str, int]) -> None:
        self._counted = -math.inf
        super().connect_to(address)

    def confirm(self) -> None:
        pool = self.connection_pool
        if time.monotonic() - self._counted > RECOUNT_SECONDS:
            self._counted = time.monotonic()
            # Their count includes a replica that was promoted a moment ago. The old master's would not.
            self._replicas = len(pool.sentinel_manager.discover_slaves(pool.service_name))
        if not self._replicas:
            return
        self.send_command("WAIT", self._replicas, REPLICATION_MILLISECONDS)
        copies = self.read_response()
        if copies < self._replicas:
            if not self._is_undisputed_master():
                self.disconnect()
                raise redis.ConnectionError("A failover is under way, so the write may not have been kept")
            self._replicas = copies

    def _is_undisputed_master(self) -> bool:
        """Every Sentinel is asked, since at first only the one that leads a failover knows of it."""
        pool, views = self.connection_pool, []
        for sentinel in list(pool.sentinel_manager.sentinels):
            with contextlib.suppress(redis.RedisError, KeyError):
                views.append(sentinel.sentinel_masters()[pool.service_name])
        return bool(views) and all(
            (view["ip"], view["port"]) == (self.host, self.port)
            and "failover_in_progress" not in view["flags"]
            for view in views
        )


@cache
def following(stock: type) -> type:
    """A class of redis-py's connections, with the behaviour above."""
    if issubclass(stock, _Reconnecting):
        return stock
    if stock is SentinelManagedConnection:
        return _Confirming
    behaviour = _Confirming if issubclass(stock, SentinelManagedConnection) else _Reconnecting
    return type(stock.__name__, (behaviour, stock), {})
