"""`python -m benchmarks.recovery`: how soon a task starts elsewhere after a death, at default settings."""

import itertools
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import psutil
from celery import Celery

from gpuworkers import GpuPool

from . import report
from .harness.journal import Journal, Start
from .harness.process import Process
from .harness.recipe import Recipe
from .harness.rig import Rig, await_idle, isolate, open_rig
from .harness.waiting import PATIENCE_SECONDS, until
from .results import RowResult
from .running import json_option

MODEL = "sleeper"
TASK = "sleep"


def build(recipe: Recipe) -> Celery:
    app, journal = recipe.blank_app(), Journal(recipe)
    gpu = GpuPool(app)

    @gpu.model(name=MODEL, memory="1GiB", framework="other", replicas=2)
    def model(slot: object) -> None:
        """The task needs no weights."""

    @gpu.task(model=model, name=TASK)
    def sleep_the_first_time(model: None, key: str, seconds: float) -> None:
        journal.read_new()
        is_first = key not in journal.counts
        journal.record([key])
        time.sleep(seconds if is_first else 0)

    return app


class _Pair:
    """Two workers, so that one is idle while the other runs a task.

    Workers with one state folder are on one host. With a folder each, they share nothing but Redis.
    """

    def __init__(self, rig: Rig, *, one_host: bool) -> None:
        self._rig = rig
        self._one_host = one_host
        self._recipe = rig.recipe("benchmarks.recovery:build")
        self._task = rig.sender(self._recipe).tasks[TASK]
        self._journal = Journal(self._recipe)
        self._keys = map("task-{}".format, itertools.count())
        self._workers: list[Process] = []
        self._chance = random.Random(0)

    def kill_worker(self, start: Start) -> None:
        parents = {parent.pid for parent in psutil.Process(start.pid).parents()}
        next(worker for worker in self._workers if worker.pid in parents).kill()

    def kill_model_process(self, start: Start) -> None:
        os.kill(start.pid, signal.SIGKILL)

    def seconds_to_restart(self, kill: Callable[[Start], None]) -> float:
        result, start = self._begin(PATIENCE_SECONDS)
        time.sleep(self._chance.random())  # So that kills fall at every phase of the lease's renewal.
        killed = time.monotonic()
        kill(start)
        result.get(PATIENCE_SECONDS)
        return self._journal.read_new()[0].time - killed

    def starts_of_a_long_task(self, seconds: float) -> int:
        result, start = self._begin(seconds)
        result.get(seconds + PATIENCE_SECONDS)
        time.sleep(max(0.0, start.time + seconds - time.monotonic()))  # A repeat would have answered early.
        self._journal.read_new()
        return self._journal.counts[start.key]

    def _begin(self, seconds: float) -> tuple[Any, Start]:
        self._workers = [worker for worker in self._workers if worker.alive]
        self._workers += [self._start_worker() for _ in range(2 - len(self._workers))]
        await_idle(self._recipe, MODEL, self._workers)
        result = self._task.delay(next(self._keys), seconds)
        return result, until(self._journal.read_new, "the task to start")[0]

    def _start_worker(self) -> Process:
        home = {} if self._one_host else {"GPUWORKERS_HOME": tempfile.mkdtemp(dir=self._rig.folder)}
        return self._rig.worker(self._recipe, "--model", MODEL, environment=home)


@click.command(context_settings={"show_default": True})
@click.option("--repeats", type=click.IntRange(1), default=5)
@click.option("--long-task", type=click.FloatRange(0), default=60.0, help="Its length in seconds.")
@json_option
def main(repeats: int, long_task: float, json_file: Path | None) -> None:
    """Time recovery from the loss of a host, a worker and a model process, and count a long task's starts."""
    isolate()
    with open_rig() as rig:
        pair = _Pair(rig, one_host=False)
        host = [pair.seconds_to_restart(pair.kill_worker) for _ in range(repeats)]
    with open_rig() as rig:
        pair = _Pair(rig, one_host=True)
        worker = [pair.seconds_to_restart(pair.kill_worker) for _ in range(repeats)]
        model_process = [pair.seconds_to_restart(pair.kill_model_process) for _ in range(repeats)]
        starts = pair.starts_of_a_long_task(long_task)
    figures = {
        "Seconds after the loss of a host": host,
        "Seconds after kill -9 of a worker with a neighbour": worker,
        "Seconds after kill -9 of a model process": model_process,
        f"Starts of a {long_task:g} s task": [float(starts)],
    }
    result = RowResult(figures=figures)
    report.show("Recovery", result)
    if json_file:
        report.write_json(json_file, {"recovery": result})


if __name__ == "__main__":
    main()
