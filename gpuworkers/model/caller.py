"""Calls the task's function, and narrows each failure down to the item that caused it."""

import gc
import logging
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from ..calls.capture import capture, to_host
from ..declarations import Steps, TaskSpec, WholeBatchError, is_batch_of
from ..errors import DeviceError, OutOfMemoryError
from ..scheduling.batching import next_batch
from ..settings.units import format_size
from ..slot import Slot
from ..variants.cache import VariantCache
from .cancelling import Cancellations, Cancelled
from .loading import adapter_for
from .out_of_memory import ran_out_of_memory
from .parts import PartWriter, Run
from .work import Item

logger = logging.getLogger(__name__)

_NO_LIMIT = nullcontext()


class Step(Struct, frozen=True):
    """What the items of one batch have in common."""

    spec: TaskSpec
    task: Any
    soft_limit: float | None
    restart_clock: Callable[[], None]
    """Told before each call of the function, since time limits are per call."""
    renew: Callable[[Sequence[Item]], None]
    """Makes the items' rows afresh, since a failed attempt may have changed them in place."""
    stored_at_once: bool = False
    """The value is stored before the function is called again, so only tensors need a copy."""
    reclaim: Callable[[], bool] = lambda: False
    """After running out of memory: whether a neighbour had taken it, and has now given it back."""


class _AmbiguousShapeError(Exception):
    """A result that fits the batch as one entry an item, and also as one entry an output."""


class _PartlyOutOfMemory(NamedTuple):
    items: Sequence[Item]
    """Those in whose place the function returned that error."""


