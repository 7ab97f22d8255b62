"""Reads a generator task's parts as they are made, and never joins parts of two runs."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from celery import exceptions, states
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.result import EagerResult

from ...broker.connection import REDIS_ERRORS
from ...broker.listener import FAILED
from ...broker.parts import MARK, START, Address, StoredPart, forget_parts, read_parts
from ...calls.envelope import from_json
from ...client.binding import too_late
from ...client.waiter import Waiter
from ...errors import ConfigError, StreamRestartedError
from ...runtime import runtime_of
from ..serializers import require_unsigned
from ..upstream.backend import is_waiting
from .backend import unopened_meta
from .watching import Watch

QUIET_SECONDS = 0.25
"""After this long with no part, a reader looks whether the task has ended some other way."""
LONGEST_POLL_SECONDS = 5.0
"""Of a backend that announces nothing. The looks grow rarer as a stream stays quiet."""
STORED_RUN = "result"
"""Stands for a run whose parts are read from the stored result."""


@dataclass(frozen=True, slots=True)
class Part:
    run: str
    index: int
    """From 1."""
    value: Any


def stream(result: Any, after: int, timeout: float | None) -> Iterator[Any]:
    reader = _Reader(result, after, _run_read(result, after), timeout)

    def values() -> Iterator[Any]:
        while not reader.has_ended:
            with reader.wait() as wait:
                while (until := wait.next_wake()) is not None:
                    wait.hear(wait.waiter.take(until))
            for part in reader.take(wait.entries) if wait.entries and not reader.is_late else reader.look():
                result._run_read = part.run
                yield part.value

    return _from_eager(result, after) if isinstance(result, EagerResult) else values()


async def astream(result: Any, after: int, timeout: float | None) -> AsyncIterator[Any]:
    async for part in aread(result, after, _run_read(result, after), timeout):
        result._run_read = part.run
        yield part.value


async def aread(
    result: Any, after: int = 0, run: str | None = None, timeout: float | None = None
) -> AsyncGenerator[Part, None]:
    """`run` is the one that the first `after` parts were of, if that is known."""
    if isinstance(result, EagerResult):
        for place, value in enumerate(_from_eager(result, after), after + 1):
            yield Part(STORED_RUN, place, value)
        return
    reader = await asyncio.to_thread(_Reader, result, after, run, timeout)
    while not reader.has_ended:
        with reader.wait() as wait:
            while (until := wait.next_wake()) is not None:
                wait.hear(await wait.waiter.atake(until))
        is_brisk = wait.entries and not reader.is_late
        for part in reader.take(wait.entries) if is_brisk else await asyncio.to_thread(reader.look):
            yield part


def forget(result: Any) -> None:
    forget_parts(runtime_of(result.app).connect(), str(result.id))


class _Wait:
    """One wait for the entries after an address, for the task's ending, or for `end`. It does no I/O.

    Outside it nothing is read for the reader, so one that stalls holds only what it was last given.
    """

    def __init__(self, result: Any, address: Address, end: float) -> None:
        self.entries: Sequence[StoredPart] = ()
        self._backend, self._address, self._end = result.backend, address, end
        sender = runtime_of(result.app).sender
        self._mailbox, self._ending = sender.mailbox(), None
        if isinstance(self._backend, RedisBackend):  # It subscribes only once the stream has gone quiet.
            key = self._backend.get_key_for_task(result.id)
            self._ending = Watch(sender.results(), self._backend, key, time.monotonic(), is_one_of_many=True)
        self.waiter = self._ending.waiter if self._ending else Waiter()
        self._mailbox.add(self.waiter, address)
        sender.parts().watch(address)

    def __enter__(self) -> "_Wait":
        return self

    def __exit__(self, *_: object) -> None:
        self._mailbox.remove(self.waiter, self._address)
        if self._ending:
            self._ending.__exit__()

    def next_wake(self) -> float | None:
        """None once it is over."""
        if time.monotonic() >= self._end:
            return None
        return self._ending.next_wake(self._end, self._end) if self._ending else self._end

    def hear(self, arrival: Any) -> None:
        if type(arrival) is list:
            self.entries, self._end = arrival, -math.inf
        elif arrival is FAILED or (
            arrival and self._backend.decode(arrival)["status"] in states.READY_STATES
        ):
            self._end = -math.inf


class _Reader:
    """One reader's place in one stream. Making one, and `look`, may wait on Redis."""

    def __init__(self, result: Any, after: int, run: str | None, timeout: float | None) -> None:
        if type(after) is not int or after < 0:
            raise ValueError(f"after= is the number of parts that have been read, not {after!r}.")
        self.has_ended = False
        self._result, self._read, self._run, self._timeout = result, after, run, timeout
        self._position = START
        self._deadline = getattr(result, "_deadline", None)
        self._asked = time.monotonic()
        if isinstance(result, EagerResult):
            return
        if isinstance(result.backend, DisabledBackend):
            raise ConfigError("stream() learns of failures from a result backend. Set `result_backend`.")
        require_unsigned(result.backend.serializer, "the parts of a stream")
        self._broker = runtime_of(result.app).connect()

    @property
    def is_late(self) -> bool:
        """Past its deadline, only a task that has ended is read on."""
        return self._deadline is not None and time.monotonic() >= self._deadline.at

    def wait(self) -> _Wait:
        now, end = time.monotonic(), math.inf
        if not isinstance(self._result.backend, RedisBackend):
            end = now + min((now - self._asked) / 10, LONGEST_POLL_SECONDS)
        if not is_waiting(self._result):  # Its stored result may have expired since.
            end = now
        if self._timeout is not None:
            end = min(end, self._asked + self._timeout)
        end = min(max(end, now + QUIET_SECONDS), self._deadline.at if self._deadline else math.inf)
        return _Wait(self._result, (str(self._result.id), self._position), end)

    def take(self, entries: Sequence[StoredPart], *, has_ended: bool = False) -> Iterator[Part]:
        for entry in entries:
            if self.is_late and not has_ended:
                return
            if entry.run != self._run:
                # With no run to go by, parts that an earlier run had reached may have been that run's.
                if self._read and (self._run is not None or entry.replaced >= self._read):
                    raise self._restarted("has started again")
                self._run = entry.run
            self._position = entry.position
            if entry.text == MARK:
                self.has_ended = entry.place > 0
            elif entry.place > self._read:
                self._read = entry.place
                yield Part(entry.run, entry.place, from_json(entry.text))
                self._asked = time.monotonic()

    def look(self) -> Iterator[Part]:
        """Nothing has come for a while. A worker writes all of a run's parts before it stores its ending."""
        result, task_id = self._result, str(self._result.id)
        with contextlib.suppress(*REDIS_ERRORS):
            # The result holds all the parts again, so it is opened only if there is nothing else to read.
            if (
                not is_waiting(result)
                or unopened_meta(result.backend, task_id)["status"] in states.READY_STATES
            ):
                for entries in read_parts(self._broker, [(task_id, self._position)]).values():
                    return self.take(entries, has_ended=True)
                self.has_ended = result.ready()
        if self.has_ended:
            return self._from_result(result.maybe_throw())
        if self._deadline is not None and self.is_late:
            raise too_late(self._deadline.task, self._deadline.seconds)
        if self._timeout is not None and time.monotonic() - self._asked >= self._timeout:
            raise exceptions.TimeoutError(f"No part came within {self._timeout:g} s.")
        return iter(())

    def _from_result(self, value: Any) -> Iterator[Part]:
        """The task has succeeded, and Redis has no whole run of it."""
        if self._read and self._run not in (None, STORED_RUN):
            forget(self._result)  # So that the next reader goes straight to the result.
            raise self._restarted("has ended, but the rest of the run that was being read is gone")
        parts = _as_parts(self._result, value)
        return (
            Part(STORED_RUN, place, part) for place, part in enumerate(parts[self._read :], self._read + 1)
        )

    def _restarted(self, how: str) -> StreamRestartedError:
        return StreamRestartedError(
            f"Task {self._result.id} {how}, so the {self._read} parts that were read may not match the rest. "
            "Discard them, and read the stream from its start."
        )


def _run_read(result: Any, after: int) -> str | None:
    """A result remembers whose parts it gave last, which tells a resumed reader its run."""
    return getattr(result, "_run_read", None) if after else None


def _from_eager(result: Any, after: int) -> Iterator[Any]:
    parts = getattr(result, "_parts", None)
    yield from (parts or ())[after:]
    value = result.get(disable_sync_subtasks=False)
    if parts is None:
        yield from _as_parts(result, value)[after:]


def _as_parts(result: Any, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError(f"Task {result.id} is not a generator, so it has no parts. Use get().")
    return value
