"""The private steps of Celery's result backends and results."""

from typing import Any

from celery.result import AsyncResult

STORE = "_store_result"
"""`(task_id, result, state, traceback, request)`: the write itself, after the result has been prepared."""
ENCODE = "_encode"
"""`(meta)`: its content type, encoding and body, before any compression."""
BUILD_META = "_get_result_meta"
"""`(result, state, traceback, request)`: the dict that is stored. Django's backend builds its own."""
BUILD_RPC_REPLY = "_to_result"
"""`(task_id, state, result, traceback, request)`: the dict that `rpc://` sends."""
CALL_ERRBACKS = "_call_task_errbacks"
"""`(request, exc, traceback)`"""
UNPACK_CHORD_PART = "_unpack_chord_result"
"""`(stored, decode)`: the value of one part of a chord, on Redis."""
WAIT_FOR_RESULT = "_wait_for_pending"
"""`(result, timeout, on_interval, on_message)`: the loop in `get`, on Redis."""


def build_meta(backend: Any, result: Any, state: str, traceback: str | None, request: Any) -> dict[str, Any]:
    meta: dict[str, Any] = backend._get_result_meta(
        result=result, state=state, traceback=traceback, request=request
    )
    return meta


def lifetime(backend: Any, *, failed: bool) -> int:
    """The seconds for which Redis keeps a result, or 0 for ever. Failures have their own from Celery 5.7."""
    return (getattr(backend, "failure_expires", backend.expires) if failed else backend.expires) or 0


def largest_result(backend: Any) -> int:
    """The most bytes that Redis takes for one value."""
    size: int = backend._MAX_STR_VALUE_SIZE
    return size


def meta_of(result: Any) -> dict[str, Any]:
    """All that is stored of an `AsyncResult`. One that has ended is read only once."""
    meta: dict[str, Any] = result._get_task_meta()
    return meta


def is_waiting(result: Any) -> bool:
    """Whether this is an `AsyncResult` that has not heard of its ending."""
    return getattr(result, "_cache", True) is None


def has_another_waiter(backend: Any, result: Any) -> bool:
    """Whether Celery 5.6 is waiting for this id on behalf of another object. Later ones keep them apart."""
    waiters = (pending.get(result.id) for pending in backend._pending_results)
    return any(isinstance(each, AsyncResult) and each is not result for each in waiters)


def is_untracked(backend: Any, result: Any) -> bool:
    """Whether a Redis backend has no subscription at all, and no waiter for this id."""
    strong, weak = backend._pending_results
    return not (backend.result_consumer.subscribed_to or result.id in strong or result.id in weak)


def raise_parent_error(result: Any) -> None:
    """Raise the error of any earlier step of the chain that `result` belongs to."""
    result._maybe_reraise_parent_error()
