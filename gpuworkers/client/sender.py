"""Stands in front of `app.send_task`, which every call, retry and canvas step goes through."""

import inspect
import numbers
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from celery import Celery
from celery.app.routes import Router as CeleryRouter
from kombu.exceptions import OperationalError

from ..broker.connection import REDIS_ERRORS, explanation
from ..broker.keys import is_routed_queue
from ..broker.messages import PAYLOAD_HEADER, SENT_HEADER
from ..broker.outage import through_outage
from ..broker.payloads import GRACE_SECONDS, UNCLAIMED_SECONDS
from ..errors import BrokerError
from ..runtime import Runtime
from ..values.envelope import Packed, Packer, brief, escape, is_reference, pack_inline
from .router import Router, queue_named

_SIGNATURE_OPTIONS = ("chain", "chord", "link", "link_error")
_POSITIONAL_OPTIONS = tuple(inspect.signature(Celery.send_task).parameters)[4:-1]
"""What may follow the name, `args` and `kwargs` in a call of `send_task`."""

sending_to_gpu: ContextVar[bool] = ContextVar("sending_to_gpu", default=False)


class SendError(BrokerError, OperationalError):
    """Also what stock Celery raises, which callers may already catch."""


class Sender:
    def __init__(self, runtime: Runtime) -> None:
        self.router = Router(runtime)
        self._runtime = runtime
        self._send_task: Callable[..., Any] = runtime.app.send_task

    def __call__(self, name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        runtime = self._runtime
        spec = runtime.tasks.get(name)
        options = dict(zip(_POSITIONAL_OPTIONS, more, strict=False), **options)
        if spec is None and (options.get("serializer") or runtime.app.conf.task_serializer) == "pickle":
            return self._send_pickled(name, args, kwargs, options)
        if spec is None and not runtime.app.current_worker_task and isinstance(args, list | tuple):
            args = _with_references_marked(args)

        # An ordinary task's message is touched only where Celery alone could not have sent it.
        packer = runtime.payloads.packer(native=spec is None)
        if isinstance(args or (), list | tuple) and isinstance(kwargs or {}, dict):
            given = (args or (), kwargs or {})
            args, kwargs = packer.pack_call(*given)
            if spec is not None or args is not given[0] or kwargs is not given[1]:
                options = {"argsrepr": brief(given[0]), "kwargsrepr": brief(given[1])} | options
        for option in _SIGNATURE_OPTIONS:
            if options.get(option):
                options[option] = pack_inline(options[option])
        # A retry inherits its first message's headers, but not its payload.
        headers = {k: v for k, v in (options.pop("headers", None) or {}).items() if k != PAYLOAD_HEADER}
        if spec is not None:
            headers |= self._times(name, options)
            self._route(spec.model, options)

        def send() -> Any:
            return self._publish(packer, name, args, kwargs, headers=headers, **options)

        if spec is None and not runtime.in_worker:
            return send()
        flag = sending_to_gpu.set(spec is not None)
        try:
            # A worker waits for Redis, since Celery would fail the chain whose next step it cannot send.
            return through_outage(send) if runtime.in_worker else send()
        except REDIS_ERRORS as error:
            raise SendError(explanation(error, runtime.app.connection_for_write().as_uri())) from error
        finally:
            sending_to_gpu.reset(flag)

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

    def _route(self, model: str, options: dict[str, Any]) -> None:
        """The app's own routes stay as they are, and a catch-all among them does not take GPU tasks."""
        app = self._runtime.app
        options["router"] = CeleryRouter([self.router], app.amqp.queues, app=app)
        options["declare"] = []
        queue = options.get("queue")
        if isinstance(queue, str) and is_routed_queue(queue, model):
            options["queue"] = queue_named(queue)

    def _publish(self, packer: Packer, *args: Any, headers: dict[str, Any], **options: Any) -> Any:
        payloads = self._runtime.payloads
        reference = payloads.store(packer, UNCLAIMED_SECONDS + _delay(options))
        if reference is None:
            return self._send_task(*args, **options, **({"headers": headers} if headers else {}))
        try:
            return self._send_task(*args, **options, headers=headers | {PAYLOAD_HEADER: reference})
        except Exception:
            with suppress(*REDIS_ERRORS):
                payloads.keep([reference], GRACE_SECONDS)
            raise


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
