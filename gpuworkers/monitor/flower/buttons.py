"""Flower's buttons, which by themselves report success for what a GPU worker cannot do or hear."""

from contextlib import suppress
from typing import Any

from celery import states
from flower.api import control
from tornado.escape import xhtml_escape, xhtml_unescape
from tornado.web import authenticated

from ...errors import BrokerError
from .handler import PoolHandler, Refusal


class _ForOneWorker(PoolHandler):
    def worker_name(self, subject: str) -> str:
        return subject

    @authenticated
    async def post(self, subject: str) -> None:
        name = self.worker_name(subject)
        with suppress(BrokerError):  # Commands go through the app's broker, which may be another.
            if await self.watch.is_gone(name):
                raise Refusal(404, f"The worker {name} is gone. The GPUs page lists those that are alive.")
        await super().post(subject)


class _ForOneTask(_ForOneWorker):
    def worker_name(self, subject: str) -> str:
        return xhtml_unescape(self.get_argument("workername", required=True))


class TimeLimitsButton(_ForOneTask, control.TaskTimout):
    """Flower's script takes this one refusal for HTML, and shows nothing if it is plain text."""

    def write(self, chunk: Any) -> None:
        is_for_script = isinstance(chunk, str) and "X-Requested-With" in self.request.headers
        super().write(f"<p>{xhtml_escape(chunk)}</p>" if is_for_script else chunk)


class RateLimitButton(_ForOneTask, control.TaskRateLimit):
    pass


class RevokeButton(PoolHandler, control.TaskRevoke):
    @authenticated
    async def post(self, task_id: str) -> None:
        task = self.application.events.state.tasks.get(task_id)
        if self.get_argument("terminate", default=False, type=bool) and await self._is_out_of_reach(task):
            raise Refusal(
                409,
                f"{task.worker.hostname} runs under --pool=solo, where nothing can end a call that has "
                "started. Wait for it, or kill that worker and then revoke the task.",
            )
        await super().post(task_id)

    async def _is_out_of_reach(self, task: Any) -> bool:
        """A generator stops at its next yield, even under --pool=solo."""
        if task is None or task.state != states.STARTED or task.worker is None:
            return False
        spec = self.watch.runtime.tasks.get(task.name)
        with suppress(BrokerError):
            worker = await self.watch.worker(task.worker.hostname)
            return worker is not None and worker["pool"] == "solo" and not (spec and spec.streams)
        return False


_FOR_ONE_WORKER = {
    "shutdown": control.WorkerShutDown,
    "pool/restart": control.WorkerPoolRestart,
    "pool/grow": control.WorkerPoolGrow,
    "pool/shrink": control.WorkerPoolShrink,
    "pool/autoscale": control.WorkerPoolAutoscale,
    "queue/add-consumer": control.WorkerQueueAddConsumer,
    "queue/cancel-consumer": control.WorkerQueueCancelConsumer,
}
BUTTONS: dict[str, type] = {
    r"/api/task/timeout/(.+)": TimeLimitsButton,
    r"/api/task/rate-limit/(.+)": RateLimitButton,
    r"/api/task/revoke/(.+)": RevokeButton,
    **{
        rf"/api/worker/{path}/(.+)": type(stock.__name__, (_ForOneWorker, stock), {})
        for path, stock in _FOR_ONE_WORKER.items()
    },
}
"""By path."""
