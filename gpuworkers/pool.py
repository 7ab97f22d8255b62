"""`GpuPool`: the one object that a user's app needs."""

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, overload

import click
from celery import Celery

from .bridge.connection import open_broker
from .bridge.sending.body import task_body
from .bridge.sending.errbacks import reopening_failures
from .bridge.sending.gathering import gather_in_place
from .bridge.sending.schemas import Schemas
from .bridge.sending.task import GpuTask
from .bridge.sending.task_class import gpu_base
from .bridge.sending.wiring import wire
from .bridge.worker.differences import warn_of_options
from .bridge.worker.entry import offer_gpu_workers
from .bridge.worker.hiding import hide_cards_if_starting_a_gpu_worker
from .calls.user_functions import is_async, name_of, synchronous
from .declarations import Model, TaskSpec
from .declarations.checks import check_task
from .errors import ConfigError, suggest
from .model.batched import Batched
from .runtime import Runtime
from .settings.option_names import check_model_options, check_task_options
from .settings.project import project_of
from .settings.schema import (
    MODEL_KEYS,
    check_table,
    declared_settings,
    one_of,
    parse_batch_sizes,
    parse_cost,
    parse_deadline,
    whole_number,
)
from .settings.units import parse_duration
from .slot import Slot

# Here, since the rest of the importing module may load a model before it makes its pool.
hide_cards_if_starting_a_gpu_worker()

M = TypeVar("M")
P = ParamSpec("P")
R = TypeVar("R")

_TASK_KEYS = {
    "max_wait": parse_duration,
    "batch": MODEL_KEYS["batch"],
    "batch_sizes": parse_batch_sizes,
    "max_cost": parse_cost,
    "concurrency": whole_number(1),
    "prepare_threads": lambda value: 0 if value == "auto" else whole_number(1)(value),
    "deadline": parse_deadline,
    "openai": one_of("route", ("chat", "embeddings", "transcriptions")),
}
_HIDDEN_ASYNC = "If a decorator hides that it is async, give the task concurrency=."


class _HookDecorator(Protocol):
    @overload
    def __call__(self, hook: Callable[[Slot], Awaitable[M]], /) -> Model[M]: ...

    @overload
    def __call__(self, hook: Callable[[Slot], M], /) -> Model[M]: ...


class _PlainDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], AsyncIterator[R]], /
    ) -> GpuTask[P, list[R]]: ...

    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], Awaitable[R]], /) -> GpuTask[P, R]: ...

    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], Iterator[R]], /) -> GpuTask[P, list[R]]: ...

    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> GpuTask[P, R]: ...


class _BoundDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, Any, P], AsyncIterator[R]], /
    ) -> GpuTask[P, list[R]]: ...

    @overload
    def __call__(self, function: Callable[Concatenate[Any, Any, P], Awaitable[R]], /) -> GpuTask[P, R]: ...

    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, Any, P], Iterator[R]], /
    ) -> GpuTask[P, list[R]]: ...

    @overload
    def __call__(self, function: Callable[Concatenate[Any, Any, P], R], /) -> GpuTask[P, R]: ...


class _BatchDecorator(Protocol):
    # Callers pass one item where the function takes a list, which types cannot say of every parameter.
    @overload
    def __call__(self, function: Callable[..., Sequence[R | Exception]], /) -> GpuTask[..., R]: ...

    @overload
    def __call__(self, function: Callable[..., Iterator[Any]], /) -> GpuTask[..., list[Any]]: ...

    @overload
    def __call__(self, function: Callable[..., Any], /) -> GpuTask[..., Any]: ...


class _BatchedDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[..., Sequence[R | Exception]], /) -> Batched[R]: ...

    @overload
    def __call__(self, function: Callable[..., Any], /) -> Batched[Any]: ...


