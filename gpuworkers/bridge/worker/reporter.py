"""Tells Celery and the callers what became of each task. That runs users' handlers, and may wait."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry
from celery.worker import state as celery_state

from ...broker.outage import through_outage
from ...broker.replies import send_replies
from ...calls.call import header_of, is_frame
from ...calls.error_text import ErrorText, summary_of
from ...calls.event import Reply, error_events
from ...model.protocol import Outcome, OutcomeKind
from ...runtime import Runtime
from ...scheduling.blame import ChordState
from ...worker.commands import CheckChords, Report, ReportStart
from ...worker.delivery import Delivery, Ending, Reason
from ...worker.error_log import ErrorLog
from ...worker.events import ChordsChecked, Event, Reported
from .. import serializers
from ..messages import TIMINGS_FIELD, Stored
from ..model.timings import ServedBy
from ..results.writer import ResultWriter, chord_state
from ..upstream.current import as_current_task
from ..upstream.requests import announce_revoked, announce_timeout
from .failures import error_of
from .task_events import TaskEvents

logger = logging.getLogger(__name__)

_REVOKES = (Reason.REVOKED, Reason.TERMINATED, Reason.EXPIRED)


class _Described(Exception):
    """Stands for an exception in the model process, of which only the text came over."""

    def __repr__(self) -> str:
        return str(self)


class CeleryReporter:
    """Owns each task's Celery `Request` once it has been fetched. It runs on a thread of its own."""

    def __init__(
        self,
        runtime: Runtime,
        events: TaskEvents,
        errors: ErrorLog,
        served_by: Callable[[], ServedBy],
        post: Callable[[Event], None],
    ) -> None:
        self._runtime = runtime
        self._events = events
        self._errors = errors
        self._served_by = served_by
        self._post = post

    def carry_out(self, commands: Sequence[ReportStart | Report | CheckChords]) -> None:
        tags, requeued, unstored = [], set(), set()
        for command in commands:
            if isinstance(command, ReportStart):
                for delivery in (delivery for delivery in command.deliveries if delivery.request is not None):
                    _guarded(delivery, delivery.request.on_accepted, command.pid, command.time)
            elif isinstance(command, CheckChords):
                self._post(ChordsChecked(_chord_states(command.deliveries)))
            else:
                for ending in command.endings:
                    delivery = ending.delivery
                    tags.append(delivery.tag)
                    if ending.failed_items:
                        self._count_errors(ending)
                    if not self._report(ending):
                        unstored.add(delivery.tag)
                    elif _wants_requeue(ending):
                        requeued.add(delivery.tag)
        if tags:
            self._post(Reported(tags, requeued, unstored))

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        """These have left the worker with no ending, and Celery must not go on counting them as active."""
        for delivery in deliveries:
            if delivery.request is not None:
                celery_state.task_ready(delivery.request)

    def _count_errors(self, ending: Ending) -> None:
        delivery, has_run = ending.delivery, ending.reason is Reason.RAN
        errors = (
            ending.detail.errors if has_run else [ErrorText(summary_of(error_of(ending)), delivery.items)]
        )
        # Celery logs an ordinary task's failure, but one that was too late only as news.
        is_logged = delivery.request is not None and ending.reason is not Reason.LATE
        for error in errors:
            self._errors.add(delivery.name or "an unknown task", error, is_logged=is_logged)

    def _report(self, ending: Ending) -> bool:
        """Returns whether the caller can now learn of the ending."""
        delivery, request = ending.delivery, ending.delivery.request
        if is_frame(delivery.element):  # The model process answers those that run.
            return ending.reason is Reason.RAN or _guarded(
                delivery, self._fail_live, delivery.element, error_of(ending)
            )
        if ending.reason is Reason.RAN and ending.detail.kind is not OutcomeKind.REJECTED:
            _guarded(delivery, _tell_outcome, request, ending.detail)
            return True
        error = Reject(ending.detail.text, requeue=False) if ending.reason is Reason.RAN else error_of(ending)
        if request is None:
            return _guarded(delivery, self._fail_unreadable, Stored.parse_or_none(delivery.element), error)
        timings = self._served_by().timings(ending.waited, ending.ran, ending.batch_size)
        request.request_dict[TIMINGS_FIELD] = timings
        writer = ResultWriter.of(request.task.backend)
        writer.watch(request.id)
        _guarded(delivery, _tell_failure, request, ending, error)
        celery_state.task_ready(request)
        return not request.store_errors or writer.ensure_ended(Context(request.request_dict), error)

    def _fail_live(self, frame: bytes, error: Exception) -> None:
        header, runtime = header_of(frame), self._runtime
        reply = Reply(error_events(header.numbers, error, serializers.for_results(runtime.app)))
        through_outage(lambda: send_replies(runtime.connect(), [(header.mailbox, reply)]))

    def _fail_unreadable(self, stored: Stored | None, error: Exception) -> None:
        """Tell whoever waits for a message that cannot be run, going by what is left of it."""
        if stored is None:
            return
        headers, embedded = stored.fields["headers"], {}
        with suppress(Exception):
            _, _, embedded = stored.message(serializers.for_arguments(self._runtime.app).accepted).payload
        if task_id := stored.names().get("id"):
            if self._events.enabled:
                shown = {part: str(headers.get(f"{part}repr", "")) for part in ("args", "kwargs")}
                self._events.send("task-received", uuid=task_id, name=stored.names().get("task"), **shown)
                self._events.send("task-failed", uuid=task_id, exception=repr(error), traceback="")
            writer = ResultWriter.of(self._runtime.app.backend)
            writer.watch(task_id)
            canvas: dict[str, Any] = embedded if isinstance(embedded, dict) else {}
            known = {"id": task_id, "delivery_info": {}}
            # Its chord and its errbacks hear of it too, unless they are what is wrong with it.
            if not writer.ensure_ended(Context(headers | canvas | known), error):
                writer.ensure_ended(Context(known), error)


