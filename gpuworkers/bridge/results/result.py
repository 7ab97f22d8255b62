"""Results that can be awaited, and that keep to a deadline."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from celery import exceptions
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend
from celery.result import AsyncResult, EagerResult, assert_will_not_block

from ...broker.listener import FAILED
from ...broker.outage import OUTAGES
from ...calls.envelope import may_refer
from ...client.binding import too_late
from ...runtime import runtime_of
from ..upstream.backend import is_untracked, is_waiting, raise_parent_error
from ..upstream.sending import fulfil, tell_result
from . import parts
from .timings import Timings, timings_of
from .watching import Watch

R = TypeVar("R")

FIRST_POLL_SECONDS = 0.01
LONGEST_POLL_SECONDS = 1.0
LOOK_SECONDS = 1.0
"""How long the backend has to say whether a result is there already, however short the timeout."""
DEADLINE_LOOK_SECONDS = 0.1
"""The same, for a wait that began before the call's deadline."""

_PLAIN_OPTIONS = frozenset({"propagate", "disable_sync_subtasks", "interval"})


class Deadline(NamedTuple):
    """Of a task that this process sent."""

    task: str
    seconds: float
    at: float
    """By the monotonic clock."""


class _Limit:
    """How long one `get` may wait: for its timeout or until the call's deadline, whichever ends first."""

    __slots__ = ("_deadline", "end", "end_of_a_look")

    def __init__(self, timeout: float | None, deadline: Deadline | None) -> None:
        now = time.monotonic()
        self.end = math.inf if timeout is None else now + timeout
        self._deadline = deadline if deadline is not None and deadline.at <= self.end else None
        if self._deadline is not None:
            self.end = self._deadline.at
        is_racing = self._deadline is not None and self.end > now
        self.end_of_a_look = max(self.end, now + (DEADLINE_LOOK_SECONDS if is_racing else LOOK_SECONDS))

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.end

    def left(self, at_most: float = math.inf) -> float | None:
        return _seconds(min(at_most, self.end - time.monotonic()))

    def left_for_a_look(self) -> float | None:
        return _seconds(self.end_of_a_look - time.monotonic())

    def error(self) -> Exception:
        if self._deadline is not None:
            return too_late(self._deadline.task, self._deadline.seconds)
        timed_out: Exception = exceptions.TimeoutError("The operation timed out.")
        return timed_out


def _seconds(left: float) -> float | None:
    return None if left == math.inf else max(0.001, left)


class _Streaming:
    def stream(self, after: int = 0, timeout: float | None = None) -> Iterator[Any]:
        """A generator task's parts as they are made. `after` skips that many; `timeout` is for each part."""
        return parts.stream(self, after, timeout)

    def astream(self, after: int = 0, timeout: float | None = None) -> AsyncIterator[Any]:
        """`stream` for asyncio."""
        return parts.astream(self, after, timeout)


