"""The one table of those who wait in a sending process. Threads, coroutines and greenlets wait on it alike.

Whatever reads from Redis delivers here: `live_sender.py` the events of live calls, `broker/listener.py`
stored results, and `broker/parts.py` stored parts. Callers never read for themselves, so a stalled Redis
cannot hold one past its deadline.
"""

import asyncio
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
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
            # One that is not asleep wakes no other. Nor may the main thread, if a signal's handler holds it.
            while not _release(waiter := self._waiters.popleft()) or waiter.is_main or is_held_up:
                pass


_line = PerProcess(_Line)


def _release(waiter: Waiter) -> bool:
    """Returns whether its thread was asleep."""
    if (lock := waiter.signal) is None or isinstance(lock, asyncio.Future):
        return False
    with suppress(RuntimeError):  # It has been woken already.
        lock.release()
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


class Mailbox:
    """An address is whatever names the thing waited for: a live call's number, or a result's key."""

    def __init__(self) -> None:
        self.id = os.urandom(16).hex()
        self._waiters: dict[Hashable, tuple[Waiter, ...]] = {}
        self._lock = threading.RLock()  # A generator that is collected removes its waiter at any point.

    def __contains__(self, address: Hashable) -> bool:
        return address in self._waiters

    def add(self, waiter: Waiter, *addresses: Hashable) -> None:
        with self._lock:
            for address in addresses:
                self._waiters[address] = (*self._waiters.get(address, ()), waiter)

    def remove(self, waiter: Waiter, *addresses: Hashable) -> None:
        with self._lock:
            for address in addresses:
                waiters = self._waiters.get(address, ())
                if waiters == (waiter,):
                    del self._waiters[address]
                elif waiters:
                    self._waiters[address] = tuple(each for each in waiters if each is not waiter)

    def deliver(self, deliveries: Iterable[tuple[Hashable, Any]]) -> None:
        """What nobody waits for is dropped."""
        waiters = self._waiters.get
        hand_over([(waiter, what) for address, what in deliveries for waiter in waiters(address, ())])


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
