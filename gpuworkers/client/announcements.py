"""Waits for a result that a Redis backend announces, with no subscription or read of the caller's own."""

import asyncio
from typing import Any

from ..broker.listener import Listener
from .waiting import Bell, PerProcess, Waiter, answer_of, deliver


class Announcements:
    """One process's listener on one result backend. Any thread or loop may use it.

    Both ways of waiting give what is stored under `key` once that differs from `seen`, where nothing is
    `b""`. They give `seen` itself after `seconds`, and None if Redis has failed.
    """

    def __init__(self, client: Any) -> None:
        self._listener = Listener(client, deliver)
        self._bell = Bell(self._listener.wake)

    def wait(self, key: bytes, seen: bytes | None, seconds: float | None) -> bytes | None:
        waiter = Waiter()
        self._listener.add(key, waiter, seen)
        try:
            self._bell.ring(waiter)
            return waiter.answer if waiter.wait(seconds) else seen
        finally:
            self._listener.remove(key, waiter)

    async def await_(self, key: bytes, seen: bytes | None, seconds: float | None) -> bytes | None:
        future = asyncio.get_running_loop().create_future()
        self._listener.add(key, future, seen)
        try:
            self._bell.ring(future)
            stored: bytes | None = await answer_of(future, seconds, seen)
            return stored
        finally:
            self._listener.remove(key, future)


_by_backend: dict[tuple[Any, str], PerProcess[Announcements]] = {}


def announcements_of(backend: Any) -> Announcements:
    """Celery gives each thread a backend of its own. They all share this."""
    key = (backend.app, backend.url)
    if key not in _by_backend:
        _by_backend.setdefault(key, PerProcess(lambda: Announcements(backend.client)))
    return _by_backend[key]()
