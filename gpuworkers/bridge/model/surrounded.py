"""Runs an order inside its calls' tracers and hooks, so that those really come before and after it."""

import sys
from collections.abc import Mapping, Sequence, Set
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from celery.exceptions import Ignore

from ...model.protocol import Outcome
from ...model.tracing import CallFunction, Rows
from ...model.work import Item, Work
from ..messages import TIMINGS_FIELD
from ..sending.body import Body
from .hooks import call_through_class

if TYPE_CHECKING:
    from .tracer import CeleryTracer

DEEPEST_NESTING = 256
_FRAMES_A_CALL = 30


@dataclass
class SurroundedRun:
    """Enters the code around each call, each within the last, and calls the function in the innermost.

    The calls are nested, and not on threads of their own, since what a base class sets up is often local
    to a thread. It runs on the main thread, or for an async call on a thread that waits for the loop.
    """

    work: Work
    arguments: Rows
    tracer: "CeleryTracer"
    dropped: Set[str]
    call_function: CallFunction
    outcomes: dict[str, Outcome]
    is_abandoned: bool = False
    _stale: set[Item] = field(default_factory=set)
    """Those whose rows have yet to be made from the arguments that came through."""

    def run(self, batch: int) -> None:
        items = [item for tag, each in self.work.items.items() if tag not in self.dropped for item in each]
        size = min(batch, DEEPEST_NESTING)
        limit, frames = sys.getrecursionlimit(), _FRAMES_A_CALL * (size - 1)
        sys.setrecursionlimit(limit + frames)
        for start in range(0, len(items), size):
            if not self.is_abandoned:
                self._nest(items[start : start + size], is_last=start + size >= len(items))
        if sys.getrecursionlimit() == limit + frames:  # Unless the function has set its own.
            sys.setrecursionlimit(limit)

    def _nest(self, items: Sequence[Item], *, is_last: bool) -> None:
        entered: list[Item] = []
        context = copy_context()

        def enter(index: int) -> None:
            if index == len(items):
                return self._call(entered, is_last=is_last)
            item = items[index]

            def body(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
                self._take(item, args, kwargs)
                if item in entered:  # Its `__call__` is trying again.
                    self._call([item], is_last=False)
                else:
                    entered.append(item)
                    try:
                        enter(index + 1)
                    except BaseException:  # A `__call__` may swallow it, and the others have no values.
                        self.is_abandoned = len(items) > 1
                        raise
                return self._answer(item)

            if len(items) == 1:
                self._surround(item, body)
            else:  # Each starts from the same context variables, or its span would be a child of the last.
                context.copy().run(self._surround, item, body)
            return None if item in entered else enter(index + 1)

        enter(0)

    def _surround(self, item: Item, body: Body) -> None:
        task, request = self.work.task, self.work.requests.get(item.tag)
        if request is not None:
            request[TIMINGS_FIELD] = self.tracer.timings(self.work, item)
            self.outcomes[item.tag] = self.tracer.trace(task, request, body)
        elif item.args is not None:
            try:
                item.value = call_through_class(task, self.work.first_id, item.args, item.kwargs, body)
                item.error = None
            except Exception as error:
                item.error = error

    def _take(self, item: Item, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Arguments that did not fit the function may fit now, and a call that failed may be tried again."""
        if item.args is None:
            return
        is_afresh = item.started is not None or (item.error is not None and not item.row)
        if is_afresh:
            item.error = None
        has_changed = self.arguments.replace(self.work, item, args, kwargs)
        if has_changed or is_afresh or self.work.spec.prepare is None:
            self._stale.add(item)

    def _call(self, items: Sequence[Item], *, is_last: bool) -> None:
        self.arguments.make_rows(self.work, [i for i in items if i in self._stale and i.error is None])
        self.is_abandoned |= not self.call_function(items, is_last)

    def _answer(self, item: Item) -> Any:
        if item.tag in self.dropped or self.is_abandoned:
            raise Ignore
        request = self.work.requests.get(item.tag, {})
        if request:
            request[TIMINGS_FIELD].update(self.tracer.timings(self.work, item))
        return self.tracer.value_of(self.work.task, request, item)
