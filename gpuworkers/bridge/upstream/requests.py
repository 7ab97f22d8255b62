"""What a Celery worker does with a `Request`, for a worker that decides on endings itself."""

from functools import cache
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import signals
from celery.app.task import Context
from celery.concurrency.base import BasePool
from celery.exceptions import TimeLimitExceeded

from .versions import BEFORE_5_7


def announce_revoked(request: Any, reason: str, *, terminated: bool, signum: Any, expired: bool) -> None:
    """Store the revoke, and send its event and its signal."""
    request._announce_revoked(reason, terminated, signum, expired)


def announce_timeout(request: Any, limit: float | None) -> None:
    """Store the failure, and send its event and its signal. Celery 5.6 leaves those two to its pool."""
    request.on_timeout(False, limit)
    if not BEFORE_5_7:
        return
    try:
        raise TimeLimitExceeded(limit)
    except TimeLimitExceeded as error:
        info = ExceptionInfo()
        call = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
        signals.task_failure.send(request.task, exception=error, traceback=info.traceback, einfo=info, **call)
        request.send_event("task-failed", exception=repr(error), traceback=info.traceback)


def show_wrapped_errors() -> None:
    """Celery's `task-failed` event has the repr of billiard's wrapper, which names no cause."""
    ExceptionWithTraceback.__repr__ = lambda self: repr(self.exc)


class DescribedPool(BasePool):
    def describe(self) -> dict[str, Any]:
        """What the pool adds to `inspect stats`, and so to its worker's page in Flower."""
        raise NotImplementedError

    def _get_info(self) -> dict[str, Any]:
        return {**super()._get_info(), **self.describe()}


def with_own_headers(request: dict[str, Any]) -> dict[str, Any]:
    """Give a request the `headers` for which its `Context` would search through all its own names."""
    if request.get("headers") is None:
        request["headers"] = {name: request[name] for name in request.keys() - _celerys_fields()} or None
    return request


@cache
def _celerys_fields() -> frozenset[str]:
    return frozenset({*vars(Context), "lang", "task", "argsrepr", "kwargsrepr", "compression"})
