"""A lean pipeline for the commands that every call waits on.

redis-py's client and pool check a connection out and in, and record metrics, for each command. This keeps
their connections and their names for commands, and leaves the rest to `wire.py`.
"""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from redis.commands import CoreCommands
from redis.exceptions import NoScriptError

from .failover import confirm_writes
from .wire import Command, Wire

MOST_KEPT = 4
SHARE_KEPT = 1 / 16
"""Of a pool's limit. The pool's other users cannot have what is kept, so none is kept of a small pool."""

Meanwhile = Callable[[Wire], None] | None
"""Is called after the commands have been written and before their replies are read."""
Ahead = Callable[[Command], list[Any]] | None
"""Sends a command behind others of its own, in one round trip, and returns every reply."""


class Connections:
    """Keeps a few of a pool's connections at hand between round trips. Any thread may use it.

    Behind Sentinel give `keeps=False`, since only the pool drops its connections to a former master.
    """

    def __init__(self, pool: Any, *, keeps: bool) -> None:
        self._pool = pool
        self._idle: deque[Wire] = deque()
        self._most_idle = min(MOST_KEPT, int(pool.max_connections * SHARE_KEPT)) if keeps else 0

    def round_trip(self, commands: Sequence[Command], meanwhile: Meanwhile = None) -> list[Any]:
        """Send them once, and return every reply. The first that is an error is raised."""
        wire = self._take()
        try:
            wire.write(commands)
            if meanwhile is not None:
                meanwhile(wire)
            replies = wire.read(len(commands))
            confirm_writes(wire.connection, commands)
        except BaseException:
            wire.connection.disconnect()  # Whoever had it next would read the rest of these replies.
            self._pool.release(wire.connection)
            raise
        if len(self._idle) < self._most_idle:
            self._idle.append(wire)
        else:
            self._pool.release(wire.connection)
        return _checked(replies)

    def transaction(self, commands: Sequence[Command]) -> list[Any]:
        """The same, and Redis runs all of them or none."""
        return _checked(self.round_trip([("MULTI",), *commands, ("EXEC",)])[-1])

    def run(self, script: str, keys: Sequence[Any], args: Sequence[Any], ahead: Ahead = None) -> Any:
        """Run a Lua script by its digest, or by its text if Redis does not know it yet."""
        command = ("EVALSHA", _digest(script), len(keys), *keys, *args)
        try:
            return (ahead(command) if ahead else self.round_trip([command]))[-1]
        except NoScriptError:  # What went ahead has run.
            return self.round_trip([("EVAL", script, *command[2:])])[-1]

    def _take(self) -> Wire:
        try:
            wire = self._idle.pop()
        except IndexError:
            return Wire(self._pool.get_connection())
        is_inherited = wire.connection.pid != os.getpid()
        return Wire(self._pool.get_connection()) if is_inherited else wire


class Pipeline(CoreCommands):
    """Collects commands by redis-py's methods, for one round trip."""

    def __init__(self, connections: Connections, *, atomic: bool) -> None:
        self._send = connections.transaction if atomic else connections.round_trip
        self._commands: list[Command] = []

    def execute_command(self, *command: Any, **_: Any) -> Any:
        self._commands.append(command)
        return self

    def execute(self, *last: Command) -> list[Any]:
        commands = [*self._commands, *last]
        return self._send(commands) if commands else []


@cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


def _checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
