"""Stands in front of `app.send_task`, which every call, retry and canvas step goes through."""

import inspect
import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import Celery

from ...broker.connection import REDIS_ERRORS, explanation
from ...broker.keys import SENT_HEADER
from ...broker.outage import through_outage
from ...broker.parts import PartWatcher
from ...broker.payloads import GRACE_SECONDS, UNCLAIMED_SECONDS
from ...calls.envelope import Packed, Packer, brief, escape, is_reference, open_marked, pack_inline
from ...client.binding import Target, checked_deadline, measure
from ...client.live_sender import LiveSender
from ...client.mailbox import Mailbox
from ...client.router import Router
from ...declarations import TaskSpec
from ...errors import BrokerError
from ...processes.per_process import PerProcess
from ...runtime import Runtime
from ..forms import Form, form_to_name, next_form
from ..messages import COST_HEADER, DEADLINE_HEADER, FORM_HEADER, MAILBOX_HEADER, PAYLOAD_HEADER
from ..priorities import Priorities
from ..results.result import Deadline
from ..results.watching import ResultWatcher
from ..serializers import for_stock_reader, packer_for
from .awaited import AwaitedTasks
from .brokers import Brokers
from .ids import TaskIds
from .producer import OutboxProducer, SentEvents, sending_to_gpu
from .publisher import Publisher, SendError, retry_policy, with_retries
from .revoking import Revoker
from .shortcut import Shortcut
from .targets import TaskRouter, max_waiting, target_of

_SIGNATURE_OPTIONS = ("chain", "chord", "link", "link_error")
_POSITIONAL_OPTIONS = tuple(inspect.signature(Celery.send_task).parameters)[4:-1]
"""What may follow the name, `args` and `kwargs` in a call of `send_task`."""

_last_group: ContextVar[object] = ContextVar("last_group", default=None)
"""The outermost group of the last task that was sent from here."""


