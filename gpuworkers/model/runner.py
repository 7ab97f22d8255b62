"""Takes orders of calls, and gives their events. An order has three stages: read, run and finish.

The model process gives each stage a thread, so they overlap. The solo pool runs them in turn.
The calls of async tasks run on the main thread too, on an event loop that has it between batches.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from traceback import format_exception_only

from ..calls.event_loop import model_loop
from ..processes.output import mark_output
from ..runtime import Runtime
from ..slot import Slot
from ..variants.contents import Contents
from .answers import Answers
from .arguments import Arguments
from .caller import Caller, Step
from .cancelling import Cancellations
from .concurrent import ConcurrentCalls
from .descriptors import Descriptors
from .loading import adapter_for
from .parts import PartWriter
from .protocol import (
    Drop,
    Finished,
    Order,
    Outcome,
    OutcomeKind,
    Ran,
    RanOut,
    Reclaimed,
    Started,
    Stuck,
    VariantsChanged,
)
from .tracing import Tracer
from .work import Item, Work

logger = logging.getLogger(__name__)

MEASURE_EVERY_SECONDS = 1.0
MOST_RECLAIMS = 3
"""For one order, since a neighbour may take the memory again each time."""


class Runner:
    """A `Work` belongs to one stage, and so to one thread, at a time."""

    def __init__(self, runtime: Runtime, slot: Slot, tracer: Tracer, report: Callable[..., None]) -> None:
        self.unreported: Ran | None = None
        """Set while the main thread stores a result, which is usually too brief to be worth a report."""
        model = runtime.loaded[slot.name]
        self._runtime, self._tracer, self._report = runtime, tracer, report
        self._cancellations = Cancellations(report, tracer.soft_limit_error)
        self._parts = PartWriter(runtime)
        cache = self._variants = runtime.variant_cache(slot.name) if slot.name in runtime.variants else None
        if cache is not None:
            cache.around = cache.around._replace(
                interruptions=(tracer.soft_limit_error,), on_change=lambda now: report(VariantsChanged(now))
            )
        self._caller = Caller(model, slot, self._cancellations, self._parts, tracer.instructions, cache)
        self._arguments = Arguments(
            runtime, tracer, slot.threads, self._caller.too_large, partial(report, Stuck())
        )
        self.descriptors = Descriptors(report)
        self._answers = Answers(runtime, tracer.results)
        self._adapter = adapter_for(slot)
        self._is_on_a_card = slot.gpu is not None
        self._reclaimed: SimpleQueue[Reclaimed] = SimpleQueue()
        self._held: int | None = None
        self._measured = -MEASURE_EVERY_SECONDS
        self._concurrent: ConcurrentCalls | None = None
        if any(spec.is_async for spec in runtime.tasks_of(slot.name)):
            self._concurrent = ConcurrentCalls(
                *(runtime, model, tracer, self._parts, self._arguments, self._caller, self.dropped),
                *(self._reclaim, self._restart_clock, cache),
            )

    @property
    def broken(self) -> str | None:
        return self._caller.broken

    @property
    def dropped(self) -> set[str]:
        return self._cancellations.dropped

    @property
    def variants(self) -> Contents | None:
        return self._variants.contents if self._variants else None

    def held(self) -> int | None:
        if time.monotonic() - self._measured >= MEASURE_EVERY_SECONDS:
            self._measured = time.monotonic()
            with suppress(Exception):
                self._held = self._adapter.held()
        return self._held

    def drop(self, message: Drop) -> None:
        self._cancellations.add(message)
        if self._concurrent is not None:
            self._concurrent.drop(message.tags)

    def reclaimed(self, message: Reclaimed) -> None:
        self._reclaimed.put(message)

    def read(self, order: Order) -> Work:
        """Open the arguments, and set `prepare` going."""
        if order.suspect:
            mark_output(order.task)
        work = self._arguments.open(order)
        return work if work.spec.is_async else self._with_rows(work)

    def _with_rows(self, work: Work) -> Work:
        work.is_surrounded = self._tracer.surrounds(work)
        if work.spec.prepare is not None or not work.is_surrounded:
            self._arguments.make_rows(work, work.runnable)
        return work

    def run(self, work: Work, *, is_idle: bool = False) -> bool:
        """On the main thread. Returns whether `finish` has anything left to do.

        If nothing else waits, as with `is_idle`, a lone call is finished here, which is quicker.
        """
        order = work.order
        if work.spec.is_async:
            model_loop.run_to_end(asyncio.gather(*self.join(work, self.finish)))
            return False
        self._report(Started(order.number))
        started, work.variants = time.monotonic(), self.variants
        work.await_rows()
        marks_start = work.requests and work.task.track_started
        if marks_start and order.timed:  # Waiting to store STARTED is not the task's time.
            self._report(Started(order.number, timed=False))
        with self._tracer.signalling(work):
            if work.is_surrounded:
                self._run_surrounded(work, started)
                return False
            if marks_start:
                self._tracer.mark_started(work, self.dropped)
            items = work.runnable
            self._call(work, items)
        if self.broken and len(items) > 1:
            return False  # Any of them may be to blame, and only a new process can find out.
        work.seconds = time.monotonic() - started
        self._report(Ran(order.number, work.seconds))
        is_lone = is_idle and len(items) == 1 and not (order.timed or work.spec.streams or self._concurrent)
        if not is_lone or self._tracer.has_handlers(work):
            return True
        self._report(self._finished(work))
        return False

    def join(self, work: Work, hand_on: Callable[[Work], None]) -> list[asyncio.Task[None]]:
        """Put the calls of an async task on the loop. Each goes to `hand_on` once it is due for `finish`."""
        assert self._concurrent is not None
        self._report(Started(work.order.number))
        return [self._concurrent.start(each, self._run_async(each, hand_on)) for each in work.apart()]

    def catch_up(self) -> None:
        """After a batch, let the async calls take a step, or a backlog of batches would starve them."""
        if self._concurrent and not self.broken:
            self._concurrent.take_a_step()

    def finish(self, work: Work) -> None:
        self._parts.flush()
        self._report(self._finished(work))

    def discard(self, work: Work) -> None:
        """The worker took the order back."""
        self._cancellations.forget(work.items.keys())
        work.is_taken_back = True

    def _call(self, work: Work, items: Sequence[Item]) -> None:
        order, spec = work.order, work.spec
        is_alone = spec.batch is None and bool(items) and items[0].task_id is not None

        def renew(again: Sequence[Item]) -> None:
            self._arguments.make_rows(work, again)
            work.await_rows()

        restart_clock = partial(self._restart_clock, work)
        step = Step(
            spec, work.task, order.soft_limit, restart_clock, renew, is_alone, partial(self._reclaim, work)
        )
        with self._tracer.calling(work, is_alone=is_alone):
            self._caller.run(step, items, self._runtime.batch_size(spec))
        if (before := work.variants) and (after := self.variants):
            for item in items:
                item.note_loads(before, after)
        self._check_descriptors(work)

    async def _run_async(self, work: Work, hand_on: Callable[[Work], None]) -> None:
        concurrent, started = self._concurrent, time.monotonic()
        assert concurrent is not None
        if self._with_rows(work).is_surrounded:
            await concurrent.on_a_thread(self._run_signalled, work, started)
        else:
            await concurrent.call(work, work.runnable)
            if not concurrent.has_suspects:
                work.seconds = time.monotonic() - started
                self._check_descriptors(work)
                self._report(Ran(work.order.number, work.seconds))
                hand_on(work)

    def _run_signalled(self, work: Work, started: float) -> None:
        with self._tracer.signalling(work):
            self._run_surrounded(work, started)

    def _restart_clock(self, work: Work) -> None:
        if work.order.timed:
            self._report(Started(work.order.number))

    def _check_descriptors(self, work: Work) -> None:
        if len(work.runnable) < sum(map(len, work.items.values())):
            self.descriptors.exit_if_spent()

    def _reclaim(self, work: Work) -> bool:
        if not self._is_on_a_card or work.reclaims >= MOST_RECLAIMS:
            return False
        if work.order.timed:  # Waiting for a neighbour is not the task's time.
            self._report(Started(work.order.number, timed=False))
        self._report(RanOut())
        has_room = self._reclaimed.get().has_room
        self._restart_clock(work)
        work.reclaims += has_room
        return has_room

    def _run_surrounded(self, work: Work, started: float) -> None:
        order, count = work.order, sum(map(len, work.items.values()))

        def call(items: Sequence[Item], is_last: bool) -> bool:
            if work.spec.is_async and self._concurrent is not None:
                self._concurrent.call_from_thread(work, items)
            else:
                work.await_rows()
                self._call(work, [item for item in items if item.error is None])
            if self.broken and (
                count > 1 or (self._concurrent is not None and self._concurrent.has_suspects)
            ):
                return False
            if is_last:
                work.seconds = time.monotonic() - started
                self.unreported = Ran(order.number, work.seconds)
                if order.timed or count > 1:  # Waiting for Redis to take the result is not the task's time.
                    self._report(self.unreported)
            self._parts.flush()
            return True

        if (outcomes := self._tracer.run_surrounded(work, self._arguments, self.dropped, call)) is not None:
            finished = self._conclude(work, outcomes)
            self._report(Ran(order.number, time.monotonic() - started), finished)
        elif not self.broken:
            raise RuntimeError(f"A batch of {work.spec.name} was left halfway, so its calls must run again.")
        self.unreported = None

    def _finished(self, work: Work) -> Finished:
        return self._conclude(work, self._tracer.replay(work, self.dropped) if work.requests else {})

    def _conclude(self, work: Work, outcomes: dict[str, Outcome]) -> Finished:
        """Answer the live calls, which is all that is left."""
        if live := [tag for tag in work.items if tag not in work.requests and tag not in self.dropped]:
            try:
                outcomes |= self._answers.send(work, live)
            except Exception as error:
                outcomes |= unstored(work, live, error)
        if len(outcomes) < len(work.items):
            outcomes |= dict.fromkeys(work.items.keys() - outcomes.keys(), Outcome(OutcomeKind.IGNORED))
        if work.has_timed_out:
            outcomes = dict.fromkeys(outcomes, Outcome(OutcomeKind.TIMED_OUT))
        self._cancellations.forget(outcomes.keys())
        late = sum([item.is_late for items in work.items.values() for item in items])
        limit = self._caller.limits.get(work.spec.name)
        return Finished(work.order.number, outcomes, limit, self.held(), late)


def unstored(work: Work, tags: Sequence[str], error: Exception) -> dict[str, Outcome]:
    logger.error("The results of %s could not be stored.", work.spec.name, exc_info=error)
    return dict.fromkeys(tags, Outcome(OutcomeKind.UNSTORED, described(error)))


def described(error: Exception) -> str:
    """Not its `repr`, which for redis-py's errors leaves the message out."""
    return "".join(format_exception_only(error)).strip()
