"""New weights for two replicas, while calls flow."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.waiting import BenchmarkError
from ..results import RowResult, Series
from ..rows.method import Conditions
from ..workloads.functions import stand_in
from .calling import await_answers, calling
from .pool import MODEL, Declare, start_pool

LOAD_SECONDS = 3
CALLERS = 4


def declare(task: Declare, recipe: Recipe) -> None:
    @task(name="weights", batch=32)
    def weights(model: Mapping[str, Any], numbers: list[int]) -> list[str]:
        stand_in(numbers)
        return [model["weights"]] * len(numbers)


def reload(rig: Rig, conditions: Conditions) -> RowResult:
    """`gpuworkers reload` of two replicas whose hook takes 3 s, under 4 callers"""
    pool = start_pool(rig, __name__, "replicas = 2\noptions = {weights = 'old'}", workers=2)
    load_seconds = 0 if conditions.quick else LOAD_SECONDS
    pool.configure(f"replicas = 2\noptions = {{weights = 'new', load_seconds = {load_seconds}}}")

    async def ship() -> Series:
        async with calling(pool.tasks["weights"].ainfer, CALLERS) as answered:
            await await_answers(answered, conditions.seconds)
            started = time.monotonic()
            await asyncio.to_thread(rig.command(pool.recipe, "reload", MODEL).await_success)
            ended = time.monotonic()
            await await_answers(answered, conditions.seconds / 3)
        if any(each.answer != "new" for each in answered if each.sent > ended):
            raise BenchmarkError("The old weights answered after the reload.")
        before = [each.at - each.sent for each in answered[CALLERS:] if each.at < started]
        during = [each.at - each.sent for each in answered if each.at >= started]
        return {
            "The longest call before it, ms": [1000 * max(before)],
            "The longest call during it, ms": [1000 * max(during)],
            "Calls during it, of which none failed": [len(during)],
            "The command, s": [ended - started],
        }

    return RowResult(figures=asyncio.run(ship()))
