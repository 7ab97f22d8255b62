"""Calls the task's function, and narrows each failure down to the item that caused it."""

import gc
import logging
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate

from ..declarations import TaskSpec
from ..errors import OutOfMemoryError
from ..frameworks.base import is_out_of_memory
from ..settings.units import format_size
from ..slot import Slot
from .loading import adapter_for

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Item:
    row: tuple[Any, ...] = ()
    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class Call:
    spec: TaskSpec
    task: Any
    shared: Mapping[str, Any]
    soft_limit: float | None
    announce: Callable[[], None]
    """Told before each call of the function, since time limits are per call."""


class Caller:
    def __init__(self, model: object, slot: Slot) -> None:
        self.limits: dict[str, int] = {}
        """By task, the batch size that running out of memory has taught."""
        self.broken: str | None = None
        """Why the CUDA context no longer works. Nothing more is called after that."""
        self._model = model
        self._slot = slot
        self._adapter = adapter_for(slot)
        self._oversized = False

    def run(self, call: Call, items: Sequence[Item], batch: int) -> None:
        """Give each item a value or an error."""
        name = call.spec.name
        before, self._oversized = self.limits.get(name, batch), False
        self._in_parts(call, items, batch)
        if self.limits.get(name, batch) < before:
            if self._oversized:  # It was one item that did not fit, which says nothing about the rest.
                self.limits[name] = before
            else:
                logger.warning("%s ran out of memory. Its batches are now of %d.", name, self.limits[name])

    def _in_parts(self, call: Call, items: Sequence[Item], most: int) -> None:
        while items and not self.broken:
            size = min(most, self.limits.get(call.spec.name, most))
            self._attempt(call, items[:size])
            items = items[size:]

    def _attempt(self, call: Call, items: Sequence[Item]) -> None:
        error = self._call(call, items)
        if error is None:
            return
        half = (len(items) + 1) // 2
        # A task that answers running out of memory with `self.retry(exc=...)` has dealt with it.
        if is_out_of_memory(error) and not isinstance(error, TaskPredicate):
            text = f"{type(error).__name__}: {error}"
            del error  # Its traceback keeps the tensors alive.
            gc.collect()
            with suppress(Exception):
                self._adapter.trim()
            if len(items) > 1:
                self.limits[call.spec.name] = half
            else:
                self._oversized = True
                items[0].error = self.too_large(call.spec, text)
        else:
            self._probe(error)
            if len(items) == 1:
                items[0].error = error
            del error
        if len(items) > 1:
            self._in_parts(call, items, half)

    def _call(self, call: Call, items: Sequence[Item]) -> Exception | None:
        call.announce()
        try:
            with _soft_limit(call.soft_limit):
                values = call.spec.call(call.task, self._model, [item.row for item in items], call.shared)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            return error
        failed = None
        for item, value in zip(items, values, strict=True):
            if call.spec.batch is not None and isinstance(value, Exception):
                item.error = failed = (
                    self.too_large(call.spec, repr(value)) if is_out_of_memory(value) else value
                )
            else:
                item.value = value
        if failed is not None:
            self._probe(failed)
        return None

    def too_large(self, spec: TaskSpec, cause: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"One item of {spec.name} does not fit by itself in the {format_size(self._slot.memory_limit)} "
            f"of model {spec.model!r}. Raise its `memory`, or send a smaller input. {cause}"
        )

    def _probe(self, after: Exception) -> None:
        try:
            self._adapter.probe()
        except Exception:
            self.broken = f"{type(after).__name__}: {after}"


def raise_soft_limit(*_: object) -> NoReturn:
    raise SoftTimeLimitExceeded


@contextmanager
def _soft_limit(seconds: float | None) -> Iterator[None]:
    if not seconds:
        yield
        return
    signal.signal(signal.SIGALRM, raise_soft_limit)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