class GpuResult(_Streaming, AsyncResult, Generic[R]):
    """Celery's `AsyncResult`, with `aget`, `stream` and `timings`."""

    _deadline: Deadline | None = None
    """Known only to the object that sending returned."""
    _announced_since = -math.inf
    """When it was sent, if its ending is to be announced to this process's mailbox."""

    def get(self, timeout: float | None = None, *more: Any, **options: Any) -> R:
        """Celery's, but at the call's deadline it raises `DeadlineError`, even if no worker lives."""
        limit = _Limit(timeout, self._deadline)
        is_plain = not more and _PLAIN_OPTIONS.issuperset(options) and self.parent is None
        if is_plain and timeout != 0 and not self.ignored and self._may_listen():
            if options.get("disable_sync_subtasks", True):
                assert_will_not_block()
            self._listen(limit)
            if not is_waiting(self):
                heard: R = self.maybe_throw(propagate=options.get("propagate", True))
                return heard
        try:
            left = timeout if self._deadline is None and timeout == 0 else limit.left()
            if self._deadline is not None and limit.is_over and isinstance(self.backend, RPCBackend):
                left = limit.left_for_a_look()  # It finds a result only by waiting for it.
            value: R = super().get(left, *more, **options)
        except exceptions.TimeoutError:
            if is_waiting(self) and limit.is_over:
                raise limit.error() from None
            raise
        return value

    wait = get

    async def aget(self, timeout: float | None = None, *, propagate: bool = True) -> R:
        """`get` for asyncio. It holds no thread while it waits, and raises Celery's `TimeoutError`."""
        if self.ignored:
            return self.get()
        limit, pause = _Limit(timeout, self._deadline), FIRST_POLL_SECONDS
        # The failure of an earlier step is not always announced as this one's.
        watches_parents = propagate and self.parent is not None
        while is_waiting(self):
            if watches_parents:
                await _on_a_thread(limit, lambda: raise_parent_error(self))
            if isinstance(self.backend, RedisBackend):
                await self._alisten(limit, LONGEST_POLL_SECONDS if watches_parents else math.inf)
            if is_waiting(self) and not await _on_a_thread(limit, self.ready):
                if limit.is_over:
                    raise limit.error()
                await asyncio.sleep(limit.left(at_most=pause) or 0)
                pause = min(LONGEST_POLL_SECONDS, 1.5 * pause)
        value: R = self.maybe_throw(propagate=propagate)
        return value

    def then(self, callback: Any, on_error: Any = None, weak: bool = False) -> Any:
        if not is_waiting(self):
            fulfil(self)
        return super().then(callback, on_error, weak)

    def forget(self) -> None:
        super().forget()
        if any(spec.streams for spec in runtime_of(self.app).tasks.values()):
            parts.forget(self)

    @property
    def timings(self) -> Timings | None:
        """Where the call's time went. None while it is unfinished, or if none were stored."""
        return timings_of(self)

    def _may_listen(self) -> bool:
        """Celery has subscribed to an ordinary task's result already, and its messages must be read."""
        if not isinstance(backend := self.backend, RedisBackend):
            return False
        subscribed = backend.result_consumer.subscribed_to
        return not subscribed or backend.get_key_for_task(self.id) not in subscribed

    def _watch(self) -> Watch:
        watcher, key = runtime_of(self.app).sender.results(), self.backend.get_key_for_task(self.id)
        since, self._announced_since = self._announced_since, -math.inf
        return Watch(watcher, self.backend, key, since)

    def _listen(self, limit: _Limit) -> None:
        """Wait until it has ended. If Redis fails, and there is no deadline to keep, Celery takes over."""
        with self._watch() as watch:
            while is_waiting(self):
                if (until := watch.next_wake(limit.end, limit.end_of_a_look)) is None:
                    raise limit.error()
                arrival = watch.waiter.take(until)
                if arrival is FAILED and self._deadline is None:
                    return
                if stored := watch.hear(arrival):
                    self._learn(stored)

    async def _alisten(self, limit: _Limit, at_most: float) -> None:
        """Wait until it has ended, Redis has failed, or the time is up."""
        end = min(limit.end, time.monotonic() + at_most)
        with self._watch() as watch:
            while is_waiting(self) and (until := watch.next_wake(end, end)) is not None:
                if (arrival := await watch.waiter.atake(until)) is FAILED:
                    return
                if (stored := watch.hear(arrival)) and may_refer(stored):
                    await _on_a_thread(limit, partial(self._learn, stored))
                elif stored:
                    self._learn(stored)

    def _learn(self, stored: bytes) -> None:
        tell_result(self, self.backend.decode_result(stored), quietly=is_untracked(self.backend, self))


async def _on_a_thread(limit: _Limit, look: Callable[[], Any]) -> Any:
    """Ask the backend something. The answer is None if it is away."""

    def unless_away() -> Any:
        with contextlib.suppress(*OUTAGES):
            return look()

    timeout = asyncio.timeout(limit.left_for_a_look())
    try:
        async with timeout:
            return await asyncio.to_thread(unless_away)
    except TimeoutError:
        if timeout.expired():
            raise limit.error() from None
        raise


class EagerGpuResult(_Streaming, EagerResult):
    timings = None
    _parts: list[Any] | None = None
    """Of a generator, even one that then failed."""

    async def aget(self, timeout: float | None = None, *, propagate: bool = True) -> Any:
        return self.get(propagate=propagate, disable_sync_subtasks=False)