class Caller:
    """Owns the model, and what calling it has taught about each task. Only the main thread uses it."""

    def __init__(
        self,
        model: object,
        slot: Slot,
        cancellations: Cancellations,
        parts: PartWriter,
        instructions: tuple[type[Exception], ...] = (),
        variants: VariantCache | None = None,
    ) -> None:
        self.limits: dict[str, int] = {}
        """By task, the batch size that running out of memory has taught."""
        self.broken: str | None = None
        """Why the CUDA context no longer works. Nothing more is called after that."""
        self._model, self._variants = model, variants
        self._slot = slot
        self._cancellations = cancellations
        self._parts, self._instructions = parts, instructions
        self._adapter = adapter_for(slot)
        self._oversized = False
        self._itemwise: set[str] = set()
        """The tasks that are known to return one entry an item."""
        self._returns_whole_batch: dict[str, str] = {}
        """By task, the error of one that is known to return its batch as one entry. A lone call hides it."""
        self._faults: set[tuple[str, type]] = set()
        """The errors of whole batches that have been logged."""

    def run(self, step: Step, items: Sequence[Item], batch: int) -> None:
        """Give each item a value or an error."""
        name = step.spec.name
        for item in items if self.broken else ():
            item.error = DeviceError(f"The CUDA context is broken, after {self.broken}")
        before, self._oversized = self.limits.get(name, batch), False
        if self._variants is None:
            self._in_parts(step, items, batch)
        else:
            self._by_variant(step, items, batch, self._variants)
        if self.limits.get(name, batch) < before:
            if self._oversized:  # It was one item that did not fit, which says nothing about the rest.
                self.limits[name] = before
            else:
                logger.warning("%s ran out of memory. Its batches are now of %d.", name, self.limits[name])

    def _by_variant(self, step: Step, items: Sequence[Item], most: int, variants: VariantCache) -> None:
        shared, limit = self._model, variants.limit
        for name in dict.fromkeys(item.variant for item in items):
            its = self._still_wanted(step.spec, [item for item in items if item.variant == name])
            with ExitStack() as stack:
                stack.callback(setattr, self, "_model", shared)
                try:
                    if name and its:
                        self._model = stack.enter_context(variants.holding(name, waits=True))
                except Exception as error:
                    self.probe(error)
                    for item in its:
                        item.error = error
                self._in_parts(step, its, most)
        if self._oversized:
            variants.regrow(limit)

    def _in_parts(self, step: Step, items: Sequence[Item], most: int) -> None:
        spec = step.spec
        while (items := self._still_wanted(spec, items)) and not self.broken:
            size = min(most, self.limits.get(spec.name, most))
            batch = next_batch(items, size, spec.cost and spec.within_budget)
            self._attempt(step, batch)
            if len(batch) == len(items):
                return
            taken = set(batch)
            items = [item for item in items if item not in taken]

    def _still_wanted(self, spec: TaskSpec, items: Sequence[Item]) -> list[Item]:
        now, dropped = time.monotonic(), self._cancellations.dropped
        wanted = []
        for item in items:
            if item.error is not None or item.tag in dropped:
                continue
            if item.deadline > now:
                wanted.append(item)
            else:
                item.miss_deadline(spec.name)
        return wanted

    def _attempt(self, step: Step, items: Sequence[Item]) -> None:
        began = time.monotonic()
        error = self._call(step, items)
        if error is None:
            return
        if isinstance(error, _PartlyOutOfMemory):
            if not self.broken and self._finds_room(step, began):
                for item in error.items:
                    item.error = None
                self._run_again(step, error.items, len(error.items))
            return
        half, fault, runs_again = (len(items) + 1) // 2, None, len(items) > 1
        if isinstance(error, Cancelled):
            half = len(items)
        # A task that answers running out of memory with `self.retry(exc=...)` has dealt with it.
        elif ran_out_of_memory(error) and not isinstance(error, self._instructions):
            text = _described(error)
            del error  # Its traceback keeps the tensors alive.
            if self._finds_room(step, began):
                half, runs_again = len(items), True
            elif len(items) > 1:
                self.limits[step.spec.name] = half = step.spec.smaller_batch(len(items))
            else:
                self._oversized = True
                items[0].error = self.too_large(step.spec, text)
        else:
            self.probe(error)
            if len(items) == 1:
                items[0].error = error
            elif not isinstance(error, _AmbiguousShapeError):
                fault = error
            del error
        if runs_again and not self.broken:
            self._run_again(step, items, half)
            if fault is not None and not self.broken and self._have_passed(items):
                self._blame_the_function(step.spec, fault, items)

    def _finds_room(self, step: Step, began: float) -> bool:
        """From a neighbour that had taken it, or else from a variant that the attempt did not use."""
        gc.collect()
        with suppress(Exception):
            self._adapter.trim()
        return step.reclaim() or (self._variants is not None and self._variants.shrink(began))

    def _run_again(self, step: Step, items: Sequence[Item], most: int) -> None:
        step.restart_clock()
        step.renew(again := self._still_wanted(step.spec, items))
        self._in_parts(step, again, most)

    def _have_passed(self, items: Sequence[Item]) -> bool:
        return all(item.error is None and item.tag not in self._cancellations.dropped for item in items)

    def _blame_the_function(self, spec: TaskSpec, fault: Exception, items: Sequence[Item]) -> None:
        """A batch has failed, and no part of it. The parts' answers stand, unless that shows them wrong."""
        if isinstance(fault, WholeBatchError) and all(is_batch_of(1, item.value) for item in items):
            self._returns_whole_batch[spec.name] = str(fault)
            for item in items:
                item.value, item.error = None, ValueError(str(fault))
        if (spec.name, type(fault)) not in self._faults:
            self._faults.add((spec.name, type(fault)))
            logger.error(
                "%s failed for a batch of %d and for no part of it, so the fault is in the function. "
                "Each such batch runs again in halves.",
                *(spec.name, len(items)),
                exc_info=fault,
            )

    def _call(self, step: Step, items: Sequence[Item]) -> Exception | Cancelled | _PartlyOutOfMemory | None:
        spec = step.spec
        step.restart_clock()
        started = time.monotonic()
        try:
            shared = spec.shared(items[0].keywords and capture(items[0].keywords))
            rows, collect = [item.row for item in items], partial(self._stream, spec, items)
            with self._soft_limit(step.soft_limit) if step.soft_limit else _NO_LIMIT:
                # An error keeps this frame, so no name here may refer to a variant.
                returned = self._cancellations.interruptibly(
                    {item.tag for item in items},
                    partial(spec.call, step.task, self._model, rows, shared, collect),
                )
            self._require_itemwise(spec, returned, len(items))
            values = list(to_host(returned) if step.stored_at_once else capture(returned))
            pairs = list(zip(items, values, strict=True))
        except (Exception, Cancelled) as error:
            traceback.clear_frames(error.__traceback__)
            return error
        finally:
            ran = time.monotonic() - started
            for item in items:
                item.started, item.ran, item.batch_size = started, ran, len(items)
        failed = None
        for item, value in pairs:
            if (spec.batch is not None or spec.streams) and isinstance(value, Exception):
                item.error = failed = (
                    self.too_large(spec, _described(value)) if ran_out_of_memory(value) else value
                )
            else:
                item.value = value
        if failed is not None:
            self.probe(failed)
            if ran_out := [item for item in items if isinstance(item.error, OutOfMemoryError)]:
                return _PartlyOutOfMemory(ran_out)
        return None

    def _require_itemwise(self, spec: TaskSpec, returned: Sequence[Any], items: int) -> None:
        if items == 1 and spec.name in self._returns_whole_batch and is_batch_of(1, next(iter(returned))):
            raise ValueError(self._returns_whole_batch[spec.name])
        if spec.batch is not None and spec.name not in self._itemwise:
            if _may_be_outputs(returned, spec.padded_length(items)):
                raise _AmbiguousShapeError
            self._itemwise.add(spec.name)

    def _stream(self, spec: TaskSpec, items: Sequence[Item], steps: Steps, _: int) -> Sequence[Any]:
        """Each item's list of parts, or its error. It stops once no item wants more."""
        values: list[Any] = [[] for _ in items]
        runs = {}
        for place, item in enumerate(items):
            runs[place] = item.run = self._parts.begin(item.task_id, item.reader)
        for parts in steps:
            if parts:
                self._require_itemwise(spec, [*parts.values()], len(items))
            for place in [*runs]:
                if runs[place].is_unread or items[place].tag in self._cancellations.dropped:
                    del runs[place]
                elif (
                    place in parts
                    and (error := self._add(runs[place], values[place], parts[place])) is not None
                ):
                    values[place] = error
                    del runs[place]
            if not runs:
                break
        for place, run in runs.items():
            if items[place].tag not in self._cancellations.dropped:
                run.end()
        return values

    def _add(self, run: Run, parts: list[Any], part: Any) -> Exception | None:
        """Returns the error that fails this item alone, if there is one."""
        if isinstance(part, Exception):
            return part
        try:
            run.add(part := capture(part))
        except self._cancellations.soft_limit_error:
            raise  # It is the whole batch's, wherever it happens to strike.
        except Exception as error:
            return error
        parts.append(part)
        return None

    @contextmanager
    def _soft_limit(self, seconds: float) -> Iterator[None]:
        signal.signal(signal.SIGALRM, self._cancellations.raise_soft_limit)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def too_large(self, spec: TaskSpec, cause: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"One item of {spec.name} does not fit by itself in the {format_size(self._slot.memory_limit)} "
            f"of model {spec.model!r}. Raise its `memory`, or send a smaller input. {cause}"
        )

    def probe(self, after: Exception) -> None:
        try:
            self._adapter.probe()
        except Exception as error:
            if not ran_out_of_memory(error):  # A probe needs a little memory of its own.
                self.broken = _described(after)
        if self._adapter.is_fatal(after):
            self.broken = _described(after)


def _may_be_outputs(returned: Sequence[Any], length: int) -> bool:
    """`(boxes, scores)` has the right length for a batch of two. Only a smaller batch can tell them apart."""
    if len(returned) == 1:
        return False
    return isinstance(returned, tuple) or is_batch_of(length, next(iter(returned)))


def _described(error: Exception) -> str:
    with suppress(Exception):
        return f"{type(error).__name__}: {error}"
    return type(error).__name__
