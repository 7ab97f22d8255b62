"""The ways to call a task that wait for its answer: live calls, streams, `imap` and `acall`."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from functools import partial
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from ...calls.call import Call
from ...calls.capture import capture
from ...client import live
from ...client.binding import Args, CallOptions, Kwargs, Target, bind, inherited
from ...client.imap import Window, imap
from ...client.live_sender import LiveSender
from ...errors import GpuWorkersError
from ...runtime import runtime_of
from ..serializers import require_unsigned
from ..upstream.app import setting
from .inline_threads import in_its_turn

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Calls(Generic[P, R]):
    """What `using` returns. It may be kept, and used from any thread.

    The methods for asyncio are plain functions, so that they copy their arguments when they are called. A
    coroutine would do so only once it is first awaited, and its caller may have changed them by then.
    """

    __slots__ = ("_options", "_runtime", "_task")

    def __init__(self, task: Any, options: CallOptions) -> None:
        self._task, self._options, self._runtime = task, options, runtime_of(task.app)

    def infer(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R = (
            self._inline(args, kwargs).get(disable_sync_subtasks=False)
            if self._is_inline
            else live.infer(*self._bind(args, kwargs))
        )
        return value

    def ainfer(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        if self._is_inline:
            return self.acall(*args, **kwargs)
        try:
            return live.ainfer(*self._bind(args, kwargs))
        except Exception as error:
            return _raising(error)

    def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        try:
            copies = capture(args), capture(kwargs)
        except Exception as error:
            return _raising(error)
        if self._is_inline:
            return self._in_its_turn(partial(self.infer, *copies[0], **copies[1]))
        options = inherited(self._options, self._runtime.tasks[self._task.name])
        return self._runtime.sender.awaited_tasks().acall(self._task, options, *copies)  # type: ignore[no-any-return]

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Generator[Any, None, None]:
        self._require_generator()
        if self._is_inline:
            return self._inline(args, kwargs).stream()  # type: ignore[no-any-return]
        return live.stream(*self._bind(args, kwargs, streams=True))

    def astream(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Any, None]:
        self._require_generator()
        if self._is_inline:
            return self._astream_inline(capture(args), capture(kwargs))
        return live.astream(*self._bind(args, kwargs, streams=True))

    @property
    def _is_inline(self) -> bool:
        return bool(setting(self._runtime.app, "task_always_eager"))

    def _inline(self, args: Args, kwargs: Kwargs) -> Any:
        return self._task.apply_async(args, kwargs, throw=False)

    def _in_its_turn(self, call: Callable[[], T]) -> Coroutine[Any, Any, T]:
        return in_its_turn(self._runtime, self._runtime.tasks[self._task.name], call)

    async def _astream_inline(self, args: Args, kwargs: Kwargs) -> AsyncGenerator[Any, None]:
        async for part in (await self._in_its_turn(partial(self._inline, args, kwargs))).astream():
            yield part

    def _bind(self, args: Args, kwargs: Kwargs, *, streams: bool = False) -> tuple[LiveSender, Target, Call]:
        sender, target = _live(self._task)
        return (
            sender,
            target,
            bind(target, inherited(self._options, target.spec), args, kwargs, streams=streams),
        )

    def _require_generator(self) -> None:
        if not self._runtime.tasks[self._task.name].streams:
            raise TypeError(f"{self._task.name} is not a generator, so it has no parts. Use infer().")


def map_over(
    task: Any, iterables: tuple[Iterable[Any], ...], kwargs: Kwargs, *, ordered: bool, return_exceptions: bool
) -> Generator[Any, None, None]:
    if not iterables:
        raise TypeError("imap() needs at least one iterable.")
    runtime, kwargs = runtime_of(task.app), capture(dict(kwargs))
    runtime.sender.target(task).check(iterables, kwargs)
    rows = zip(*iterables, strict=False)
    if task.app.conf.task_always_eager:
        return (_inline_item(task, row, kwargs, return_exceptions) for row in rows)
    sender, target = _live(task)
    workers = partial(runtime.sender.router.workers, target.spec.model)
    return imap(
        Window(sender, target, rows, kwargs, workers), ordered=ordered, return_exceptions=return_exceptions
    )


def _live(task: Any) -> tuple[LiveSender, Target]:
    runtime = runtime_of(task.app)
    target = runtime.sender.target(task)
    if runtime.in_worker and target.spec.model in runtime.loaded:
        raise GpuWorkersError(
            f"A live call of {task.name} would wait for the worker that is making it. "
            "Call the task as a plain function here."
        )
    require_unsigned(task.serializer, "live calls and imap")
    sender = runtime.sender.live()
    while sender.is_gathering_here() or sender.is_writing_here():
        sender = sender.spare
    return sender, target


def _inline_item(task: Any, row: Args, kwargs: Kwargs, return_exceptions: bool) -> Any:
    try:
        return task.infer(*row, **kwargs)
    except Exception as error:
        if return_exceptions:
            return error
        raise


async def _raising(error: Exception) -> NoReturn:
    """So that `gather(..., return_exceptions=True)` gives an error in its call's place."""
    raise error
