"""Items a second: streamed end to end, and drained from a full queue."""

from collections.abc import Callable, Sequence

from ..harness.rig import Rig
from ..results import RowResult, Series, ratios
from ..systems.bare import BareLoop
from ..systems.http_peers import LitServe, Mosec
from ..systems.pool import GpuWorkers
from ..systems.queued import QueuedSystem
from ..systems.stock import StockCelery
from ..workloads.items import Item, content
from ..workloads.photos import write_photos
from .comparison import Comparison
from .method import Conditions, interleave, sized

UNIT = "items/s"
LONGEST_QUEUE = 4000
"""Filling a queue takes longer than draining it."""


def drain_small(rig: Rig, conditions: Conditions) -> RowResult:
    """.delay() of small arguments, draining a full queue"""
    series, notes = _drain(rig, conditions, range(1, 100))
    return RowResult(UNIT, series, ratios(series, GpuWorkers.name, StockCelery.name), notes)


def drain_bytes(rig: Rig, conditions: Conditions) -> RowResult:
    """.delay() of 58 KB bytes, draining a full queue"""
    series, notes = _drain(rig, conditions, list(map(content, write_photos(rig.folder))), LitServe)
    return RowResult(UNIT, series, ratios(series, GpuWorkers.name, StockCelery.name, LitServe.name), notes)


def files(rig: Rig, conditions: Conditions) -> RowResult:
    """imap over 58 KB files, one worker"""
    comparison = Comparison(rig, conditions, write_photos(rig.folder))
    comparison.systems += [GpuWorkers(rig, conditions.workload), StockCelery(rig, conditions.workload)]
    comparison.add_peers(Mosec, LitServe)
    series = _stream(comparison, conditions)
    figures = ratios(series, GpuWorkers.name, BareLoop.name, Mosec.name)
    return RowResult(UNIT, series, figures, comparison.notes)


def files_three_workers(rig: Rig, conditions: Conditions) -> RowResult:
    """imap over 58 KB files, three workers"""
    return _against_mosec(rig, conditions, write_photos(rig.folder), workers=3)


def bytes_in_memory(rig: Rig, conditions: Conditions) -> RowResult:
    """imap over 58 KB bytes in memory, one worker"""
    return _against_mosec(rig, conditions, list(map(content, write_photos(rig.folder))), workers=1)


def _against_mosec(rig: Rig, conditions: Conditions, items: Sequence[Item], workers: int) -> RowResult:
    comparison = Comparison(rig, conditions, items)
    comparison.systems.append(GpuWorkers(rig, conditions.workload, workers))
    comparison.add_peers(Mosec, workers=workers)
    series = _stream(comparison, conditions)
    return RowResult(UNIT, series, ratios(series, GpuWorkers.name, Mosec.name), comparison.notes)


def _stream(comparison: Comparison, conditions: Conditions) -> Series:
    comparison.await_ready()
    measures = {system.name: comparison.streaming(system) for system in comparison.systems}
    return interleave({BareLoop.name: comparison.streaming(comparison.bare)} | measures, conditions.repeats)


def _drain(
    rig: Rig, conditions: Conditions, items: Sequence[Item], *peers: type[LitServe]
) -> tuple[Series, list[str]]:
    """An HTTP server has no queue to fill, so it is kept saturated instead."""

    def draining(system: QueuedSystem) -> Callable[[], float]:
        step = conditions.workload.batch
        return sized(
            lambda count: system.drain(items, count).rate, conditions.seconds, step=step, most=LONGEST_QUEUE
        )

    comparison = Comparison(rig, conditions, items)
    comparison.systems += [GpuWorkers(rig, conditions.workload), StockCelery(rig, conditions.workload)]
    comparison.add_peers(*peers)
    comparison.await_ready()
    measures = {
        system.name: draining(system) if isinstance(system, QueuedSystem) else comparison.streaming(system)
        for system in comparison.systems
    }
    return interleave(measures, conditions.repeats), comparison.notes
