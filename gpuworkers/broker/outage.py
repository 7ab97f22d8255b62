"""The one way to wait for a Redis that cannot be used just now."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from kombu.exceptions import OperationalError
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..errors import BrokerError

T = TypeVar("T")

RETRY_SECONDS = 0.25
OUTAGES = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError, OperationalError)
"""Errors that pass once Redis is back."""
_PASSING = ("UNBLOCKED", "MASTERDOWN", "BUSY ")
_REFUSALS = ("NOPERM", "ACL failure", "MISCONF", "NOREPLICAS", *_PASSING)
"""Replies that every command would get, until an operator or a failover mends the server."""


class _Waiting(threading.local):
    active = False


_waiting = _Waiting()
_errors: dict[int, Exception] = {}


def is_full(error: BaseException) -> bool:
    return "maxmemory" in str(error)


def is_outage(error: BaseException | None) -> bool:
    """Whether the server is at fault and not the command, so that the same command may yet succeed."""
    if isinstance(error, BrokerError):
        return is_outage(error.__cause__)
    if isinstance(error, exceptions.ResponseError) and not isinstance(error, OUTAGES):
        return isinstance(error, exceptions.NoPermissionError) or any(w in str(error) for w in _REFUSALS)
    return isinstance(error, OUTAGES) and not is_full(error)


def is_passing(error: BaseException) -> bool:
    """Whether it is an outage that ends with no operator, as a restart or a failover does."""
    is_reply = isinstance(error, exceptions.ResponseError)
    return isinstance(error, OUTAGES) or (is_reply and any(word in str(error) for word in _PASSING))


def through_outage(
    step: Callable[[], T],
    on_error: Callable[[Exception], object] | None = None,
    passes: Callable[[Exception], bool] = is_outage,
) -> T:
    """Repeat `step` until it works, or raises an error of which `passes` says no.

    Only the outermost call on a thread repeats. An inner one that did so too would go on dialling an
    address that the outer step, if run again, would have asked Sentinel to correct.
    """
    if _waiting.active:
        return step()
    _waiting.active = True
    try:
        while True:
            try:
                return step()
            except Exception as error:
                if not passes(error):
                    raise
                _errors[threading.get_ident()] = error
                if on_error is not None:
                    on_error(error)
            time.sleep(RETRY_SECONDS)
    finally:
        _waiting.active = False
        _errors.pop(threading.get_ident(), None)


def current_outage() -> str | None:
    """The error that some thread of this process is waiting out, if any is."""
    error = next(iter(_errors.copy().values()), None)
    return None if error is None else f"{type(error).__name__}: {str(error).rstrip('.')}"


class OutageRetry(Retry):
    """Makes each command of a redis-py client wait out an outage, for clients that Celery drives."""

    def __init__(self) -> None:
        super().__init__(NoBackoff(), retries=0)

    def call_with_retry(
        self,
        do: Callable[[], T],
        fail: Callable[..., Any],
        is_retryable: Callable[[Exception], bool] | None = None,
        with_failure_count: bool = False,
    ) -> T:
        """`fail` drops the connection, so that the next try makes a new one."""
        return through_outage(do, lambda error: fail(error, 0) if with_failure_count else fail(error))
