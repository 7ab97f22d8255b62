"""A worker that is far from Redis."""

import time
from dataclasses import replace
from functools import partial

from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.slow_link import behind_slow_link
from ..results import RowResult, ratios
from ..rows.method import Conditions, interleave
from ..workloads.functions import CALL_SECONDS, ITEM_SECONDS
from .calling import echoed, steady_rate
from .pool import Declare, Pool

ROUND_TRIP_SECONDS = 0.05
VALUE_BYTES = 20_000
CALLERS = 128
WAYS = ("acall", "ainfer")


def declare(task: Declare, recipe: Recipe) -> None:
    @task(name="echo", batch=32)
    def echo(model: object, values: list[bytes]) -> list[bytes]:
        time.sleep(CALL_SECONDS + ITEM_SECONDS * len(values))
        return values


def slow_link(rig: Rig, conditions: Conditions) -> RowResult:
    """128 callers with 20 KB each way, and a worker 50 ms from Redis"""
    near, far = Pool(rig, __name__), Pool(rig, __name__)
    near.add_worker()
    far.add_worker(recipe=replace(far.recipe, url=behind_slow_link(rig, far.recipe.url, ROUND_TRIP_SECONDS)))
    callers, measures = 8 if conditions.quick else CALLERS, {}
    for distance, pool in (("near", near), ("50 ms away", far)):
        pool.await_idle()
        for way in WAYS:
            call = echoed(getattr(pool.tasks["echo"], way), lambda number: number.to_bytes(VALUE_BYTES))
            seconds = conditions.seconds / (3 if pool is near else 1)
            measures[f"`{way}`, {distance}"] = partial(steady_rate, call, callers, seconds)
    series = interleave(measures, conditions.repeats)
    first, second = (ratios(series, f"`{way}`, 50 ms away", f"`{way}`, near") for way in WAYS)
    return RowResult("calls a second", series, first | second)