class Sender:
    """Packs every task's values, and sends GPU tasks to their model's queues. Any thread may use it."""

    def __init__(self, runtime: Runtime, send_task: Callable[..., Any]) -> None:
        self.router = Router(runtime)
        self.priorities = Priorities(runtime)
        self.mailbox = PerProcess(Mailbox)
        self.ids = PerProcess(TaskIds)
        self.live = PerProcess(self._live_sender)
        self.publisher = PerProcess(lambda: Publisher(runtime))
        self.awaited_tasks = PerProcess(lambda: AwaitedTasks(runtime))
        self.results = PerProcess(lambda: ResultWatcher(self.mailbox()))
        self.parts = PerProcess(
            lambda: PartWatcher(runtime.connect(), self.mailbox(), self.mailbox().deliver)
        )
        self.revoker = PerProcess(lambda: Revoker(runtime))
        self.shortcut = Shortcut(runtime)
        self._runtime = runtime
        self._send_task = send_task
        self._task_router = TaskRouter(runtime, self.router, self.priorities)
        self._brokers = Brokers(runtime)
        self._events = SentEvents(runtime.app)
        self._targets: dict[str, Target] = {}

    def target(self, task: Any) -> Target:
        if task.name not in self._targets:
            self._targets[task.name] = target_of(self._runtime, task)
        return self._targets[task.name]

    def __call__(self, name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if more:
            options = dict(zip(_POSITIONAL_OPTIONS, more, strict=False), **options)
        if spec := self._runtime.tasks.get(name):
            result = self._send_gpu_task(spec, args, kwargs, options, self._through_celery)
        else:
            result = self._send_ordinary(name, args, kwargs, options)
        _last_group.set(_outermost_group(options))
        return result

    def send_by_shortcut(self, task: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        if task.typing:
            task.__header__(*args, **kwargs)
        options["task_type"] = task
        _last_group.set(None)
        return self._send_gpu_task(self._runtime.tasks[task.name], args, kwargs, options, self.shortcut.send)

    def _live_sender(self) -> LiveSender:
        retrying = partial(with_retries, self._runtime, policy=retry_policy(self._runtime.app))
        return LiveSender(self._runtime, self.mailbox(), self.router, retrying)

    def _send_gpu_task(
        self, spec: TaskSpec, args: Any, kwargs: Any, options: dict[str, Any], send: Callable[..., Any]
    ) -> Any:
        runtime, started = self._runtime, time.monotonic()
        task = options.get("task_type") or runtime.app.tasks[spec.name]
        limit = max_waiting(runtime, spec.model)
        follows = bool(limit or spec.is_measured) and self._follows_accepted_work(options)
        headers, tenant, variant = _own_headers(options), "", ""
        if runtime.runs_tasks and (form := next_form(runtime, options)) is not Form.PACKED:
            headers.setdefault(FORM_HEADER, form.value)
        if spec.is_measured:
            tenant, variant = self._measure(spec, args, kwargs, headers, follows=follows)
        packer = packer_for(runtime.payloads, options.get("serializer") or task.serializer)
        args, kwargs = _pack(packer, args, kwargs, options, always_describe=True)
        if (payload := packer.payload) is not None:
            payload.seconds, headers[PAYLOAD_HEADER] = UNCLAIMED_SECONDS + _delay(options), payload.reference
        is_awaited = not (runtime.in_worker or options.get("group_id")) and self.results().is_in_use
        if is_awaited:
            headers[MAILBOX_HEADER] = self.mailbox().id
        headers |= self._times(spec.name, options)
        given = checked_deadline(options.pop("deadline", None))
        # A retry has its first message's header.
        if seconds := given or (None if DEADLINE_HEADER in headers else spec.deadline):
            headers[DEADLINE_HEADER] = headers[SENT_HEADER] + seconds
        options["task_id"] = options.get("task_id") or self.ids().new()
        options["headers"], options["router"] = headers, self._task_router
        producer = OutboxProducer(runtime, spec.model, payload, tenant, variant, None if follows else limit)
        flag = sending_to_gpu.set(True)
        try:
            result = send(spec.name, args, kwargs, options, producer)
        finally:
            sending_to_gpu.reset(flag)
        if is_awaited:
            result._announced_since = started
        if seconds:
            result._deadline = Deadline(spec.name, seconds, started + seconds)
        return result

    def _through_celery(
        self, name: str, args: Any, kwargs: Any, options: dict[str, Any], producer: OutboxProducer
    ) -> Any:
        events = self._events
        if options.get("producer") or options.get("connection") or options.get("publisher"):
            events = SentEvents(self._runtime.app, self._brokers.take_producer(name, options))
        # Celery hands every option on four more times, so those that are unset are left out.
        if options.get("task_type") is not None and not options.get("stamped_headers"):
            options = {option: value for option, value in options.items() if value is not None}
        options |= {"producer": producer, "event_dispatcher": events, "declare": []}
        return self._send_task(name, args, kwargs, **options)

    def _follows_accepted_work(self, options: dict[str, Any]) -> bool:
        """Whether it is a retry, a later step of a canvas, or a later member of a group.

        Those are never refused, so a canvas is accepted or refused whole, with its first task.
        """
        runtime = self._runtime
        if runtime.in_worker or options.get("parent_id") or options.get("retries"):
            return True
        if (group := _last_group.get()) and group == _outermost_group(options):
            return True
        # A chord's body and a replacement have their ids already. A task's own new call has none.
        return bool(options.get("task_id") and runtime.app.current_worker_task)

    def _measure(
        self, spec: TaskSpec, args: Any, kwargs: Any, headers: dict[str, Any], *, follows: bool
    ) -> tuple[str, str]:
        """Set the call's cost among `headers`, and return its tenant and its variant."""
        tenant = variant = ""
        try:
            args, kwargs = open_marked((args or (), kwargs or {}), self._runtime.payloads.unpack)
            tenant, variant, cost = measure(spec, args, kwargs)
            if spec.cost:
                headers[COST_HEADER] = cost
        except Exception:
            if not follows:  # Else nobody would hear of it here. The worker meets the same error.
                raise
        return tenant, variant

    def _send_ordinary(self, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        """Its message is touched only where Celery alone could not have sent it."""
        runtime = self._runtime
        serializer = options.get("serializer") or runtime.app.conf.task_serializer
        if runtime.runs_tasks and (form := form_to_name(runtime, options)):
            if name in runtime.app.tasks:
                options["headers"] = {**(options.get("headers") or {}), FORM_HEADER: form.value}
            elif form is Form.PLAIN:  # Its worker is another app's, and may have no gpuworkers either.
                args, kwargs = for_stock_reader((args, kwargs), serializer)
        if serializer == "pickle":
            return self._send_pickled(name, args, kwargs, options)
        if not runtime.app.current_worker_task and isinstance(args, list | tuple):
            args = _with_references_marked(args)
        packer = packer_for(runtime.payloads, serializer, native=True)
        args, kwargs = _pack(packer, args, kwargs, options, always_describe=False)
        headers = _own_headers(options)

        def send() -> Any:
            return self._publish(packer, name, args, kwargs, headers=headers, **options)

        if not runtime.in_worker:
            return send()
        try:
            return through_outage(send)
        except REDIS_ERRORS as error:
            raise SendError(explanation(error, runtime.app.connection_for_write().as_uri())) from error

    def _send_pickled(self, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        later = {key: options[key] for key in _SIGNATURE_OPTIONS if key in options}
        args, kwargs, later = escape((args, kwargs, later))
        return self._send_task(name, args, kwargs, **options | later)

    def _times(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        """Headers by Redis's clock, which workers go by, to replace those that Celery makes."""
        try:
            offset = self._runtime.connect().clock.offset()
        except BrokerError:  # The send itself reports the fault.
            offset = 0.0
        now = time.time() + offset
        headers: dict[str, Any] = {SENT_HEADER: now}
        if offset:
            expires = options.get("expires", self._runtime.app.tasks[name].expires)
            for header, seconds in (("eta", options.get("countdown") or None), ("expires", expires)):
                if isinstance(seconds, numbers.Real):
                    headers[header] = datetime.fromtimestamp(now + float(seconds), UTC).isoformat()
        return headers

    def _publish(self, packer: Packer, *args: Any, headers: dict[str, Any], **options: Any) -> Any:
        payloads = self._runtime.payloads
        if (payload := packer.payload) is None:
            return self._send_task(*args, **options, **({"headers": headers} if headers else {}))
        payload.seconds, reference = UNCLAIMED_SECONDS + _delay(options), payload.reference
        payloads.store(payload)
        try:
            return self._send_task(*args, **options, headers=headers | {PAYLOAD_HEADER: reference})
        except Exception:
            with suppress(*REDIS_ERRORS):
                payloads.keep([reference], GRACE_SECONDS)
            raise


def _outermost_group(options: Mapping[str, Any]) -> object:
    """A chain in a group has the group's id on its last step, and a chord in a group on its body."""
    later = options["chain"][0] if options.get("chain") else options.get("chord")
    outer = isinstance(later, dict) and _outermost_group(later.get("options") or {})
    return outer or options.get("group_id")


def _own_headers(options: dict[str, Any]) -> dict[str, Any]:
    """Take them out of `options`. A retry inherits its first message's, but not its payload or its cost."""
    if not (headers := options.pop("headers", None)):
        return {}
    return {name: value for name, value in headers.items() if name not in (PAYLOAD_HEADER, COST_HEADER)}


def _pack(
    packer: Packer, args: Any, kwargs: Any, options: dict[str, Any], *, always_describe: bool
) -> tuple[Any, Any]:
    """Return a call's arguments packed. The later steps among `options` are packed in place."""
    if isinstance(args or (), (list, tuple)) and isinstance(kwargs or {}, dict):
        given = (args or (), kwargs or {})
        args, kwargs = packer.pack_call(*given)
        if always_describe or args is not given[0] or kwargs is not given[1]:
            options.setdefault("argsrepr", brief(given[0]))
            options.setdefault("kwargsrepr", brief(given[1]))
    for option in filter(options.get, _SIGNATURE_OPTIONS):
        options[option] = pack_inline(options[option])
    return args, kwargs


def _with_references_marked(args: Sequence[Any]) -> Sequence[Any]:
    """A reader with no GpuPool gets a stored value's envelope, and may have an ordinary task open it."""
    if not any(map(is_reference, args)):
        return args
    return [Packed(each) if is_reference(each) else each for each in args]


def _delay(options: dict[str, Any]) -> float:
    eta = options.get("eta")
    if eta is not None and hasattr(eta, "timestamp"):
        return max(0.0, float(eta.timestamp()) - time.time())
    return max(0.0, float(options.get("countdown") or 0))
