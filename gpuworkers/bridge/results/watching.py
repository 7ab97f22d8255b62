"""Waits, through the mailbox, for a result that a Redis backend announces."""

import math
import time
from typing import Any

from ...broker.listener import FAILED, Listener
from ...broker.outage import RETRY_SECONDS
from ...client.mailbox import Mailbox
from ...client.waiter import Waiter
from .writer import mailbox_channel

PATIENCE_SECONDS = 0.25
"""How long after a task was sent its ending is left to the mailbox's own channel. An ending that another
worker stores, such as a revoke, does not come there."""
IN_USE_SECONDS = 10.0


class ResultWatcher:
    """One process's listeners. Celery gives each thread its own backend, and those of one URL share one."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self._listeners: dict[str, Listener] = {}
        self._last_used = -math.inf

    @property
    def is_in_use(self) -> bool:
        """Whether a task that is sent now is likely to be waited for. One that only sends hears of none."""
        is_recent = time.monotonic() - self._last_used < IN_USE_SECONDS
        return is_recent and all(listener.is_listening for listener in list(self._listeners.values()))

    def listener_of(self, backend: Any) -> Listener:
        mailbox = self.mailbox
        if backend.url not in self._listeners:
            made = Listener(backend.client, mailbox_channel(backend, mailbox.id), mailbox, mailbox.deliver)
            if self._listeners.setdefault(backend.url, made) is made:
                made.start()
        self._last_used = time.monotonic()
        return self._listeners[backend.url]


class Watch:
    """One caller's wait for what is stored under one key. Threads and coroutines share it: it does no I/O."""

    __slots__ = ("_has_looked", "_is_watched", "_key", "_listener", "_mailbox", "_watch_at", "waiter")

    def __init__(
        self,
        watcher: ResultWatcher,
        backend: Any,
        key: bytes,
        announced_since: float,
        *,
        is_one_of_many: bool = False,
    ) -> None:
        """The listener keeps the time by key, so each of many waits in a row for one key keeps its own."""
        self.waiter, self._has_looked = Waiter(), False
        self._mailbox, self._listener, self._key = watcher.mailbox, watcher.listener_of(backend), key
        self._is_watched, self._watch_at = False, -math.inf
        self._mailbox.add(self.waiter, key)
        stored, until = self._listener.take_recent(key), announced_since + PATIENCE_SECONDS
        if time.monotonic() < until:
            if is_one_of_many:
                self._watch_at = until
            else:
                self._watch_at = math.inf
                self._listener.expect(key, until)
            if stored:
                self.waiter.arrived.append(stored)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self._mailbox.remove(self.waiter, self._key)
        self._listener.take_recent(self._key)

    def next_wake(self, end: float, end_of_a_look: float) -> float | None:
        """Until when to wait, or None if it is over. Past `end`, it still waits for Redis's first answer."""
        if self.waiter.arrived:
            return end
        now = time.monotonic()
        if now >= self._watch_at or (now >= end and not self._is_watched):
            self._is_watched, self._watch_at = True, math.inf
            self._listener.watch(self._key)
        if now < end:
            return min(self._watch_at, end)
        return None if self._has_looked or now >= end_of_a_look else end_of_a_look

    def hear(self, arrival: Any) -> bytes | None:
        """What is stored, if `arrival` says. After `FAILED`, Redis is asked again shortly."""
        self._has_looked |= arrival is not None
        if arrival is FAILED:
            self._is_watched, self._watch_at = False, time.monotonic() + RETRY_SECONDS
        return arrival or None
