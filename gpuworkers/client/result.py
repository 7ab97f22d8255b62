"""Results that can be awaited."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from celery import exceptions
from celery.backends.redis import RedisBackend
from celery.result import AsyncResult, EagerResult

from ..broker.listener import Listener
from ..broker.outage import OUTAGES

R = TypeVar("R")

FIRST_POLL_SECONDS = 0.01
LONGEST_POLL_SECONDS = 1.0

_listeners: dict[str, Listener] = {}
os.register_at_fork(after_in_child=_listeners.clear)


class GpuResult(AsyncResult, Generic[R]):
    """Celery's `AsyncResult`, with `aget`."""

    if TYPE_CHECKING:

        def get(self, timeout: float | None = None, **options: Any) -> R: ...

    async def aget(self, timeout: float | None = None, *, propagate: bool = True) -> R:
        """`get` for asyncio. It holds no thread while it waits, and raises Celery's `TimeoutError`."""
        if self.ignored:
            return self.get()
        limit = asyncio.timeout(timeout)
        try:
            async with limit:
                await self._until_ready(propagate)
        except TimeoutError:
            if limit.expired():
                raise exceptions.TimeoutError("The operation timed out.") from None
            raise
        value: R = self.maybe_throw(propagate=propagate)
        return value

    async def _until_ready(self, propagate: bool) -> None:
        def is_ready() -> bool:
            with contextlib.suppress(*OUTAGES):
                if propagate:
                    self._maybe_reraise_parent_error()
                return bool(self.ready())
            return False

        news = asyncio.Event()
        with self._announcing(news) as announced:
            pause = LONGEST_POLL_SECONDS if announced else FIRST_POLL_SECONDS
            while not await asyncio.to_thread(is_ready):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await news.wait()
                news.clear()
                pause = min(LONGEST_POLL_SECONDS, 1.5 * pause)

    @contextlib.contextmanager
    def _announcing(self, news: asyncio.Event) -> Iterator[bool]:
        backend = self.backend
        if not isinstance(backend, RedisBackend):
            yield False
            return
        loop = asyncio.get_running_loop()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(news.set)

        listener = _listeners.setdefault(backend.url, Listener(backend.client))
        with listener.listening(backend.get_key_for_task(self.id), notify):
            yield True


class EagerGpuResult(EagerResult):
    async def aget(self, timeout: float | None = None, *, propagate: bool = True) -> Any:
        return self.get(propagate=propagate, disable_sync_subtasks=False)
