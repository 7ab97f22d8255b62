"""The model inside the worker's own process, run by Celery's stock solo pool."""

import os
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..frameworks.pinning import model_environment, pin_this_process
from ..model.executor import Executor
from ..model.loading import adapter_for, load_failure, load_model
from ..model.protocol import Broken, Loaded, Order, Report
from ..processes.tether import Tether
from ..runtime import Runtime
from ..scheduling.accounting import Card
from ..slot import Slot
from .host import Exited, Listener
from .loop import Loop

_TOO_LATE = "Move what uses the GPU out of the app's imports and into the startup hook, or drop --pool=solo."


class SoloHost:
    """Loads and runs on Celery's main thread. Ending it only ends the worker's interest in it."""

    def __init__(
        self, loop: Loop, runtime: Runtime, worker: Any, slot: Slot, cards: Sequence[Card], listener: Listener
    ) -> None:
        self.pid = os.getpid()
        self._loop = loop
        self._runtime = runtime
        self._worker = worker
        self._listener = listener
        self._staged: deque[Order] = deque()
        self._ended = False
        self._executor: Executor | None = None
        self._tether = Tether()
        self._tether.adopt_future_children()
        worker.hub.call_soon(self._load, slot, cards)

    def submit(self, order: Order) -> None:
        self._staged.append(order)
        self._worker.hub.call_soon(self._run)

    def recall(self) -> bool:
        return self._take() is not None

    def drop(self, tags: list[str]) -> None:
        if self._executor is not None:
            self._executor.dropped.update(tags)

    def signal(self, number: int) -> None:
        """There is no other process to signal."""

    def stop(self) -> None:
        self._report(Exited("stopped"))

    kill = stop

    def _take(self) -> Order | None:
        try:
            return self._staged.popleft()
        except IndexError:
            return None

    def _report(self, *reports: Report | Exited) -> None:
        for report in reports:
            if not self._ended:
                self._ended = isinstance(report, Exited)
                self._loop.post(partial(self._listener, report))

    def _load(self, slot: Slot, cards: Sequence[Card]) -> None:
        if self._ended:
            return
        try:
            pin_this_process(slot, model_environment(slot, cards), _TOO_LATE)
            adapter_for(slot).cap(slot)
            load_model(self._runtime, slot)
        except BaseException as error:
            self._report(load_failure(slot, error), Exited("failed to load"))
            return
        self._executor = Executor(self._runtime, slot, self._worker.hostname, self._report)
        self._report(Loaded(self._executor.held()))

    def _run(self) -> None:
        if (order := self._take()) is not None:
            self._worker.pool.apply_async(self._execute, (order,), callback=lambda _: None)

    def _execute(self, order: Order) -> None:
        executor = self._executor
        assert executor is not None
        try:
            if executor.run(work := executor.read(order)):
                executor.finish(work)
        except BaseException as error:
            self._report(Exited(f"was ended by {error!r}"))
        if executor.broken:
            self._report(Broken(executor.broken), Exited("broke its CUDA context"))