def _guarded(delivery: Delivery, step: Callable[..., object], *args: Any) -> bool:
    """A handler that raises is logged, as in Celery, and changes nothing for its task."""
    try:
        step(*args)
    except BaseException:
        logger.exception("Reporting on a call of %s raised an error.", delivery.name or "no known task")
        return False
    return True


def _wants_requeue(ending: Ending) -> bool:
    """The function asked for it, or else its `Request` did."""
    if ending.reason is Reason.RAN and ending.detail.kind is OutcomeKind.REQUEUED:
        return True
    return ending.delivery.request is not None and ending.delivery.request.on_reject.wants_requeue


def _tell_outcome(request: Any, outcome: Outcome) -> None:
    if outcome.kind is OutcomeKind.SUCCEEDED:
        request.on_success((False, outcome.text, outcome.runtime))
        return
    described = _Described(outcome.text)
    error = {
        OutcomeKind.RETRIED: Retry(exc=described),
        OutcomeKind.IGNORED: Ignore(),
        OutcomeKind.REJECTED: Reject(outcome.text, requeue=False),
        OutcomeKind.REQUEUED: Reject(outcome.text, requeue=True),
    }.get(outcome.kind, described)
    request.on_failure(
        SimpleNamespace(exception=error, traceback=outcome.traceback, exc_info=None), return_ok=True
    )


def _tell_failure(request: Any, ending: Ending, error: Exception) -> None:
    reason = ending.reason
    if reason is Reason.RAN:
        _tell_outcome(request, ending.detail)
    elif reason is Reason.TIMED_OUT:
        announce_timeout(request, ending.delivery.hard_limit)
    elif reason is Reason.LATE:
        _tell_late(request, error)
    elif reason in _REVOKES:
        logger.info("Discarding %s task: %s", reason, request.humaninfo())
        how = {"terminated": reason is Reason.TERMINATED, "expired": reason is Reason.EXPIRED}
        announce_revoked(request, str(reason), signum=ending.detail, **how)
    else:
        try:
            raise error
        except Exception:
            request.on_failure(ExceptionInfo())


def _tell_late(request: Any, error: Exception) -> None:
    """A failure with no traceback, since an overloaded worker must drop calls faster than they come."""
    logger.info("%s", error)
    task, context = request.task, Context(request.request_dict)
    task.backend.mark_as_failure(request.id, error, request=context, store_result=request.store_errors)
    if signals.task_failure.receivers:
        try:
            raise error
        except Exception:
            info = ExceptionInfo()
        call = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
        with as_current_task(task, context):
            signals.task_failure.send(task, exception=error, traceback=info.traceback, einfo=info, **call)
    request.on_failure(SimpleNamespace(exception=error, traceback="", exc_info=None), return_ok=True)


def _chord_states(deliveries: Sequence[Delivery]) -> dict[str, ChordState]:
    by_group: dict[str, ChordState] = {}
    for delivery in deliveries:
        request = delivery.request
        if (group := str(request.group)) not in by_group:
            by_group[group] = ChordState.SETTLED
            with suppress(Exception):  # An outage is waited out, so this is a group that makes no sense.
                by_group[group] = chord_state(request.task.backend, request.group)
    return {delivery.tag: by_group[str(delivery.request.group)] for delivery in deliveries}
