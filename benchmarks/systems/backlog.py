"""A queue that is filled behind a held worker, so that it can be drained with no sender at work."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from celery import Celery

from ..harness.recipe import Recipe
from ..harness.waiting import BenchmarkError, until
from ..workloads.items import Item

SERVE, HOLD = "serve", "hold"
_GATE = "holding"
_POLL_SECONDS = 0.002


def hold(recipe: Recipe) -> None:
    """The body of the task that keeps a worker busy while its queue fills."""
    gate = recipe.path(_GATE)
    gate.touch()
    while gate.exists():
        time.sleep(_POLL_SECONDS / 2)


class Backlog:
    """Creating one holds the app's only worker, and sends a call for each item."""

    def __init__(self, app: Celery, recipe: Recipe, items: Iterable[Item]) -> None:
        self._gate, self._backend = recipe.path(_GATE), app.backend
        app.tasks[HOLD].delay()
        until(self._gate.exists, "the worker to start holding")
        self._keys = [self._backend.get_key_for_task(app.tasks[SERVE].delay(item).id) for item in items]

    def drain(self) -> float:
        """Let the worker go, and return the items a second until the last result is stored."""
        started = time.perf_counter()
        self._gate.unlink()
        for awaited in (self._keys[-1:], self._keys):  # Watching one key costs the cores next to nothing.
            self._await_keys(awaited)
        return len(self._keys) / (time.perf_counter() - started)

    def take_results(self) -> list[Any]:
        """Remove the results from Redis, and return them as they were stored, in the items' order."""
        records = list(map(self._backend.decode, self._backend.client.mget(self._keys)))
        self._backend.client.delete(*self._keys)
        for record in records:
            if record["status"] != "SUCCESS":
                raise BenchmarkError(f"A task failed: {record['result']}")
        return [record["result"] for record in records]

    def _await_keys(self, keys: Sequence[bytes]) -> None:
        redis = self._backend.client
        until(lambda: redis.exists(*keys) == len(keys), "the queue to drain", every=_POLL_SECONDS)
