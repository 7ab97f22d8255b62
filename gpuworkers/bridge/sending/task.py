"""The Celery task that `@gpu.task` makes."""

from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar, cast, overload

from celery import Task

from ...broker.keys import is_routed_queue
from ...client.binding import CallOptions, checked_deadline, checked_priority
from ...runtime import runtime_of
from ..results.result import GpuResult
from ..upstream.app import setting
from .canvas import mark_later_steps
from .inline import apply_inline
from .ways import Calls, map_over

P = ParamSpec("P")
R = TypeVar("R")


class GpuTask(Task, Generic[P, R]):
    """An ordinary Celery task that runs on its model's workers. `P` and `R` are those of one call."""

    if TYPE_CHECKING:

        def delay(self, *args: P.args, **kwargs: P.kwargs) -> GpuResult[R]: ...

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> GpuResult[R]:
        """Celery's, with one more option: `deadline`, in seconds from now."""
        app, in_celery = self.app, super().apply_async
        sender = runtime_of(app).sender
        if setting(app, "task_always_eager"):
            result = apply_inline(self, args or (), kwargs or {}, options)
        elif not more and sender.shortcut.is_open(self, in_celery, args, kwargs, options):
            result = sender.send_by_shortcut(self, args or (), kwargs or {}, options)
        else:
            result = in_celery(args, kwargs, *more, **options)
        return cast("GpuResult[R]", result)

    def infer(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Make one live call and wait for its value. It is quick, since it has no id, state or events."""
        return self._calls.infer(*args, **kwargs)

    def ainfer(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        """`infer` for asyncio. Cancelling takes the call back, if no worker has it yet."""
        return self._calls.ainfer(*args, **kwargs)

    def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        """Send an ordinary task without blocking the loop, and await its value. Cancelling revokes it."""
        return self._calls.acall(*args, **kwargs)

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Generator[Any, None, None]:
        """Make a live call of a generator, and read its parts as they are made. Closing this stops it."""
        return self._calls.stream(*args, **kwargs)

    def astream(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Any, None]:
        """`stream` for asyncio."""
        return self._calls.astream(*args, **kwargs)

    def using(self, *, deadline: float | str | None = None, priority: int | None = None) -> Calls[P, R]:
        """The five methods above, with a deadline in seconds, or a priority from 0 (first) to 9."""
        return Calls(self, CallOptions(checked_deadline(deadline), checked_priority(priority)))

    @cached_property
    def _calls(self) -> Calls[P, R]:
        return self.using()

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
        return map_over(self, iterables, kwargs or {}, ordered=ordered, return_exceptions=return_exceptions)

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
