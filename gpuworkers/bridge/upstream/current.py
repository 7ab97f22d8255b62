"""Celery's idea of the task that a thread is running."""

import threading
from collections.abc import Iterable
from typing import Any

from celery._state import _task_stack
from celery.app.task import Context


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Any] = []

    __release_local__ = __init__


def keep_stacks_by_thread(tasks: Iterable[Any]) -> None:
    """For a process whose tasks run on threads, while none does.

    Celery keeps its stacks by greenlet, in Python, and raises two exceptions for each task that it pushes.
    Its own USE_FAST_LOCALS will not do, since a tracer would push on the stack of the thread that built it.
    """
    for stack in (_task_stack, *(task.request_stack for task in tasks)):
        stack._local = _OfThisThread()


def bare_request(task_id: str) -> Context:
    """`Context(id=task_id)`, without its search through sixty names for headers that it cannot have."""
    request = Context.__new__(Context)
    request.id = task_id
    return request


class as_current_task:
    """Within the block, `current_task` and the task loggers name `task`, whose `request` is this one."""

    __slots__ = ("_request", "_task")

    def __init__(self, task: Any, request: Any) -> None:
        self._task, self._request = task, request

    def __enter__(self) -> None:
        _task_stack.push(self._task)
        self._task.request_stack.push(self._request)

    def __exit__(self, *_: object) -> None:
        # Their own `pop` discards an empty stack, which would then have to be made again.
        self._task.request_stack.stack.pop()
        _task_stack.stack.pop()
