"""The model inside the worker's own process, run by Celery's stock solo pool."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...frameworks.pinning import model_environment, pin_this_process
from ...model.loading import adapter_for, load_failure, load_model
from ...model.protocol import Broken, Drop, Loaded, Order, Reclaimed
from ...model.runner import Runner
from ...processes.stacks import Stacks
from ...processes.tether import Tether
from ...runtime import Runtime
from ...scheduling.accounting import Card
from ...slot import Slot
from ...worker.events import ProcessExited
from ...worker.process import Handler, RunnerEvent
from ..model.tracer import CeleryTracer

_TOO_LATE = "Move what uses the GPU out of the app's imports and into the startup hook, or drop --pool=solo."


class SoloRunner:
    """Loads and runs on Celery's main thread. Ending it only ends the worker's interest in it."""

    def __init__(self, runtime: Runtime, worker: Any, slot: Slot, cards: Sequence[Card]) -> None:
        self.pid, self.stacks = os.getpid(), Stacks()
        self._runtime = runtime
        self._worker = worker
        self._slot = slot
        self._cards = cards
        self._staged: deque[Order] = deque()
        self._ended = False
        self._runner: Runner | None = None
        self._tether = Tether()
        self._tether.adopt_future_children()

    def attach(self, loop: asyncio.AbstractEventLoop, handle: Handler) -> None:
        self._loop, self._handle = loop, handle
        self._worker.hub.call_soon(self._load)

    def submit(self, order: Order) -> None:
        self._staged.append(order)
        self._worker.hub.call_soon(self._run)

    def recall(self) -> bool:
        return self._take() is not None

    def drop(self, message: Drop) -> None:
        if self._runner is not None:
            self._runner.drop(message)

    def reclaimed(self, message: Reclaimed) -> None:
        assert self._runner is not None
        self._runner.reclaimed(message)

    def signal(self, number: int) -> None:
        """There is no other process to signal."""

    def stop(self, *, kill: bool) -> None:
        self._report(ProcessExited("stopped"))

    def _take(self) -> Order | None:
        try:
            return self._staged.popleft()
        except IndexError:
            return None

    def _report(self, *reports: RunnerEvent) -> None:
        self._loop.call_soon_threadsafe(self._deliver, reports)

    def _deliver(self, reports: Sequence[RunnerEvent]) -> None:
        for report in reports:
            if not self._ended:
                self._ended = isinstance(report, ProcessExited)
                self._handle(report)

    def _load(self) -> None:
        slot = self._slot
        if self._ended:
            return
        sys.path.append(str(Path.cwd()))  # As in a model process, the hook may import the app's neighbours.
        try:
            pin_this_process(slot, model_environment(slot, self._cards), _TOO_LATE)
            adapter_for(slot).cap(slot)
            load_model(self._runtime, slot)
        except BaseException as error:
            self._report(load_failure(slot, error), ProcessExited("failed to load"))
            return
        self._runner = Runner(
            self._runtime, slot, CeleryTracer(self._runtime, slot, self._worker.hostname), self._report
        )
        self._report(Loaded(self._runner.held()))

    def _run(self) -> None:
        if (order := self._take()) is not None:
            self._worker.pool.apply_async(self._execute, (order,), callback=lambda _: None)

    def _execute(self, order: Order) -> None:
        runner = self._runner
        assert runner is not None
        try:
            if runner.run(work := runner.read(order)):
                runner.finish(work)
        except BaseException as error:
            self._report(ProcessExited(f"was ended by {error!r}"))
        if runner.broken:
            self._report(Broken(runner.broken), ProcessExited("broke its CUDA context"))
