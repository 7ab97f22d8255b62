"""The ways to wait for one live call: for its value or for its parts, on a thread or in a coroutine."""

import copy
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import Any, TypeVar

from ..calls.call import Call
from ..calls.envelope import brief, from_json
from ..calls.event import Event, Kind
from ..calls.exceptions import rebuild_exception
from ..calls.values import decode
from ..errors import PayloadError, StreamRestartedError
from .binding import Target, too_late
from .live_sender import LiveSender
from .waiter import Waiter

E = TypeVar("E", bound=BaseException)

WORKERS_NOTE = "In the worker:"
"""Starts the note that an exception has if it comes from a worker. The traceback there follows."""


class _Waiting:
    """One caller's wait for one call. Leaving the block gives the call up, unless it has been answered."""

    __slots__ = ("_call", "_is_late", "_number", "_read", "_run", "_sender", "_target", "until", "waiter")

    def __init__(self, sender: LiveSender, target: Target, call: Call, *, on_loop: bool) -> None:
        self.waiter, self.until = Waiter(), time.monotonic() + call.timeout
        self._sender, self._target, self._call = sender, target, call
        self._is_late, self._read, self._run = False, 0, ""
        self._number = sender.add(target, call, self.waiter, on_loop=on_loop)

    def __enter__(self) -> "_Waiting":
        return self

    def __exit__(self, *_: object) -> None:
        self._sender.leave(self._number, self.waiter, is_late=self._is_late)

    def value(self, event: Event | None) -> Any:
        if event is None:
            self._is_late = True
            raise too_late(self._call.task, self._call.timeout)
        return value_of(self._target, event)

    def is_repeat(self, event: Event | None) -> bool:
        """A worker sends parts again if Redis's reply to them was lost."""
        if event is None or event.kind is not Kind.PART:
            return False
        return event.run == self._run and event.index <= self._read

    def is_part(self, event: Event | None) -> bool:
        """False at the end of a stream. It raises the stream's error, and never joins parts of two runs."""
        arrived = self.waiter.arrived
        if event is not None and event.kind is Kind.PART and time.monotonic() >= self.until:
            event = event if arrived and arrived[-1].kind is not Kind.PART else None  # Unless it has ended.
        if event is None or event.kind in (Kind.ERROR, Kind.LOST):
            self.value(event)
        assert event is not None
        is_part = event.kind is Kind.PART
        if event.index != self._read + is_part or (self._read and event.run != self._run):
            raise StreamRestartedError(
                f"{self._call.task} has started again, so the {self._read} parts that were read may not "
                "match the rest. Discard them, and call it again."
            )
        self._read, self._run = event.index, event.run
        return is_part


def infer(sender: LiveSender, target: Target, call: Call) -> Any:
    with _Waiting(sender, target, call, on_loop=False) as waiting:
        return waiting.value(waiting.waiter.take(waiting.until))


async def ainfer(sender: LiveSender, target: Target, call: Call) -> Any:
    with _Waiting(sender, target, call, on_loop=True) as waiting:
        return waiting.value(await waiting.waiter.atake(waiting.until))


def stream(sender: LiveSender, target: Target, call: Call) -> Generator[Any, None, None]:
    with _Waiting(sender, target, call, on_loop=False) as waiting:
        while True:
            if waiting.is_repeat(event := waiting.waiter.take(waiting.until)):
                continue
            if not waiting.is_part(event):
                return
            yield from_json(event.value)


async def astream(sender: LiveSender, target: Target, call: Call) -> AsyncGenerator[Any, None]:
    with _Waiting(sender, target, call, on_loop=True) as waiting:
        while True:
            if waiting.is_repeat(event := await waiting.waiter.atake(waiting.until)):
                continue
            if not waiting.is_part(event):
                return
            yield from_json(event.value)


def value_of(target: Target, event: Event) -> Any:
    """The value that an event carries. It raises the error that one carries."""
    if isinstance(event.value, BaseException):
        raise own_copy(event.value)
    try:
        if event.kind is Kind.VALUE:
            return decode(event.value, target.results)
        content_type, text, traceback = event.value
        raised = rebuild_exception(target.results.loads(content_type, text))
    except PayloadError:
        raise
    except Exception as error:
        raise PayloadError(
            f"A worker's reply cannot be decoded here: {brief(error)}. Give senders and workers the same "
            "version of gpuworkers and of your app."
        ) from None
    vars(raised).setdefault("__notes__", []).append(f"{WORKERS_NOTE}\n{traceback}")
    raise raised


def own_copy(shared: E) -> E:
    """Of an error that many callers have. One object would gather all their tracebacks."""
    with suppress(Exception):
        error = copy.copy(shared).with_traceback(shared.__traceback__)
        error.__cause__ = shared.__cause__
        if str(error) == str(shared):  # A constructor that builds its own text would have done so twice.
            return error
    return shared
