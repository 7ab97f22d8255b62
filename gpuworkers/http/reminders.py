"""One timer for all of a server's requests. Most end too soon to be worth one of their own."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import Context

PERIOD_SECONDS = 0.1


class Reminders(threading.local):
    """Each thread has its own, since a test client may run a loop on each of several."""

    def __init__(self) -> None:
        self._newer: dict[object, Callable[[], None]] = {}
        self._older: dict[object, Callable[[], None]] = {}
        self._timed_on: asyncio.AbstractEventLoop | None = None

    def add(self, owner: object, remind: Callable[[], None], loop: asyncio.AbstractEventLoop) -> None:
        """Call `remind` after one to two periods, unless its owner has been removed by then."""
        self._newer[owner] = remind
        if loop is not self._timed_on:
            self._begin_period(loop)

    def remove(self, owner: object) -> None:
        if self._newer.pop(owner, None) is None:
            self._older.pop(owner, None)

    def _begin_period(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timed_on = loop
        loop.call_later(PERIOD_SECONDS, self._end_period, loop, context=Context())

    def _end_period(self, loop: asyncio.AbstractEventLoop) -> None:
        due, self._older, self._newer, self._timed_on = self._older, self._newer, {}, None
        if self._older:
            self._begin_period(loop)
        for remind in due.values():
            remind()
