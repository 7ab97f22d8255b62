"""Cancelling a running task."""

import time

from ..harness.journal import Journal
from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.waiting import PATIENCE_SECONDS, until
from ..results import RowResult
from ..rows.method import Conditions
from .pool import LOAD, Declare, start_pool

TASK_SECONDS = 60


def declare(task: Declare, recipe: Recipe) -> None:
    journal = Journal(recipe)

    @task(name="sleep")
    def sleep(model: object, key: str, seconds: float) -> float:
        """Answers with when it started."""
        started = time.monotonic()
        journal.record([key])
        time.sleep(seconds)
        return started


def cancel(rig: Rig, conditions: Conditions) -> RowResult:
    """From `revoke(terminate=True)` of a 60 s task until the next one starts"""
    pool = start_pool(rig, __name__)
    task, journal = pool.tasks["sleep"], Journal(pool.recipe)

    def milliseconds_to_next(key: str) -> float:
        running = task.delay(key, TASK_SECONDS)
        until(lambda: key in {start.key for start in journal.read_new()}, "the long task to start")
        following = task.delay("next", 0)
        time.sleep(0.3)
        revoked = time.monotonic()
        running.revoke(terminate=True)
        return float(1000 * (following.get(PATIENCE_SECONDS) - revoked))

    waits = [milliseconds_to_next(f"long-{number}") for number in range(conditions.repeats)]
    journal.read_new()
    return RowResult(
        figures={"Until the next task starts, ms": waits, "Loads in all": [journal.counts[LOAD]]}
    )
