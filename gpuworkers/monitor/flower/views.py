"""The GPUs page, and those of Flower's that we extend."""

import asyncio
import time
from collections import UserString
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flower.api.tasks import GetQueueLengths
from flower.views.broker import BrokerView
from flower.views.monitor import Metrics
from flower.views.tasks import TaskView
from flower.views.workers import WorkerView
from prometheus_client import generate_latest
from tornado.routing import URLSpec
from tornado.web import authenticated

from ...errors import BrokerError
from ..metrics import PoolCollector
from .buttons import BUTTONS
from .dead_letters import DeadLettersPage
from .handler import PoolHandler
from .stored_tasks import mark_revoked, stored_task
from .watch import PoolWatch


def routes(watch: PoolWatch) -> list[URLSpec]:
    given = {"watch": watch}
    return [
        URLSpec(r"/gpus", GpusPage, given, name="gpus"),
        URLSpec(r"/gpus/pool", GpusFragment, given, name="gpus-pool"),
        URLSpec(r"/gpus/dead", DeadLettersPage, given, name="gpus-dead"),
        URLSpec(r"/worker/(.+)", FreshWorkerPage, given),
        URLSpec(r"/task/(.+)", TaskPage, given),
        URLSpec(r"/broker", BrokerPage, given),
        URLSpec(r"/api/queues/length", QueueLengths, given),
        URLSpec(r"/metrics", PoolMetrics, given),
        *(URLSpec(path, handler, given) for path, handler in BUTTONS.items()),
    ]


class GpusPage(PoolHandler):
    """It goes on refreshing itself while Redis is away."""

    template = "gpus.html"

    @authenticated
    async def get(self) -> None:
        status, trouble = None, None
        try:
            status = await self.watch.read(history=True)
        except BrokerError as error:
            trouble = str(error)
        self.set_header("Cache-Control", "no-store")
        self.render(self.template, status=status, trouble=trouble)


class GpusFragment(GpusPage):
    template = "gpus-pool.html"


class FreshWorkerPage(PoolHandler, WorkerView):
    """Flower's own shows the state and the figures from the visit before, even of a worker that has died."""

    @authenticated
    async def get(self, name: str) -> None:
        if name not in self.application.workers:  # An outage may be why.
            await self.from_redis(self.watch.read())
        if await self.from_redis(self.watch.is_gone(name)):
            self.render("worker-gone.html", name=name, gone=True)
            return
        is_ours, fresh_since = self.watch.is_ours(name), time.time() - self.application.inspector.timeout
        await self.application.update_workers(name)
        if is_ours and self.application.workers[name]["timestamp"] < fresh_since:
            self.render("worker-gone.html", name=name, gone=False)
            return
        if is_ours:  # The first may have joined an inspection that was answered before this visit.
            await self.application.update_workers(name)
        await super().get(name)

    def render(self, template: str, **values: Any) -> None:
        if (worker := values.get("worker")) and "gpuworkers" in (stats := worker["stats"]):
            # The page capitalises each `str` and drops its hyphens, which would garble these.
            pool = stats["pool"]
            names = ("implementation", "model", "version", "gpu", "card")
            exact = {key: UserString(pool[key]) for key in names if pool.get(key)}
            values["worker"] = worker | {"stats": stats | {"pool": pool | exact}}
        super().render(template, **values)


class TaskPage(PoolHandler, TaskView):
    """Flower knows a task only from events. One that waits has sent none, and dead letters outlive it."""

    @authenticated
    async def get(self, task_id: str) -> None:
        runtime, heard = self.watch.runtime, self.application.events.state
        if (task := heard.tasks.get(task_id)) is None:
            task = await self.from_redis(asyncio.to_thread(stored_task, runtime, task_id))
        else:
            with suppress(BrokerError):
                await mark_revoked(runtime, heard, [task])
        if task is None:
            super().get(task_id)
        else:
            self.render(
                "task.html", task=self.format_task(task), read_only=self.application.options.read_only
            )


class _WithGpuQueues(PoolHandler):
    """Flower measures only the queues that it has seen a worker consume, and only on the app's broker."""

    @authenticated
    async def get(self) -> None:
        status = await self.from_redis(self.watch.read())
        self._ours = {queue["name"]: queue["waiting"] for queue in status["queues"]}
        await super().get()

    def get_broker(self) -> "_WithGpuQueues":
        """Flower asks it for nothing but `queues`."""
        return self

    async def queues(self, names: Sequence[str]) -> list[dict[str, Any]]:
        ours = self._ours
        others = [name for name in names if name not in ours and name.partition("@")[0] not in ours]
        found = await self._apps_broker().queues(others) if others else []
        found += [{"name": name, "messages": count, "messages_ready": count} for name, count in ours.items()]
        return sorted(found, key=lambda queue: queue["name"])

    def _apps_broker(self) -> Any:
        broker = super().get_broker()
        if namespace := self.watch.runtime.namespace:  # Flower knows only of a prefix in the app's settings.
            broker.broker_prefix = namespace
        return broker


class BrokerPage(_WithGpuQueues, BrokerView):
    pass


class QueueLengths(_WithGpuQueues, GetQueueLengths):
    pass


class PoolMetrics(Metrics):
    def initialize(self, watch: PoolWatch) -> None:
        self._collector = PoolCollector(watch.observer)

    async def get(self) -> None:
        await super().get()
        self.write(await asyncio.to_thread(generate_latest, self._collector))
