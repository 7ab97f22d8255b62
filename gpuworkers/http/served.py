"""The tasks that callers may reach: how each takes its arguments, and how it is sent."""

import asyncio
import inspect
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from inspect import Parameter
from types import GenericAlias
from typing import Any, NamedTuple

from celery.result import EagerResult

from ..bridge.upstream.backend import is_waiting
from ..calls.envelope import MARK
from ..client.binding import too_late
from ..client.live import WORKERS_NOTE
from ..declarations import TaskSpec
from ..errors import ConfigError, PayloadError, VariantError, suggest
from ..runtime import Runtime, runtime_of
from .errors import HttpError, Mismatch, as_http_error, wrong_argument
from .hints import item_of
from .json_values import json_or_text
from .limits import DEADLINE_SECONDS
from .openai.parameters import schemas_of
from .paths import check_untyped, media_roots
from .schema import Schema
from .translation import schema_of

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_RESERVED_KEYWORDS = (MARK, "__type__")


class CallArgs(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


class ServedTask:
    """A GPU task, or an ordinary one that was asked for by name. It never changes once it is made."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.name = name
        self.task = runtime.app.tasks[name]
        self.spec = spec = runtime.tasks.get(name)
        self.streams = spec is not None and spec.streams
        self.is_batched = spec is not None and spec.batch is not None
        self.fair_by = spec.fair_by if spec else None
        self.is_by_tenant = spec is not None and self.fair_by is not None and spec.variant_by == self.fair_by
        """Whether each tenant has a variant of its own, whose name is no other tenant's business."""
        self._max_waiting = runtime.model(spec.model).max_waiting if spec else None
        function = spec.function if spec else self.task.run
        self.description = inspect.getdoc(function) or ""
        signature = spec.signature if spec else inspect.signature(function)
        self._roots = roots = media_roots(spec.model, runtime.model(spec.model).options) if spec else ()

        every = signature.parameters.values()
        self.parameters = {p.name: p for p in every if p.kind in (*_POSITIONAL, p.KEYWORD_ONLY)}
        self.positional = [p.name for p in every if p.kind in _POSITIONAL]
        self._positional_only = [p for p in every if p.kind is p.POSITIONAL_ONLY]
        self.required = [p.name for p in self.parameters.values() if p.default is p.empty]
        annotations = {p.name: (p.annotation, function) for p in self.parameters.values()}
        if spec is not None:
            annotations |= _as_callers_see_them(spec)
        self.schemas = (
            schemas_of(spec, annotations, roots)
            if spec and spec.openai
            else {name: schema_of(*each, roots) for name, each in annotations.items()}
        )
        self.other_keywords = next(
            (schema_of(p.annotation, function, roots) for p in every if p.kind is p.VAR_KEYWORD), None
        )

        returned = signature.return_annotation
        for _ in range(self.streams + self.is_batched):
            returned = item_of(returned, function)
        self.result = schema_of(GenericAlias(list, returned) if self.streams else returned, function, roots)

    def schema(self, name: str) -> Schema:
        schema = self.schemas.get(name, self.other_keywords)
        if schema is None or (name in _RESERVED_KEYWORDS and name not in self.schemas):
            raise wrong_argument(
                name, f"{self.name} has no such parameter. {suggest(name[:99], self.schemas)}"
            )
        return schema

    def bind(self, given: Mapping[str, Any], tenant: str | None, *, has_body: bool = False) -> CallArgs:
        """Check and convert a caller's arguments. They stay named, since a worker's parameters may differ.

        `has_body` says that the first argument was a raw body, to which the caller gave no name.
        """
        kwargs = {}
        if tenant is not None and self.fair_by is not None:
            given = {**given, self.fair_by: self.as_given(self.fair_by, tenant)}
            self.require_own_variant(tenant)
        for name, value in given.items():
            try:
                kwargs[name] = self.schema(name).convert_argument(value)
                if name not in self.schemas:  # It becomes a key of `**kwargs`.
                    check_untyped(name, self._roots)
            except Mismatch as mismatch:
                raise wrong_argument(name, str(mismatch), mismatch.place) from None
        for name in self.required:
            if name not in kwargs:
                raise wrong_argument(name, "it is missing, and has no default.")
        count = 1 if has_body and self.positional else 0
        for number, parameter in enumerate(self._positional_only, 1):
            if parameter.name in kwargs:
                count = number
        return CallArgs([kwargs.pop(n, self.parameters[n].default) for n in self.positional[:count]], kwargs)

    def check_tenant(self, tenant: str) -> None:
        if self.fair_by is not None:
            try:
                self.schemas[self.fair_by].convert(self.as_given(self.fair_by, tenant))
            except Mismatch as mismatch:
                raise ConfigError(
                    f"The tenant {tenant!r} does not fit the parameter {self.fair_by!r} of {self.name}: "
                    f"{mismatch} Rename the tenant, or change that annotation."
                ) from None

    def require_own_variant(self, tenant: str) -> None:
        """The pool's own refusal would list the other tenants."""
        if self.is_by_tenant and self.spec and self.spec.variants:
            try:
                self.spec.variants.checked_name(tenant)
            except VariantError:
                message = f"{self.name} has no variant for the tenant {tenant!r}. Ask its operator for one."
                raise HttpError(404, message, kind="VariantError") from None

    def as_given(self, parameter: str, name: str) -> Any:
        """The name of a tenant or a variant, as a caller would give it. Its parameter may take numbers."""
        return name if self.schemas[parameter].takes.text else json_or_text(name)

    def deadline(self, asked: float | None) -> float | None:
        """A caller may shorten the task's own deadline, and not lengthen it."""
        if asked is not None and asked > DEADLINE_SECONDS:
            raise HttpError(
                400,
                f"A deadline may be {DEADLINE_SECONDS // 86400} days at most. Give a shorter one, or none.",
            )
        own = self.spec.deadline if self.spec else None
        return min(asked, own) if asked and own else asked or own

    async def answer(self, call: CallArgs, deadline: float | None) -> Any:
        """The task's value. Cancelling this cancels the call."""
        try:
            # A live call runs to its end once it has started, where a revoke stops a generator.
            if self.spec is None or self.streams:
                return await self._answer_ordinary(call, deadline)
            task = self.task if deadline is None else self.task.using(deadline=deadline)
            return await task.ainfer(*call.args, **call.kwargs)
        except Exception as error:
            raise self.explain(call, error) from None

    async def answer_all(self, calls: Sequence[CallArgs], deadline: float | None) -> list[Any]:
        """The first failure cancels the other calls. No more are sent at once than the model lets wait."""
        if len(calls) == 1:
            return [await self.answer(calls[0], deadline)]
        values, step, started = [], self._max_waiting or len(calls), time.monotonic()
        for start in range(0, len(calls), step):
            left = deadline and (max(0.001, deadline - (time.monotonic() - started)) if start else deadline)
            waiting = [asyncio.create_task(self.answer(call, left)) for call in calls[start : start + step]]
            try:
                values += await asyncio.gather(*waiting)
            finally:
                for each in waiting:
                    each.cancel()
        return values

    async def parts(self, call: CallArgs, deadline: float | None) -> AsyncGenerator[Any, None]:
        """A generator's parts in a live call, or any other task's value. Closing this cancels the call."""
        if not self.streams:
            yield await self.answer(call, deadline)
            return
        try:
            live = self.task.using(deadline=deadline).astream(*call.args, **call.kwargs)
            async with aclosing(live):
                async for part in live:
                    yield part
        except Exception as error:
            raise self.explain(call, error) from None

    def send(self, call: CallArgs, deadline: float | None, task_id: str | None = None) -> Any:
        """Send it as a Celery task. It blocks."""
        limit = {} if deadline is None else {"deadline" if self.spec else "expires": deadline}
        return self.task.apply_async(call.args, call.kwargs, task_id=task_id, ignore_result=False, **limit)

    def explain(self, call: CallArgs, error: Exception) -> HttpError:
        """An error from `cost` is the caller's doing. Looking only now spares good calls a second `cost`."""
        from_worker = any(note.startswith(WORKERS_NOTE) for note in getattr(error, "__notes__", ()))
        told = as_http_error(error, from_task=from_worker or self.task.app.conf.task_always_eager)
        if isinstance(error, VariantError) and not from_worker and self.spec and self.spec.variant_by:
            told.body["argument"] = self.spec.variant_by
        if told.status == 500 and self.spec is not None and self.spec.cost is not None:
            first = self.positional[0]
            try:
                self.spec.cost_of(self.spec.row(*call))
            except PayloadError as refusal:
                return HttpError(413, str(refusal), argument=first, kind="PayloadError")
            except Exception as refusal:
                return wrong_argument(first, f"its cost cannot be found ({as_http_error(refusal)}).")
        return told

    async def _answer_ordinary(self, call: CallArgs, deadline: float | None) -> Any:
        task_id, result, limit = str(uuid.uuid4()), None, asyncio.timeout(deadline)
        try:
            async with limit:
                result = await asyncio.to_thread(self.send, call, deadline, task_id)
                return result.get() if isinstance(result, EagerResult) else await result.aget()
        except asyncio.CancelledError:
            self.revoke_soon(task_id)
            raise
        except Exception as error:
            if limit.expired():
                raise too_late(self.name, deadline or 0) from None
            if result is not None and is_failure_of(result, error):
                raise as_http_error(error, from_task=True) from None
            raise

    def revoke_soon(self, task_id: str) -> None:
        runtime_of(self.task.app).sender.revoker().revoke_soon(task_id)


def is_failure_of(result: Any, error: Exception) -> bool:
    """Whether `error` is what the task ended with, and not a fault in reading that. It does not block."""
    return (isinstance(result, EagerResult) or not is_waiting(result)) and result.result is error


def _as_callers_see_them(spec: TaskSpec) -> dict[str, tuple[Any, Callable[..., Any]]]:
    """A caller gives one item of each list of a batch, and gives `prepare` its input."""
    parameters, seen = spec.signature.parameters, {}
    if spec.batch is not None:
        for name in {*spec.positional, spec.fair_by} - {None}:
            assert name is not None
            seen[name] = (item_of(parameters[name].annotation, spec.function), spec.function)
    if spec.prepare is not None:
        seen |= dict.fromkeys(spec.positional, (Any, spec.prepare))
        with suppress(ValueError):  # Some built-ins have no signature.
            taken = [p for p in inspect.signature(spec.prepare).parameters.values() if p.kind in _POSITIONAL]
            seen |= {n: (p.annotation, spec.prepare) for n, p in zip(spec.positional, taken, strict=False)}
    return seen


class Catalog:
    """The served tasks by name. The last part of a dotted name will do, if no other task shares it."""

    def __init__(self, runtime: Runtime, names: Iterable[str] | None) -> None:
        runtime.all_models()
        if names is None:
            chosen = list(runtime.tasks)
        else:
            known = _by_name(name for name in runtime.app.tasks if not name.startswith("celery."))
            for name in (names := list(names)):
                if name not in known:
                    raise ConfigError(f"The app has no task {name!r}. {suggest(name, known)}")
            chosen = [known[name] for name in names]
        if not chosen:
            raise ConfigError("There is nothing to serve. Declare a task with @gpu.task, or name one.")
        self._tasks = {name: ServedTask(runtime, name) for name in chosen}
        self._named = {alias: self._tasks[name] for alias, name in _by_name(self._tasks).items()}

    def __iter__(self) -> Iterator[ServedTask]:
        return iter(self._tasks.values())

    def get(self, name: str) -> ServedTask | None:
        return self._named.get(name)

    def __getitem__(self, name: str) -> ServedTask:
        if name not in self._named:
            raise HttpError(404, f"There is no task {name!r:.200}. {suggest(name[:99], self._named)}")
        return self._named[name]


def _by_name(names: Iterable[str]) -> dict[str, str]:
    short = {name: name.rpartition(".")[2] for name in names}
    uses = Counter(short.values())
    return {alias: name for name, alias in short.items() if uses[alias] == 1} | {n: n for n in short}
