"""The Celery task that `@gpu.task` makes."""

import asyncio
import contextlib
import inspect
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextvars import ContextVar
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar, cast, overload

from celery import Task
from celery.exceptions import Ignore
from kombu.utils import json

from ..broker.connection import REDIS_ERRORS
from ..broker.keys import is_routed_queue
from ..declarations import TaskSpec
from ..errors import GpuWorkersError
from ..runtime import Runtime, runtime_of
from ..values.envelope import Packer
from .canvas import mark_later_steps
from .imap import imap
from .result import EagerGpuResult, GpuResult

P = ParamSpec("P")
R = TypeVar("R")

Body = Callable[[Sequence[Any], Mapping[str, Any]], Any]
traced_call: ContextVar[tuple[str, Body] | None] = ContextVar("traced_call", default=None)
"""Set by a worker around Celery's tracer: the id of the task, and what to do in the place of its body."""


class GpuTask(Task, Generic[P, R]):
    """An ordinary Celery task that runs on its model's workers. `P` and `R` are those of one call."""

    if TYPE_CHECKING:

        def delay(self, *args: P.args, **kwargs: P.kwargs) -> GpuResult[R]: ...

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> GpuResult[R]:
        if self.app.conf.task_always_eager:
            call = _as_delivered(runtime_of(self.app), Packer(None).pack_call(args or (), kwargs or {}))
            eager = self.apply(*call, **options)
            eager.__class__ = EagerGpuResult
            return cast("GpuResult[R]", eager)
        return cast("GpuResult[R]", super().apply_async(args, kwargs, *more, **options))

    async def acall(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Send one call without blocking the event loop, and await its value. Cancelling revokes it."""
        task_id = str(uuid.uuid4())
        try:
            result = await asyncio.to_thread(self.apply_async, args, kwargs, task_id=task_id)
            return await result.aget()
        except asyncio.CancelledError:
            asyncio.get_running_loop().run_in_executor(None, self._revoke, task_id)
            raise

    @overload
    def imap(
        self,
        *iterables: Iterable[Any],
        kwargs: Mapping[str, Any] | None = None,
        ordered: bool = True,
        return_exceptions: Literal[False] = False,
    ) -> Generator[R, None, None]: ...

    @overload
    def imap(
        self,
        *iterables: Iterable[Any],
        kwargs: Mapping[str, Any] | None = None,
        ordered: bool = True,
        return_exceptions: bool,
    ) -> Generator[R | Exception, None, None]: ...

    def imap(
        self,
        *iterables: Iterable[Any],
        kwargs: Mapping[str, Any] | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        """Like `map`, over all the model's workers and behind any single calls.

        It reads its input only a bounded window ahead. An item's error is raised when that item is
        reached, or with `return_exceptions` is yielded in its place. Closing it cancels what is left.
        """
        runtime = runtime_of(self.app)
        spec = runtime.tasks[self.name]
        kwargs = dict(kwargs or {})
        if not iterables:
            raise TypeError("imap() needs at least one iterable.")
        spec.signature.bind(*iterables, **kwargs)
        rows = zip(*iterables, strict=False)
        if self.app.conf.task_always_eager:
            results = (self.apply_async(row, kwargs, throw=False) for row in rows)
            return (result.get(propagate=not return_exceptions) for result in results)
        return imap(runtime, spec, rows, kwargs, ordered=ordered, return_exceptions=return_exceptions)

    def signature_from_request(self, *args: Any, queue: str | None = None, **options: Any) -> Any:
        """A retry is routed afresh, unless its queue was chosen by hand."""
        mark_later_steps(self.request)
        signature = super().signature_from_request(*args, queue=queue, **options)
        inherited = signature.options.get("queue")
        if (
            queue is None
            and inherited
            and is_routed_queue(inherited, runtime_of(self.app).tasks[self.name].model)
        ):
            del signature.options["queue"]
        return signature

    def _revoke(self, task_id: str) -> None:
        if not self.app.conf.task_always_eager:
            with contextlib.suppress(*REDIS_ERRORS):
                self.app.control.revoke(task_id)


def task_body(spec: TaskSpec) -> Callable[..., Any]:
    """What Celery takes for the task's function: bound, with the signature that callers see."""

    def run(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        traced = traced_call.get()
        if traced is not None and traced[0] == task.request.id:
            mark_later_steps(task.request)
            return traced[1](args, kwargs)
        return _run_here(task, spec, args, kwargs)

    parameters = list(spec.signature.parameters.values())
    only = any(parameter.kind is Parameter.POSITIONAL_ONLY for parameter in parameters)
    first = Parameter("_task", Parameter.POSITIONAL_ONLY if only else Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([first, *parameters])  # type: ignore[attr-defined]
    run.__module__, run.__doc__ = spec.function.__module__, spec.function.__doc__
    if (
        spec.function.__name__.isidentifier()
    ):  # Celery compiles a function of that name, and a lambda has none.
        run.__name__, run.__qualname__ = spec.function.__name__, spec.function.__qualname__
    return run


def _run_here(task: Any, spec: TaskSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call that no GPU worker has dispatched: a direct one, an eager one, or one that went astray."""
    runtime = runtime_of(task.app)
    if spec.model in runtime.loaded:
        model, shared = runtime.loaded[spec.model], spec.shared(kwargs)
        (value,) = spec.call(task, model, [spec.prepared(model, spec.row(args, kwargs), shared)], shared)
        if spec.batch is not None and isinstance(value, Exception):
            raise value
        return _as_delivered(runtime, Packer(None).pack(value)) if task.request.is_eager else value
    if task.request.called_directly or task.request.is_eager:
        raise GpuWorkersError(
            f"{spec.name} was called here, but model {spec.model!r} is not loaded in this process. "
            "Send it with .delay(), or in a test use gpuworkers.testing.inline()."
        )
    # A sender with no GpuPool put it on an ordinary queue.
    forwarded = task.signature_from_request()
    for option in ("queue", "exchange", "routing_key"):
        forwarded.options.pop(option, None)
    forwarded.apply_async()
    raise Ignore


def _as_delivered(runtime: Runtime, packed: Any) -> Any:
    """A value as it would come out of Redis, so that a test fails where production would."""
    return runtime.payloads.unpack(json.loads(json.dumps(packed)))
