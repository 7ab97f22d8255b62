"""Runs a call in the calling process, for `inline()` and for a task that calls another of its own model.

Under `inline()`, values pass through the app's serializers, so that a test fails where production would.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager
from contextvars import ContextVar
from typing import Any

from ...calls.capture import capture
from ...calls.envelope import from_json
from ...calls.event_loop import around_each_turn, running_loop
from ...calls.parent import models_under_way
from ...calls.values import decode, encode
from ...client.binding import Args, Kwargs, checked_deadline, measure
from ...declarations import Steps, TaskSpec
from ...model.parts import Run
from ...runtime import Runtime, runtime_of
from ..results.result import EagerGpuResult
from ..upstream.current import as_current_task

_parts: ContextVar[list[Any]] = ContextVar("parts")


def apply_inline(task: Any, args: Args, kwargs: Kwargs, options: dict[str, Any]) -> Any:
    target = runtime_of(task.app).sender.target(task)
    checked_deadline(options.pop("deadline", None))
    args, kwargs = target.check(args, kwargs)
    measure(target.spec, args, kwargs)

    def delivered(value: Any) -> Any:
        return decode(encode(value, target.serializer), target.serializer)

    parts: list[Any] = []
    token = _parts.set(parts)
    try:
        result = task.apply(
            list(map(delivered, args)), {k: delivered(v) for k, v in kwargs.items()}, **options
        )
    finally:
        _parts.reset(token)
    result.__class__, result._parts = EagerGpuResult, parts if target.spec.streams else None
    return result


def run_inline(runtime: Runtime, task: Any, args: Args, kwargs: Kwargs) -> Any:
    spec, is_eager = runtime.tasks[task.name], task.request.is_eager
    row, shared = spec.row(args, kwargs), spec.shared(kwargs)
    variant = spec.variant_of(row, kwargs)
    holding: AbstractContextManager[Any]
    # Calls that are awaited together each have a thread. One within another would wait for that one's room.
    if variant and is_eager and spec.model not in models_under_way.get() and running_loop() is None:
        holding = runtime.variant_cache(spec.model).holding(variant, waits=True)
    else:
        holding = runtime.holding(spec.model, variant)
    if spec.is_async and not is_eager:  # Like any async function, it is for its caller to await.
        run = _parts_within if spec.streams else _value_within
        return run(holding, lambda model: spec.begin(task, model, spec.prepared(model, row, shared), shared))
    with holding as model, _under_way(spec.model):
        rows = [spec.prepared(model, row, shared)]
        (value,) = (
            _call_eagerly(spec, task, model, rows, shared)
            if is_eager
            else spec.call(task, model, rows, shared)
        )
    if (spec.batch is not None or spec.streams) and isinstance(value, Exception):
        raise value
    results = runtime.sender.target(task).results
    return decode(encode(capture(value), results), results) if is_eager else value


@contextmanager
def _under_way(model: str) -> Iterator[None]:
    token = models_under_way.set((*models_under_way.get(), model))
    try:
        yield
    finally:
        models_under_way.reset(token)


async def _value_within(holding: AbstractContextManager[Any], begin: Callable[[Any], Any]) -> Any:
    with holding as model:
        return await begin(model)


async def _parts_within(
    holding: AbstractContextManager[Any], begin: Callable[[Any], Any]
) -> AsyncIterator[Any]:
    with holding as model:
        async with aclosing(begin(model)) as parts:
            async for part in parts:
                yield part


def _call_eagerly(
    spec: TaskSpec, task: Any, model: object, rows: Sequence[Any], shared: Kwargs
) -> Sequence[Any]:
    """An async function runs on the loop's thread, and Celery keeps a task's request by thread."""
    token = around_each_turn.set(as_current_task(task, task.request))
    try:
        return spec.call(task, model, rows, shared, _collect)
    finally:
        around_each_turn.reset(token)


def _collect(steps: Steps, _rows: int) -> Sequence[Any]:
    """The parts of one call, which stay readable if it fails after them."""
    parts = _parts.get([])
    parts.clear()
    run = Run(lambda _run, _index, text: parts.append(from_json(text)))
    for part in (step[0] for step in steps if step):
        if isinstance(part, Exception):
            return [part]
        run.add(capture(part))
    return [parts]
