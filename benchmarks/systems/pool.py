"""gpuworkers at its defaults, with a payload folder as its private broker has."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from ..harness.recipe import Recipe
from ..harness.rig import Rig, await_idle
from ..harness.waiting import BenchmarkError
from ..workloads.functions import Workload
from ..workloads.items import Answer, Item
from . import pool_app
from .pool_app import MODEL
from .queued import QueuedSystem


class GpuWorkers(QueuedSystem):
    name = "gpuworkers"

    def __init__(self, rig: Rig, workload: Workload, workers: int = 1) -> None:
        super().__init__(rig, pool_recipe(rig, workload, workers), ["--model", MODEL], workers)

    def await_ready(self) -> None:
        await_idle(self.recipe, MODEL, self.workers)

    def stream(self, items: Iterable[Item]) -> Iterator[Answer]:
        answers: Iterator[Answer] = self._task.imap(items)
        return answers

    def live_rate(self, callers: int, count: int) -> float:
        """Calls a second, where each caller awaits one `acall` after another and checks its answer."""
        numbers = iter(range(count))

        async def caller() -> None:
            for number in numbers:
                if (answer := await self._task.acall(number)) != number:
                    raise BenchmarkError(f"acall({number}) was answered with {answer!r}.")

        async def measure() -> float:
            started = time.perf_counter()
            await asyncio.gather(*(caller() for _ in range(callers)))
            return count / (time.perf_counter() - started)

        return asyncio.run(measure())


def pool_recipe(rig: Rig, workload: Workload, workers: int = 1) -> Recipe:
    recipe = rig.recipe(f"{pool_app.__name__}:build", workload=asdict(workload), workers=workers)
    write_config(recipe)
    return recipe


def write_config(recipe: Recipe, more: str = "") -> None:
    payloads = recipe.path("payloads")
    payloads.mkdir()
    recipe.path("gpuworkers.toml").write_text(f"[pool]\npayload_dir = {json.dumps(str(payloads))}\n{more}")
