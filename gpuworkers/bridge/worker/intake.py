"""Reads Celery's messages into calls, and makes dead letters."""

import logging
import math
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC
from typing import Annotated, Any
from uuid import UUID

import msgspec
from celery import signals
from celery.app import trace
from celery.exceptions import NotRegistered
from celery.utils.imports import symbol_by_name
from kombu.exceptions import ContentDisallowed

from ...broker.inbox import home_list
from ...broker.keys import SENT_HEADER
from ...broker.outage import through_outage
from ...broker.payloads import FOREVER_SECONDS
from ...broker.records import dump
from ...calls.call import Attempts, Call, other_format, require_sendable, variant_digest
from ...runtime import Runtime
from ...worker.code_versions import CodeVersions
from ...worker.delivery import Delivery, Ending
from ...worker.intake import Intake, TimeLimits
from .. import serializers
from ..dead import DeadLetter
from ..messages import COST_HEADER, DEADLINE_HEADER, PAYLOAD_HEADER, PayloadHeader, Stored
from . import revokes
from .failures import error_of
from .task_events import TaskEvents

logger = logging.getLogger(__name__)

_LATER_STEPS = ("callbacks", "errbacks", "chain", "chord")
"""All that Celery embeds in a body. Anything else there would overwrite a header that has been checked."""
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_NotNegative = Annotated[float, msgspec.Meta(ge=0)]


class _Headers(msgspec.Struct):
    """The headers that the worker acts on. The rest are Celery's, and can fail only their own task."""

    task: str
    timelimit: tuple[_Seconds | None, _Seconds | None] | None = None
    stamped_headers: list[str] | None = None
    stamps: dict[str, Any] | None = None
    sent: _NotNegative = msgspec.field(name=SENT_HEADER, default=math.inf)
    deadline: _NotNegative = msgspec.field(name=DEADLINE_HEADER, default=math.inf)
    cost: _NotNegative = msgspec.field(name=COST_HEADER, default=0.0)
    live_calls: dict[str, Any] | None = msgspec.field(name="gpuworkers_chunk", default=None)
    """Live calls of format 1 were Celery messages, and must not be run as a task."""
    payload: PayloadHeader | None = msgspec.field(name=PAYLOAD_HEADER, default=None)


class Rejection:
    """A `Request` calls it to reject its message."""

    wants_requeue = False

    def __call__(self, _logger: Any, _errors: Any, requeue: bool) -> None:
        self.wants_requeue = requeue


