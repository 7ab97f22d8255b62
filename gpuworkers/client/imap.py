"""Bulk calls: many items a message, and a bounded window of messages in flight."""

import logging
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kombu.utils import json

from ..broker.connection import REDIS_ERRORS, explained
from ..broker.keys import BULK_PRIORITY, shared_queue
from ..broker.messages import CHUNK_HEADER, SENT_HEADER, Chunk, Stored
from ..broker.outage import OUTAGES, RETRY_SECONDS
from ..broker.payloads import UNCLAIMED_SECONDS, Reference
from ..broker.streams import FORMAT_VERSION, Reply, Stream
from ..declarations import TaskSpec
from ..errors import PayloadError
from ..runtime import Runtime
from ..settings.units import MiB
from ..values.envelope import brief

logger = logging.getLogger(__name__)

T = TypeVar("T")
Row = tuple[Any, ...]

CHUNKS_A_WORKER = 4
"""One running, one being read, one being stored and one waiting."""
SPARE_CHUNKS = 2
CHUNK_BYTES = 32 * MiB
FILL_SECONDS = 0.05
"""A slow input is sent as it comes, and not held back for a full chunk."""
UNBATCHED_CHUNK_SECONDS = 0.02
UNBATCHED_CHUNK_ITEMS = 256
RECEIVE_SECONDS = 1.0


@dataclass(frozen=True)
class _Failure:
    error: Exception


@dataclass(eq=False)
class _Chunk:
    first: int
    rows: list[Row]
    message: bytes | None = None
    doubted: bool = False
    payloads: list[Reference] = field(default_factory=list)
    """One for each time it was sent, since a worker may still hold an earlier message."""
    outcomes: dict[int, Any] = field(default_factory=dict)
    """By place in the whole input. A crash splits a chunk, so they may come in parts, or twice."""

    @property
    def done(self) -> bool:
        return len(self.outcomes) == len(self.rows)


def _lost_its_payload(outcome: object) -> bool:
    return isinstance(outcome, _Failure) and isinstance(outcome.error, PayloadError)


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
            for place in range(chunk.first, chunk.first + len(chunk.rows)):
                outcome = chunk.outcomes.pop(place)
                if type(outcome) is not _Failure:
                    yield outcome
                elif return_exceptions:
                    yield outcome.error
                else:
                    raise outcome.error
    finally:
        window.close()