class GpuPool:
    """Adds models and GPU tasks to a Celery app. Its other tasks, routes and workers stay as they are."""

    def __init__(
        self, app: Celery, config: str | os.PathLike[str] | None = None, *, broker: str | None = None
    ) -> None:
        """`config` is a TOML file that overrides the decorators. GPUWORKERS_CONFIG wins over it.

        `broker` is the Redis for the GPU queues of an app whose own broker is another, such as RabbitMQ.
        GPUWORKERS_BROKER_URL wins over it.
        """
        if hasattr(app, "_gpuworkers"):
            raise ConfigError(f"The app {app.main!r} has a GpuPool already. Import that one and add to it.")
        self.app = app
        project = project_of(app.main, sys._getframe(1).f_globals)
        self._runtime = Runtime(app, config, broker, open_broker, project)
        wire(self._runtime)
        gather_in_place(self._runtime)
        offer_gpu_workers(self._runtime)
        _extend_flower()

    def model(
        self,
        *,
        memory: str | None = None,
        framework: str | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> _HookDecorator:
        """Declare a startup hook, which runs once in each model process, after pin and cap. It may be async.

        `settings` are the keys of a `[models.NAME]` table, such as `overhead`, `replicas` or `options`.
        """

        def declare(hook: Callable[[Slot], Any]) -> Model[Any]:
            chosen = name_of(hook) if name is None else name
            if not chosen or "@" in chosen or not chosen.isprintable():
                raise ConfigError(f"{chosen!r} cannot name a model. Use printable text without '@'.")
            if chosen in self._runtime.models:
                raise ConfigError(f"There are two models named {chosen!r}. Give one of them name=.")
            check_model_options(chosen, settings)
            declared = declared_settings(chosen, {"memory": memory, "framework": framework, **settings})
            model = self._runtime.models[chosen] = Model(chosen, hook, declared, self._runtime)
            return model

        return declare

    @overload
    def task(
        self,
        *,
        model: Model[Any] | str,
        batch: int,
        prepare: Callable[..., Any] | None = ...,
        prepare_threads: int | Literal["auto"] | None = ...,
        example: Callable[[], Any] | None = ...,
        cost: Callable[..., float] | None = ...,
        max_cost: float | None = ...,
        fair_by: str | None = ...,
        deadline: float | str | None = ...,
        **options: Any,
    ) -> _BatchDecorator: ...

    @overload
    def task(
        self,
        *,
        model: Model[Any] | str,
        batch_sizes: Sequence[int],
        prepare: Callable[..., Any] | None = ...,
        prepare_threads: int | Literal["auto"] | None = ...,
        example: Callable[[], Any] | None = ...,
        cost: Callable[..., float] | None = ...,
        max_cost: float | None = ...,
        fair_by: str | None = ...,
        deadline: float | str | None = ...,
        **options: Any,
    ) -> _BatchDecorator: ...

    @overload
    def task(
        self,
        *,
        model: Model[Any] | str,
        bind: Literal[True],
        prepare: Callable[..., Any] | None = ...,
        prepare_threads: int | Literal["auto"] | None = ...,
        example: Callable[[], Any] | None = ...,
        cost: Callable[..., float] | None = ...,
        max_cost: float | None = ...,
        fair_by: str | None = ...,
        deadline: float | str | None = ...,
        **options: Any,
    ) -> _BoundDecorator: ...

    @overload
    def task(
        self,
        *,
        model: Model[Any] | str,
        prepare: Callable[..., Any] | None = ...,
        prepare_threads: int | Literal["auto"] | None = ...,
        example: Callable[[], Any] | None = ...,
        cost: Callable[..., float] | None = ...,
        max_cost: float | None = ...,
        fair_by: str | None = ...,
        deadline: float | str | None = ...,
        **options: Any,
    ) -> _PlainDecorator: ...

    def task(
        self,
        *,
        model: Model[Any] | str,
        batch: int | None = None,
        batch_sizes: Sequence[int] | None = None,
        bind: bool = False,
        max_wait: float | str = 0,
        concurrency: int | None = None,
        prepare: Callable[..., Any] | None = None,
        prepare_threads: int | Literal["auto"] | None = None,
        example: Callable[[], Any] | None = None,
        cost: Callable[..., float] | None = None,
        max_cost: float | None = None,
        fair_by: str | None = None,
        deadline: float | str | None = None,
        variant_by: str | None = None,
        openai: Literal["chat", "embeddings", "transcriptions"] | None = None,
        **options: Any,
    ) -> Any:
        """Declare a task that is given the loaded model first. `options` are Celery's task options.

        With `batch`, the function gets up to that many calls at once, as one list a positional parameter,
        and returns a list of the same length. It waits up to `max_wait` seconds for a fuller batch.
        With `batch_sizes`, each batch is padded to the next of those lengths, and its result is trimmed.
        Up to `concurrency` calls of an async function take turns at each `await`. The default is one.
        `prepare` turns one call's arguments into what the function gets, on threads ahead of the model.
        One that takes `model` runs on the model's thread, unless `prepare_threads` says how many share it.
        `example` gives one call's arguments, for warm-up and for `gpuworkers profile`.
        `cost` measures a call: like ones share a batch, whose length times largest cost is within `max_cost`.
        The values of the parameter named by `fair_by` take turns. `deadline` is from sending to the answer.
        The parameter named by `variant_by` picks one of the model's variants, which the function is given.
        """
        runtime = self._runtime
        model_name = model.name if isinstance(model, Model) else model
        if not isinstance(model_name, str) or model_name not in runtime.models:
            hint = suggest(getattr(model, "__name__", str(model)), runtime.models)
            raise ConfigError(f"Unknown model {model!r}: declare it with @gpu.model before its tasks. {hint}")

        def declare(function: Callable[..., Any]) -> Any:
            name = options.get("name") or self.app.gen_task_name(name_of(function), function.__module__)
            check_task_options(name, options, options.get("base"))
            optional = _given(
                batch=batch,
                batch_sizes=batch_sizes,
                concurrency=1 if concurrency is None and is_async(function) else concurrency,
                max_cost=max_cost,
                prepare_threads=prepare_threads,
                deadline=deadline,
                openai=openai,
            )
            checked = check_table({"max_wait": max_wait} | optional, _TASK_KEYS, name)
            if batch_sizes is not None:
                checked.setdefault("batch", checked["batch_sizes"][-1])
            if "concurrency" not in checked:
                function = synchronous(function, name, remedy=_HIDDEN_ASYNC)
            spec = TaskSpec(
                name=name,
                model=model_name,
                function=function,
                bind=bind,
                prepare=synchronous(prepare, f"prepare= of {name}"),
                example=synchronous(example, f"example= of {name}", may_yield=False),
                cost=synchronous(cost, f"cost= of {name}", may_yield=False),
                fair_by=fair_by,
                variant_by=variant_by,
                variants=runtime.variants.get(model_name),
                **checked,
            )
            check_task(spec)
            for_celery = _celery_options(self.app, name, options)
            warn_of_options(name, options)
            if options.get("pydantic"):
                schemas = for_celery["gpuworkers_schemas"] = Schemas(self.app, name, options)
                spec = schemas.applied_to(spec)
            task = self.app.task(reopening_failures(task_body(spec)), **for_celery)
            runtime.tasks[name] = spec
            return task

        return declare

    def batched(
        self, *, batch: int, cost: Callable[..., float] | None = None, max_cost: float | None = None
    ) -> _BatchedDecorator:
        """Declare a function of lists, which async tasks await with one item each, and so share a run of.

        Its first argument is shared, and is usually the model. It returns a list with one entry an item, and
        an exception in an item's place is raised for that item. `cost` and `max_cost` are as for a task.
        """

        def declare(function: Callable[..., Any]) -> Batched[Any]:
            name = getattr(function, "__name__", repr(function))
            spec = TaskSpec(
                name=name,
                model="",
                function=synchronous(function, name, may_yield=False, remedy="Use a plain def."),
                cost=synchronous(cost, f"cost= of {name}", may_yield=False),
                **check_table({"batch": batch} | _given(max_cost=max_cost), _TASK_KEYS, name),
            )
            check_task(spec)
            return Batched(spec)

        return declare

    def options(self, model: str) -> Mapping[str, Any]:
        """A model's `options`, with the config file's laid over them, as its hook finds them in its slot."""
        return self._runtime.model(model).options

    @contextmanager
    def reserve(
        self,
        memory: str,
        *,
        framework: str = "other",
        overhead: str | None = None,
        wait: bool = True,
        name: str = "job",
    ) -> Iterator[Slot]:
        """Take a slot for this process, which must not have started CUDA yet.

        It waits its turn for room, or with `wait=False` raises `NoRoomError`. Every framework is capped,
        and the one named by `framework` is also started and checked to have the card.
        """
        from .slots.reserve import reserve

        given = {"memory": memory, "framework": framework} | _given(overhead=overhead)
        checked = check_table(given, MODEL_KEYS, "reserve")
        with reserve(self._runtime, name, wait=wait, **checked) as slot:
            yield slot


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _extend_flower() -> None:
    """Flower has no plug-ins, so `celery flower` gets ours by loading the app. No other process does."""
    context = click.get_current_context(silent=True)
    if context is not None and context.find_root().invoked_subcommand == "flower" and "flower" in sys.modules:
        from .monitor.flower.plugin import install

        install()


def _celery_options(app: Celery, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if options.get("acks_late") is False:
        raise ConfigError(
            f"{name}: a GPU task is acknowledged only once its result is stored. Remove acks_late=."
        )
    base = gpu_base(app, options.get("base"))
    kept = {key: value for key, value in options.items() if key not in Schemas.OPTIONS}
    return {**kept, "name": name, "base": base, "bind": True, "shared": False, "acks_late": True}
