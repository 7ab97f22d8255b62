"""Short items that arrive together with a long one."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.waiting import BenchmarkError
from ..results import RowResult, Series, ratios
from ..rows.method import Conditions, interleave
from ..workloads.functions import CALL_SECONDS
from .pool import Declare, start_pool

BATCH = 16
SHORT, LONG = "s" * 50, "l" * 2000
CHARACTER_SECONDS = 20e-6


def declare(task: Declare, recipe: Recipe) -> None:
    def pad_and_run(model: object, texts: list[str]) -> list[int]:
        """As a text model does, it pads each text to the batch's longest."""
        time.sleep(CALL_SECONDS + CHARACTER_SECONDS * len(texts) * max(map(len, texts)))
        return list(map(len, texts))

    task(name="plain", batch=BATCH)(pad_and_run)
    task(name="costed", batch=BATCH, cost=len, max_cost=2 * len(LONG))(pad_and_run)


def cost(rig: Rig, conditions: Conditions) -> RowResult:
    """The median time of 15 texts of 50 characters, sent together with one of 2,000"""
    tasks = start_pool(rig, __name__).tasks
    shorts = [SHORT] * (BATCH - 1)
    mixed = [*shorts[:7], LONG, *shorts[7:]]
    cases = {"Alone": ("plain", shorts), "Without `cost`": ("plain", mixed), "With `cost`": ("costed", mixed)}
    measures = {
        label: partial(_median_of_short, tasks[name].ainfer, texts) for label, (name, texts) in cases.items()
    }
    measures["Alone"]()
    series: Series = interleave(measures, conditions.repeats)
    return RowResult("ms", series, ratios(series, "With `cost`", "Without `cost`", "Alone"))


def _median_of_short(call: Callable[[str], Awaitable[int]], texts: list[str]) -> float:
    async def milliseconds(text: str) -> float:
        sent = time.monotonic()
        if await call(text) != len(text):
            raise BenchmarkError("A text was given another's answer.")
        return 1000 * (time.monotonic() - sent)

    async def together() -> list[float]:
        return await asyncio.gather(*map(milliseconds, texts))

    times = zip(texts, asyncio.run(together()), strict=True)
    return statistics.median(taken for text, taken in times if text == SHORT)
