"""The app that gpuworkers serves. It uses the public surface alone, so the last release can serve it too."""

import time
from pathlib import Path

from celery import Celery

import gpuworkers
from gpuworkers import GpuPool, Slot

from ..harness.recipe import Recipe
from ..workloads.functions import Workload
from ..workloads.items import Answer, Function, Item
from .backlog import HOLD, SERVE, hold

MODEL = "function"
STAMP, LOCATE = "stamp", "locate"


def build(recipe: Recipe) -> Celery:
    """A workload with a batch of 1 is served by an unbatched task."""
    app, workload = recipe.blank_app(), Workload(**recipe.parameters["workload"])
    gpu = GpuPool(app, recipe.path("gpuworkers.toml"))
    framework = "torch" if workload.name == "resnet" else "other"

    @gpu.model(name=MODEL, memory="3GiB", framework=framework, replicas=recipe.parameters["workers"])
    def model(slot: Slot) -> Function:
        return workload.load()

    def serve_batch(function: Function, items: list[Item]) -> list[Answer]:
        return function(items)

    def serve_one(function: Function, item: Item) -> Answer:
        return function([item])[0]

    if workload.batch > 1:
        gpu.task(model=model, name=SERVE, batch=workload.batch)(serve_batch)
    else:
        gpu.task(model=model, name=SERVE)(serve_one)

    @gpu.task(model=model, name=STAMP, batch=workload.batch)
    def stamp(function: Function, items: list[Item]) -> list[list[float]]:
        """Answers with when the item's batch started and ended."""
        started = time.monotonic()
        function(items)
        return [[started, time.monotonic()]] * len(items)

    @gpu.task(model=model, name=HOLD, ignore_result=True)
    def hold_worker(function: Function) -> None:
        hold(recipe)

    @gpu.task(model=model, name=LOCATE)
    def locate(function: Function) -> str:
        """Answers with the folder that the model process imported gpuworkers from."""
        return str(Path(gpuworkers.__file__).parent)

    return app
