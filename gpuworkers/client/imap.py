"""Bulk calls: many items a message, and a bounded window of messages in flight."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ..broker.connection import REDIS_ERRORS, explained
from ..broker.keys import BULK_PRIORITY, shared_queue
from ..broker.messages import CHUNK_HEADER, SENT_HEADER, Stored
from ..broker.outage import OUTAGES, through_outage
from ..broker.streams import FORMAT_VERSION, Reply, Stream
from ..declarations import TaskSpec
from ..errors import PayloadError
from ..runtime import Runtime
from ..values.envelope import brief
from .chunk import Chunk, Failure, Row, outcomes_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

CHUNKS_A_WORKER = 4
"""One running, one being read, one being stored and one waiting."""
SPARE_CHUNKS = 2
FILL_SECONDS = 0.05
"""A slow input is sent as it comes, and not held back for a full chunk."""
UNBATCHED_CHUNK_SECONDS = 0.02
UNBATCHED_CHUNK_ITEMS = 256
RECEIVE_SECONDS = 1.0
RENEWALS_A_LIFETIME = 4


def _lost_its_payload(outcome: object) -> bool:
    return isinstance(outcome, Failure) and isinstance(outcome.error, PayloadError)


def imap(
    runtime: Runtime,
    spec: TaskSpec,
    rows: Iterator[Row],
    kwargs: Mapping[str, Any],
    *,
    ordered: bool,
    return_exceptions: bool,
) -> Generator[Any, None, None]:
    runtime.app.send_task.router.refresh(spec.model)  # For its warning, if the model has no worker.
    with explained(runtime.connect().address):
        window = _Window(runtime, spec, rows, kwargs)
    try:
        while (chunk := window.next_done(ordered)) is not None:
            for place in chunk.places:
                outcome = chunk.outcomes.pop(place)
                if type(outcome) is not Failure:
                    yield outcome
                elif return_exceptions:
                    yield outcome.error
                else:
                    raise outcome.error
    finally:
        window.close()


class _Window:
    """Owns the input and the chunks in flight, on the thread that iterates.

    All that it stores expires within minutes, so that a killed sender leaves nothing. A thread of its own
    renews it, however long the input or the consumer takes.
    """

    def __init__(
        self, runtime: Runtime, spec: TaskSpec, rows: Iterator[Row], kwargs: Mapping[str, Any]
    ) -> None:
        self._runtime = runtime
        self._payloads = runtime.payloads
        self._spec = spec
        self._kwargs = kwargs
        self._broker = runtime.connect()
        self._stream = Stream(self._broker, spec.model)
        self._input: Iterator[Row] | None = rows
        self._input_error: Exception | None = None
        self._chunks: list[Chunk] = []
        self._read = 0
        self._chunk_items = runtime.batch_size(spec)
        self._workers = 1
        self._read_ahead: dict[tuple[str, str], bytes] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._keep_alive, name="gpuworkers-imap", daemon=True).start()

    def next_done(self, ordered: bool) -> Chunk | None:
        while True:
            for chunk in self._chunks[:1] if ordered else self._chunks:
                if chunk.done:
                    self._chunks.remove(chunk)
                    return chunk
            if self._input is not None and len(self._chunks) < CHUNKS_A_WORKER * self._workers + SPARE_CHUNKS:
                started = time.monotonic()
                self._feed()
                if time.monotonic() - started >= FILL_SECONDS:
                    while self._surviving(lambda: self._receive(0)):
                        pass
            elif self._chunks:
                self._surviving(lambda: self._receive(RECEIVE_SECONDS))
            elif self._input_error is not None:
                raise self._input_error
            else:
                return None

    def close(self) -> None:
        self._closed.set()
        with suppress(*REDIS_ERRORS):
            unread = self._stream.close(chunk.message for chunk in self._chunks if chunk.message)
            self._payloads.keep(unread + [chunk.payload for chunk in self._chunks if chunk.payload], 0)

    def _feed(self) -> None:
        """Read a chunk's worth of the input, and send it."""
        chunk = Chunk(self._read, self._payloads.packer())
        deadline = time.monotonic() + FILL_SECONDS
        while (row := self._next_row()) is not None:
            if not chunk.add(row, self._kwargs):
                self._launch(chunk)
                chunk = Chunk(self._read, self._payloads.packer())
                chunk.add(row, self._kwargs)
            self._read += 1
            if chunk.count >= self._chunk_items or chunk.done or chunk.full or time.monotonic() >= deadline:
                break
        if chunk.count:
            self._launch(chunk)

    def _next_row(self) -> Row | None:
        assert self._input is not None
        try:
            return next(self._input)
        except StopIteration:
            self._input = None
        except Exception as error:  # As with `map`, what came before it is delivered first.
            self._input, self._input_error = None, error
        return None

    def _launch(self, chunk: Chunk) -> None:
        if not chunk.done:
            self._surviving(partial(self._send, chunk))
        self._chunks.append(chunk)

    def _send(self, chunk: Chunk) -> None:
        store = self._payloads.store if chunk.payload is None else self._payloads.restore
        try:
            chunk.payload = store(chunk.packer, self._stream.seconds)
        except PayloadError as error:
            chunk.fail(error)
            return
        place = {"stream": self._stream.id, "first": chunk.first, "count": chunk.count}
        headers = {
            "lang": "py",
            "task": self._spec.name,
            "id": str(uuid.uuid4()),
            "argsrepr": f"<items {chunk.first} to {chunk.places[-1]} of an imap>",
            "kwargsrepr": brief(self._kwargs),
            "ignore_result": True,
            SENT_HEADER: time.time() + self._broker.clock.offset(),
            CHUNK_HEADER: {"version": FORMAT_VERSION, **place},
        }
        message = Stored.build(headers, chunk.body, shared_queue(self._spec.model), BULK_PRIORITY).dump()
        replaced, chunk.message = chunk.message, message
        self._workers = max(1, self._stream.send(message, replaced))

    def _receive(self, timeout: float) -> bool:
        reply = self._stream.receive(timeout)
        if reply is not None:
            self._accept(reply)
        elif timeout and not self._stream.is_intact():
            self._resend()
        return reply is not None

    def _accept(self, reply: Reply) -> None:
        spent = [reply.payload] if reply.payload else []
        chunk = next((each for each in self._chunks if reply.first in each.places), None)
        if chunk is not None and not chunk.done:
            unpacker = self._payloads.unpacker()
            unpacker.payloads |= self._read_ahead
            outcomes = outcomes_of(
                reply, chunk, unpacker.unpack, self._runtime.app.backend.exception_to_python
            )
            if (
                (chunk.payload or reply.payload)
                and not chunk.doubted
                and any(map(_lost_its_payload, outcomes))
            ):
                # Redis may have lost a payload, or it expired during an outage. One more try tells.
                chunk.doubted = True
                self._send(chunk)
            else:
                chunk.record(reply.first, outcomes)
            if chunk.done:
                spent += [chunk.payload] if chunk.payload else []
                chunk.message = chunk.payload = None
        self._payloads.keep(spent, 0)
        if self._spec.batch is None and reply.seconds:
            fitting = int(UNBATCHED_CHUNK_SECONDS * len(reply.values) / reply.seconds)
            self._chunk_items = max(1, min(fitting, 2 * self._chunk_items, UNBATCHED_CHUNK_ITEMS))

    def _resend(self) -> None:
        for chunk in self._chunks:
            if not chunk.done:
                self._send(chunk)

    def _surviving(self, step: Callable[[], T]) -> T:
        """Wait out an outage. A reply may have been lost with the connection, so send again what is open."""
        address, interrupted = self._broker.address, False

        def attempt() -> T:
            if interrupted:
                self._resend()
            return step()

        def on_error(error: Exception) -> None:
            nonlocal interrupted
            if not interrupted:
                logger.warning("Redis at %s is away (%s). imap waits for it.", address, error)
            interrupted = True

        with explained(address):
            return through_outage(attempt, on_error, passes=lambda error: isinstance(error, OUTAGES))

    def _keep_alive(self) -> None:
        while not self._closed.wait(self._stream.seconds / RENEWALS_A_LIFETIME):
            with suppress(*REDIS_ERRORS):
                self._renew()

    def _renew(self) -> None:
        sent = [reference for chunk in self._chunks.copy() if (reference := chunk.payload)]
        self._payloads.keep(sent, self._stream.seconds)
        # A worker's payloads are read and not renewed, since only a file's owner may set its time.
        read_ahead = {}
        for name, where in self._stream.renew():
            with suppress(PayloadError):
                read_ahead[name, where] = self._read_ahead.get((name, where)) or self._payloads.read(
                    name, where
                )
        self._read_ahead = read_ahead
