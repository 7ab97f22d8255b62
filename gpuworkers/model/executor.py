"""The three stages that an order goes through beside the model: read, run and finish.

The model process gives each stage a thread, so they overlap. The solo pool runs them in turn.
"""

import logging
import os
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery.exceptions import Ignore

from ..broker.messages import CHUNK_HEADER
from ..broker.outage import through_outage
from ..declarations import TaskSpec
from ..errors import PayloadError
from ..runtime import Runtime
from ..slot import Slot
from ..values.capture import capture
from ..values.envelope import mark_packed
from .caller import Call, Caller, Item
from .loading import adapter_for
from .protocol import Finished, Kind, Order, Outcome, Ran, Started
from .recorder import Recorder, described

logger = logging.getLogger(__name__)

MEASURE_EVERY_SECONDS = 1.0
LEAST_PREPARE_THREADS = 2


@dataclass
class Work:
    """An order, with its arguments opened."""

    order: Order
    spec: TaskSpec
    task: Any
    requests: dict[str, dict[str, Any]]
    items: dict[str, list[Item]] = field(default_factory=dict)
    """By delivery tag. Only a message of `imap` has more than one."""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    preparing: list[Future[None]] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def runnable(self) -> list[Item]:
        return [item for items in self.items.values() for item in items if item.error is None]

    @property
    def traced_live(self) -> bool:
        """An unbatched call runs inside Celery's tracer, so that `self.request` and `retry` are real."""
        return self.spec.batch is None and not next(iter(self.requests.values())).get(CHUNK_HEADER)


