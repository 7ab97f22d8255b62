"""Celery's idea of the task that a thread is running."""

from typing import Any

from celery._state import _task_stack
from celery.app.task import Context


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
        # Their own `pop` discards an empty stack, and the next `push` would pay for two exceptions.
        self._task.request_stack.stack.pop()
        _task_stack.stack.pop()
