"""Calls an async task's function, and stops each call at its own deadline, time limit or cancellation."""

import asyncio
import inspect
import math
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterable, Set
from contextlib import AbstractContextManager, ExitStack, aclosing, asynccontextmanager
from contextvars import copy_context
from enum import Enum, auto
from typing import Any

from ..calls.capture import capture
from ..calls.event_loop import Turns, around_each_turn
from ..calls.parent import Parent, current_parent, running_parents
from ..errors import DeadlineError
from ..variants.cache import VariantCache
from .loop_watch import LoopWatch
from .parts import PartWriter, Replay
from .tracing import Tracer
from .work import Item, Work


class _Stop(Enum):
    """Why an attempt was cancelled."""

    DROPPED = auto()
    DEADLINE = auto()
    TIME_LIMIT = auto()
    RESTART = auto()


class _Attempt:
    """One run of the function for one item, as a task on the loop."""

    def __init__(self, work: Work, item: Item, cohort: object) -> None:
        self.work, self.item, self.loop = work, item, asyncio.get_running_loop()
        self.stopped: _Stop | None = None
        self.soft_limit_error: type[Exception] | None = None
        """It takes the place of the next cancellation."""
        self.task: asyncio.Task[Any]
        priority = work.order.calls[item.tag].priority
        self.parent = Parent(
            loop=self.loop, deadline=item.deadline, priority=priority, cohort=cohort, restart=self._restart
        )

    def stop(self, why: _Stop) -> None:
        if self.stopped in (None, _Stop.RESTART) and self.task.cancel():
            self.stopped = why

    def strike_soft_limit(self, error: type[Exception]) -> None:
        if self.stopped is None and self.task.cancel():
            self.soft_limit_error = error

    def _restart(self, cohort: object) -> None:
        self.parent.cohort = cohort
        self.stop(_Stop.RESTART)


class _SoftLimited(Turns[Any]):
    """Only a cancellation can wake a task at any `await`. This turns it into the soft limit's error."""

    def __init__(self, coroutine: Any, around: AbstractContextManager[Any], attempt: _Attempt) -> None:
        super().__init__(coroutine, around)
        self._attempt = attempt

    def throw(self, *error: Any) -> Any:
        attempt = self._attempt
        if attempt.soft_limit_error and not attempt.stopped and isinstance(error[0], asyncio.CancelledError):
            error, attempt.soft_limit_error = (attempt.soft_limit_error(),), None
            attempt.task.uncancel()
        return super().throw(*error)


def _also_a_cancellation(kind: type[Exception]) -> type[Exception]:
    """While they wait, `TaskGroup` and `wait_for` end their tasks only for a `CancelledError`.

    An error of this class is stored and pickled as one of `kind`.
    """
    members = {"__module__": kind.__module__, "__reduce__": lambda error: (kind, error.args)}
    return type(kind.__name__, (kind, asyncio.CancelledError), members)


