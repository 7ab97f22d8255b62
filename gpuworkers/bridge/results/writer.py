"""A worker's use of the result backend: many results a round trip, and no giving up on an outage."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend, SentinelBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import BackendStoreError
from kombu.exceptions import EncodeError

from ...broker.connection import Broker
from ...broker.outage import is_outage, through_outage, wait_out_outages
from ...broker.payloads import Payloads
from ...broker.pipeline import Connections
from ...broker.scripts import lua
from ...calls.payload import Payload
from ...errors import PayloadError
from ...scheduling.blame import ChordState
from ...settings.units import MiB, format_size
from ..messages import MAILBOX_HEADER
from ..upstream.backend import STORE, build_meta, largest_result, lifetime
from ..upstream.chords import read_chord
from ..upstream.versions import BEFORE_5_7
from .stored_timings import stored_timings

SOCKET_TIMEOUT_SECONDS = 10.0
LARGEST_HELD_PAYLOAD_BYTES = 8 * MiB
"""Beside the transfer of a larger one, a round trip is nothing."""
MOST_HELD_BYTES = 32 * MiB
"""Of results that share a round trip. Redis drops a client whose one command grows too large."""
CANARY_ID = "gpuworkers-canary"


def mailbox_channel(backend: Any, mailbox: str) -> bytes:
    """Named like a result's, so that the same key prefix and the same ACL apply."""
    channel: bytes = backend.get_key_for_task(f"mailbox-{mailbox}")
    return channel


def bound_waits(backend: Any) -> None:
    """Celery would wait two minutes for a Redis that has gone silent."""
    if isinstance(backend, RedisBackend):
        backend.connparams["socket_timeout"] = SOCKET_TIMEOUT_SECONDS


@dataclass(slots=True)
class _Write:
    value: str | bytes
    seconds: int
    state: str
    duplicate: bool
    mailbox: bytes
    """The channel of the mailbox that sent the task, if that is to hear of this state."""
    expected: bytes = b""


class _Buffer(threading.local):
    def __init__(self) -> None:
        self.writes: dict[bytes, _Write] = {}
        self.size = 0
        self.payloads: list[Callable[[Any], object]] = []
        """Each adds the writing of one held payload to a pipeline of `broker`."""
        self.broker: Broker | None = None
        self.holding = False
        self.holds_payloads = False
        self.watched: object = None
        self.has_ended = False