class _Window:
    def __init__(
        self, runtime: Runtime, spec: TaskSpec, rows: Iterator[Row], kwargs: Mapping[str, Any]
    ) -> None:
        self._runtime = runtime
        self._spec = spec
        self._kwargs = kwargs
        self._address = runtime.connect().address
        self._stream = Stream(runtime.connect(), spec.model)
        self._input: Iterator[Row] | None = rows
        self._input_error: Exception | None = None
        self._chunks: list[_Chunk] = []
        self._read = 0
        self._chunk_items = runtime.batch_size(spec)
        self._workers = 1

    def next_done(self, ordered: bool) -> _Chunk | None:
        while True:
            for chunk in self._chunks[:1] if ordered else self._chunks:
                if chunk.done:
                    self._chunks.remove(chunk)
                    return chunk
            if self._input is not None and len(self._chunks) < CHUNKS_A_WORKER * self._workers + SPARE_CHUNKS:
                started = time.monotonic()
                self._feed(self._input)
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
        with suppress(*REDIS_ERRORS):
            unread = self._stream.close(chunk.message for chunk in self._chunks if chunk.message)
            references = [reply.payload for reply in unread if reply.payload]
            references += [reference for chunk in self._chunks for reference in chunk.payloads]
            self._runtime.payloads.keep(references, 0)

    def _feed(self, rows: Iterator[Row]) -> None:
        chunk = _Chunk(self._read, [])
        deadline, size = time.monotonic() + FILL_SECONDS, 0
        try:
            while len(chunk.rows) < self._chunk_items and size < CHUNK_BYTES and time.monotonic() < deadline:
                chunk.rows.append(row := next(rows))
                size += sum(len(v) if type(v) is bytes else getattr(v, "nbytes", 0) for v in row)
        except StopIteration:
            self._input = None
        except Exception as error:  # As with `map`, what came before it is delivered first.
            self._input, self._input_error = None, error
        if chunk.rows:
            self._read += len(chunk.rows)
            self._launch(chunk)

    def _launch(self, chunk: _Chunk) -> None:
        try:
            self._surviving(lambda: self._send(chunk))
        except (PayloadError, TypeError, ValueError) as error:  # Some item cannot be sent. Find it.
            if half := len(chunk.rows) // 2:
                self._launch(_Chunk(chunk.first, chunk.rows[:half]))
                self._launch(_Chunk(chunk.first + half, chunk.rows[half:]))
                return
            chunk.outcomes[chunk.first] = _Failure(error)
        self._chunks.append(chunk)

    def _send(self, chunk: _Chunk) -> None:
        payloads = self._runtime.payloads
        packer = payloads.packer()
        _, kwargs = packer.pack_call((), self._kwargs)
        body = json.dumps([[[packer.pack_call(row, {})[0] for row in chunk.rows]], kwargs, {}])
        if reference := payloads.store(packer, UNCLAIMED_SECONDS):
            chunk.payloads.append(reference)
        headers = {
            "lang": "py",
            "task": self._spec.name,
            "id": str(uuid.uuid4()),
            "argsrepr": f"<items {chunk.first} to {chunk.first + len(chunk.rows) - 1} of an imap>",
            "kwargsrepr": brief(self._kwargs),
            "ignore_result": True,
            SENT_HEADER: time.time(),
            CHUNK_HEADER: Chunk(version=FORMAT_VERSION, stream=self._stream.id, first=chunk.first),
        }
        message = Stored.build(headers, body, shared_queue(self._spec.model), BULK_PRIORITY).dump()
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
        chunk = next((each for each in self._chunks if 0 <= reply.first - each.first < len(each.rows)), None)
        if chunk is not None and not chunk.done:
            outcomes = self._outcomes(reply)
            if chunk.payloads and not chunk.doubted and any(map(_lost_its_payload, outcomes)):
                # Redis may have lost the payload while a worker held the message. One more try tells.
                chunk.doubted = True
                self._send(chunk)
            else:
                chunk.outcomes = dict(enumerate(outcomes, reply.first)) | chunk.outcomes
            if chunk.done:
                spent += chunk.payloads
                chunk.message, chunk.payloads = None, []
        self._runtime.payloads.keep(spent, 0)
        if self._spec.batch is None and reply.seconds:
            fitting = int(UNBATCHED_CHUNK_SECONDS * len(reply.values) / reply.seconds)
            self._chunk_items = max(1, min(fitting, 2 * self._chunk_items, UNBATCHED_CHUNK_ITEMS))

    def _outcomes(self, reply: Reply) -> list[Any]:
        try:
            outcomes: list[Any] = self._runtime.payloads.unpack(reply.values)
        except PayloadError as error:
            outcomes = [_Failure(error)] * len(reply.values)
        for place, described in reply.errors.items():
            raised = self._runtime.app.backend.exception_to_python(described)
            raised.add_note(f"In the worker:\n{described['traceback'].rstrip()}")
            outcomes[int(place)] = _Failure(raised)
        return outcomes

    def _resend(self) -> None:
        for chunk in self._chunks:
            if not chunk.done:
                self._send(chunk)

    def _surviving(self, step: Callable[[], T]) -> T:
        """Wait out an outage. A reply may have been lost with the connection, so send again what is open."""
        interrupted = False
        with explained(self._address):
            while True:
                try:
                    if interrupted:
                        self._resend()
                    return step()
                except OUTAGES as error:
                    if not interrupted:
                        logger.warning("Redis at %s is away (%s). imap waits for it.", self._address, error)
                    interrupted = True
                    time.sleep(RETRY_SECONDS)
