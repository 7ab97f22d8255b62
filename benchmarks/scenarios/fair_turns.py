"""One tenant's call behind another's backlog."""

import asyncio
import time
from functools import partial
from typing import Any

from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..results import RowResult
from ..rows.method import Conditions, interleave
from .pool import Declare, start_pool

BATCH, BATCH_SECONDS = 8, 0.01
BACKLOG = 600
HEAD_START = 5 * BATCH
"""These go first, so that the worker holds all that it ever fetches ahead."""
_GATE = "closed"


def declare(task: Declare, recipe: Recipe) -> None:
    def stamp(model: object, tenant: list[str]) -> list[float]:
        """Answers with when its batch started."""
        started = time.monotonic()
        while recipe.path(_GATE).exists():
            time.sleep(0.001)
        time.sleep(BATCH_SECONDS)
        return [started] * len(tenant)

    task(name="fair", batch=BATCH, fair_by="tenant")(stamp)
    task(name="plain", batch=BATCH)(stamp)


def fair_turns(rig: Rig, conditions: Conditions) -> RowResult:
    """The calls that start before one tenant's call, when 600 of another's are waiting, in batches of 8"""
    pool = start_pool(rig, __name__)
    gate, backlog = pool.recipe.path(_GATE), BACKLOG // 10 if conditions.quick else BACKLOG

    async def calls_ahead(task: Any, way: str) -> float:
        def send(tenant: str) -> Any:
            return asyncio.ensure_future(
                task.ainfer(tenant) if way == "ainfer" else task.delay(tenant).aget()
            )

        gate.touch()
        others = [send("large") for _ in range(HEAD_START + backlog)]
        await asyncio.sleep(0.1)
        gate.unlink()
        await others[HEAD_START - 1]
        sent = time.monotonic()
        own_start = await send("small")
        return sum(sent < start < own_start for start in await asyncio.gather(*others))

    def measure(task: Any, way: str) -> float:
        return asyncio.run(calls_ahead(task, way))

    measures = {
        f"`{way}`, {label}": partial(measure, pool.tasks[name], way)
        for way in ("delay", "ainfer")
        for name, label in (("fair", "with `fair_by`"), ("plain", "without"))
    }
    return RowResult("calls", interleave(measures, conditions.repeats))
