"""New weights for two replicas, while calls flow."""

import asyncio
import time
from collections import defaultdict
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
    def weights(model: Mapping[str, Any], numbers: list[int]) -> list[int]:
        stand_in(numbers)
        return [model["weights"]] * len(numbers)


def reload(rig: Rig, conditions: Conditions) -> RowResult:
    """`gpuworkers reload` of two replicas whose hook takes 3 s, under 4 callers"""
    pool = start_pool(rig, __name__, "replicas = 2\noptions = {weights = 0}", workers=2)
    load_seconds = 0 if conditions.quick else LOAD_SECONDS
    figures: Series = defaultdict(list)

    async def ship(weights: int) -> None:
        pool.configure(f"replicas = 2\noptions = {{weights = {weights}, load_seconds = {load_seconds}}}")
        async with calling(pool.tasks["weights"].ainfer, CALLERS) as answered:
            await await_answers(answered, conditions.seconds / 3)
            started = time.monotonic()
            await asyncio.to_thread(rig.command(pool.recipe, "reload", MODEL).await_success)
            ended = time.monotonic()
            await await_answers(answered, conditions.seconds / 3)
        if any(each.answer != weights for each in answered if each.sent > ended):
            raise BenchmarkError("The old weights answered after the reload.")
        before = [each.at - each.sent for each in answered[CALLERS:] if each.at < started]
        during = [each.at - each.sent for each in answered if each.at >= started]
        figures["The longest call before it, ms"].append(1000 * max(before))
        figures["The longest call during it, ms"].append(1000 * max(during))
        figures["Calls during it, of which none failed"].append(len(during))
        figures["The command, s"].append(ended - started)

    for weights in range(1, 1 + min(2, conditions.repeats)):
        asyncio.run(ship(weights))
    return RowResult(figures=dict(figures))
