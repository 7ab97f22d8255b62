"""The same task under both systems, each set up to lose as little as it can."""

import time
from dataclasses import dataclass

from celery import Celery

from gpuworkers import GpuPool

from ..harness.journal import Journal
from ..harness.recipe import Recipe
from .workflows import mix

TASK = "mix"
TASK_SECONDS = 0.01
BATCH = 8


@dataclass(frozen=True)
class Setup:
    builder: str
    worker_flags: tuple[str, ...]
    needs_fresh_workers: bool = False
    """Whether to start a worker when work stalls after the last fault."""


SETUPS = {
    "gpuworkers": Setup(f"{__name__}:pool_app", ("--model", "mixer")),
    # Prefork gives it a child to lose, as gpuworkers has. A running worker looks for abandoned messages
    # only every 100 s, but a new one looks at once.
    "celery": Setup(f"{__name__}:stock_app", ("--pool=prefork", "--concurrency=1"), needs_fresh_workers=True),
}


def pool_app(recipe: Recipe) -> Celery:
    app, journal = recipe.blank_app(), Journal(recipe)
    config = recipe.path("gpuworkers.toml")
    if not config.exists():
        config.write_text(f"[pool]\nlease = {recipe.parameters['lease']}\n")
    gpu = GpuPool(app, config)

    @gpu.model(memory="1GiB", framework="other")
    def mixer(slot: object) -> None:
        """The task needs no weights."""

    @gpu.task(model=mixer, name=TASK, batch=BATCH)
    def mix_batch(model: None, previous: list[str | list[str]], keys: list[str]) -> list[str]:
        journal.record(keys)
        time.sleep(TASK_SECONDS * len(keys))
        return list(map(mix, previous, keys))

    return app


def stock_app(recipe: Recipe) -> Celery:
    app, journal, lease = recipe.blank_app(), Journal(recipe), recipe.parameters["lease"]
    app.conf.update(
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        task_acks_on_failure_or_timeout=False,
        task_publish_retry_policy={"max_retries": None, "interval_start": 0, "interval_max": 0.5},
        worker_lost_wait=1,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        broker_transport_options={"visibility_timeout": lease, "unacked_mutex_expire": round(lease)},
        result_backend_always_retry=True,
        result_backend_max_sleep_between_retries_ms=500,
    )

    @app.task(name=TASK, shared=False)
    def mix_one(previous: str | list[str], key: str) -> str:
        journal.record([key])
        time.sleep(TASK_SECONDS)
        return mix(previous, key)

    return app
