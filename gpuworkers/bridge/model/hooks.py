"""An app's own code around a task, such as a base class's `__call__` or a signal's receivers."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from celery import Task, signals, states
from celery.app.task import Context

from ..sending.body import Body, traced_call
from ..upstream.current import as_current_task

_HANDLERS = ("on_success", "on_failure", "on_retry", "after_return")
_ENDING_SIGNALS = (signals.task_success, signals.task_failure, signals.task_retry, signals.task_postrun)
_BLIND_RECEIVERS = ("celery.fixups.django", "opentelemetry.instrumentation.celery")
"""Modules whose receivers are known not to look at a stored state."""


@cache
def has_wrappers(task: Any) -> bool:
    """Whether its class has code that must run before the function, or around it."""
    return _overrides(task, "__call__", "before_start")


@cache
def _has_handlers(task: Any) -> bool:
    return _overrides(task, *_HANDLERS)


def _overrides(task: Any, *names: str) -> bool:
    """Celery's `task_has_custom` would count its own patch of `__call__`, which every worker applies."""
    return any(getattr(type(task), name) is not getattr(Task, name) or name in vars(task) for name in names)


def watches_endings(task: Any) -> bool:
    """Whether the app's code runs as each call ends, and so must find that ending stored."""
    if _has_handlers(task):
        return True
    for signal in _ENDING_SIGNALS:
        for _, each in signal.receivers:
            receiver = each() if isinstance(each, weakref.ref) else each
            if getattr(receiver, "__module__", None) not in _BLIND_RECEIVERS:
                return True
    return False


@contextmanager
def signalled(task: Any, task_id: str) -> Iterator[None]:
    """For a batch of items that are not traced. Apps open and close their connections on these signals."""
    call = {"sender": task, "task": task, "task_id": task_id, "args": (), "kwargs": {}}
    with as_current_task(task, Context(id=task_id)):
        signals.task_prerun.send(**call)
        try:
            yield
        finally:
            signals.task_postrun.send(**call, retval=None, state=states.SUCCESS)


def call_through_class(
    task: Any, task_id: str, args: Sequence[Any], kwargs: Mapping[str, Any], body: Body
) -> Any:
    """What Celery's tracer calls, for an item that has no state. As in a direct call, `retry` only raises."""
    args, kwargs = list(args), dict(kwargs)
    token = traced_call.set((task_id, body))
    try:
        with as_current_task(task, Context(id=task_id, args=args, kwargs=kwargs)):
            task.before_start(task_id, args, kwargs)
            return task(*args, **kwargs)
    finally:
        traced_call.reset(token)