class Executor:
    """Takes orders through their stages. A `Work` belongs to one stage, and so to one thread, at a time."""

    def __init__(self, runtime: Runtime, slot: Slot, hostname: str, report: Callable[..., None]) -> None:
        self.dropped: set[str] = set()
        """The tags of calls for which nothing is to be stored."""
        self.unreported: Ran | None = None
        """Set while an unbatched call stores its result, which is usually too brief to be worth a report."""
        self._runtime = runtime
        self._model = runtime.loaded[slot.name]
        self._report = report
        self._caller = Caller(self._model, slot)
        self._recorder = Recorder(runtime, hostname)
        self._adapter = adapter_for(slot)
        self._threads = max(LEAST_PREPARE_THREADS, slot.threads)
        self._preparers = ThreadPoolExecutor(self._threads, "gpuworkers-prepare")
        self._held: int | None = None
        self._measured = -MEASURE_EVERY_SECONDS

    @property
    def broken(self) -> str | None:
        return self._caller.broken

    def held(self) -> int | None:
        if time.monotonic() - self._measured >= MEASURE_EVERY_SECONDS:
            self._measured = time.monotonic()
            with suppress(Exception):
                self._held = self._adapter.held()
        return self._held

    def read(self, order: Order) -> Work:
        """Open the arguments, and set `prepare` going."""
        requests = {tag: pickle.loads(request) for tag, request in order.requests.items()}
        work = Work(order, self._runtime.tasks[order.task], self._runtime.app.tasks[order.task], requests)
        for tag, request in requests.items():
            work.items[tag] = self._items(work, request)
        if work.spec.prepare is not None or not work.traced_live:
            work.preparing = self._make_rows(work, work.runnable)
        return work

    def run(self, work: Work) -> bool:
        """On the main thread. Returns whether `finish` has anything left to do."""
        order = work.order
        self._report(Started(order.number))
        started = time.monotonic()
        _await(work.preparing)
        if order.timed and work.task.track_started:  # Waiting to store STARTED is not the task's time.
            self._report(Started(order.number, timed=False))
        if work.traced_live:
            self._run_traced(work, started)
            return False
        if work.task.track_started:
            self._recorder.mark_started(work.task, list(work.requests.values()), os.getpid())
        items = work.runnable
        self._caller.run(self._call(work), items, self._runtime.batch_size(work.spec))
        if self.broken and len(items) > 1:
            return False  # Any of them may be to blame, and only a new process can find out.
        work.seconds = time.monotonic() - started
        self._report(Ran(order.number, work.seconds))
        return True

    def finish(self, work: Work) -> None:
        outcomes = {}
        try:
            with self._recorder.together(work.task):
                for tag, request in work.requests.items():
                    items = work.items[tag]
                    if tag in self.dropped:
                        outcomes[tag] = Outcome(Kind.IGNORED)
                    elif request.get(CHUNK_HEADER):
                        outcomes[tag] = self._recorder.reply(request[CHUNK_HEADER], items, work.seconds)
                    else:
                        outcomes[tag] = self._recorder.replay(work.task, request, items[0], work.seconds)
        except Exception as error:
            logger.exception("The results of %s could not be stored.", work.spec.name)
            outcomes = dict.fromkeys(work.requests, Outcome(Kind.UNSTORED, described(error)))
        self._report(self._finished(work, outcomes))

    def discard(self, work: Work) -> None:
        """The worker took the order back."""
        self.dropped -= work.requests.keys()
        for future in work.preparing:
            future.cancel()

    def _items(self, work: Work, request: dict[str, Any]) -> list[Item]:
        count = len(request["args"][0]) if request.get(CHUNK_HEADER) else 1
        try:
            return self._open(work, request)
        except Exception as error:
            return [Item(error=error) for _ in range(count)]

    def _open(self, work: Work, request: dict[str, Any]) -> list[Item]:
        unpack, packed = self._runtime.payloads.unpacker().unpack, (request["args"], request["kwargs"])
        is_chunk = bool(request.get(CHUNK_HEADER))
        try:
            args, kwargs = through_outage(lambda: unpack(packed))
        except PayloadError:
            if is_chunk and len(rows := packed[0][0]) > 1:  # A row that cannot be opened fails alone.
                return [item for row in rows for item in self._items(work, request | {"args": [[row]]})]
            # A retry must send the envelopes on as envelopes, and not as data.
            request["args"], request["kwargs"] = mark_packed(packed)
            raise
        request["args"], request["kwargs"] = args, kwargs
        work.keywords = work.spec.keywords(kwargs)
        return [Item(work.spec.row(row, kwargs)) for row in (args[0] if is_chunk else [args])]

    def _make_rows(self, work: Work, items: Sequence[Item]) -> list[Future[None]]:
        if work.spec.prepare is None:
            self._prepare(work, items)
            return []
        shares = (items[start :: self._threads] for start in range(min(self._threads, len(items))))
        return [self._preparers.submit(self._prepare, work, share) for share in shares]

    def _prepare(self, work: Work, items: Sequence[Item]) -> None:
        spec = work.spec
        for item in items:
            try:
                item.row = spec.copy_of(item.sent)
                if spec.prepare is not None:
                    item.row = spec.prepared(self._model, item.row, spec.shared(capture(work.keywords)))
            except MemoryError as error:
                item.error = self._caller.too_large(spec, repr(error))
            except Exception as error:
                item.error = error

    def _run_traced(self, work: Work, started: float) -> None:
        order, spec = work.order, work.spec
        ((tag, request),) = work.requests.items()
        (item,) = work.items[tag]

        def body(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            if item.error is None:
                # A signal handler or `before_start` may have changed the arguments.
                work.keywords = spec.keywords(kwargs)
                if spec.prepare is None:
                    item.row = spec.copy_of(spec.row(args, kwargs))  # A retry sends the originals.
                self._caller.run(self._call(work), [item], 1)
            self.unreported = Ran(order.number, time.monotonic() - started)
            if order.timed:  # Waiting for Redis to take the result is not the task's time.
                self._report(self.unreported)
            if tag in self.dropped:
                raise Ignore
            return self._recorder.value_of(work.task, request, item)

        outcome = self._recorder.trace(work.task, request, body)
        self.unreported = None
        self._report(Ran(order.number, time.monotonic() - started), self._finished(work, {tag: outcome}))

    def _call(self, work: Work) -> Call:
        order = work.order
        return Call(
            work.spec,
            work.task,
            work.keywords,
            order.soft_limit,
            announce=partial(self._report, Started(order.number)) if order.timed else lambda: None,
            renew=lambda items: _await(self._make_rows(work, items)),
            stored_at_once=work.traced_live,
        )

    def _finished(self, work: Work, outcomes: dict[str, Outcome]) -> Finished:
        self.dropped -= outcomes.keys()
        return Finished(work.order.number, outcomes, self._caller.limits.get(work.spec.name), self.held())


def _await(futures: Sequence[Future[None]]) -> None:
    for future in futures:
        future.result()
