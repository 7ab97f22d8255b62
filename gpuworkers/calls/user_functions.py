"""Sees that a user's function really runs. Calling an async one, or a generator, runs none of its body."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from ..errors import ConfigError
from .event_loop import model_loop

_TO_BE_AWAITED = (CoroutineType, AsyncGeneratorType, asyncio.Future)
_DEFERRED = "Use a plain def, and asyncio.run() for what it must await."


def name_of(function: Callable[..., Any]) -> str:
    if not hasattr(function, "__name__"):  # A partial, or an object that can be called.
        raise ConfigError(f"{function!r:.80} has no name of its own. Give its decorator name=.")
    return function.__name__


def is_async(function: Any) -> bool:
    return _is(inspect.iscoroutinefunction, function) or _is(inspect.isasyncgenfunction, function)


def behind_decorators(function: Any) -> Any:
    """The outermost async function that `function` is or wraps, or else the innermost."""
    return inspect.unwrap(function, stop=is_async)


def is_async_generator(function: Any) -> bool:
    return _is(inspect.isasyncgenfunction, behind_decorators(function))


def synchronous(function: Any, what: str, *, may_yield: bool = True, remedy: str = _DEFERRED) -> Any:
    """`function`, refused if it is async. Behind a decorator or a lambda, only its result shows that."""
    if not callable(function):
        return function
    if is_async(function):
        raise ConfigError(f"{what} is async, and nothing would await it. {remedy}")
    if not may_yield and _is(inspect.isgeneratorfunction, function):
        raise ConfigError(f"{what} is a generator. Have it return its value.")

    @functools.wraps(function, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if not isinstance(value, _TO_BE_AWAITED):
            return value
        if inspect.iscoroutine(value):
            value.close()  # Or Python would warn of it as well.
        raise ConfigError(f"{what} returned {value!r:.80}, and nothing would await it. {remedy}")

    return checked


def check_hook(hook: Callable[..., Any], model: str) -> None:
    """It looks behind decorators, to find a `contextmanager`."""
    if not callable(hook):
        raise ConfigError(f"model {model}: @gpu.model takes a function, not {hook!r:.80}.")
    inner = inspect.unwrap(hook)
    if _is(inspect.isgeneratorfunction, inner) or _is(inspect.isasyncgenfunction, inner):
        raise _yields(model)


def loaded_by_hook(value: Any, model: str) -> Any:
    """The model, given what its hook returned."""
    if inspect.isawaitable(value):
        value = model_loop.run_to_end(_awaited(value))
    if inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise _yields(model)
    return value


async def _awaited(awaitable: Any) -> Any:
    value = await awaitable
    while inspect.iscoroutine(value):
        value = await value
    return value


def _is(kind: Callable[[Any], bool], function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return kind(function) or kind(type(function).__call__)


def _yields(model: str) -> ConfigError:
    return ConfigError(
        f"The hook of model {model!r} is a generator, so its body would never run. Have it return the model. "
        "To clean up as the process ends, use Celery's signal worker_process_shutdown."
    )
