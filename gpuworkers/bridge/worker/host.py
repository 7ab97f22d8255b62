"""A Celery worker as the engine's `Host`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from celery.utils.time import rate
from celery.worker import state as celery_state

from ...errors import GpuWorkersError
from ...frameworks.pinning import model_environment
from ...model.protocol import Boot, Preload
from ...model.revision import Revision
from ...runtime import Runtime
from ...scheduling.accounting import Card
from ...slot import Slot
from ...worker.code_versions import CodeVersions
from ...worker.delivery import Delivery
from ...worker.error_log import ErrorLog
from ...worker.events import Event, Shutdown
from ...worker.host import Serving
from ...worker.options import Options
from ...worker.process import ModelProcess, ModelRunner
from ..model.describe import describe, describe_afresh
from ..model.origin import origin_of
from ..model.timings import ServedBy
from .intake import CeleryIntake
from .reporter import CeleryReporter
from .revokes import is_revoked
from .solo import SoloRunner
from .task_events import TaskEvents

MODEL_PROCESS_MODULE = "gpuworkers.bridge.model.main"


class CeleryHost:
    def __init__(self, runtime: Runtime, worker: Any, options: Options) -> None:
        self.name: str = worker.hostname
        self._runtime, self._worker = runtime, worker
        self._model, self._solo = options.model.name, options.solo
        self._tasks = [runtime.app.tasks[spec.name] for spec in runtime.tasks_of(self._model)]
        self._task_events = TaskEvents(runtime.app, worker)
        self._origin = origin_of(runtime, self._model)
        self._as_started = describe(runtime, self._model)

    def make_intake(self, versions: CodeVersions) -> CeleryIntake:
        return CeleryIntake(self._runtime, self._model, self._worker, versions, self._task_events)

    def make_reporter(
        self, serving: Serving, errors: ErrorLog, post: Callable[[Event], None]
    ) -> CeleryReporter:
        return CeleryReporter(
            self._runtime, self._task_events, errors, lambda: ServedBy(self.name, *serving()), post
        )

    def start_runner(
        self, revision: Revision, slot: Slot, cards: Sequence[Card], kept: ModelProcess | None
    ) -> ModelRunner:
        worker = self._worker
        if self._solo:
            return SoloRunner(self._runtime, worker, slot, cards)
        environment = model_environment(slot, cards)
        process = kept or ModelProcess(MODEL_PROCESS_MODULE, environment)
        process.boot = Boot(
            self._origin, slot, self.name, worker.loglevel, worker.logfile, revision.config, environment
        )
        return process

    def preload(self, revision: Revision, slot: Slot, cards: Sequence[Card]) -> ModelProcess:
        # Libraries read their threads and platforms from the environment as they are imported.
        environment = {**model_environment(slot, cards), "CUDA_VISIBLE_DEVICES": ""}
        order = Preload(self._origin.sys_path, slot, revision.model.preload or ())
        return ModelProcess(MODEL_PROCESS_MODULE, environment, order)

    def read_app(self) -> tuple[Revision, tuple[str, ...]]:
        old = self._as_started
        new = describe_afresh(self._origin, self._model, old.revision.model.load_timeout)
        return old.reloaded(new, self._worker.max_tasks_per_child), old.changed_settings(new)

    def rate_limits(self) -> Mapping[str, float]:
        tasks = () if self._worker.disable_rate_limits else self._tasks
        return {task.name: limit for task in tasks if (limit := rate(task.rate_limit)) > 0}

    def revoked(self, deliveries: Sequence[Delivery]) -> Collection[str]:
        if not (celery_state.revoked or celery_state.revoked_stamps):
            return ()
        return {delivery.tag for delivery in deliveries if is_revoked(delivery.request)}

    def poll(self) -> Shutdown | None:
        self._task_events.follow_celery()
        # Celery's signal handlers set these to an exit status, which may be 0.
        if celery_state.should_terminate is not None:
            return Shutdown(at_once=True)
        return None if celery_state.should_stop is None else Shutdown()

    def on_ready(self) -> None:
        self._task_events.follow_celery()  # The first fetch may come before the next `poll`.
        self._worker.hub.call_soon(self._worker.on_model_ready)

    def on_stopped(self, error: GpuWorkersError | None) -> None:
        self._task_events.flush()
        if error is not None:
            celery_state.should_stop = error.exit_code
            self._worker.hub.call_soon(lambda: None)  # Wakes the hub, which then sees that.
