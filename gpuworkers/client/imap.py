"""Bulk calls: many items a message, and a bounded window of messages in flight."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ..broker.connection import explained
from ..broker.keys import BULK_PRIORITY
from ..broker.outage import is_passing, through_outage
from ..declarations import TaskSpec
from ..runtime import Runtime
from .calls import is_pickled, tenant_of
from .chunk import FULL_BYTES, Chunk, Chunker, Failure, Row, Terms
from .inflight import RECEIVE_SECONDS, InFlight

T = TypeVar("T")

PORTIONS_A_WORKER = 4
"""One running, one being read, one being stored and one waiting."""
SPARE_PORTIONS = 2
FILL_SECONDS = 0.05
"""A slow input is sent as it comes, and not held back for a full chunk."""
UNBATCHED_CHUNK_SECONDS = 0.02
UNBATCHED_CHUNK_ITEMS = 256


def imap(
    runtime: Runtime,
    spec: TaskSpec,
    rows: Iterator[Row],
    kwargs: Mapping[str, Any],
    *,
    ordered: bool,
    return_exceptions: bool,
) -> Generator[Any, None, None]:
    window = _Window(runtime, spec, rows, kwargs)
    try:
        while (places := window.next_done(ordered)) is not None:
            for outcome in map(window.outcomes.pop, places):
                if type(outcome) is not Failure:
                    yield outcome
                elif return_exceptions:
                    yield outcome.error
                else:
                    raise outcome.error
    finally:
        window.close()


class _Portion(NamedTuple):
    """A batch's worth of the input. It is one chunk, unless its tenants or its costs differ."""

    places: range
    chunks: list[Chunk]


class _Window:
    """Owns the input and how far ahead it is read, on the thread that iterates.

    A thread of its own renews what is in flight, however long the input or the consumer takes.
    """

    def __init__(
        self, runtime: Runtime, spec: TaskSpec, rows: Iterator[Row], kwargs: Mapping[str, Any]
    ) -> None:
        self.outcomes: dict[int, Any] = {}
        """By place in the input."""
        self._spec = spec
        self._kwargs = kwargs
        self._address = runtime.connect().address
        self._in_flight = InFlight(runtime, self.outcomes.update)
        self._chunker = Chunker(runtime.payloads.packer)
        pickled = is_pickled(runtime.app.tasks[spec.name])
        self._terms = Terms(spec.name, runtime.batch_size(spec), BULK_PRIORITY, pickled, bulk=True)
        self._input: Iterator[Row] | None = rows
        self._input_error: Exception | None = None
        self._portions: list[_Portion] = []
        self._read = 0
        self._workers = 1
        self._closed = threading.Event()
        threading.Thread(target=self._keep_alive, name="gpuworkers-imap", daemon=True).start()

    def next_done(self, ordered: bool) -> range | None:
        while True:
            for portion in self._portions[:1] if ordered else self._portions:
                if all(chunk.done for chunk in portion.chunks):
                    self._portions.remove(portion)
                    return portion.places
            has_room = len(self._portions) < PORTIONS_A_WORKER * self._workers + SPARE_PORTIONS
            if self._input is not None and has_room:
                started = time.monotonic()
                self._feed()
                if time.monotonic() - started >= FILL_SECONDS:
                    self._receive(0)
            elif self._portions:
                self._receive(RECEIVE_SECONDS)
            elif self._input_error is not None:
                raise self._input_error
            else:
                return None

    def close(self) -> None:
        self._closed.set()
        self._in_flight.close()

    def _feed(self) -> None:
        """Read a portion of the input, and send it."""
        first, until = self._read, time.monotonic() + FILL_SECONDS
        sizes: dict[Chunk, int] = {}
        while (row := self._next_row()) is not None:
            if chunk := self._add(row):
                sizes[chunk] = chunk.packer.size
            self._read += 1
            is_full = self._read - first >= self._terms.most_rows or sum(sizes.values()) >= FULL_BYTES
            if is_full or time.monotonic() >= until:
                break
        if chunks := self._chunker.take():
            for each in chunks:
                each.label = f"<items {each.tickets[0]} to {each.tickets[each.count - 1]} of an imap>"
                each.shares_batches = len(chunks) > 1 and bool(self._spec.fair_by or self._spec.cost)
            workers = self._surviving(lambda: self._in_flight.send(chunks, counting=self._spec.model))
            self._workers = max(1, workers)
        if self._read > first:
            self._portions.append(_Portion(range(first, self._read), chunks))

    def _next_row(self) -> Row | None:
        assert self._input is not None
        try:
            return next(self._input)
        except StopIteration:
            self._input = None
        except Exception as error:  # As with `map`, what came before it is delivered first.
            self._input, self._input_error = None, error
        return None

    def _add(self, row: Row) -> Chunk | None:
        """A row that cannot be sent has its error as its outcome."""
        spec, terms = self._spec, self._terms
        try:
            if spec.fair_by:
                terms = terms._replace(tenant=tenant_of(spec, row, self._kwargs))
            return self._chunker.add(spec, terms, row, self._kwargs, self._read)
        except Exception as error:
            self.outcomes[self._read] = Failure(error)
            return None

    def _receive(self, timeout: float) -> None:
        for reply in self._surviving(lambda: self._in_flight.receive(timeout)):
            if self._spec.batch is None and reply.seconds:
                fitting = int(UNBATCHED_CHUNK_SECONDS * len(reply.values) / reply.seconds)
                rows = max(1, min(fitting, 2 * self._terms.most_rows, UNBATCHED_CHUNK_ITEMS))
                self._terms = self._terms._replace(most_rows=rows)

    def _surviving(self, step: Callable[[], T]) -> T:
        with explained(self._address):
            return through_outage(step, self._in_flight.interrupt, is_passing)

    def _keep_alive(self) -> None:
        while not self._closed.wait(self._in_flight.renewal_seconds):
            self._in_flight.renew()
