"""What a worker does after each renewal of its lease, and above all after one that came too late."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ..broker.connection import REDIS_ERRORS
from ..broker.inbox import Inbox
from ..runtime import Runtime
from ..slots.booking import Booking
from ..slots.lease import Renewal
from .fetcher import Fetcher
from .loop import Loop
from .pipeline import Pipeline
from .residency import Residency
from .settlement import Settlement

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 10.0


@dataclass
class Recovery:
    _runtime: Runtime
    _loop: Loop
    _booking: Booking
    _inbox: Inbox
    _fetcher: Fetcher
    _settlement: Settlement
    _pipeline: Pipeline
    _residency: Residency
    _swept: float = field(default_factory=time.monotonic)

    def on_renewal(self, renewal: Renewal) -> None:
        """On the lease's thread."""
        if renewal.standing != "held" or renewal.after_outage:
            self._loop.post(partial(self._recover, handed_on=renewal.standing == "reaped"))
        if renewal.asked_to_leave:
            self._loop.post(self._residency.asked_to_leave)
        with suppress(*REDIS_ERRORS):
            # A slot on the CPU has no entry in the ledger whose absence would show a lapse.
            if not (self._booking.upkeep() if renewal.standing == "held" else self._booking.retake()):
                self._loop.post(self._residency.lose_slot)
        if time.monotonic() - self._swept >= SWEEP_SECONDS:
            self._swept = time.monotonic()
            threading.Thread(
                target=self._runtime.payloads.sweep, name="gpuworkers-sweep", daemon=True
            ).start()

    def _recover(self, handed_on: bool) -> None:
        self._fetcher.reset()
        with suppress(*REDIS_ERRORS):  # At worst, a task then runs twice.
            if not handed_on:
                self._inbox.restore()
                return
            self._pipeline.recall()
            gone = [job for tag in self._inbox.disowned() if (job := self._settlement.jobs.get(tag))]
            logger.warning("This worker's lease ran out. It drops %d tasks that were handed on.", len(gone))
            for job in gone:
                self._settlement.forget(job)
            self._pipeline.drop_settled()
