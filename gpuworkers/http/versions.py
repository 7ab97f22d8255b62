"""Which versions of a model its workers run. A reload changes that while the server goes on."""

import asyncio
import time

from ..broker.registry import Registry
from ..runtime import Runtime
from .errors import HttpError
from .served import ServedTask

UNVERSIONED = "1"
FRESH_SECONDS = 1.0


class Versions:
    """Keeps each model's last reading. The event loop uses it, and Redis is read on a thread."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._readings: dict[str, tuple[float, list[str]]] = {}

    async def running(self, served: ServedTask) -> list[str]:
        if served.spec is None:
            return [UNVERSIONED]
        model, now = served.spec.model, time.monotonic()
        if model not in self._readings or now - self._readings[model][0] >= FRESH_SECONDS:
            self._readings[model] = (now, await asyncio.to_thread(self._read, model))
        return self._readings[model][1]

    async def require(self, served: ServedTask, version: str, *, alone: bool) -> None:
        """A call needs the version to run `alone`, since any of the model's workers may take it."""
        running = await self.running(served)
        found = f"Its workers run {', '.join(map(repr, running))}." if running else "It has no worker."
        if version not in running:
            raise HttpError(404, f"No worker runs version {version!r:.200} of {served.name}. {found}")
        if alone and len(running) > 1:
            raise HttpError(
                409,
                f"A call of {served.name} cannot choose its version. {found} "
                "Name no version, or try again once the reload has ended.",
            )

    def _read(self, model: str) -> list[str]:
        if self._runtime.app.conf.task_always_eager:
            return [self._runtime.model(model).version or UNVERSIONED]
        workers = Registry(self._runtime.connect()).workers(model)
        return sorted({worker.version or UNVERSIONED for worker in workers})
