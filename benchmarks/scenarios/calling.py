"""Callers who keep a pool busy while something else is measured."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from ..harness.waiting import BenchmarkError

Call = Callable[[int], Awaitable[Any]]


class Answered(NamedTuple):
    sent: float
    at: float
    answer: Any


def echoed(call: Callable[[Any], Awaitable[Any]], make: Callable[[int], Any] = int) -> Call:
    """For a task that returns its argument. The call fails on any other answer."""

    async def checked(number: int) -> None:
        if await call(argument := make(number)) != argument:
            raise BenchmarkError(f"Call {number} was given an answer that is not its own.")

    return checked


@asynccontextmanager
async def calling(call: Call, callers: int) -> AsyncIterator[list[Answered]]:
    """Each caller makes one call after another. The block begins once each could have had an answer."""
    answered: list[Answered] = []
    numbers, steady, over = itertools.count(), asyncio.Event(), asyncio.Event()

    async def caller() -> None:
        while not over.is_set():
            sent = time.monotonic()
            answer = await call(next(numbers))
            answered.append(Answered(sent, time.monotonic(), answer))
            if len(answered) >= callers:
                steady.set()

    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(caller())
        await steady.wait()
        yield answered
        over.set()


async def await_answers(answered: list[Answered], seconds: float) -> int:
    """Wait that long, and for an answer at least. Returns how many came."""
    before = len(answered)
    await asyncio.sleep(seconds)
    while len(answered) == before:
        await asyncio.sleep(0.01)
    return len(answered) - before


def steady_rate(call: Call, callers: int, seconds: float) -> float:
    async def measure() -> float:
        async with calling(call, callers) as answered:
            started = time.monotonic()
            return await await_answers(answered, seconds) / (time.monotonic() - started)

    return asyncio.run(measure())
