"""How long one call waits: alone, and in the middle of a backfill."""

import itertools
import random
import statistics
import time
from contextlib import closing
from functools import partial
from multiprocessing.pool import Pool

from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.waiting import PATIENCE_SECONDS
from ..results import RowResult, Series
from ..systems.base import System
from ..systems.http_peers import LitServe, Mosec
from ..systems.pool import GpuWorkers
from ..systems.pool_app import STAMP
from ..systems.stock import StockCelery
from .comparison import Comparison
from .method import Conditions, interleave

PAUSE_SECONDS = 0.01
"""Between calls, so that what a system does after answering is over."""


def lone_request(rig: Rig, conditions: Conditions) -> RowResult:
    """A lone request, median"""
    items, count = range(1, 100), 5 if conditions.quick else 40
    comparison = Comparison(rig, conditions, items)
    comparison.systems += [GpuWorkers(rig, conditions.workload), StockCelery(rig, conditions.workload)]
    comparison.add_peers(Mosec, LitServe)
    comparison.await_ready()

    def milliseconds(system: System) -> float:
        return 1000 * system.median_latency(items, count, PAUSE_SECONDS)

    def swiftness(system: System) -> float:
        return -milliseconds(system)

    for system in comparison.systems:
        comparison.tune(system, partial(swiftness, system))
    series = interleave(
        {system.name: partial(milliseconds, system) for system in comparison.systems}, conditions.repeats
    )
    extra = [
        ours - theirs for ours, theirs in zip(series[GpuWorkers.name], series[StockCelery.name], strict=True)
    ]
    return RowResult("ms", series, {"ms more than Celery solo": extra}, comparison.notes)


def backfill(rig: Rig, conditions: Conditions) -> RowResult:
    """A single call during a backfill"""
    pool, caller = GpuWorkers(rig, conditions.workload), rig.new_process()
    pool.await_ready()
    caller.apply(_single_calls, (pool.recipe, 1))
    series: Series = {"median call": [], "worst call": []}
    for _ in range(conditions.repeats):
        waits = _batches_waited(pool, caller, calls=5 if conditions.quick else 40)
        series["median call"].append(statistics.median(waits))
        series["worst call"].append(max(waits))
    return RowResult("batches", series)


def _batches_waited(pool: GpuWorkers, caller: Pool, calls: int) -> list[int]:
    """For each call, the backfill's batches that ran between its sending and its start, even in part."""
    with closing(pool.app.tasks[STAMP].imap(itertools.count())) as stamps:
        batches = {tuple(next(stamps))}
        calling = caller.apply_async(_single_calls, (pool.recipe, calls))
        while not calling.ready():
            batches.add(tuple(next(stamps)))
        times = calling.get()
        _, last_start = times[-1]
        batches.update(map(tuple, itertools.takewhile(lambda stamp: stamp[0] < last_start, stamps)))
    return [sum(end > sent and start < own_start for start, end in batches) for sent, own_start in times]


def _single_calls(recipe: Recipe, count: int) -> list[tuple[float, float]]:
    """When each call was made, and when its batch started."""
    task, chance = recipe.build().tasks[STAMP], random.Random(0)
    task.delay(0).get(PATIENCE_SECONDS)  # Opens the connections.
    calls = []
    for item in range(count):
        time.sleep(chance.uniform(PAUSE_SECONDS, 3 * PAUSE_SECONDS))
        sent = time.monotonic()
        started, _ = task.delay(item).get(PATIENCE_SECONDS)
        calls.append((sent, started))
    return calls
