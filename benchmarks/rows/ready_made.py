"""The ready-made models from files, against their own networks in a loop."""

import functools
import json
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from celery import Celery

from gpuworkers import GpuWorkersError, Slot
from gpuworkers.devices.cpu import thread_share
from gpuworkers.runtime import Runtime, runtime_of

from ..harness.recipe import Recipe
from ..harness.rig import Rig, await_idle
from ..results import RowResult, ratios
from ..systems.base import repeated
from ..systems.pool import GpuWorkers, write_config
from ..workloads.photos import write_photos
from .method import Conditions, interleave, sized

NETWORK = "bare network"
"""On a batch that is on the device already."""
FUNCTION = "bare task function"
"""On files that have been read: what is left of decoding, then resizing, the network and its results."""
_TASKS = {"indexer": "gpuworkers.tasks.embed", "detector": "gpuworkers.tasks.detect"}


def indexer(rig: Rig, conditions: Conditions) -> RowResult:
    """The ready-made indexer, end to end from files"""
    return _compare(rig, conditions, "indexer")


def detector(rig: Rig, conditions: Conditions) -> RowResult:
    """The ready-made detector, end to end from files"""
    return _compare(rig, conditions, "detector")


def build(recipe: Recipe) -> Celery:
    """This app takes its broker and its settings from the environment."""
    from gpuworkers.celery import app

    return app


def _compare(rig: Rig, conditions: Conditions, model: str) -> RowResult:
    recipe, paths = rig.recipe(f"{__name__}:build"), write_photos(rig.folder)
    table = f"[models.{model}]\n"
    if conditions.weights:
        table += f"options.weights = {json.dumps(str(conditions.weights / model))}\n"
    if conditions.quick:
        table += "batch = 1\n"
    write_config(recipe, table)
    environment = {
        "CELERY_BROKER_URL": recipe.url,
        "CELERY_RESULT_BACKEND": recipe.url,
        "GPUWORKERS_CONFIG": str(recipe.path("gpuworkers.toml")),
        "KERAS_BACKEND": os.environ.get("KERAS_BACKEND") or "torch",
        "HF_HUB_OFFLINE": "1",
    }
    worker = rig.worker(recipe, "--model", model, "--task-events", environment=environment)
    bare, sender = rig.new_process(environment), rig.new_process(environment)
    if cause := bare.apply(_why_unloadable, (recipe, model, conditions.card)):
        return RowResult(notes=[f"Skipped: {cause}"])
    await_idle(recipe, model, [worker])
    step = sender.apply(_batch_size, (recipe, model))

    def bare_rate(rate: Callable[..., float], count: int) -> float:
        return bare.apply(rate, (recipe, model, conditions.card, paths, count))

    def pool_rate(count: int) -> float:
        return sender.apply(_pool_rate, (recipe, model, paths, count))

    rates: dict[str, Callable[[int], float]] = {
        NETWORK: functools.partial(bare_rate, _network_rate),
        FUNCTION: functools.partial(bare_rate, _function_rate),
        GpuWorkers.name: pool_rate,
    }
    measures = {name: sized(rate_of, conditions.seconds, step=step) for name, rate_of in rates.items()}
    series = interleave(measures, conditions.repeats)
    notes = [f"On {environment['KERAS_BACKEND']}, in batches of {step}."]
    return RowResult("items/s", series, ratios(series, GpuWorkers.name, NETWORK), notes)


def _runtime(recipe: Recipe) -> Runtime:
    return runtime_of(recipe.build())


def _batch_size(recipe: Recipe, model: str) -> int:
    runtime = _runtime(recipe)
    return runtime.batch_size(runtime.tasks[_TASKS[model]])


@functools.cache
def _loaded(runtime: Runtime, model: str, card: str | None) -> Any:
    settings = runtime.model(model)
    slot = Slot(
        name=model,
        gpu=card,
        memory_limit=settings.memory,
        memory_fraction=None,
        threads=thread_share(1),
        framework=settings.framework,
        options=settings.options,
    )
    return runtime.models[model](slot)


def _why_unloadable(recipe: Recipe, model: str, card: str | None) -> str | None:
    try:
        _loaded(_runtime(recipe), model, card)
    except GpuWorkersError as error:
        return str(error)
    return None


def _network_rate(recipe: Recipe, model: str, card: str | None, paths: Sequence[str], count: int) -> float:
    runtime = _runtime(recipe)
    pipeline = _loaded(runtime, model, card)._pipeline
    import numpy as np
    from keras import ops  # Only now, since loading chooses its back end.

    geometry, size = pipeline._geometry, pipeline.prepare(paths[0]).framing.size
    rows, (width, height) = min(_batch_size(recipe, model), geometry.batch_sizes[-1]), geometry.bucket(size)
    pixels = ops.convert_to_tensor(np.zeros((rows, height, width, 3), np.uint8))
    sizes = ops.convert_to_tensor(np.array([size] * rows, np.int32))
    started = time.perf_counter()
    for _ in range(count // rows):
        ops.convert_to_numpy(pipeline._network(pixels, sizes))
    return count / (time.perf_counter() - started)


def _function_rate(recipe: Recipe, model: str, card: str | None, paths: Sequence[str], count: int) -> float:
    runtime, size = _runtime(recipe), _batch_size(recipe, model)
    loaded, function = _loaded(runtime, model, card), runtime.tasks[_TASKS[model]].function
    batch = [loaded.prepare(path) for path in repeated(paths, size)]
    started = time.perf_counter()
    for _ in range(count // size):
        function(loaded, batch)
    return count / (time.perf_counter() - started)


def _pool_rate(recipe: Recipe, model: str, paths: Sequence[str], count: int) -> float:
    task = recipe.build().tasks[_TASKS[model]]
    started = time.perf_counter()
    deque(task.imap(repeated(paths, count)), maxlen=0)
    return count / (time.perf_counter() - started)
