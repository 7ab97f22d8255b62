"""A thread that sends what callers have gathered."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable

from .waiter import Waiter


class SendingThread:
    """Calls `send` after it has been woken, once for any number of wakes."""

    def __init__(self, name: str, send: Callable[[], None]) -> None:
        self._send = send
        self._wakes = Waiter()
        self._flushes: deque[threading.Event] = deque()
        self._scheduled_on: asyncio.AbstractEventLoop | None = None
        threading.Thread(target=self._run, name=f"gpuworkers-{name}", daemon=True).start()

    def wake(self) -> None:
        self._wakes.wake()

    def wake_after_turn(self) -> None:
        """So that all that one turn of this event loop asks for is sent together, with no added delay."""
        if (loop := asyncio.get_running_loop()) is not self._scheduled_on:
            self._scheduled_on = loop
            loop.call_soon(self._turn_ended)

    def flush(self, timeout: float) -> None:
        """Wait until what has been asked for so far is sent."""
        self._flushes.append(done := threading.Event())
        self.wake()
        done.wait(timeout)

    def _turn_ended(self) -> None:
        self._scheduled_on = None
        self.wake()

    def _run(self) -> None:
        while self._wakes.take():
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            self._send()
            for done in flushes:
                done.set()
