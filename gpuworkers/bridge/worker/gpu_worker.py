"""Celery's `Worker`, as it is when it serves a model."""

import logging
import os
import socket
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from typing import Any, NoReturn

from celery import concurrency
from celery.exceptions import CPendingDeprecationWarning
from celery.utils.nodenames import default_nodename, host_format
from celery.utils.text import str_to_list

from ...broker.connection import explained
from ...broker.keys import is_routed_queue
from ...broker.registry import Registry
from ...errors import ConfigError, GpuWorkersError
from ...runtime import Runtime, runtime_of
from ...scheduling.scaling import most_lacking
from ...settings.schema import ModelSettings
from ...worker.engine import Engine
from ...worker.options import Options
from ...worker.starting import Starting
from ..support import require_supported
from ..upstream.mingle import mingle_apart
from . import control
from .celery_parts import ControlOnlyConsumer, EngineStep, ModelPool
from .differences import differences_in_use
from .hiding import hide_cards_from_this_worker
from .host import CeleryHost
from .relay import RelayStep, relayed_queues

logger = logging.getLogger(__name__)


class GpuWorker:
    """Mixed in ahead of the app's own `Worker` class."""

    app: Any
    hostname: str
    consumer: Any
    max_tasks_per_child: int | None
    engine: Engine

    def __init__(self, hostname: str | None = None, model: str | None = None, **flags: Any) -> None:
        runtime = runtime_of(self.app)
        runtime.in_worker = True
        runtime.worker_flags = dict(flags, model=model)
        self._stock: Any = super()
        try:
            hide_cards_from_this_worker()
            self._open(runtime, hostname, model, flags)
            self._starting.once_redis_is_up(self.engine.reserve)
        except GpuWorkersError as error:
            self._exit(error)

    def _open(self, runtime: Runtime, hostname: str | None, model: str | None, flags: dict[str, Any]) -> None:
        self.app.loader.init_worker()
        for module in str_to_list(flags.get("include")) or ():
            self.app.loader.import_task_module(module)
        bounds = {each.name: each.replicas for each in runtime.all_models()}
        if model is not None:
            runtime.model(model)
        solo = _is_solo(self.app, flags)
        self._starting = Starting(runtime, "worker", [model] if model else list(bounds), logger.warning)
        broker = self._starting.once_redis_is_up(runtime.connect)
        if runtime.has_two_brokers:
            require_supported(self.app)
        # Workers that choose in the same instant take turns, and each registers before the next looks.
        with explained(broker.address), broker.lock("choice") if model is None else nullcontext():
            workers = Counter(
                broker.keys.qualified(each.namespace, each.model or "") for each in Registry(broker).holders()
            )
            settings = runtime.model(model or most_lacking(bounds, workers))
            if hostname in (None, host_format(default_nodename(None))):
                hostname = f"{settings.name}-{os.urandom(2).hex()}@{socket.gethostname()}"
            queues = _extra_queues(runtime, settings, flags)
            if relayed_queues(runtime, settings):
                self.app.steps["consumer"].add(RelayStep)
            tasks = [spec.name for spec in runtime.tasks_of(settings.name)]
            differences = differences_in_use(self.app, tasks, flags)
            self._configure_celery(hostname, solo, flags)  # It changes some settings, and sets up the log.
            for line in differences:
                logger.warning("%s", line)
            options = Options(
                model=replace(settings, max_tasks=settings.max_tasks or self.max_tasks_per_child),
                solo=solo,
                gpu=flags.get("gpu"),
                queues=queues,
                standby=bool(flags.get("standby")),
                planned=flags.get("planned"),
                neighbours=flags.get("neighbours"),
            )
            self.engine = Engine(runtime, CeleryHost(runtime, self, options), options)
            self._starting.once_redis_is_up(self.engine.registration.start)
        control.install(self.engine, broker)
        unserved = [
            name for name, each in bounds.items() if each.max and not workers[name] and name != settings.name
        ]
        if unserved and not flags.get("neighbours"):
            logger.warning(
                "No worker yet for: %s. Start each with --model NAME, or use `gpuworkers up`.",
                ", ".join(unserved),
            )

    def _configure_celery(self, hostname: str | None, solo: bool, flags: dict[str, Any]) -> None:
        self.app.conf.update(
            broker_channel_error_retry=True, worker_cancel_long_running_tasks_on_connection_loss=False
        )
        self.app.steps["worker"].add(EngineStep)
        ours = {
            "pool_cls": "solo" if solo else ModelPool,
            "concurrency": 1,
            "consumer_cls": ControlOnlyConsumer,
        }
        self._stock.__init__(hostname=hostname, **(flags | ours | {"pool": None}))
        mingle_apart(self.consumer)
        warnings.filterwarnings(
            "ignore", "(?s).*worker_cancel_long_running_tasks", CPendingDeprecationWarning
        )

    def setup_queues(self, include: Any, exclude: Any = None) -> None:
        """Celery's own consumer takes from no queue. The engine fetches under its lease."""
        queues = self.app.amqp.queues
        queues.deselect(list(queues))

    def on_consumer_ready(self, consumer: Any) -> None:
        self.engine.begin()

    def on_model_ready(self) -> None:
        """`worker_ready` and the "ready" line wait for the model."""
        self._stock.on_consumer_ready(self.consumer)

    def start(self) -> None:
        try:
            self._stock.start()
        finally:
            self.engine.join()
        if self.engine.error is not None:
            self._exit(self.engine.error)
        self.engine.close(None)

    def _exit(self, error: GpuWorkersError) -> NoReturn:
        if hasattr(self, "engine"):
            self.engine.close(error)
        print(f"Error: {error}", file=sys.__stderr__, flush=True)
        sys.exit(error.exit_code)


def _extra_queues(runtime: Runtime, model: ModelSettings, flags: dict[str, Any]) -> list[str]:
    named = dict.fromkeys([*model.queues, *(str_to_list(flags.get("queues")) or ())])
    queues = [queue for queue in named if not is_routed_queue(queue, model.name)]
    for queue, other in product(queues, runtime.models):
        if is_routed_queue(queue, other):
            raise ConfigError(
                f"{queue} is a queue of model {other!r}, so a worker of {model.name!r} cannot serve it. "
                "Leave it out of `queues` and -Q."
            )
    return queues


def _is_solo(app: Any, flags: dict[str, Any]) -> bool:
    """The pool and concurrency that the app sets are for its ordinary workers, and are passed over."""
    chosen = concurrency.get_implementation(
        flags.get("pool") or flags.get("pool_cls") or app.conf.worker_pool
    )
    if chosen is concurrency.get_implementation("solo"):
        return True
    if chosen not in map(concurrency.get_implementation, ("prefork", app.conf.worker_pool)):
        raise ConfigError(
            f"A GPU worker cannot use the pool {chosen.__module__}. Drop --pool, or use --pool=solo."
        )
    harmless = (None, 0, 1, "1", app.conf.worker_concurrency)
    if flags.get("autoscale") or flags.get("concurrency") not in harmless:
        raise ConfigError(
            "A GPU worker runs one call at a time. Drop --concurrency and --autoscale, "
            "and start more workers, or set `replicas` and use `gpuworkers up`."
        )
    return False
