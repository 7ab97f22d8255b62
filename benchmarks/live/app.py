"""The app that gpuworkers serves."""

from celery import Celery

from gpuworkers import GpuPool, Slot

from ..harness.recipe import Recipe
from ..workloads.functions import Workload
from ..workloads.items import Answer, Function
from .clients import NAME


def build(recipe: Recipe) -> Celery:
    app, workload = recipe.blank_app(), Workload(**recipe.parameters["workload"])
    gpu = GpuPool(app, recipe.path("gpuworkers.toml"))

    @gpu.model(name=NAME, memory="3GiB", framework="torch" if workload.name == "resnet" else "other")
    def model(slot: Slot) -> Function:
        return workload.load()

    @gpu.task(model=model, name=NAME, batch=workload.batch)
    def serve(function: Function, item: list[bytes]) -> list[Answer]:
        return function(item)

    return app