class AsyncCaller:
    """Only the model's thread uses it, from within the loop."""

    def __init__(
        self,
        model: object,
        tracer: Tracer,
        parts: PartWriter,
        dropped: Set[str],
        watch: LoopWatch,
        variants: VariantCache | None,
    ) -> None:
        self._model, self._tracer, self._parts = model, tracer, parts
        self._dropped, self._watch = dropped, watch
        self._variants = variants
        self._soft_limit_error = _also_a_cancellation(tracer.soft_limit_error)
        self._line = asyncio.Lock()
        """Calls get their variants in order, or later ones could keep an earlier one from finding room."""
        self._attempts: dict[str, _Attempt] = {}

    def stop_dropped(self, tags: Iterable[str]) -> None:
        for tag in tags:
            if attempt := self._attempts.get(tag):
                attempt.stop(_Stop.DROPPED)

    async def run(self, work: Work, item: Item, renew: Callable[[], Any]) -> None:
        """Give the item a value or an error, unless it is dropped or times out.

        `renew` is awaited before each attempt but the first.
        """
        cohort, replay = None, Replay(self._parts, item.task_id, item.reader)
        while item.error is None and item.tag not in self._dropped:
            if item.deadline <= time.monotonic():
                item.is_late, item.error = True, _late(work)
                return
            attempt = _Attempt(work, item, cohort)
            await self._attempt(attempt, replay)
            if attempt.stopped is not _Stop.RESTART:
                return
            cohort = attempt.parent.cohort
            await renew()

    async def _attempt(self, attempt: _Attempt, replay: Replay) -> None:
        work, item, loop = attempt.work, attempt.item, attempt.loop
        started = time.monotonic()
        around = self._watch.timing(work, self._tracer.taking_turns(work))
        context = copy_context()
        context.run(current_parent.set, attempt.parent)
        context.run(around_each_turn.set, around)
        body = _SoftLimited(self._call(attempt, replay), around, attempt)
        attempt.task = asyncio.Task(body, loop=loop, context=context, name=work.spec.name)
        timers = self._timers(attempt)
        self._attempts[item.tag] = attempt
        running_parents.add(attempt.parent)
        value, error = None, None
        try:
            value = await attempt.task
        except Exception as raised:
            traceback.clear_frames(raised.__traceback__)
            error = raised
        except (SystemExit, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as raised:  # Such as the cancellation of something that it awaited.
            error = RuntimeError(f"{work.spec.name} ended with {raised!r}.")
            error.__cause__ = raised
        finally:
            running_parents.discard(attempt.parent)
            del self._attempts[item.tag]
            for timer in timers:
                timer.cancel()
        item.started, item.ran, item.batch_size = started, time.monotonic() - started, 1
        if attempt.stopped is None:
            item.value, item.error = value, error
        elif attempt.stopped is _Stop.DEADLINE:
            item.is_late, item.error = True, _late(work)
        elif attempt.stopped is _Stop.TIME_LIMIT:
            work.has_timed_out = True

    def _timers(self, attempt: _Attempt) -> list[asyncio.TimerHandle]:
        order, loop, timers = attempt.work.order, attempt.loop, []
        if attempt.item.deadline < math.inf:
            timers.append(loop.call_at(attempt.item.deadline, attempt.stop, _Stop.DEADLINE))
        if order.soft_limit:
            error = self._soft_limit_error
            timers.append(loop.call_later(order.soft_limit, attempt.strike_soft_limit, error))
        if order.hard_limit:
            timers.append(loop.call_later(order.hard_limit, attempt.stop, _Stop.TIME_LIMIT))
        return timers

    async def _call(self, attempt: _Attempt, replay: Replay) -> Any:
        work, item = attempt.work, attempt.item
        shared = work.spec.shared(capture(item.keywords))
        try:
            async with self._model_for(item) as model:
                returned = work.spec.begin(work.task, model, item.row, shared)
                return await self._outcome(attempt, returned, replay)
        except self._soft_limit_error as raised:  # The call has failed.
            raise self._tracer.soft_limit_error().with_traceback(raised.__traceback__) from None

    @asynccontextmanager
    async def _model_for(self, item: Item) -> AsyncIterator[Any]:
        if (variants := self._variants) is None or not item.variant:
            yield self._model
            return
        with ExitStack() as stack:
            async with self._line:
                await variants.room_for(item.variant)
                before, turn, self._watch.turn = variants.contents, self._watch.turn, None
                model = stack.enter_context(variants.holding(item.variant))
                self._watch.turn = turn and (turn[0], time.monotonic())  # A load is not the call's blocking.
                item.note_loads(before, variants.contents)
            yield model

    async def _outcome(self, attempt: _Attempt, returned: Any, replay: Replay) -> Any:
        """The call's value. That of a generator is the list of its parts, which are sent as they come."""
        if not inspect.isasyncgen(returned):
            return capture(await returned)
        parts = []
        replay.begin()
        async with aclosing(returned):
            async for part in returned:
                if attempt.stopped:  # It has swallowed its cancellation.
                    return None
                if isinstance(part, Exception):
                    raise part
                parts.append(part := capture(part))
                replay.add(part)
                await asyncio.sleep(0)  # So that one which never awaits still takes turns.
        if not attempt.stopped:
            attempt.item.run = replay.end()
        return parts


def _late(work: Work) -> DeadlineError:
    return DeadlineError(
        f"The deadline of this call of {work.spec.name} passed before it had ended. Add replicas, or give it "
        "a longer `deadline`."
    )
