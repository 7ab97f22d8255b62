"""What one task costs a worker, and what one send costs a sender."""

import time
from collections.abc import Callable
from functools import partial

from gpuworkers.broker.keys import card_queue, shared_queue
from gpuworkers.broker.records import Holder
from gpuworkers.broker.registry import Registry
from gpuworkers.runtime import runtime_of
from gpuworkers.scheduling.figures import Figures

from ..harness.rig import Rig
from ..harness.waiting import BenchmarkError
from ..results import RowResult, ratios
from ..systems.backlog import SERVE
from ..systems.pool import GpuWorkers, pool_recipe
from ..systems.pool_app import MODEL
from ..systems.queued import QueuedSystem
from ..systems.stock import StockCelery
from ..workloads.functions import CALL_SECONDS, ITEM_SECONDS, Workload
from .method import Conditions, interleave

MICROSECONDS = 1e6
LEASE_SECONDS = 600.0
"""Long enough that no renewals run beside the sends."""


def worker_cpu(rig: Rig, conditions: Conditions) -> RowResult:
    """Worker CPU a no-op task, parent and child together"""
    batched, unbatched = Workload("no-op", conditions.workload.batch), Workload("no-op", 1)
    ours = {
        "gpuworkers, batched": GpuWorkers(rig, batched),
        "gpuworkers, unbatched": GpuWorkers(rig, unbatched),
    }
    systems: dict[str, QueuedSystem] = {**ours, StockCelery.name: StockCelery(rig, unbatched)}
    count = 128 if conditions.quick else 1600

    def cost(system: QueuedSystem) -> float:
        return system.drain([1], count).cpu_seconds_a_task * MICROSECONDS

    for system in systems.values():
        system.await_ready()
        system.drain([1], batched.batch)
    series = interleave({name: partial(cost, system) for name, system in systems.items()}, conditions.repeats)
    first, second = (ratios(series, name, StockCelery.name) for name in ours)
    return RowResult("µs", series, first | second)


def send(rig: Rig, conditions: Conditions) -> RowResult:
    """A send with 1,000 workers registered, against 1"""
    measures = {"1 worker": _sending(rig, conditions, 1), "1,000 workers": _sending(rig, conditions, 1000)}
    for warm_up in measures.values():
        warm_up()
    series = interleave(measures, conditions.repeats)
    return RowResult("µs", series, ratios(series, "1,000 workers", "1 worker"))


def _sending(rig: Rig, conditions: Conditions, workers: int) -> Callable[[], float]:
    """Leases with no process behind them, each on a card of its own."""
    app = rig.sender(pool_recipe(rig, conditions.workload))
    runtime, batch = runtime_of(app), conditions.workload.batch
    broker, task = runtime.connect(), app.tasks[SERVE]
    registry = Registry(broker)
    queues = [card_queue(MODEL, f"GPU-{number}") for number in range(workers)]
    figures = Figures(rate=batch / (CALL_SECONDS + ITEM_SECONDS * batch))
    for queue in queues:
        holder = Holder(
            id=queue,
            kind="worker",
            name=queue,
            host="benchmark",
            pid=0,
            model=MODEL,
            state="ready",
            queue=queue,
            batch=batch,
            figures=figures,
        )
        registry.renew(holder, LEASE_SECONDS, runtime.settings.lease, grace=0)
    if len(registry.workers(MODEL)) != workers:
        raise BenchmarkError(f"The registry does not list the {workers} workers that were registered.")
    lists = [broker.keys.list_for(queue, 0) for queue in [*queues, shared_queue(MODEL)]]

    def mean_microseconds() -> float:
        spent, sent = 0.0, 0
        while spent < conditions.seconds:
            started = time.perf_counter()
            for item in range(batch):
                task.delay(item)
            spent += time.perf_counter() - started
            sent += batch
            broker.redis.delete(
                *lists
            )  # As workers would. With full queues the router has nothing to choose.
        return spent / sent * MICROSECONDS

    return mean_microseconds
