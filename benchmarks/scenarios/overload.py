"""More calls than the pool can answer, each with a deadline."""

import asyncio
import random
import time
from functools import partial

from gpuworkers import DeadlineError

from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..results import RowResult, ratios
from ..rows.method import Conditions, interleave
from .calling import Call, echoed, steady_rate
from .pool import Declare, start_pool

BATCH, BATCH_SECONDS = 8, 0.05
"""Slow enough that the model, and not the sender, is the limit."""
DEADLINE_SECONDS = 0.4
OFFERED_RATE = 2 * BATCH / BATCH_SECONDS
CAPACITY = "Capacity"


def declare(task: Declare, recipe: Recipe) -> None:
    @task(name="echo", batch=BATCH)
    def echo(model: object, numbers: list[int]) -> list[int]:
        time.sleep(BATCH_SECONDS)
        return numbers


def overload(rig: Rig, conditions: Conditions) -> RowResult:
    """Calls at twice the pool's capacity, with a deadline of 0.4 s"""
    task = start_pool(rig, __name__).tasks["echo"]
    hurried = task.using(deadline=DEADLINE_SECONDS)

    def in_time(call: Call) -> float:
        return asyncio.run(_rate_in_time(call, conditions.seconds))

    ways = {
        f"`{way}` answered in time": partial(in_time, echoed(getattr(hurried, way)))
        for way in ("ainfer", "acall")
    }
    series = interleave(ways, conditions.repeats)
    series[CAPACITY] = [steady_rate(echoed(task.ainfer), 4 * BATCH, conditions.seconds)] * conditions.repeats
    first, second = (ratios(series, name, CAPACITY) for name in ways)
    return RowResult("calls a second", series, first | second)


async def _rate_in_time(call: Call, seconds: float) -> float:
    """Calls arrive at random. The count begins once the backlog is old enough for calls to expire."""
    chance, in_time = random.Random(0), []

    async def attempt(number: int) -> None:
        sent = time.monotonic()
        try:
            await call(number)
        except DeadlineError:
            return
        if (now := time.monotonic()) - sent <= DEADLINE_SECONDS:
            in_time.append(now)

    due, number = time.monotonic(), 0
    start = due + 2.5 * DEADLINE_SECONDS
    async with asyncio.TaskGroup() as group:
        while (due := due + chance.expovariate(OFFERED_RATE)) < start + seconds:
            await asyncio.sleep(due - time.monotonic())
            group.create_task(attempt(number := number + 1))
    return sum(start <= at < start + seconds for at in in_time) / seconds
