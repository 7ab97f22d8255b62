"""A sender under either version. Each line of its input asks for a run, and it prints that run's rate."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from celery import Celery

import gpuworkers

from ..harness.recipe import Recipe
from ..harness.waiting import PATIENCE_SECONDS, BenchmarkError
from ..systems.backlog import SERVE, Backlog
from ..systems.base import repeated
from ..systems.pool_app import LOCATE
from ..workloads.functions import echo
from ..workloads.items import Answer, Item


def drain_rate(app: Celery, recipe: Recipe, items: Sequence[Item]) -> float:
    backlog = Backlog(app, recipe, items)
    rate = backlog.drain()
    check_answers(items, backlog.take_results())
    return rate


def imap_rate(app: Celery, items: Sequence[Item]) -> float:
    started = time.perf_counter()
    answers = list(app.tasks[SERVE].imap(items))
    rate = len(items) / (time.perf_counter() - started)
    check_answers(items, answers)
    return rate


def check_answers(items: Sequence[Item], answers: Sequence[Answer]) -> None:
    if answers != echo(items):
        raise BenchmarkError("The answers are not the function's own.")


def main(package: str) -> None:
    recipe = Recipe.inherited()
    app = recipe.build()
    imported = {str(Path(gpuworkers.__file__).parent), app.tasks[LOCATE].delay().get(PATIENCE_SECONDS)}
    if imported != {package}:
        raise BenchmarkError(f"The sender and the model process imported {imported}, and not only {package}.")
    for line in sys.stdin:
        way, count, files = json.loads(line)
        items: list[Item] = list(repeated(files or range(count), count))
        print(drain_rate(app, recipe, items) if way == "drain" else imap_rate(app, items), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