class CeleryIntake(Intake):
    def __init__(
        self, runtime: Runtime, model: str, worker: Any, versions: CodeVersions, events: TaskEvents
    ) -> None:
        super().__init__(runtime, model, versions)
        self._runtime, self._app, self._model = runtime, runtime.app, model
        self._worker, self._events = worker, events
        self._accept = serializers.for_arguments(self._app).accepted
        self._tasks = {}
        for spec in self._specs.values():
            task = self._app.tasks[spec.name]
            task.acks_late = True  # `task_annotations` may have turned it off.
            task.store_errors_even_if_ignored |= spec.streams  # A reader must hear that no more will come.
            self._tasks[spec.name] = (task, symbol_by_name(task.Request))

    def look_up_revokes(self, deliveries: Sequence[Delivery]) -> None:
        requests = [delivery.request for delivery in deliveries if delivery.request is not None]
        through_outage(lambda: revokes.look_up(self._runtime.connect(), self._model, requests))

    def dead_letter(self, ending: Ending, notes: Sequence[str]) -> tuple[str, str]:
        delivery, error = ending.delivery, error_of(ending)
        unreadable = f"The message cannot be run: {type(error).__name__}: {str(error).rstrip('.')}."
        stored = Stored.parse_or_none(delivery.element)
        letter = DeadLetter(
            model=self._model,
            worker=self._worker.hostname,
            reason=str(error) if delivery.call else unreadable,
            history=tuple(notes),
            home=home_list(delivery.tag),
            message=delivery.element.decode(errors="surrogateescape"),
            **(stored.names() if stored else {"task": delivery.name or None}),
        )
        self._runtime.payloads.keep(letter.payloads, FOREVER_SECONDS)
        logger.error("%s See `gpuworkers dead show %s`.", letter.reason.partition("\n")[0], letter.id)
        return letter.id, dump(letter)

    def _check_live(self, call: Call) -> TimeLimits:
        if call.content_type not in self._accept or call.content_type == serializers.SIGNED_TYPE:
            raise ContentDisallowed(f"Refusing to deserialize untrusted content of type {call.content_type}")
        return self._limits(self._registered(call.task)[0], None)

    def _rewritten_message(self, element: bytes, attempts: Attempts) -> bytes:
        return Stored.parse(element).dump(history=attempts)

    def _admit_message(self, tag: str, element: bytes, clock_offset: float, *, announced: bool) -> Delivery:
        stored = Stored.parse(element)
        if "task" not in stored.fields["headers"]:
            raise ValueError("it names no task. GPU queues take Celery's task protocol 2")
        headers = msgspec.convert(stored.fields["headers"], _Headers, strict=False)
        if headers.live_calls is not None:
            raise other_format(headers.live_calls.get("version"))
        message = stored.message(self._accept)
        if not message.content_type:  # kombu would take the body as it is, whatever the app accepts.
            raise ValueError("it has no content type")
        args, kwargs, embedded = message.payload
        if not isinstance(args, (list, tuple)) or not isinstance(kwargs, dict):
            raise ValueError("its arguments are not a list and a dict")
        call = Call(task=headers.task, arity=len(args), names=tuple(kwargs), cost=headers.cost)
        if elsewhere := self._elsewhere(tag, element, call):
            return elsewhere
        task, request_class = self._registered(headers.task)
        request, spec = self._request(request_class, message, task), self._specs[headers.task]
        steps = {name: value for name, value in (embedded or {}).items() if name in _LATER_STEPS}
        request.request_dict.update(steps, id=request.id, args=args, kwargs=kwargs, is_eager=False)
        now = time.monotonic() - clock_offset
        eta = request.eta.astimezone(UTC).timestamp() if request.eta else 0.0
        call.sent = max(eta, min(headers.sent, now))
        call.timeout = headers.deadline - call.sent
        call.priority = self._runtime.sender.priorities.of_option(int(request.delivery_info["priority"] or 0))
        call.key, call.names = spec.batch_key(spec.keywords(kwargs)) if kwargs else "", ()
        if spec.variant_by is not None:  # A sender with no GpuPool does not say, and its call may be wrong.
            with suppress(TypeError):
                named = spec.argument(spec.variant_by, spec.row(args, kwargs), kwargs)
                call.variant = variant_digest(str(named))
        call.attempts, call.lost_leases, call.payload = stored.attempts, stored.lost_leases, headers.payload
        require_sendable(call)
        expires = request.expires.astimezone(UTC).timestamp() + clock_offset if request.expires else math.inf
        in_chord = bool(request.request_dict.get("chord") and request.request_dict.get("group"))
        limits = self._limits(task, headers.timelimit)
        if eta <= now and not announced:
            self._announce(request)
        call.rows = [pickle.dumps(request.request_dict, pickle.HIGHEST_PROTOCOL)]
        return self._delivery(
            tag, element, call, clock_offset, limits, request=request, expires=expires, in_chord=in_chord
        )

    def _registered(self, name: str) -> tuple[Any, Any]:
        if name not in self._tasks:
            raise NotRegistered(f"{name} is not a task of model {self._model!r} on any of its workers")
        return self._tasks[name]

    def _limits(self, task: Any, given: TimeLimits | None) -> TimeLimits:
        hard, soft = given or (None, None)
        worker = self._worker
        return (
            hard or task.time_limit or worker.time_limit,
            soft or task.soft_time_limit or worker.soft_time_limit,
        )

    def _request(self, request_class: Any, message: Any, task: Any) -> Any:
        """Its acknowledgement does nothing: the state machine decides when a message is done with."""
        task_id = message.headers.get("id")
        if type(task_id) is int:  # Result backends take text or a UUID.
            message.headers = message.headers | {"id": str(task_id)}
        elif not task_id or not isinstance(task_id, (str, UUID)):
            raise ValueError(f"its id is {task_id!r:.80}. Give task_id= as text")
        options = {"app": self._app, "hostname": self._worker.hostname, "eventer": self._events, "task": task}
        return request_class(message, on_reject=Rejection(), **options)

    def _announce(self, request: Any) -> None:
        if logger.isEnabledFor(logging.INFO):
            data = {"id": request.id, "name": request.name, "eta": request.eta}
            data |= {"args": request.argsrepr, "kwargs": request.kwargsrepr}
            logger.info(trace.LOG_RECEIVED, data, extra={"data": data})
        if signals.task_received.receivers:
            signals.task_received.send(sender=self._worker.consumer, request=request)
        if self._events.enabled:
            request.send_event(
                "task-received",
                name=request.name,
                args=request.argsrepr,
                kwargs=request.kwargsrepr,
                root_id=request.root_id,
                parent_id=request.parent_id,
                retries=request.request_dict.get("retries", 0),
                eta=request.eta and request.eta.isoformat(),
                expires=request.expires and request.expires.isoformat(),
            )
