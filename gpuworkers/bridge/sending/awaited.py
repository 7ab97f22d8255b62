"""`acall`: Celery tasks, sent for event loops by a thread that gives many of them one round trip.

Celery's `apply_async` may wait for Redis or run a user's handlers, so it cannot run on the loop itself.
"""

import asyncio
import contextvars
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...client.binding import Args, CallOptions, Kwargs, too_late
from ...client.sending_thread import SendingThread
from ...client.waiter import hand_over
from ...runtime import Runtime
from ..forms import Form
from ..messages import FORM_HEADER
from ..results.result import Deadline
from .producer import held_messages
from .publisher import Unsent
from .shortcut import is_watched


@dataclass(slots=True, kw_only=True)
class _Awaited(Unsent):
    """It has messages and a `result`, its `AsyncResult`, only once the thread that sends has come to it."""

    task: Any
    args: Args
    kwargs: Kwargs
    options: dict[str, Any]
    deadline: Deadline | None
    context: contextvars.Context
    """The caller's, in which tracers look for the span that a task belongs to."""
    is_wanted: bool = True
    task_id: str | None = None

    def apply_async(self, may_hold: bool) -> None:
        if may_hold:
            held_messages.set(self.messages)
        if self.deadline is not None:  # It runs from the call, and not from now.
            self.options["deadline"] = max(0.001, self.deadline.at - time.monotonic())
        self.result = self.task.apply_async(self.args, self.kwargs, task_id=self.task_id, **self.options)
        self.result._deadline = self.deadline


class AwaitedTasks:
    """Owns one process's tasks that are yet to be sent. Loops add them, and its own thread sends them."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._unsent: deque[_Awaited] = deque()
        self._sending = SendingThread("acall", self._send)

    async def acall(self, task: Any, options: CallOptions, args: Args, kwargs: Kwargs) -> Any:
        """The arguments are read later and on another thread, so they must be copies."""
        given: dict[str, Any] = {}
        if self._runtime.runs_tasks:  # Only this process reads the result, whoever called its own task.
            given["headers"] = {FORM_HEADER: Form.PACKED.value}
        if options.priority is not None:
            given["priority"] = self._runtime.sender.priorities.as_option(options.priority)
        seconds = options.deadline or self._runtime.tasks[task.name].deadline
        deadline = None if seconds is None else Deadline(task.name, seconds, time.monotonic() + seconds)
        context = contextvars.copy_context()
        unsent = _Awaited(
            [], task=task, args=args, kwargs=kwargs, options=given, deadline=deadline, context=context
        )
        self._unsent.append(unsent)
        self._sending.wake_after_turn()
        try:
            result = await unsent.waiter.atake(deadline.at if deadline else math.inf)
            if result is None:
                raise too_late(task.name, seconds or 0)
            if isinstance(result, BaseException):
                raise result
            return await result.aget()
        except asyncio.CancelledError:
            unsent.is_wanted = False
            if unsent.task_id is not None:
                self._runtime.sender.revoker().revoke_soon(unsent.task_id)
            raise
        finally:
            unsent.is_wanted = False

    def _send(self) -> None:
        self._runtime.sender.publisher().send_in_rounds(self._encoded())

    def _encoded(self) -> Iterator[_Awaited]:
        # Whoever is told that a task has been sent must not hear it of one that is then refused.
        may_hold = not is_watched(self._runtime.app)
        ids = self._runtime.sender.ids()
        for _ in range(len(self._unsent)):
            unsent = self._unsent.popleft()
            unsent.task_id = ids.new()  # First, so that a cancelled call is either revoked or skipped.
            if not unsent.is_wanted:
                continue
            try:
                unsent.context.run(unsent.apply_async, may_hold)
            except BaseException as error:  # Even a handler's `sys.exit` is its caller's.
                hand_over([(unsent.waiter, error)])
            else:
                if unsent.messages:
                    yield unsent
                else:
                    hand_over([(unsent.waiter, unsent.result)])
