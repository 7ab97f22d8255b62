"""A pool of one model that computes nothing, with the tasks that a scenario's module declares."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from celery import Celery

from gpuworkers import GpuPool, Slot

from ..harness.journal import Journal
from ..harness.process import Process
from ..harness.recipe import Recipe
from ..harness.rig import Rig, await_idle

MODEL = "model"
LOAD = "load"
"""What the hook records in the journal."""

Declare = Callable[..., Callable[[Callable[..., Any]], Any]]
"""`gpu.task`, with the model given."""


def build(recipe: Recipe) -> Celery:
    """The loaded model is its own `options`."""
    app, journal = recipe.blank_app(), Journal(recipe)
    gpu = GpuPool(app, recipe.path("gpuworkers.toml"))

    @gpu.model(name=MODEL, memory="1GiB", framework="other")
    def model(slot: Slot) -> Mapping[str, Any]:
        journal.record([LOAD])
        time.sleep(slot.options.get("load_seconds", 0))
        return slot.options

    import_module(recipe.parameters["module"]).declare(partial(gpu.task, model=model), recipe)
    return app


class Pool:
    """`module` has a function `declare(task, recipe)`. `settings` are lines of TOML for the model."""

    def __init__(self, rig: Rig, module: str, settings: str = "") -> None:
        self._rig = rig
        self.recipe = rig.recipe(f"{__name__}:build", module=module)
        self.configure(settings)
        self.app = rig.sender(self.recipe)
        self.tasks: Mapping[str, Any] = self.app.tasks
        self.workers: list[Process] = []

    def configure(self, settings: str) -> None:
        self.recipe.path("gpuworkers.toml").write_text(f"[models.{MODEL}]\n{settings}\n")

    def add_worker(
        self, *flags: str, recipe: Recipe | None = None, environment: Mapping[str, str] = {}
    ) -> None:
        flags = ("--model", MODEL, "--task-events", *flags)
        self.workers.append(self._rig.worker(recipe or self.recipe, *flags, environment=environment))

    def await_idle(self) -> None:
        await_idle(self.recipe, MODEL, self.workers)


def start_pool(rig: Rig, module: str, settings: str = "", workers: int = 1) -> Pool:
    pool = Pool(rig, module, settings)
    for _ in range(workers):
        pool.add_worker()
    pool.await_idle()
    return pool
