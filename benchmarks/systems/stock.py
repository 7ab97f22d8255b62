"""Stock Celery's solo pool: msgpack, early acknowledgement and a deep prefetch, all for speed."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from celery import Celery

from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.waiting import PATIENCE_SECONDS, until
from ..workloads.functions import Workload
from ..workloads.items import Answer, Item
from .backlog import HOLD, SERVE, hold
from .queued import QueuedSystem

IN_FLIGHT = 64
_LOAD = "load"


class StockCelery(QueuedSystem):
    name = "Celery solo"

    def __init__(self, rig: Rig, workload: Workload) -> None:
        recipe = rig.recipe(f"{__name__}:build", workload=asdict(replace(workload, batch=1)))
        super().__init__(rig, recipe, ["--pool=solo"], workers=1)
        self._loading = self.app.tasks[_LOAD].delay()

    def await_ready(self) -> None:
        def loaded() -> bool:
            self.workers[0].require_alive()
            return bool(self._loading.ready())

        until(loaded, f"{self.name} to load", every=0.1)
        self._loading.get()

    def stream(self, items: Iterable[Item]) -> Iterator[Answer]:
        window: deque[Any] = deque()
        for item in items:
            window.append(self._task.delay(item))
            if len(window) >= IN_FLIGHT:
                yield window.popleft().get(PATIENCE_SECONDS)
        for result in window:
            yield result.get(PATIENCE_SECONDS)


def build(recipe: Recipe) -> Celery:
    app = recipe.blank_app()
    app.conf.update(
        task_serializer="msgpack",
        result_serializer="msgpack",
        accept_content=["msgpack", "json"],
        worker_prefetch_multiplier=IN_FLIGHT,
    )
    function = functools.cache(Workload(**recipe.parameters["workload"]).load)

    @app.task(name=_LOAD, shared=False)
    def load() -> None:
        function()

    @app.task(name=SERVE, shared=False)
    def serve(item: Item) -> Answer:
        return function()([item])[0]

    @app.task(name=HOLD, shared=False, ignore_result=True)
    def hold_worker() -> None:
        hold(recipe)

    return app
