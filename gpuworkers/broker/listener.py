"""Delivers the results that a Redis backend announces, over one subscription for all of a process's waiters.

Celery announces each result on a channel of its own. Subscribing to that, and then looking whether the result
came first, costs three commands. So a worker also announces a result on the channel of the mailbox that sent
its task, and the result's own channel is needed only if that stays silent.
"""

import contextlib
import math
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import Any

from ..calls.envelope import may_refer
from .wire import Wire

RECHECK_SECONDS = 1.0
"""How often stored results are looked for, since an announcement can be lost, as in a failover."""
OVERDUE_SECONDS = 0.05
"""How often it looks for expected results that are overdue."""
KEYS_A_COMMAND = 1000
FAILED = False
"""Delivered when Redis has failed. The waiter may `watch` again."""


class Listener:
    """Gives a key's waiters what is stored under it, or `b""` if nothing is. Any thread may use it."""

    def __init__(
        self,
        client: Any,
        channel: bytes,
        waited_for: Container[bytes],
        deliver: Callable[[Iterable[Any]], None],
    ) -> None:
        self.is_listening = False
        """Whether an announcement on `channel` would be heard."""
        self._client, self._channel, self._waited_for, self._deliver = client, channel, waited_for, deliver
        self._to_watch: deque[bytes] = deque()
        self._expected: deque[tuple[float, bytes]] = deque()
        self._looks_for_overdue = False
        self._recent: tuple[dict[bytes, bytes], dict[bytes, bytes]] = ({}, {})
        """What came on `channel` in this period and the last, in case its waiter is a moment late."""
        self._delivered: dict[bytes, int] = {}
        """By key, the hash of what its waiters were last given by a look."""
        self._is_woken = False
        self._wake_in, self._wake_out = socket.socketpair()

    def start(self) -> None:
        threading.Thread(target=self._run, name="gpuworkers-results", daemon=True).start()

    def take_recent(self, key: bytes) -> bytes | None:
        """Call it after the waiter has been added."""
        newer, older = self._recent
        return newer.pop(key, None) or older.pop(key, None)

    def watch(self, key: bytes) -> None:
        """Deliver what is stored now, and each change for as long as the key has a waiter."""
        self._to_watch.append(key)
        self._wake()

    def expect(self, key: bytes, until: float) -> None:
        """`watch` it from then on, if it still has a waiter. That spares each waiter a timer of its own."""
        self._expected.append((until, key))
        if not self._looks_for_overdue:
            self._wake()

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._wake_in.send(b".")

    def _run(self) -> None:
        pool = self._client.connection_pool
        while True:
            self._clear_wake()
            subscribed: set[bytes] = set()
            with contextlib.suppress(Exception):  # Each waiter then looks for itself, and meets the cause.
                connection = pool.get_connection()
                try:
                    self._listen(connection, subscribed)
                finally:
                    self.is_listening = self._looks_for_overdue = False
                    connection.disconnect()
                    pool.release(connection)
            self._deliver([(key, FAILED) for key in subscribed | self._take_new(math.inf)])

    def _clear_wake(self) -> None:
        self._wake_out.recv(64)
        self._is_woken = False

    def _take_new(self, now: float) -> set[bytes]:
        new = {self._to_watch.popleft() for _ in range(len(self._to_watch))}
        while self._expected and self._expected[0][0] <= now:
            if (key := self._expected.popleft()[1]) in self._waited_for:
                new.add(key)
        return new

    def _patience(self, subscribed: set[bytes]) -> float | None:
        """How long to sleep, in milliseconds."""
        # First, so that a key that is expected meanwhile is seen, or wakes it.
        self._looks_for_overdue = False
        if self._expected:
            self._looks_for_overdue = True
            return 1000 * max(OVERDUE_SECONDS, self._expected[0][0] - time.monotonic())
        return 1000 * RECHECK_SECONDS if subscribed or any(self._recent) else None

    def _listen(self, connection: Any, subscribed: set[bytes]) -> None:
        wire, poller = Wire(connection), select.poll()
        for each in (self._wake_out, wire):
            poller.register(each, select.POLLIN)
        _send(connection, "SUBSCRIBE", [self._channel])
        unchecked, rechecked = self._subscribe(connection, subscribed), time.monotonic()
        while True:
            self._look_up(unchecked)
            unchecked = []
            for descriptor, _ in poller.poll(self._patience(subscribed)):
                if descriptor == self._wake_out.fileno():
                    self._clear_wake()
                else:
                    unchecked += self._read(wire)
            unchecked += self._subscribe(connection, subscribed)
            if time.monotonic() - rechecked >= RECHECK_SECONDS:
                rechecked, self._recent = time.monotonic(), ({}, self._recent[0])
                unwanted = {key for key in subscribed if key not in self._waited_for}
                _send(connection, "UNSUBSCRIBE", unwanted)
                subscribed -= unwanted
                self._delivered = {key: seen for key, seen in self._delivered.items() if key in subscribed}
                self._look_up(list(subscribed), is_recheck=True)

    def _subscribe(self, connection: Any, subscribed: set[bytes]) -> list[bytes]:
        """Returns the keys that are to be watched, and that it had subscribed to already."""
        if not (wanted := self._take_new(time.monotonic())):
            return []
        new, old = wanted - subscribed, wanted & subscribed
        subscribed |= new
        _send(connection, "SUBSCRIBE", new)
        return list(old)

    def _read(self, wire: Wire) -> list[bytes]:
        """Returns the keys whose subscriptions have begun. Their results may have been announced before."""
        announced, begun = [], []
        for reply in wire.read(1, with_pushes=True):
            if isinstance(reply, Exception):
                raise reply
            kind, channel, value = reply
            if channel != self._channel:
                if kind == b"message":
                    announced.append((channel, value))
                elif kind == b"subscribe":
                    begun.append(channel)
            elif kind == b"message":
                key, _, stored = value.partition(b"\0")  # See store_results.lua.
                self._recent[0][key] = stored
                announced.append((key, stored))
            else:
                self.is_listening = True
        self._deliver(announced)
        return begun

    def _look_up(self, keys: list[bytes], *, is_recheck: bool = False) -> None:
        """A recheck wakes only those with news, or with a payload that an outage may have kept from them."""
        keys = [key for key in keys if key in self._waited_for]
        for start in range(0, len(keys), KEYS_A_COMMAND):
            some = keys[start : start + KEYS_A_COMMAND]
            found = [(key, value or b"") for key, value in zip(some, self._client.mget(some), strict=True)]
            if is_recheck:
                found = [(k, v) for k, v in found if self._delivered.get(k) != hash(v) or may_refer(v)]
            self._delivered.update((key, hash(value)) for key, value in found)
            self._deliver(found)


def _send(connection: Any, command: str, channels: Iterable[bytes]) -> None:
    if channels := tuple(channels):
        connection.send_packed_command(connection.pack_commands([(command, *channels)]), check_health=False)
