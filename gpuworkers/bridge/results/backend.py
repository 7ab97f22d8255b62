"""Teaches whichever result backend the app has to carry envelopes."""

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend
from celery.utils.serialization import UnpickleableExceptionWrapper, get_pickleable_exception

from ...broker.outage import through_outage
from ...broker.payloads import FOREVER_SECONDS, IN_REDIS
from ...calls.envelope import Packer, brief, escape, exception_argument, open_marked
from ...calls.exceptions import describe_exception, has_details, rebuild_exception
from ...errors import GpuWorkersError, PayloadError
from ...runtime import Runtime
from ..failover import follow_failovers_in_backend
from ..forms import Form, current_form
from ..sending.canvas import mark_later_steps
from ..sending.errbacks import send_gpu_errbacks
from ..sending.producer import sending_to_gpu
from ..serializers import KombuSerializer, for_stock_reader, packer_for
from ..upstream.backend import (
    BUILD_META,
    BUILD_RPC_REPLY,
    CALL_ERRBACKS,
    ENCODE,
    UNPACK_CHORD_PART,
    WAIT_FOR_RESULT,
    has_another_waiter,
    is_untracked,
    is_waiting,
)
from ..upstream.chords import count_parts_once
from ..upstream.codecs import dumps, plain_body
from .stored_timings import stored_timings
from .timings import has_open_meta, keep_timings
from .writer import ResultWriter, bound_waits

RECHECK_SECONDS = 1.0

_leaves_packed = ContextVar("leaves_packed", default=False)


def unopened_meta(backend: Any, task_id: str) -> dict[str, Any]:
    """A task's state, without the cost of reading its result's payload. Use no result of a task from it."""
    flag = _leaves_packed.set(not isinstance(backend, RPCBackend))  # That one keeps what it has read.
    try:
        meta: dict[str, Any] = backend.get_task_meta(task_id, cache=False)
    finally:
        _leaves_packed.reset(flag)
    return meta


class _OpenedMeta(dict[str, Any]):
    """A task's state, its result unpacked. Celery decodes some twice, which would open a user's dicts."""


