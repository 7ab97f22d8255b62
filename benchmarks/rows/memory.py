"""Whether a longer `imap` takes more memory."""

import os
from collections import defaultdict

from gpuworkers.settings.units import MiB

from ..harness.process import peak_bytes
from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.waiting import BenchmarkError
from ..results import RowResult, Series, ratios
from ..systems.backlog import SERVE
from ..systems.pool import GpuWorkers
from ..workloads.functions import Workload
from .method import Conditions

PARTS = ("sender", "worker", "Redis")


def memory(rig: Rig, conditions: Conditions) -> RowResult:
    """Peak memory for 1,000,000 items through imap, against 100,000"""
    short, long = (500, 5000) if conditions.quick else (100_000, 1_000_000)
    pool = GpuWorkers(rig, Workload("no-op", conditions.workload.batch))
    pool.await_ready()
    series: Series = defaultdict(list)
    # These are high-water marks, so the short run goes first, and a repeat would need everything anew.
    for count in (short, long):
        sender = rig.new_process().apply(_peak_of_sending, (pool.recipe, count))
        peaks = (sender, pool.workers[0].peak_bytes(), rig.redis.process.peak_bytes())
        for part, peak in zip(PARTS, peaks, strict=True):
            series[f"{part}, {count:,}"].append(peak / MiB)
    figures: Series = {}
    for part in PARTS:
        figures |= ratios(series, f"{part}, {long:,}", f"{part}, {short:,}")
    return RowResult("MiB", dict(series), figures)


def _peak_of_sending(recipe: Recipe, count: int) -> int:
    answered = sum(1 for _ in recipe.build().tasks[SERVE].imap(range(count)))
    if answered != count:
        raise BenchmarkError(f"imap gave {answered} answers for {count} items.")
    return peak_bytes(os.getpid())
