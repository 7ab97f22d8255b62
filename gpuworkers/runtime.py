"""What one `GpuPool` knows, for the layers below it. Nothing is read or connected until it is needed."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .calls.parent import models_under_way
from .declarations import Model, TaskSpec
from .errors import ConfigError, GpuWorkersError, suggest
from .processes.per_process import PerProcess
from .settings.home import state_folder
from .settings.project import Project
from .settings.schema import ModelSettings, Settings, model_settings
from .variants.cache import Surroundings, VariantCache
from .variants.declaration import Variants

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from .broker.connection import Broker
    from .broker.payloads import Payloads

CONFIG_VARIABLE = "GPUWORKERS_CONFIG"
BROKER_VARIABLE = "GPUWORKERS_BROKER_URL"

RUNTIMES: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


class Runtime:
    def __init__(
        self,
        app: Any,
        config: str | os.PathLike[str] | None,
        broker: str | None,
        open_broker: "Callable[[Any, str | None, str], Broker]",
        project: Project,
    ) -> None:
        self.app = app
        self.project = project
        self._open_broker = open_broker
        self._config = None if config is None else Path(config).absolute()
        self.broker_url = os.environ.get(BROKER_VARIABLE) or broker
        """The Redis of the GPU queues and the registry, where it is not simply the app's broker."""
        self.models: dict[str, Model[Any]] = {}
        self.tasks: dict[str, TaskSpec] = {}
        self.loaded: dict[str, object] = {}
        """The models that live in this process."""
        self.variants: dict[str, Variants] = {}
        self.variant_caches: dict[str, VariantCache] = {}
        """Both by model. The caches are of those that are `loaded`."""
        self.inline_threads: dict[object, ThreadPoolExecutor] = {}
        """Where awaited calls run under `inline()`. A pool's threads end once it is dropped."""
        self.in_worker = False
        """Whether this process is a GPU worker or its model process. Those wait out an outage."""
        self.in_ordinary_worker = False
        """Whether this process is a worker with no model, or one of its pool."""
        self.worker_flags: dict[str, Any] = {}
        """What a GPU worker was started with, by the names of `celery worker`'s parameters."""
        self.models_only = False
        """Whether a worker with no --model takes one, since the app has no ordinary tasks."""
        self.uses_models = True
        """Whether this process may call or serve the app's models. If not, their names cannot clash."""
        self.sender: Any = None
        """The bridge's `Sender`. Others may wrap `app.send_task`, where it is installed."""
        self._broker: Broker | None = None
        self._connecting = PerProcess(lambda: threading.RLock())  # A signal handler may call meanwhile.
        app._gpuworkers = self
        RUNTIMES.add(self)

    @cached_property
    def settings(self) -> Settings:
        from .settings.config_file import load_settings

        chosen = os.environ.get(CONFIG_VARIABLE)
        return load_settings(Path(chosen) if chosen else self._config)

    @property
    def private_broker(self) -> bool:
        return not (self.broker_url or self.app.conf.broker_write_url or self.app.conf.broker_read_url)

    @cached_property
    def namespace(self) -> str:
        """What this project's keys start with in the private Redis, unless the app sets its own prefix."""
        if not self.private_broker or self.app.conf.broker_transport_options.get("global_keyprefix"):
            return ""
        from .broker.namespaces import namespace_of

        return namespace_of(self.project, lambda: [model.name for model in self.all_models()])

    @property
    def has_two_brokers(self) -> bool:
        """Whether ordinary tasks, remote control and events use another broker than the GPU queues do."""
        return bool(self.broker_url) and self.app.conf.broker_write_url not in (None, "", self.broker_url)

    @property
    def runs_tasks(self) -> bool:
        return self.in_worker or self.in_ordinary_worker

    @property
    def waits_for_redis(self) -> bool:
        """Whether to wait out an outage of the GPU queues' Redis, since an error would fail accepted work."""
        return self.in_worker or (self.in_ordinary_worker and self.has_two_brokers)

    def connect(self) -> "Broker":
        """The Redis of the GPU queues."""
        if self._broker is not None:
            return self._broker
        from .broker.namespaces import refuse_clash

        url, namespace = self.broker_url if self.has_two_brokers else None, self.namespace
        with self._connecting():
            if self._broker is None:
                broker = self._open_broker(self.app, url, namespace)
                if self.uses_models:
                    refuse_clash(broker, self.project, self.models)
                self._broker = broker
            return self._broker

    @contextmanager
    def connected(self) -> Iterator["Broker"]:
        """`connect`, for a block in which a fault of Redis's becomes a `BrokerError` with its remedy."""
        from .broker.connection import explained

        broker = self.connect()
        with explained(broker.address):
            yield broker

    @cached_property
    def payloads(self) -> "Payloads":
        from .broker.payloads import Payloads

        folder = self.settings.payload_dir or (state_folder("payloads") if self.private_broker else None)
        return Payloads(folder, self.connect)

    def model(self, name: str) -> ModelSettings:
        if name not in self.models:
            raise ConfigError(f"Unknown model {name!r}. {suggest(name, self.models)}")
        model = model_settings(name, self.models[name]._declared, self.settings.models.get(name, {}))
        if name in self.variants:
            self.variants[name].require_room(model.memory)
        return model

    def variant_cache(self, model: str) -> VariantCache:
        if model not in self.variants:
            raise ConfigError(f"Model {model!r} has no variants. Declare them with @{model}.variants.")
        if model not in self.loaded:
            raise GpuWorkersError(
                f"Model {model!r} is not loaded in this process. Use its variants in one of its own tasks."
            )
        if model not in self.variant_caches:
            around = Surroundings()
            if self.app.conf.task_always_eager:
                around = Surroundings(is_outside_tasks=lambda: model not in models_under_way.get())
            cache = VariantCache(self.variants[model], self.loaded[model], around)
            self.variant_caches.setdefault(model, cache)  # Under `inline()`, another thread may be first.
        return self.variant_caches[model]

    def holding(self, model: str, variant: str) -> AbstractContextManager[Any]:
        """What a task's function is given first: the variant, or with "" what the hook returned."""
        return self.variant_cache(model).holding(variant) if variant else nullcontext(self.loaded[model])

    def all_models(self) -> list[ModelSettings]:
        """Every model, once the app's task modules are imported and the config file agrees with them."""
        self.app.loader.import_default_modules()
        for name in self.settings.models.keys() - self.models.keys():
            hint = suggest(name, self.models)
            raise ConfigError(
                f"{self.settings.path}: [models.{name}] is not a model of the app {self.app.main!r}. {hint}"
            )
        return [self.model(name) for name in self.models]

    def tasks_of(self, model: str) -> list[TaskSpec]:
        return [spec for spec in self.tasks.values() if spec.model == model]

    def batch_size(self, spec: TaskSpec) -> int:
        """The most items in one call of the task's function, or of an async one, the most calls at once."""
        if spec.batch is None:
            return spec.concurrency or 1
        return spec.within_sizes(self.settings.models.get(spec.model, {}).get("batch", spec.batch))


def runtime_of(app: Any) -> Runtime:
    runtime: Runtime | None = getattr(app, "_gpuworkers", None)
    if runtime is None:
        raise ConfigError(
            f"The Celery app {app.main!r} has no GpuPool. Add `gpu = GpuPool(app)` to its module."
        )
    return runtime
