"""Takes a plain `delay` from Celery's message straight to the producer.

Between the two, `apply_async`, `send_task` and `send_task_message` merge thirty options and send three
signals, which is much of what a call costs its sender. They are passed over only where nobody could tell.
"""

from collections.abc import Mapping
from functools import cache, cached_property
from types import FunctionType, MethodType
from typing import Any

import msgspec
from celery import signals
from celery.app.routes import MapRoute

from ...processes.per_process import PerProcess
from ...runtime import Runtime
from ..upstream.app import router_of, setting
from ..upstream.sending import own_options
from .producer import OutboxProducer
from .publisher import retry_policy

_OF_THE_CALL = frozenset({"task_id", "deadline", "priority"})
_USUAL_TYPES = ((tuple, dict, str, int), (list, dict, str, int))
"""Of `args`, `kwargs`, `task_id` and `priority`."""
_TABLES = frozenset({MapRoute})
"""Any other kind of router is shown all of a call's options."""
_RARE = ("routing_key", "exchange", "expires", "compression", "delivery_mode")
"""Of a task's own options, those that are left to Celery."""


def is_watched(app: Any) -> bool:
    """Whether a receiver or a monitor is told of each task that has been sent."""
    has_receivers = signals.after_task_publish.receivers or signals.task_sent.receivers
    return bool(has_receivers or setting(app, "task_send_sent_event"))


class Shortcut:
    def __init__(self, runtime: Runtime) -> None:
        """Make it before `app.send_task` is replaced."""
        self._runtime, self._app = runtime, runtime.app
        self._has_own_send_task = "send_task" in vars(runtime.app)
        self._blanks = PerProcess(lambda: cache(self._blank_message))

    def is_open(
        self, task: Any, apply_async: Any, args: Any, kwargs: Any, options: Mapping[str, Any]
    ) -> bool:
        """It is asked for each call, since Sentry and the like may patch Celery at any time."""
        runtime, app = self._runtime, self._app
        if not _OF_THE_CALL.issuperset(options) or any(map(own_options(task).get, _RARE)):
            return False
        given = (args or (), kwargs or {}, options.get("task_id") or "", options.get("priority", 0))
        if tuple(map(type, given)) not in _USUAL_TYPES:
            return False
        if task.soft_time_limit and task.time_limit and task.soft_time_limit > task.time_limit:
            return False
        if runtime.runs_tasks or app.current_worker_task:  # It would be that task's child.
            return False
        if signals.before_task_publish.receivers or is_watched(app):
            return False
        if self._has_own_send_task or app.send_task is not runtime.sender or task.name not in runtime.tasks:
            return False
        amqp = self._amqp
        if self._protocol != 2 or not _TABLES.issuperset(map(type, router_of(app).routes)):
            return False
        return _are_celerys(
            apply_async,
            task.shadow_name,
            type(app).send_task,
            amqp.create_task_message,
            amqp.send_task_message,
        )

    def send(
        self, name: str, args: Any, kwargs: Any, options: dict[str, Any], producer: OutboxProducer
    ) -> Any:
        """What `Celery.send_task` does with the options that the `Sender` has added."""
        task, task_id = options["task_type"], options["task_id"]
        app, own, blank = self._app, own_options(task), self._blanks()(task)
        wishes = {"queue": own["queue"], "priority": options.get("priority", own["priority"])}
        route = options["router"].route(wishes, name, args, kwargs, task)
        if not task.ignore_result:
            app.backend.on_task_call(producer, task_id)
        producer.encode = msgspec.json.encode  # Nothing but its body can hold one of kombu's own types.
        producer.publish(
            (args, kwargs, blank.body[2]),
            routing_key=route["queue"].name,
            priority=route["priority"],
            serializer=own["serializer"] or app.conf.task_serializer,
            headers={
                **blank.headers,
                "id": task_id,
                "root_id": task_id,
                "ignore_result": task.ignore_result,
                "argsrepr": options["argsrepr"],
                "kwargsrepr": options["kwargsrepr"],
                **options["headers"],
            },
            correlation_id=task_id,
            reply_to=app.thread_oid,
            **self._defaults,
        )
        result = task.AsyncResult(task_id)
        result.ignored = task.ignore_result
        return result

    @cached_property
    def _amqp(self) -> Any:
        return self._app.amqp

    @cached_property
    def _protocol(self) -> Any:
        return self._app.conf.task_protocol

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        """Celery too reads these only once."""
        conf, policy = self._app.conf, retry_policy(self._app)
        return {
            "compression": conf.task_compression,
            "delivery_mode": conf.task_default_delivery_mode,
            "retry": policy is not None,
            "retry_policy": policy,
        }

    def _blank_message(self, task: Any) -> Any:
        """Celery's own, for a call with no id and no arguments. Its `origin` names the process."""
        limits = {name: own_options(task)[name] for name in ("time_limit", "soft_time_limit")}
        return self._amqp.create_task_message("", task.name, **limits)


def _are_celerys(*methods: Any) -> bool:
    """A wrapper may copy a function's name and module, but not its globals."""
    for method in methods:
        function = method.__func__ if type(method) is MethodType else method
        if type(function) is not FunctionType or function.__globals__.get("__package__") != "celery.app":
            return False
    return True
