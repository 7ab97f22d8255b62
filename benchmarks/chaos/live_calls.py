"""Callers who make live calls throughout a trial, while the faults strike."""

import itertools
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuworkers import BrokerError

from .workflows import SEED_VALUE, mix

CALLERS = 4
PAUSE_SECONDS = 0.05


@dataclass
class LiveTally:
    """The keys of live calls, by how each ended."""

    right: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """Those that raised BrokerError, as a call may while Redis is away."""
    failed: list[str] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)

    @property
    def intact(self) -> bool:
        return not (self.wrong or self.failed or self.unanswered)


class LiveCallers:
    """Owns threads that each make one call after another, from its creation until `stop`."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self.tally = LiveTally()
        self._numbers = itertools.count()
        self._over = threading.Event()
        self._threads = [threading.Thread(target=self._keep_calling, daemon=True) for _ in range(CALLERS)]
        for thread in self._threads:
            thread.start()

    @property
    def are_waiting(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def stop(self) -> None:
        """Calls that have been made go on waiting for their answers."""
        self._over.set()

    def _keep_calling(self) -> None:
        tally = self.tally
        while not self._over.wait(PAUSE_SECONDS):
            tally.unanswered.append(key := f"live-{next(self._numbers)}")
            try:
                answer = np.asarray(self._task.infer(SEED_VALUE, key)).tolist()
            except BrokerError:
                tally.refused.append(key)
            except Exception as error:
                tally.failed.append(f"{key}: {error!r}")
            else:
                (tally.right if answer == mix(SEED_VALUE, key) else tally.wrong).append(key)
            tally.unanswered.remove(key)
