"""What gpuworkers and stock Celery have in common: a queue that can be filled, then drained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..harness.cpu import CpuMeter
from ..harness.process import Process
from ..harness.recipe import Recipe
from ..harness.rig import Rig
from ..harness.waiting import PATIENCE_SECONDS
from ..workloads.items import Answer, Item
from .backlog import SERVE, Backlog
from .base import System, repeated


@dataclass(frozen=True)
class Drain:
    rate: float
    cpu_seconds_a_task: float


class QueuedSystem(System):
    def __init__(self, rig: Rig, recipe: Recipe, flags: Sequence[str], workers: int) -> None:
        self.recipe = recipe
        self.app = rig.sender(recipe)
        self.workers: list[Process] = [rig.worker(recipe, "--task-events", *flags) for _ in range(workers)]
        self._task: Any = self.app.tasks[SERVE]

    def call(self, item: Item) -> Answer:
        answer: Answer = self._task.delay(item).get(PATIENCE_SECONDS)
        return answer

    def drain(self, items: Sequence[Item], count: int) -> Drain:
        """Fill the queue behind a held worker, then measure from its release to the last stored result."""
        (worker,) = self.workers
        backlog = Backlog(self.app, self.recipe, repeated(items, count))
        cpu = CpuMeter(worker.pids())
        rate = backlog.drain()
        cpu_seconds = cpu.seconds()
        backlog.take_results()
        return Drain(rate, cpu_seconds / count)
