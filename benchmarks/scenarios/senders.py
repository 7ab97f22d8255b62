"""Many senders with one call each, and one sender with very many calls."""

import asyncio
import multiprocessing
import os
import time
from collections import defaultdict
from typing import Any

from gpuworkers.settings.units import MiB

from ..harness.process import peak_bytes
from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..results import RowResult, Series, ratios
from ..rows.method import Conditions
from ..workloads.functions import stand_in
from .calling import echoed
from .pool import Declare, start_pool

SENDERS = 16
CALLERS = 512
_WAYS = {"`infer`": lambda task: task.infer(0), "`delay().get()`": lambda task: task.delay(0).get()}
_inherited: dict[str, Any] = {}
"""What the senders take over as they are forked."""


def declare(task: Declare, recipe: Recipe) -> None:
    @task(name="batch_size", batch=32)
    def batch_size(model: object, numbers: list[int]) -> list[int]:
        stand_in(numbers)
        return [len(numbers)] * len(numbers)

    @task(name="echo", batch=256)
    def echo(model: object, numbers: list[int]) -> list[int]:
        return numbers


def many_senders(rig: Rig, conditions: Conditions) -> RowResult:
    """16 processes that each make one call at a time, to a task with batches of 32"""
    count = 2 if conditions.quick else SENDERS
    _inherited["task"] = start_pool(rig, __name__).tasks["batch_size"]
    figures: Series = defaultdict(list)
    # Forked from a process that has loaded the app, as a web server's workers are.
    with multiprocessing.get_context("fork").Pool(count) as senders:

        def batch_sizes(way: str, seconds: float) -> list[int]:
            jobs = [(way, time.monotonic() + seconds)] * count
            return [size for sizes in senders.starmap(_call_until, jobs, chunksize=1) for size in sizes]

        for way in _WAYS:
            batch_sizes(way, conditions.seconds / 2)
        for _ in range(conditions.repeats):
            for way in _WAYS:
                started = time.monotonic()
                sizes = batch_sizes(way, conditions.seconds / 2)
                figures[f"{way}, mean batch"].append(len(sizes) / sum(1 / size for size in sizes))
                figures[f"{way}, calls a second"].append(len(sizes) / (time.monotonic() - started))
    return RowResult(figures=dict(figures))


def _call_until(way: str, end: float) -> list[int]:
    sizes: list[int] = []
    while not sizes or time.monotonic() < end:
        sizes.append(_WAYS[way](_inherited["task"]))
    return sizes


def memory(rig: Rig, conditions: Conditions) -> RowResult:
    """A sender's peak memory after 1,000,000 calls of `ainfer`, against 100,000"""
    short, long = (200, 2000) if conditions.quick else (100_000, 1_000_000)
    sender = rig.new_process()
    recipe = start_pool(rig, __name__).recipe
    peaks = sender.apply(_peaks_after, (recipe, [short, long - short]))
    series = {f"After {count:,}": [peak / MiB] for count, peak in zip((short, long), peaks, strict=True)}
    return RowResult("MiB", series, ratios(series, *reversed(series)))


def _peaks_after(recipe: Recipe, counts: list[int]) -> list[int]:
    call = echoed(recipe.build().tasks["echo"].ainfer)

    async def peak_after(count: int) -> int:
        numbers = iter(range(count))

        async def caller() -> None:
            for number in numbers:
                await call(number)

        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        return peak_bytes(os.getpid())

    with asyncio.Runner() as runner:
        return [runner.run(peak_after(count)) for count in counts]
