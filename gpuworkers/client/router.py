"""Picks the queue for each call of a GPU task."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from kombu import Queue

from ..broker.connection import REDIS_ERRORS
from ..broker.keys import BULK_PRIORITY, is_routed_queue, shared_queue
from ..broker.registry import Registry
from ..runtime import Runtime
from ..scheduling.routing import Routes

logger = logging.getLogger(__name__)

SNAPSHOT_SECONDS = 0.5
EXTRA_QUEUES_SECONDS = 5.0
_UNSERVED = (
    "task_routes sends %(task)s to the queue %(queue)r, which no worker of model %(model)r serves, so it "
    "goes to the model's own queues. Leave it out of task_routes, or start a worker with -Q %(queue)s."
)


@lru_cache(maxsize=4096)
def queue_named(name: str) -> Queue:
    """Reached through the nameless exchange, so that no binding is ever left behind."""
    return Queue(name, routing_key=name, no_declare=True)


def clamp_priority(priority: Any) -> int:
    """As kombu's Redis transport reads it."""
    try:
        return max(0, min(int(priority or 0), BULK_PRIORITY))
    except (TypeError, ValueError):
        return 0


class Router:
    """Takes the place of Celery's router for GPU tasks.

    Any thread may use it. It has no lock, which a fork could catch held: a race only blurs an estimate.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._routes: dict[str, Routes] = {}
        self._refreshed: dict[str, float] = {}
        self._extra_queues: dict[str, tuple[float, set[str]]] = {}
        self._warned: set[object] = set()

    def route(self, options: dict[str, Any], name: str, args: Any, kwargs: Any, task: Any) -> dict[str, Any]:
        """Called by `send_task`. A queue that the call or the task names wins over all else."""
        spec = self._runtime.tasks[name]
        model = spec.model
        self.refresh(model)
        routed, priority = self.from_task_routes(name, args, kwargs, options, task)
        if options.get("priority") is None and priority is not None:
            options["priority"] = priority
        queue = self._named_by(options) or self.if_served(name, routed)
        # Card queues are for ordinary calls. Priorities and turns hold across cards only in the shared one.
        if not (queue or options.get("priority") or spec.fair_by) and model in self._routes:
            queue = self._routes[model].choose(time.monotonic())
        return options | {"queue": queue_named(queue or shared_queue(model)), "exchange": None}

    def from_task_routes(
        self, name: str, args: Any, kwargs: Any, options: dict[str, Any], task: Any
    ) -> tuple[str | None, int | None]:
        """The queue and the priority that the app's `task_routes` give a call. It does no I/O."""
        router = self._runtime.app.amqp.router
        route = router.routes and router.lookup_route(name, args, kwargs, options, task)
        if not route:
            return None, None
        return (route, None) if isinstance(route, str) else (self._named_by(route), route.get("priority"))

    def if_served(self, name: str, queue: str | None) -> str | None:
        """A queue from `task_routes`, unless it is only for ordinary workers, as that of a catch-all is."""
        model = self._runtime.tasks[name].model
        if queue is None or is_routed_queue(queue, model):
            return queue
        looked, served = self._extra_queues.get(model, (-math.inf, set()))
        if time.monotonic() - looked >= EXTRA_QUEUES_SECONDS:
            with suppress(*REDIS_ERRORS):
                workers = Registry(self._runtime.connect()).workers(model)
                served = {each for worker in workers for each in worker.extra_queues}
            self._extra_queues[model] = (time.monotonic(), served)
        if queue in served:
            return queue
        if (name, queue) not in self._warned:
            self._warned.add((name, queue))
            logger.warning(_UNSERVED, {"task": name, "queue": queue, "model": model})
        return None

    def _named_by(self, options: Mapping[str, Any]) -> str | None:
        if queue := options.get("queue"):
            return str(getattr(queue, "name", queue))
        if (exchange := options.get("exchange")) and (key := options.get("routing_key")):
            binding = (getattr(exchange, "name", exchange), key)
            for each in self._runtime.app.amqp.queues.values():
                if each.exchange and (each.exchange.name, each.routing_key) == binding:
                    return str(each.name)
        return None

    def refresh(self, model: str) -> None:
        """Take a new snapshot, unless this one is recent."""
        now = time.monotonic()
        if now - self._refreshed.get(model, -SNAPSHOT_SECONDS) < SNAPSHOT_SECONDS:
            return
        self._refreshed[model] = now
        try:
            snapshot = Registry(self._runtime.connect()).snapshot(model)
        except REDIS_ERRORS:  # The shared queue is always right, and the send itself reports the fault.
            self._routes[model] = Routes([], 0, now)
            return
        self._routes[model] = Routes(snapshot.workers, snapshot.shared_waiting, now)
        if not snapshot.staffed and model not in self._warned:
            self._warned.add(model)
            remedy = snapshot.note or f"Start one with `gpuworkers up` or `celery worker --model {model}`."
            logger.warning("Model %r has no worker, so its tasks will wait. %s", model, remedy)
