"""Reads the pool from Flower's event loop, and keeps Flower's lists of workers and tasks up to date."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from ...errors import BrokerError
from ...runtime import Runtime
from ..status import Observer, Status
from .stored_tasks import mark_revoked

logger = logging.getLogger(__name__)

FOLLOW_SECONDS = 2.0


class PoolWatch:
    def __init__(self, flower: Any, runtime: Runtime) -> None:
        self._flower = flower
        self.runtime = runtime
        self.observer = Observer(runtime)

    async def read(self, *, history: bool = False) -> Status:
        return await asyncio.to_thread(self.observer.read, history=history)

    async def worker(self, name: str) -> dict[str, Any] | None:
        """As `status` has it, if it is a GPU worker and alive."""
        return next((each for each in (await self.read())["workers"] if each["name"] == name), None)

    def is_ours(self, name: str) -> bool:
        """Whether Flower knows that worker as a GPU worker."""
        return "gpuworkers" in self._flower.workers.get(name, {}).get("stats", {})

    async def is_gone(self, name: str) -> bool:
        return self.is_ours(name) and await self.worker(name) is None

    async def follow_workers(self) -> None:
        """Flower by itself inspects only the workers that run when it starts."""
        while True:
            try:
                with suppress(BrokerError):  # Flower reports a lost broker already.
                    workers = (await self.read())["workers"]
                    for worker in workers:
                        if not self._is_known(worker):
                            self._flower.update_workers(worker["name"])
                    self._clear_the_gone({worker["name"] for worker in workers})
                    heard = self._flower.events.state
                    await mark_revoked(self.runtime, heard, reversed(heard.tasks.data.values()))
            except Exception:
                logger.exception("Reading the GPU pool failed.")
            await asyncio.sleep(FOLLOW_SECONDS)

    def _clear_the_gone(self, alive: set[str]) -> None:
        """Flower would go on counting the tasks that a killed worker held, which others have run since."""
        heard = self._flower.events.state.workers
        for name, known in self._flower.workers.items():
            if name in alive or not self.is_ours(name):
                continue
            if name in heard and heard[name].alive and heard[name].pid != known["stats"]["pid"]:
                self._flower.update_workers(name)  # An ordinary worker may have taken its name.
            else:
                known.update(active=[], reserved=[], scheduled=[])
                if name in heard:
                    heard[name].active = 0

    def _is_known(self, worker: dict[str, Any]) -> bool:
        stats = self._flower.workers.get(worker["name"], {}).get("stats", {})
        facts = stats.get("gpuworkers")
        if facts is None or stats["pid"] != worker["pid"]:
            return False
        if any(facts.get(key) != worker[key] for key in ("gpu", "version")):
            return False
        # These two alternate too fast to follow, and the worker's page asks afresh anyway.
        states = {facts["state"], worker["state"]}
        return len(states) == 1 or states == {"ready", "busy"}
