"""The Celery task that `@gpu.task` makes."""

import asyncio
import contextlib
import uuid
from collections.abc import Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar, cast, overload

from celery import Task

from ..broker.connection import REDIS_ERRORS
from ..broker.keys import is_routed_queue
from ..runtime import runtime_of
from ..values.envelope import Packer
from .body import as_delivered
from .canvas import mark_later_steps
from .imap import imap
from .result import EagerGpuResult, GpuResult

P = ParamSpec("P")
R = TypeVar("R")


class GpuTask(Task, Generic[P, R]):
    """An ordinary Celery task that runs on its model's workers. `P` and `R` are those of one call."""

    if TYPE_CHECKING:

        def delay(self, *args: P.args, **kwargs: P.kwargs) -> GpuResult[R]: ...

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> GpuResult[R]:
        if self.app.conf.task_always_eager:
            call = as_delivered(runtime_of(self.app), Packer(None).pack_call(args or (), kwargs or {}))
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
