"""A model's running totals. They are kept in Redis, so that no count goes down when a worker leaves."""

import threading
from contextlib import suppress

from ..scheduling.figures import Figures
from .connection import REDIS_ERRORS, Broker


class Totals:
    """Any thread may use it."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def count(self, model: str, name: str, amount: int) -> None:
        """For what happens where there is no worker to count it."""
        self._broker.redis.hincrby(self._broker.keys("totals", model), name, amount)

    def read(self, model: str) -> dict[str, float]:
        """By the names of `Figures.totals`, and `refusals`. What has never happened is absent."""
        stored = self._broker.redis.hgetall(self._broker.keys("totals", model))
        return {name.decode(): float(value) for name, value in stored.items()}


class Tally:
    """Adds one worker's figures to its model's totals as they grow. Any thread may use it."""

    def __init__(self, broker: Broker, model: str, holder: str) -> None:
        self._broker = broker
        self._model = model
        self._holder = holder
        self._lock = threading.Lock()
        self._counted: dict[str, float] = {}
        self._number = 0
        self._unconfirmed: dict[str, float] = {}

    def update(self, figures: Figures) -> None:
        """Costs a round trip only if something has grown. What Redis does not take is sent the next time."""
        with self._lock, suppress(*REDIS_ERRORS):
            self._send()
            for name, total in figures.totals().items():
                if (growth := total - self._counted.get(name, 0)) > 0:
                    self._unconfirmed[name], self._counted[name] = growth, total
            self._send()

    def _send(self) -> None:
        """An addition whose reply was lost goes again under the same number, by which Redis knows it."""
        if self._unconfirmed:
            pairs = (str(word) for pair in self._unconfirmed.items() for word in pair)
            self._broker.run("add_totals", self._model, self._holder, self._number, *pairs)
            self._number += 1
            self._unconfirmed = {}
