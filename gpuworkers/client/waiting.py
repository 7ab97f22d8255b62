"""How callers, on threads or on event loops, hand work to a background thread and hear back from it."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Waiter:
    """What a thread waits on, where a coroutine has a future."""

    __slots__ = ("_unanswered", "answer")

    def __init__(self) -> None:
        self.answer: Any = None
        self._unanswered = threading.Lock()
        self._unanswered.acquire()

    def wait(self, seconds: float | None) -> bool:
        """False if no answer came in time."""
        limit = -1 if seconds is None else min(max(0, seconds), threading.TIMEOUT_MAX)
        return self._unanswered.acquire(timeout=limit)

    def set_result(self, answer: Any) -> None:
        self.answer = answer
        self._unanswered.release()


Ticket = Waiter | asyncio.Future[Any]


def deliver(answers: Iterable[tuple[Ticket, Any]]) -> None:
    """Give each ticket its one answer, from any thread. A loop is woken once for all of its own."""
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Any]]] = {}
    for ticket, answer in answers:
        if isinstance(ticket, Waiter):
            ticket.set_result(answer)
        else:
            by_loop.setdefault(ticket.get_loop(), []).append((ticket, answer))
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(answers: Iterable[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, answer in answers:
        if not future.done():
            future.set_result(answer)


async def answer_of(future: asyncio.Future[Any], seconds: float | None, otherwise: Any) -> Any:
    """The future's answer, or `otherwise` once `seconds` have passed."""
    if seconds is None:
        return await future
    timer = future.get_loop().call_later(seconds, _resolve, [(future, otherwise)])
    try:
        return await future
    finally:
        timer.cancel()


class Bell:
    """Wakes a background thread for a ticket: at once for a thread's, and for a future's as its turn ends.

    So all that one turn of a loop has asked for is done together, and none of it waits for company.
    """

    def __init__(self, wake: Callable[[], object]) -> None:
        self.ring_now = wake
        self._scheduled_on: asyncio.AbstractEventLoop | None = None

    def ring(self, ticket: Ticket) -> None:
        if isinstance(ticket, Waiter):
            self.ring_now()
        elif (loop := ticket.get_loop()) is not self._scheduled_on:
            self._scheduled_on = loop
            loop.call_soon(self._turn_ended)

    def _turn_ended(self) -> None:
        self._scheduled_on = None
        self.ring_now()


def start_courier(name: str, work: Callable[[], None]) -> Bell:
    """Start a thread that calls `work` after the bell has rung, once for any number of rings."""
    rings: SimpleQueue[None] = SimpleQueue()

    def run() -> None:
        while True:
            rings.get()
            with suppress(Empty):
                while True:
                    rings.get_nowait()
            work()

    threading.Thread(target=run, name=name, daemon=True).start()
    return Bell(lambda: rings.put(None))


class PerProcess(Generic[T]):
    """Makes an object when a process first asks for it, since the threads that it owns do not survive a fork.

    It goes by the process id, because uWSGI forks without running Python's hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> T:
        pid = os.getpid()
        if pid not in self._made:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._made:
                    self._made = {pid: self._make()}
        return self._made[pid]
