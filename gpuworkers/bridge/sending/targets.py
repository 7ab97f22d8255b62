"""Reads a task's Celery options and the app's routes into what a sender needs to know."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from kombu import Queue

from ...client.binding import Args, Kwargs, Target
from ...client.router import IF_SERVED, Router
from ...runtime import Runtime
from .. import serializers
from ..priorities import Priorities
from ..upstream.app import router_of


@lru_cache(maxsize=4096)
def queue_named(name: str) -> Queue:
    """Reached through the nameless exchange, so that no binding is ever left behind."""
    return Queue(name, routing_key=name, no_declare=True)


def max_waiting(runtime: Runtime, model: str) -> int | None:
    """The setting, without the cost of checking all the model's others."""
    declared = runtime.models[model]._declared.get("max_waiting")
    limit: int | None = runtime.settings.models.get(model, {}).get("max_waiting", declared)
    return limit


def target_of(runtime: Runtime, task: Any) -> Target:
    app, spec = runtime.app, runtime.tasks[task.name]
    check_arguments, schemas = task.__header__ if task.typing else None, task.gpuworkers_schemas
    priorities = runtime.sender.priorities

    def check(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if check_arguments is not None:
            check_arguments(*args, **kwargs)
        return (args, kwargs) if schemas is None else schemas.for_sending(args, kwargs)

    def route(args: Args, kwargs: Kwargs) -> tuple[str, int]:
        queue, priority = getattr(task, "queue", ""), task.priority
        if queue or router_of(app).routes:
            queue, priority = _wanted(
                app, task.name, args, kwargs, {"queue": queue, "priority": priority}, task
            )
        return queue or "", priorities.of_option(priority) if priority else priorities.default

    arguments, results = serializers.for_arguments(app, task.serializer), serializers.for_results(app)
    return Target(
        spec, runtime.batch_size(spec), max_waiting(runtime, spec.model), arguments, results, check, route
    )


class TaskRouter:
    """Takes the place of Celery's router for GPU tasks."""

    def __init__(self, runtime: Runtime, router: Router, priorities: Priorities) -> None:
        self._runtime, self._router, self._priorities = runtime, router, priorities

    def route(self, options: dict[str, Any], name: str, args: Any, kwargs: Any, task: Any) -> dict[str, Any]:
        wanted, priority = _wanted(self._runtime.app, name, args, kwargs, options, task)
        if priority is not None:
            options["priority"] = priority
        rank = self._priorities.of_option(priority) if priority else self._priorities.default
        # Priorities and turns hold across cards only in the shared queue.
        by_card = not (rank or self._runtime.tasks[name].fair_by)
        queue = self._router.queue_for(name, wanted, by_card=by_card)
        return options | {"queue": queue_named(queue), "exchange": None}


def named_queue(app: Any, name: str) -> str:
    """The queue that a task's own options or `task_routes` give it, if any."""
    task = app.tasks[name]
    return _wanted(app, name, (), {}, {"queue": getattr(task, "queue", "")}, task)[0].removeprefix(IF_SERVED)


def _wanted(
    app: Any, name: str, args: Any, kwargs: Any, options: Mapping[str, Any], task: Any
) -> tuple[str, Any]:
    """A queue and a priority. Those of the call or of the task win over those of `task_routes`."""
    router, queue, priority = router_of(app), _named_by(app, options), options.get("priority")
    if route := router.routes and router.lookup_route(name, args, kwargs, options, task):
        route = {"queue": route} if isinstance(route, str) else route
        if not queue and (routed := _named_by(app, route)):
            queue = IF_SERVED + routed
        priority = route.get("priority") if priority is None else priority
    return queue, priority


def _named_by(app: Any, options: Mapping[str, Any]) -> str:
    if queue := options.get("queue"):
        return str(getattr(queue, "name", queue))
    if (exchange := options.get("exchange")) and (key := options.get("routing_key")):
        binding = (getattr(exchange, "name", exchange), key)
        for each in app.amqp.queues.values():
            if each.exchange and (each.exchange.name, each.routing_key) == binding:
                return str(each.name)
    return ""
