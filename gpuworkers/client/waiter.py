"""How one caller sleeps until something comes for it, and is woken. It may be a thread or a coroutine."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..processes.per_process import PerProcess

_Futures = list[asyncio.Future[None]]

SIGNAL_SECONDS = 0.25
"""A signal that comes just before the main thread sleeps does not wake it, so it looks for one this often."""
LINE_SECONDS = 0.002
"""If a thread takes longer to wake, another is keeping the GIL, and each in line would wait 5 ms for it."""


class Waiter:
    """What has come for one caller. Any thread may add to it, and only that caller takes."""

    __slots__ = ("arrived", "is_main", "signal")

    def __init__(self) -> None:
        self.arrived: deque[Any] = deque()
        self.signal: Any = None
        """The lock or the future on which the caller sleeps. It is set before `arrived` is last looked at."""
        self.is_main = False
        """Whether the caller is the main thread."""

    def wake(self) -> None:
        """For a thread that needs one wake for any number. If Ctrl-C cuts this short, the next makes up."""
        if not self.arrived:
            self.arrived.append(True)
        if (lock := self.signal) is not None and lock.locked():
            _release(self)

    def take(self, until: float = math.inf) -> Any:
        """The next that has come, or None once the monotonic clock reaches `until`."""
        while not self.arrived:
            lock = threading.Lock()  # Looked up now, since gevent may have replaced it after this import.
            lock.acquire()
            self.is_main = threading.get_ident() == threading.main_thread().ident
            try:
                self.signal = lock
                if not self.arrived:
                    if (left := until - time.monotonic()) <= 0:
                        return None
                    left = min(left, SIGNAL_SECONDS) if self.is_main else left
                    lock.acquire(timeout=left if left < threading.TIMEOUT_MAX else -1)
            finally:
                self.signal = None
                if not self.is_main:
                    _line().wake_next()
        return self.arrived.popleft()

    async def atake(self, until: float = math.inf) -> Any:
        while not self.arrived:
            loop = asyncio.get_running_loop()
            future = self.signal = loop.create_future()
            if self.arrived:
                break
            if until == math.inf:
                await future
                continue
            if (left := until - time.monotonic()) <= 0:
                return None
            timer = loop.call_later(left, _resolve, [future])
            try:
                await future
            finally:
                timer.cancel()
        return self.arrived.popleft()


class _Line:
    """Threads that have something to take. Each is woken by the one before, as that stops sleeping.

    Woken at once they would all queue for the GIL, ahead of the thread that sends their next calls.
    """

    def __init__(self) -> None:
        self._waiters: deque[Waiter] = deque()
        self._moved = -math.inf

    def join(self, waiters: Iterable[Waiter]) -> None:
        self._moved = time.monotonic()
        self._waiters.extend(waiters)
        self.wake_next()

    def wake_next(self) -> None:
        if not self._waiters:
            return
        before, self._moved = self._moved, time.monotonic()
        is_held_up = self._moved - before > LINE_SECONDS
        with suppress(IndexError):
            # One that is not asleep wakes no other. Nor does the main thread, which a signal may stop.
            while not _release(waiter := self._waiters.popleft()) or waiter.is_main or is_held_up:
                pass


_line = PerProcess(_Line)


def _release(waiter: Waiter) -> bool:
    """Returns whether its thread was asleep."""
    if (lock := waiter.signal) is None or isinstance(lock, asyncio.Future):
        return False
    try:  # noqa: SIM105 (`suppress` would be three more calls between an answer and its caller)
        lock.release()
    except RuntimeError:  # It has been woken already.
        pass
    return True


def hand_over(deliveries: Iterable[tuple[Waiter, Any]]) -> None:
    """From any thread. An event loop is woken once for all of its own waiters."""
    by_loop: dict[asyncio.AbstractEventLoop, _Futures] = {}
    threads: dict[Waiter, None] = {}
    for waiter, delivery in deliveries:
        waiter.arrived.append(delivery)
        signal = waiter.signal
        if isinstance(signal, asyncio.Future):
            by_loop.setdefault(signal.get_loop(), []).append(signal)
        elif signal is not None:
            threads[waiter] = None
    if len(threads) > 1:
        _line().join(threads)
    elif threads:
        _release(*threads)
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: _Futures) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
