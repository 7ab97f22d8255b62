"""A worker's use of the result backend: many results a round trip, and no giving up on an outage."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend

from .connection import lua
from .outage import OutageRetry

SOCKET_TIMEOUT_SECONDS = 10.0


def bound_waits(backend: Any) -> None:
    """Celery would wait two minutes for a Redis that has gone silent."""
    if isinstance(backend, RedisBackend):
        backend.connparams["socket_timeout"] = SOCKET_TIMEOUT_SECONDS


def _wait_out_outages(backend: Any) -> None:
    """Wait out an outage inside each command. Celery would take the error for a failed chord."""
    bound_waits(backend)
    backend.connparams["retry"] = OutageRetry()
    vars(backend).pop("client", None)


@dataclass(slots=True)
class _Write:
    value: str | bytes
    seconds: int
    duplicate: bool
    expected: bytes = b""


class _Buffer(threading.local):
    def __init__(self) -> None:
        self.writes: dict[bytes, _Write] = {}
        self.holding = False


class ResultWriter:
    """Takes over one Redis backend's writes. The check that a stored success stands becomes atomic."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._buffer = _Buffer()
        if isinstance(backend, RedisBackend):
            _wait_out_outages(backend)
            self._extended, self._timezone = backend.app.conf.result_extended, backend.app.timezone
            self._script = backend.client.register_script(lua("store_results"))
            self._count_chord_part = backend.on_chord_part_return
            backend._store_result = self._store
            backend.on_chord_part_return = self._on_chord_part_return

    @classmethod
    def of(cls, backend: Any) -> "ResultWriter":
        writer: ResultWriter = vars(backend).get("_writer") or vars(backend).setdefault(
            "_writer", cls(backend)
        )
        return writer

    @contextmanager
    def together(self) -> Iterator[None]:
        """Hold the results stored in this block, and write them all at its end."""
        self._buffer.holding = True
        try:
            yield
        finally:
            self._buffer.holding = False
            self._flush()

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
            meta = backend._get_result_meta(result=result, state=state, traceback=traceback, request=request)
        meta["task_id"] = task_id
        seconds = backend.failure_expires if state == states.FAILURE else backend.expires
        duplicate = bool((getattr(request, "delivery_info", None) or {}).get("redelivered"))
        self._buffer.writes[backend.get_key_for_task(task_id)] = _Write(
            backend.encode(meta), seconds or 0, duplicate
        )
        if not self._buffer.holding:
            self._flush()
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
        }

    def _on_chord_part_return(self, *args: Any, **kwargs: Any) -> Any:
        self._flush()  # The last part may read the others' results.
        return self._count_chord_part(*args, **kwargs)

    def _flush(self) -> None:
        writes, self._buffer.writes = list(self._buffer.writes.items()), {}
        while writes:
            arguments = [
                field for _, write in writes for field in (write.value, write.seconds, write.expected)
            ]
            conflicts = self._script(keys=[key for key, _ in writes], args=arguments)
            again = []
            for index, actual in zip(conflicts[::2], conflicts[1::2], strict=True):
                key, write = writes[index]
                if not self._stands(actual, write):
                    write.expected = actual
                    again.append((key, write))
            writes = again

    def _stands(self, stored: bytes, against: _Write) -> bool:
        """A failure yields to a new call with the same id, as in Celery, but not to a redelivery."""
        status = self._backend.decode(stored)["status"] if stored else None
        return status == states.SUCCESS or (status == states.FAILURE and against.duplicate)


class ChordState(Enum):
    SETTLED = auto()
    """The body has been sent, or the chord has failed."""
    UNCLAIMED = auto()
    CLAIMED = auto()
    """Someone has undertaken to send the body, and may have died before doing so."""


def chord_state(backend: Any, group: str) -> ChordState:
    if not isinstance(backend, RedisBackend):
        return ChordState.SETTLED
    claim, size = backend.client.mget([backend.get_key_for_group(group, suffix) for suffix in (".c", ".s")])
    if claim in (b"done", "done") or size is None:
        return ChordState.SETTLED
    return ChordState.UNCLAIMED if claim is None else ChordState.CLAIMED
