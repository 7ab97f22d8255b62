"""The variants that one process holds, evicted by bytes and least recently used first."""

import asyncio
import gc
import inspect
import logging
import math
import threading
import time
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ..calls.event_loop import model_loop
from ..errors import ConfigError, LoadError, NoRoomError
from ..scheduling.affinity import MOST_PUBLISHED
from ..scheduling.figures import blend
from ..settings.units import format_size
from .contents import Contents
from .declaration import Variants

logger = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 5.0, 300.0
ROOM_POLL_SECONDS = 0.005
MOST_FAILURES = 1024
"""How many names' failed loads are remembered."""


class Surroundings(NamedTuple):
    """What a cache needs of the process that it is in."""

    is_out_of_memory: Callable[[Exception], bool] = lambda error: isinstance(error, MemoryError)
    trim: Callable[[], None] = lambda: None
    """Gives the framework's cached blocks back."""
    loading: Callable[[], AbstractContextManager[None]] = nullcontext
    """Entered for each load."""
    verify: Callable[[object], None] = lambda variant: None
    """Raises if a variant is off the card, or past its cap."""
    interruptions: tuple[type[Exception], ...] = ()
    """Errors that are the call's, and say nothing of the variant that it was loading."""
    on_change: Callable[[Contents], None] = lambda contents: None
    is_outside_tasks: Callable[[], bool] = lambda: False
    """Whether the code that asks is the model's caller, as a test's is under `inline()`."""


@dataclass(slots=True, eq=False)
class _Entry:
    value: Any
    size: int
    cleanup: Generator[Any, Any, Any] | None
    users: int = 0
    outsiders: int = 0
    """Its users outside any task. They may be waiting for a call, so no call waits for them."""
    used: float = 0.0


class _Failure(NamedTuple):
    cause: str
    pause: float
    retry_at: float


