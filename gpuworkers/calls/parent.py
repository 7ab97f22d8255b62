"""The call that some code runs for, as the calls that it makes in turn see it."""

import asyncio
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True, eq=False, kw_only=True)
class Parent:
    """One attempt at a call of an async task."""

    loop: asyncio.AbstractEventLoop
    deadline: float = math.inf
    """By the monotonic clock."""
    priority: int
    cohort: object = None
    """It shares a batched function only with calls for which this is the same."""
    restart: Callable[[object], None]
    """Has the call start again, in that cohort."""


current_parent: ContextVar[Parent | None] = ContextVar("current_parent", default=None)
running_parents: set[Parent] = set()
"""Only the model's thread changes it."""
models_under_way: ContextVar[tuple[str, ...]] = ContextVar("models_under_way", default=())
"""Where calls run in their caller's process: the model of this code's call, and of those that wait for it."""


def parent() -> Parent | None:
    """A task that a call has left running in the background has no parent once that call has ended."""
    found = current_parent.get()
    return found if found in running_parents else None