class ResultWriter:
    """Takes over one backend's writes, so that they wait out an outage. Each thread has its own buffer.

    With Redis, many results also share a round trip, and the check that a final state stands is atomic.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._buffer = _Buffer()
        self._can_hold_payloads = isinstance(backend, RedisBackend)
        if isinstance(backend, RedisBackend):
            bound_waits(backend)
            wait_out_outages(backend)
            self._extended, self._timezone = backend.app.conf.result_extended, backend.app.timezone
            self._channel_of = lru_cache(maxsize=1024)(partial(mailbox_channel, backend))
            has_sentinel = isinstance(backend, SentinelBackend)
            self._connections = Connections(backend.client.connection_pool, keeps=not has_sentinel)
            self._count_chord_part = backend.on_chord_part_return
            setattr(backend, STORE, self._store)
            backend.on_chord_part_return = self._on_chord_part_return
        else:
            self._store_plainly, backend.store_result = backend.store_result, self._store_elsewhere

    @classmethod
    def of(cls, backend: Any) -> "ResultWriter":
        writer: ResultWriter = vars(backend).get("_writer") or vars(backend).setdefault(
            "_writer", cls(backend)
        )
        return writer

    @contextmanager
    def together(self) -> Iterator[None]:
        """Hold the results stored in this block, and write them all at its end."""
        buffer = self._buffer
        buffer.holding, buffer.holds_payloads = True, self._can_hold_payloads
        try:
            yield
        finally:
            buffer.holding = buffer.holds_payloads = False
            self._flush()

    def store_payload(self, broker: Broker, payloads: Payloads, payload: Payload) -> None:
        """For a result's large values. Within `together` they share a round trip, ahead of the results."""
        buffer = self._buffer
        is_small = payload.size <= LARGEST_HELD_PAYLOAD_BYTES
        if buffer.holds_payloads and payloads.folder is None and is_small:
            buffer.broker = broker
            buffer.payloads.append(partial(payloads.stage, payload=payload))
        else:
            through_outage(lambda: payloads.store(payload))
            self._can_hold_payloads = isinstance(self._backend, RedisBackend)

    def watch(self, task_id: object) -> None:
        """Note from now on whether this thread stores the end of this task. See `ensure_ended`."""
        self._buffer.watched, self._buffer.has_ended = task_id, False

    def ensure_ended(self, request: Any, error: Exception) -> bool:
        """Fail the watched task with `error`, unless it has ended. False if the backend refuses that too."""
        if not self._buffer.has_ended:
            with suppress(Exception):
                self._backend.mark_as_failure(self._buffer.watched, error, request=request)
        return self._buffer.has_ended

    def _note(self, task_id: object, state: str) -> None:
        if task_id == self._buffer.watched and state in states.READY_STATES:
            self._buffer.has_ended = True

    def _store_elsewhere(self, task_id: str, result: Any, state: str, *args: Any, **options: Any) -> Any:
        passes = is_outage if isinstance(self._backend, RPCBackend) else self._is_down
        stored = through_outage(
            lambda: self._store_plainly(task_id, result, state, *args, **options), passes=passes
        )
        self._note(task_id, state)
        return stored

    def _is_down(self, error: Exception) -> bool:
        """Each backend has errors of its own. One that refuses a trivial result too is at fault itself."""
        if isinstance(error, EncodeError | PayloadError):
            return False
        try:
            self._store_plainly(CANARY_ID, None, states.SUCCESS)
        except Exception:
            return True
        with suppress(Exception):
            self._backend.forget(CANARY_ID)
        return False

    def _store(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        **_: Any,
    ) -> Any:
        backend = self._backend
        if state == states.SUCCESS and request is not None and not self._extended:
            meta = self._success(result, request)
        else:
            meta = build_meta(backend, result, state, traceback, request)
        meta["task_id"] = task_id
        seconds = lifetime(backend, failed=state == states.FAILURE)
        duplicate = bool((getattr(request, "delivery_info", None) or {}).get("redelivered"))
        mailbox = state in states.READY_STATES and getattr(request, MAILBOX_HEADER, None)
        channel = self._channel_of(mailbox) if isinstance(mailbox, str) and mailbox.isalnum() else b""
        buffer, encoded = self._buffer, backend.encode(meta)
        if len(encoded) > (most := largest_result(backend)):
            raise BackendStoreError(
                f"The result takes {format_size(len(encoded))}, and Redis stores at most "
                f"{format_size(most)}. Write it to a file, and return the path."
            )
        buffer.writes[backend.get_key_for_task(task_id)] = _Write(encoded, seconds, state, duplicate, channel)
        buffer.size += len(encoded)
        if not buffer.holding or buffer.size > MOST_HELD_BYTES:
            self._flush()
        self._note(task_id, state)
        return result

    def _success(self, result: Any, request: Any) -> dict[str, Any]:
        """What Celery would store, without the look-ups of settings and time zones that it repeats."""
        links = {
            "group_id": getattr(request, "group", None),
            "parent_id": getattr(request, "parent_id", None),
        }
        return {
            "status": states.SUCCESS,
            "result": result,
            "traceback": None,
            "children": self._backend.current_task_children(request),
            "date_done": datetime.now(self._timezone).isoformat(),
            **{name: value for name, value in links.items() if value},
            **stored_timings(request),
        }

    def _on_chord_part_return(self, *args: Any, **kwargs: Any) -> Any:
        self._flush()  # The last part may read the others' results.
        self._buffer.holds_payloads = False  # The part is packed once more, and is read as soon as it counts.
        return self._count_chord_part(*args, **kwargs)

    def _flush(self) -> None:
        buffer = self._buffer
        buffer.size = 0
        try:
            if buffer.payloads:
                self._write_payloads()
            while buffer.writes:
                buffer.writes = through_outage(lambda: self._write(buffer.writes))
        finally:
            if not buffer.holding:  # Within a block they stay, so that its end tries again or raises.
                buffer.writes, buffer.payloads = {}, []

    def _write_payloads(self) -> None:
        buffer = self._buffer

        def write() -> None:
            assert buffer.broker is not None
            pipeline = buffer.broker.pipeline()
            for stage in buffer.payloads:
                stage(pipeline)
            pipeline.execute()

        try:
            through_outage(write)
        except Exception:
            # Such as a full Redis. Until one is taken again they go singly, so that each fails its own call.
            self._can_hold_payloads = False
            raise
        buffer.payloads = []

    def _write(self, writes: dict[bytes, _Write]) -> dict[bytes, _Write]:
        """Returns those that met another value than expected, and may replace it."""
        keys = list(writes)
        arguments = [
            field
            for each in writes.values()
            for field in (each.value, each.seconds, each.expected, each.mailbox)
        ]
        conflicts = self._connections.run(lua("store_results"), keys, arguments)
        return {
            keys[index]: replace(writes[keys[index]], expected=actual)
            for index, actual in zip(conflicts[::2], conflicts[1::2], strict=True)
            if not self._stands(actual, writes[keys[index]])
        }

    def _stands(self, stored: bytes, against: _Write) -> bool:
        """A success always does. A failure yields to a new call with the same id, as in Celery."""
        status = self._backend.decode(stored)["status"] if stored else None
        if against.duplicate or against.state == states.RETRY:  # The retry itself may have overtaken it.
            return status in states.READY_STATES
        return status == states.SUCCESS or (
            status == states.REVOKED and against.state in states.UNREADY_STATES
        )


def chord_state(backend: Any, group: str) -> ChordState:
    if not isinstance(backend, RedisBackend):
        return ChordState.SETTLED
    claim, unfinished = through_outage(lambda: read_chord(backend, group))
    if claim in (b"done", "done") or unfinished is None:
        return ChordState.SETTLED
    if claim is not None:
        return ChordState.CLAIMED
    # Celery 5.6 makes no claims. There, the part of a process that died sends the body when it runs again.
    return ChordState.COUNTING if unfinished or BEFORE_5_7 else ChordState.ABANDONED
