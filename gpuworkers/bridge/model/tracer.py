"""Celery around the function: its tracer, which stores endings and follows canvases, and the app's hooks."""

import logging
import os
import pickle
import time
from collections.abc import Callable, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from traceback import format_exc
from typing import Any

from celery import signals, states
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded, TaskPredicate
from kombu.utils.encoding import safe_repr

from ...broker.outage import through_outage
from ...calls.envelope import brief, mark_packed
from ...calls.error_text import ErrorText, summary_of
from ...calls.values import Serializer
from ...errors import PayloadError
from ...model.protocol import Outcome, OutcomeKind
from ...model.runner import described, unstored
from ...model.tracing import CallFunction, Rows
from ...model.work import Item, Work
from ...runtime import Runtime
from ...slot import Slot
from .. import serializers
from ..messages import TIMINGS_FIELD
from ..results.writer import ResultWriter
from ..sending.body import Body, traced_call
from ..sending.canvas import mark_later_steps
from ..sending.errbacks import ERRBACK_HEADER, reopened
from ..upstream.current import as_current_task, bare_request
from ..upstream.requests import with_own_headers
from . import hooks
from .surrounded import SurroundedRun
from .timings import ServedBy

logger = logging.getLogger(__name__)

_KINDS = {states.RETRY: OutcomeKind.RETRIED, states.IGNORED: OutcomeKind.IGNORED}
_NOTHING = nullcontext()


class _Calling:
    """Around the function, which may then call its own task. It is entered for every batch, so it is lean."""

    __slots__ = ("_current", "_token")

    def __init__(self, task: Any, request: Context | None) -> None:
        self._current = request and as_current_task(task, request)

    def __enter__(self) -> None:
        self._token = traced_call.set(None)
        if self._current:
            self._current.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._current:
            self._current.__exit__()
        traced_call.reset(self._token)