class BackendAdapter:
    """Shadows methods on the instance, so that its class, and with it its pickle, stay Celery's."""

    def __init__(self, runtime: Runtime, backend: Any) -> None:
        self._runtime = runtime
        self._backend = backend
        ours: dict[str, Callable[..., Any]] = {
            "prepare_value": self.prepare_value,
            "meta_from_decoded": self.meta_from_decoded,
            "prepare_exception": self.prepare_exception,
            "exception_to_python": self.exception_to_python,
            "mark_as_failure": self.mark_as_failure,
            "on_chord_part_return": self.on_chord_part_return,
            "forget": self.forget,
            CALL_ERRBACKS: self.call_errbacks,
            BUILD_META: self.build_meta,
        }
        if isinstance(backend, RedisBackend):
            follow_failovers_in_backend(backend)
            coders: dict[str, Callable[..., Any]] = {ENCODE: self.encode, "decode": self.decode}
            if all(getattr(type(backend), name) is getattr(RedisBackend, name) for name in coders):
                ours |= coders
            ours |= {
                "on_task_call": self.on_task_call,
                UNPACK_CHORD_PART: self.unpack_chord_part,
                WAIT_FOR_RESULT: self.wait_for_result,
            }
        elif isinstance(backend, RPCBackend):
            ours[BUILD_RPC_REPLY] = self.build_rpc_reply
        elif not has_open_meta(backend) and not isinstance(backend, DisabledBackend):
            ours["store_result"] = self.store_in_columns
        if isinstance(backend, RedisBackend | RPCBackend):
            ours["remove_pending_result"] = self.remove_pending_result
        self._stock = {name: getattr(backend, name) for name in ours}
        vars(backend).update(ours)
        if runtime.in_worker:
            bound_waits(backend)
            count_parts_once(backend)

    def prepare_value(self, result: Any) -> Any:
        result = self._stock["prepare_value"](result)
        serializer, form = self._backend.serializer, current_form(self._runtime)
        if form is Form.PLAIN:
            return for_stock_reader(result, serializer)
        ordinary = not self._runtime.in_worker
        native = ordinary or form is Form.NATIVE
        if native and serializer == "pickle":
            return escape(result)
        payloads = self._runtime.payloads
        packer = packer_for(payloads, serializer, native=native)
        packed = packer.pack(result)
        if (payload := packer.payload) is not None:
            payload.seconds = self._backend.prepare_expires(None, type=int) or FOREVER_SECONDS
            if ordinary:
                self._enduring(lambda: payloads.store(payload))
            else:
                broker = through_outage(self._runtime.connect)
                ResultWriter.of(self._backend).store_payload(broker, payloads, payload)
        return packed

    def encode(self, meta: Any) -> tuple[str, str, Any]:
        return dumps(meta, self._backend.serializer)

    def decode(self, stored: Any) -> Any:
        backend = self._backend
        return plain_body(stored, backend.content_type, backend.accept) or self._stock["decode"](stored)

    def meta_from_decoded(self, decoded: dict[str, Any]) -> dict[str, Any]:
        if isinstance(decoded, _OpenedMeta):
            return decoded
        meta = _OpenedMeta(self._stock["meta_from_decoded"](decoded))
        if _leaves_packed.get():
            return meta
        unpacker = self._runtime.payloads.unpacker()
        try:
            meta["result"] = self._enduring(lambda: unpacker.unpack(meta["result"]))
        except PayloadError as error:  # Raised from here, it would hit whoever waits for any other result.
            meta |= {"status": states.FAILURE, "result": error}
        if unpacker.payloads:
            meta["payloads"] = [list(reference) for reference in unpacker.payloads]
        return meta

    def prepare_exception(self, exc: Any, serializer: str | None = None) -> Any:
        # Celery names pickle when it wants an exception to go on with, and not one to store.
        if self._runtime.in_worker and isinstance(exc, BaseException) and serializer != "pickle":
            is_for_stock = serializer is None and current_form(self._runtime) is Form.PLAIN
            # Celery's wrapper, the reason of a retry, is whole only if its constructor makes it again.
            is_left_to_celery = is_for_stock or isinstance(exc, UnpickleableExceptionWrapper)
            # A stock caller could not unpickle one of our own classes.
            if not is_left_to_celery or isinstance(exc, GpuWorkersError):
                return describe_exception(exc, KombuSerializer(serializer or self._backend.serializer, ()))
            exc = get_pickleable_exception(exc)  # As the tracer does for an ordinary task.
        prepared = self._stock["prepare_exception"](exc, serializer)
        if isinstance(prepared, dict):
            prepared["exc_message"] = tuple(map(exception_argument, prepared["exc_message"]))
        return prepared

    def exception_to_python(self, exc: Any) -> Any:
        return rebuild_exception(exc) if has_details(exc) else self._stock["exception_to_python"](exc)

    def mark_as_failure(
        self, task_id: str, exc: Any, traceback: Any = None, request: Any = None, *args: Any, **options: Any
    ) -> Any:
        mark_later_steps(request)
        return self._stock["mark_as_failure"](task_id, exc, traceback, request, *args, **options)

    def on_chord_part_return(self, request: Any, *args: Any, **options: Any) -> Any:
        mark_later_steps(request)
        return self._stock["on_chord_part_return"](request, *args, **options)

    def call_errbacks(self, request: Any, *args: Any) -> Any:
        """Celery calls some errbacks in this process, with no message whose arguments would be opened."""
        opened = open_marked(request.errbacks, self._runtime.payloads.unpack)
        if opened is not request.errbacks:
            request = copy.copy(request)
            request.errbacks = opened
        return self._stock[CALL_ERRBACKS](send_gpu_errbacks(self._runtime, request, *args), *args)

    def forget(self, task_id: str) -> None:
        references = self._backend.get_task_meta(task_id).get("payloads", [])
        self._stock["forget"](task_id)
        self._runtime.payloads.keep(references, 0)

    def build_meta(self, result: Any, state: str, traceback: Any, request: Any, **options: Any) -> Any:
        """With `result_extended`, arguments are stored too. Arrays and the like go as descriptions."""
        if request is not None and self._runtime.app.conf.result_extended:
            native = not self._runtime.in_worker or current_form(self._runtime) is not Form.PACKED
            request = copy.copy(request)
            request.args = [_storable(value, native) for value in getattr(request, "args", None) or ()]
            request.kwargs = {
                k: _storable(v, native) for k, v in (getattr(request, "kwargs", None) or {}).items()
            }
        meta = self._stock[BUILD_META](result, state, traceback, request, **options)
        return _with_timings(meta, request) if has_open_meta(self._backend) else meta

    def build_rpc_reply(self, task_id: str, state: str, result: Any, traceback: Any, request: Any) -> Any:
        return _with_timings(
            self._stock[BUILD_RPC_REPLY](task_id, state, result, traceback, request), request
        )

    def store_in_columns(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **options: Any,
    ) -> Any:
        if state in states.READY_STATES:
            request = keep_timings(self._runtime, self._backend, task_id, request)
        return self._stock["store_result"](task_id, result, state, traceback, request=request, **options)

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Celery subscribes to every result as it sends. `get` subscribes too, which is soon enough."""
        if not sending_to_gpu.get():
            self._stock["on_task_call"](producer, task_id)

    def remove_pending_result(self, result: Any) -> Any:
        """Celery 5.6 stops waiting for an id when any object with that id is collected.

        Sending a group leaves a second object for each member, and the group's `get` would then never end.
        """
        backend = self._backend
        has_nothing_to_remove = isinstance(backend, RedisBackend) and is_untracked(backend, result)
        if has_nothing_to_remove or has_another_waiter(backend, result):
            return result
        return self._stock["remove_pending_result"](result)

    def unpack_chord_part(self, *args: Any) -> Any:
        packed = self._stock[UNPACK_CHORD_PART](*args)
        return self._enduring(lambda: self._runtime.payloads.unpack(packed))

    def _enduring(self, step: Callable[[], Any]) -> Any:
        """In a worker, an outage here would fail a task that has succeeded."""
        return through_outage(step) if self._runtime.waits_for_redis else step()

    def wait_for_result(
        self, result: Any, on_interval: Callable[[], None] | None = None, **options: Any
    ) -> Any:
        """A result that is announced while a subscription is being made or remade is found by looking."""
        looked = time.monotonic()

        def look_again() -> None:
            nonlocal looked
            if time.monotonic() - looked >= RECHECK_SECONDS:
                consumer = self._backend.result_consumer
                with consumer.reconnect_on_error():
                    for meta in _finished(result):
                        consumer.on_state_change(meta, None)
                looked = time.monotonic()
            if on_interval:
                on_interval()

        return self._stock[WAIT_FOR_RESULT](result, on_interval=look_again, **options)


def _storable(value: Any, native: bool) -> Any:
    with suppress(PayloadError):
        if Packer(IN_REDIS, native=native).pack(value) is value:
            return value
    return brief(value)


def _with_timings(meta: dict[str, Any], request: Any) -> dict[str, Any]:
    return meta | stored_timings(request) if meta["status"] in states.READY_STATES else meta


def _finished(result: Any) -> list[dict[str, Any]]:
    """The stored results that `result`, or its members, have not heard of."""
    waiting = [each for each in getattr(result, "results", [result]) if is_waiting(each)]
    if not waiting:
        return []
    backend = waiting[0].backend
    stored = backend.mget([backend.get_key_for_task(each.id) for each in waiting])
    metas = (backend.decode_result(value) for value in stored if value)
    return [meta for meta in metas if meta["status"] in states.READY_STATES]