class VariantCache:
    """Any thread may use it. `contents` can be read while another is loading."""

    def __init__(self, variants: Variants, shared: object, around: Surroundings) -> None:
        self.variants, self.shared, self.around = variants, shared, around
        self.contents = Contents()
        self.limit = variants.memory
        """How much it keeps. Running out of memory lowers that, but refuses nothing."""
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._failures: OrderedDict[str, _Failure] = OrderedDict()
        self._has_warned = self._is_loading = False
        self._lock = threading.RLock()

    @contextmanager
    def holding(self, name: str, *, waits: bool = False) -> Iterator[Any]:
        """The variant, which is not evicted meanwhile. Raises LoadError or NoRoomError.

        With `waits`, the model's loop runs until other calls leave room. That is not for within a call.
        """
        is_outsider = not waits and self.around.is_outside_tasks()
        while (entry := self._take(name, waits=waits, is_outsider=is_outsider)) is None:
            model_loop.run_to_end(self.room_for(name))  # Another may take the room before the loop stops.
        try:
            yield entry.value
        finally:
            with self._lock:
                entry.users, entry.used = entry.users - 1, time.monotonic()
                entry.outsiders -= is_outsider
                if name in self._entries:
                    self._entries.move_to_end(name)

    async def room_for(self, name: str) -> None:
        """Returns once other async calls have let go of enough."""
        while self._must_wait(name):
            await asyncio.sleep(ROOM_POLL_SECONDS)

    def shrink(self, unused_since: float = math.inf) -> bool:
        """After running out of memory, evict an idle variant and keep one fewer. False if there is none."""
        with self._lock:
            if not self._evict_one(unused_since):
                return False
            self.limit = min(self.limit, self._filled)
            self._note()
            return True

    def regrow(self, limit: int) -> None:
        """Take back `shrink` for a call that fitted nowhere, since fewer variants did not help it."""
        with self._lock:
            if limit > self.limit:
                self.limit = limit
                self._note()

    def close(self) -> None:
        with self._lock:
            while self._evict_one():
                pass

    @property
    def _filled(self) -> int:
        return sum(entry.size for entry in self._entries.values())

    def _take(self, name: str, *, waits: bool, is_outsider: bool) -> _Entry | None:
        with self._lock:
            if self._is_loading:  # The one in use could never be evicted, and calls would wait for its room.
                raise ConfigError(
                    f"The function that loads a variant cannot use {name!r}, which is another. "
                    "Load what they share in the model's hook."
                )
            if waits and self._must_wait(name):
                return None
            entry = self._entries.get(name) or self._load(name)
            entry.users += 1
            entry.outsiders += is_outsider
            return entry

    def _must_wait(self, name: str) -> bool:
        """Whether it would fit, but for the variants that calls are using."""
        with self._lock:
            if name in self._entries:
                return False
            size, memory = self.variants.size_of(name), self.variants.memory
            in_use = [entry for entry in self._entries.values() if entry.users]
            kept = sum(entry.size for entry in in_use if entry.outsiders)
            return size + kept <= memory < size + sum(entry.size for entry in in_use)

    def _load(self, name: str) -> _Entry:
        if (failure := self._failures.get(name)) and time.monotonic() < failure.retry_at:
            raise self._failed(name, failure)
        size, started = self.variants.size_of(name), time.monotonic()
        self._require_room(name, size)
        try:
            self._is_loading = True
            with self.around.loading():
                while self._filled + size > self.limit and self._evict_one():
                    pass
                entry = self._entries[name] = self._run_loader(name, size)
        finally:
            self._is_loading, seconds = False, time.monotonic() - started
            self.contents = self.contents._replace(loading=self.contents.loading + seconds)
        self._failures.pop(name, None)
        self._note(loads=self.contents.loads + 1, load_seconds=blend(self.contents.load_seconds, seconds))
        return entry

    def _require_room(self, name: str, size: int) -> None:
        in_use = {other: entry.size for other, entry in self._entries.items() if entry.users}
        if size + sum(in_use.values()) > (memory := self.variants.memory):
            beside = "".join(
                f", {other!r} is in use with {format_size(n)}" for other, n in islice(in_use.items(), 8)
            )
            raise NoRoomError(
                f"Variant {name!r} of model {self.variants.model!r} needs {format_size(size)}{beside}, and "
                f"its variants may fill {format_size(memory)}. {self._remedy(size)}"
            )

    def _remedy(self, size: int) -> str:
        if size > self.variants.memory:
            return "Raise their memory=."
        remedy = "Use them one after the other, or raise their memory=."
        if any(entry.outsiders for entry in self._entries.values()):
            return f"No call waits for a `use` block that is outside any task. {remedy}"
        if model_loop.exists:
            return f"{remedy} If async calls hold them, pick this one with variant_by=, which waits for room."
        return remedy

    def _run_loader(self, name: str, size: int) -> _Entry:
        limit = self.limit
        while True:
            try:
                return self._verified(self.variants.load(self.shared, name), size)
            except self.around.interruptions:
                raise
            except Exception as error:
                ran_out, cause = self.around.is_out_of_memory(error), f"{type(error).__name__}: {error}"
                stack = "".join(traceback.format_exception(error))
            self._release_memory()
            if not (ran_out and self.shrink()):
                break
            self.limit = min(limit, self._filled + size)
        self.limit = limit
        logger.error("Variant %r of %s failed to load.\n%s", name, self.variants.model, stack.rstrip())
        last = self._failures.pop(name, None)
        pause = min(2 * last.pause, LONGEST_RETRY_SECONDS) if last else FIRST_RETRY_SECONDS
        failure = self._failures[name] = _Failure(cause[:1000], pause, time.monotonic() + pause)
        if len(self._failures) > MOST_FAILURES:
            self._failures.popitem(last=False)
        raise self._failed(name, failure)

    def _verified(self, loaded: Any, size: int) -> _Entry:
        is_generator = inspect.isgenerator(loaded)
        entry = _Entry(_first(loaded), size, loaded) if is_generator else _Entry(loaded, size, None)
        try:
            self.around.verify(entry.value)
        except Exception:
            if is_generator:
                next(loaded, None)
            raise
        return entry

    def _failed(self, name: str, failure: _Failure) -> LoadError:
        return LoadError(
            f"Variant {name!r} of model {self.variants.model!r} failed to load: {failure.cause.rstrip('.')}. "
            f"A call tries it again {failure.pause:g} s after that, or after `gpuworkers reload`."
        )

    def _evict_one(self, unused_since: float = math.inf) -> bool:
        idle = (
            name for name, entry in self._entries.items() if not entry.users and entry.used < unused_since
        )
        if (name := next(idle, None)) is None:
            return False
        entry = self._entries.pop(name)
        if entry.cleanup is not None:
            try:
                next(entry.cleanup, None)
                entry.cleanup.close()
            except Exception:
                logger.exception("The clean-up of variant %r of %s failed.", name, self.variants.model)
        survivor = None
        with suppress(TypeError):  # A tuple or a dict takes no weak reference.
            survivor = weakref.ref(entry.value) if entry.value is not self.shared else None
        entry.value = entry.cleanup = None
        self._release_memory()
        if survivor and survivor() is not None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Variant %r of %s was evicted, but something still refers to it, so its memory is not free. "
                "Look for a global or a cache, and clear that after the function's `yield`.",
                *(name, self.variants.model),
            )
        self._note(evictions=self.contents.evictions + 1)
        return True

    def _release_memory(self) -> None:
        gc.collect()  # A framework's model is full of cycles.
        with suppress(Exception):
            self.around.trim()

    def _note(self, **fields: Any) -> None:
        names = tuple(islice(reversed(self._entries), MOST_PUBLISHED))
        filled = self._filled
        has_room = not names or filled + filled // len(self._entries) <= self.limit
        self.contents = self.contents._replace(names=names, has_room=has_room, **fields)
        self.around.on_change(self.contents)


def _first(generator: Generator[Any, Any, Any]) -> Any:
    for value in generator:
        return value
    raise TypeError("the function ended before it yielded the variant")