class CeleryTracer:
    """The thread that stores uses it for batches, and the main thread for calls that run inside it."""

    soft_limit_error: type[Exception] = SoftTimeLimitExceeded
    instructions: tuple[type[Exception], ...] = (TaskPredicate,)

    def __init__(self, runtime: Runtime, slot: Slot, hostname: str) -> None:
        self.arguments: Serializer = serializers.for_arguments(runtime.app)
        self.results: Serializer = serializers.for_results(runtime.app)
        self._runtime, self._hostname = runtime, hostname
        self._served_by = ServedBy(hostname, slot.gpu, runtime.model(slot.name).version)
        self._tracers: dict[str, Callable[..., Any]] = {}
        self._model_seconds = 0.0
        trace.saferepr = _result_text  # Celery formats every result, and NumPy takes 1 ms for a vector.

    def open(self, work: Work, tag: str, unpack: Callable[[Any], Any]) -> Item:
        call = work.order.calls[tag]
        request = work.requests[tag] = with_own_headers(pickle.loads(call.rows[0]))
        item, packed = Item(tag, key=call.key, task_id=request["id"]), (request["args"], request["kwargs"])
        try:
            args, item.kwargs = request["args"], request["kwargs"] = through_outage(lambda: unpack(packed))
            item.args = reopened(work.task, args) if ERRBACK_HEADER in request else args
        except Exception as error:
            item.error = error
            if isinstance(error, PayloadError):  # A retry must send the envelopes on as such, not as data.
                request["args"], request["kwargs"] = mark_packed(packed)
        return item

    def surrounds(self, work: Work) -> bool:
        if hooks.has_wrappers(work.task):
            return True
        if not work.requests:
            return work.spec.is_async and _has_receivers()
        is_instrumented = signals.task_prerun.receivers or hasattr(self._tracer(work.task), "__wrapped__")
        if work.spec.is_async:  # To be surrounded, it needs a thread.
            return bool(is_instrumented or work.task.track_started)
        return work.spec.batch is None or bool(is_instrumented)

    def has_handlers(self, work: Work) -> bool:
        return bool(work.requests) and hooks.watches_endings(work.task)

    def signalling(self, work: Work) -> AbstractContextManager[None]:
        is_signalled = not work.requests and _has_receivers()
        return hooks.signalled(work.task, work.first_id) if is_signalled else _NOTHING

    def calling(self, work: Work, *, is_alone: bool) -> AbstractContextManager[None]:
        # An unbatched call has its own request. In a batch, nothing may be taken for the first call's.
        return _Calling(work.task, None if is_alone else bare_request(work.first_id))

    def taking_turns(self, work: Work) -> AbstractContextManager[None]:
        if not work.requests:
            return self.calling(work, is_alone=False)
        (request,) = work.requests.values()
        mark_later_steps(context := Context(request, called_directly=False))
        return _Calling(work.task, context)

    def mark_started(self, work: Work, dropped: Set[str]) -> None:
        """For `track_started`. Celery's tracer does the same, but sees a batch only after it has run."""
        task, where = work.task, {"pid": os.getpid(), "hostname": self._hostname}
        # A refusal is reported when the result meets it.
        with suppress(Exception), ResultWriter.of(task.backend).together():
            for tag, request in work.requests.items():
                if tag not in dropped and not trace.get_actual_ignore_result(
                    task, context := Context(request)
                ):
                    task.backend.store_result(request["id"], where, states.STARTED, request=context)

    def replay(self, work: Work, dropped: Set[str]) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}

        def trace_each() -> None:
            for tag, request in work.requests.items():
                if tag not in dropped:
                    outcomes[tag] = self._replay(work, request, work.items[tag][0])

        return _stored(work, trace_each, outcomes)

    def run_surrounded(
        self, work: Work, rows: Rows, dropped: Set[str], call: CallFunction
    ) -> dict[str, Outcome] | None:
        run = SurroundedRun(work, rows, self, dropped, call, outcomes={})
        batch = 1 if work.spec.is_async else self._runtime.batch_size(work.spec)
        outcomes = _stored(work, partial(run.run, batch), run.outcomes)
        return None if run.is_abandoned else outcomes

    def trace(self, task: Any, request: dict[str, Any], body: Body) -> Outcome:
        """Let Celery do all that it does around a task: states, signals, retries, links and chords."""
        writer = ResultWriter.of(task.backend)
        writer.watch(request["id"])
        token = traced_call.set((request["id"], body))
        try:
            value, info, runtime, text = self._tracer(task)(
                request["id"], request["args"], request["kwargs"], request
            )
        except Reject as rejection:
            return Outcome(
                OutcomeKind.REQUEUED if rejection.requeue else OutcomeKind.REJECTED, safe_repr(rejection)
            )
        except Exception as error:  # From a handler, an errback or the backend. The function has had its run.
            logger.exception("Finishing %s[%s] raised %s.", task.name, request["id"], described(error))
            context = Context(request)
            wanted = task.store_errors_even_if_ignored or not trace.get_actual_ignore_result(task, context)
            if wanted and not writer.ensure_ended(context, RuntimeError(described(error))):
                return Outcome(OutcomeKind.UNSTORED, described(error))
            return _failed(error, described(error), format_exc())
        finally:
            traced_call.reset(token)
        if info is None:
            return Outcome(OutcomeKind.SUCCEEDED, text or "", runtime=runtime or 0.0)
        raised, traceback = info.retval, str(getattr(value, "traceback", ""))
        if info.state == states.REJECTED:
            return Outcome(
                OutcomeKind.REQUEUED if raised.requeue else OutcomeKind.REJECTED,
                safe_repr(raised.reason),
                traceback,
            )
        if info.state == states.RETRY:
            raised = raised.exc
        if info.state in _KINDS:
            return Outcome(_KINDS[info.state], safe_repr(raised), traceback)
        return _failed(raised, safe_repr(raised), traceback)

    def _replay(self, work: Work, request: dict[str, Any], item: Item) -> Outcome:
        """Trace a call whose batch has run already."""

        def body(*_: Any) -> Any:
            self._model_seconds += work.seconds
            return self.value_of(work.task, request, item)

        request[TIMINGS_FIELD] = self.timings(work, item)
        return self.trace(work.task, request, body)

    def timings(self, work: Work, item: Item) -> dict[str, Any]:
        waited = (
            (item.started or time.monotonic()) - work.order.calls[item.tag].sent - work.order.clock_offset
        )
        timings = self._served_by.timings(max(0.0, waited), item.ran, item.batch_size)
        if item.variant or item.loading:
            timings |= {"variant": item.variant or None, "loading": item.loading, "evictions": item.evictions}
        return timings

    def value_of(self, task: Any, request: dict[str, Any], item: Item) -> Any:
        if item.error is None:
            return item.value
        if isinstance(item.error, PayloadError) and item.task_id is not None:
            # A late duplicate finds its payload gone. That is no failure of a task that has succeeded.
            with suppress(NotImplementedError, AttributeError):
                if task.backend.get_state(request["id"]) == states.SUCCESS:
                    raise Ignore
        raise item.error

    def _tracer(self, task: Any) -> Callable[..., Any]:
        if task.name not in self._tracers:
            spec = self._runtime.tasks[task.name]
            task.store_errors_even_if_ignored |= spec.streams  # A reader must hear that no more will come.
            clock = time.monotonic if spec.batch is None and not spec.is_async else self._batch_clock
            self._tracers[task.name] = trace.build_tracer(
                task.name, task, hostname=self._hostname, app=self._runtime.app, monotonic=clock
            )
        return self._tracers[task.name]

    def _batch_clock(self) -> float:
        """Jumps by the batch's time within each traced body, so that Celery logs the true runtime."""
        return time.monotonic() + self._model_seconds


def _has_receivers() -> bool:
    return bool(signals.task_prerun.receivers or signals.task_postrun.receivers)


def _failed(error: BaseException, text: str, traceback: str) -> Outcome:
    return Outcome(OutcomeKind.FAILED, text, traceback, failed_items=1, errors=[ErrorText(summary_of(error))])


def _stored(work: Work, trace_each: Callable[[], None], outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
    """`trace_each` traces the calls that are not live, and adds to `outcomes`."""
    try:
        with ResultWriter.of(work.task.backend).together() if _may_store_together(work) else _NOTHING:
            trace_each()
    except Exception as error:
        return outcomes | unstored(work, list(work.requests), error)
    return outcomes


def _may_store_together(work: Work) -> bool:
    """Results share a round trip, unless the app's code could find one missing in the meantime."""
    if len(work.requests) < 2 or hooks.watches_endings(work.task):
        return False
    if work.is_surrounded and work.task.track_started:
        return False
    may_fail = work.is_surrounded or any(items[0].error for items in work.items.values())
    return not (may_fail and any(request.get("errbacks") for request in work.requests.values()))


def _result_text(value: Any, limit: int) -> str:
    with suppress(Exception):  # A `__repr__` that raises must not turn a stored success into a failure.
        return brief(value, limit)
    return f"<{type(value).__name__}>"
