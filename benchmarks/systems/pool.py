"""gpuworkers at its defaults, with a payload folder as its private broker has."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from ..harness.recipe import Recipe
from ..harness.rig import Rig, await_idle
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


def pool_recipe(rig: Rig, workload: Workload, workers: int = 1) -> Recipe:
    recipe = rig.recipe(f"{pool_app.__name__}:build", workload=asdict(workload), workers=workers)
    write_config(recipe)
    return recipe


def write_config(recipe: Recipe, more: str = "") -> None:
    payloads = recipe.path("payloads")
    payloads.mkdir()
    recipe.path("gpuworkers.toml").write_text(f"[pool]\npayload_dir = {json.dumps(str(payloads))}\n{more}")
