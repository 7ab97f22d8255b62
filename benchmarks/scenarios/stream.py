"""How soon a generator's parts reach a reader."""

import time
from collections.abc import Iterator

from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.waiting import BenchmarkError
from ..results import RowResult
from ..rows.method import Conditions
from .pool import Declare, start_pool

PARTS = 10


def declare(task: Declare, recipe: Recipe) -> None:
    @task(name="tick")
    def tick(model: object, seconds: float) -> Iterator[float]:
        for _ in range(PARTS):
            time.sleep(seconds / PARTS)
            yield time.monotonic()


def stream(rig: Rig, conditions: Conditions) -> RowResult:
    """From the making of a part of a 3 s stream until a reader holds it"""
    task, seconds = start_pool(rig, __name__).tasks["tick"], 0.1 if conditions.quick else 3
    firsts, slowest = [], []
    for _ in range(conditions.repeats):
        delays = [1000 * (time.monotonic() - made) for made in task.delay(seconds).stream()]
        if len(delays) != PARTS:
            raise BenchmarkError(f"A stream of {PARTS} parts gave {len(delays)}.")
        firsts.append(delays[0])
        slowest.append(max(delays))
    return RowResult("ms", {"The first part": firsts, "The slowest part": slowest})
