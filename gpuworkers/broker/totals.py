"""A model's running totals, its last minutes and its recent errors. In Redis, they outlive its workers."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ..scheduling.figures import Figures
from ..scheduling.traffic import KEPT_SECONDS, STEP_SECONDS, TrafficStep, is_traffic
from .connection import REDIS_ERRORS, Broker

MOST_ERROR_KINDS = 10
ERROR_SECONDS = 3600
"""How long a kind of error is kept after it was last seen."""
OTHER_ERRORS = ""
"""The kind that takes the counts of those for which there is no room."""


class ErrorCount(msgspec.Struct):
    kind: str
    task: str
    text: str
    """Of the latest."""
    calls: int
    last_ms: float = 0.0
    """When Redis last heard of one."""


class Totals:
    """Any thread may use it. Times are by Redis's clock."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def count(self, model: str, name: str, amount: int) -> None:
        """For what happens where there is no worker to count it."""
        self._broker.redis.hincrby(self._broker.keys("totals", model), name, amount)

    def read(self, model: str) -> dict[str, float]:
        """By the names of `Figures.totals`, and `refusals`. What has never happened is absent."""
        stored = self._broker.redis.hgetall(self._broker.keys("totals", model))
        return {name.decode(): float(value) for name, value in stored.items()}

    def steps(self, model: str, now: float, seconds: float) -> list[TrafficStep]:
        """Those of the last `seconds`, oldest first, and then the one that is under way."""
        numbers = range(int((now - seconds) // STEP_SECONDS), int(now // STEP_SECONDS) + 1)
        stored = self._broker.redis.mget([self._broker.keys("traffic", f"{model}:{n}") for n in numbers])
        return [
            TrafficStep(min(STEP_SECONDS, now - number * STEP_SECONDS), json.loads(text or "{}"))
            for number, text in zip(numbers, stored, strict=True)
        ]

    def errors(self, model: str, now: float) -> list[ErrorCount]:
        """The commonest first, and `OTHER_ERRORS` last."""
        text = self._broker.redis.get(self._broker.keys("errors", model))
        stored = msgspec.json.decode(text or "{}", type=dict[str, ErrorCount]).values()
        recent = [each for each in stored if now - each.last_ms / 1000 < ERROR_SECONDS]
        return sorted(recent, key=lambda each: (each.kind == OTHER_ERRORS, -each.calls, each.kind))


class Tally:
    """Adds one worker's figures and errors to its model's as they grow. Any thread may use it."""

    def __init__(
        self, broker: Broker, model: str, holder: str, take_errors: Callable[[], list[ErrorCount]] = list
    ) -> None:
        self._broker = broker
        self._model = model
        self._holder = holder
        self._take_errors = take_errors
        self._lock = threading.Lock()
        self._counted: dict[str, float] = {}
        self._number = 0
        self._unconfirmed: bytes | None = None

    def update(self, figures: Figures) -> None:
        """Costs a round trip only if something has grown. What Redis does not take is sent the next time."""
        with self._lock, suppress(*REDIS_ERRORS):
            self._send()
            growth = {}
            for name, total in figures.totals().items():
                if (more := total - self._counted.get(name, 0)) > 0:
                    growth[name], self._counted[name] = more, total
            if (errors := self._take_errors()) or growth:
                traffic = {name: more for name, more in growth.items() if is_traffic(name)}
                self._unconfirmed = msgspec.json.encode([growth, traffic, errors])
            self._send()

    def _send(self) -> None:
        """An addition whose reply was lost goes again under the same number, by which Redis knows it."""
        if self._unconfirmed:
            limits = STEP_SECONDS, KEPT_SECONDS + 2 * STEP_SECONDS, ERROR_SECONDS, MOST_ERROR_KINDS
            self._broker.run(
                "add_totals", self._model, self._holder, self._number, self._unconfirmed, *limits
            )
            self._number += 1
            self._unconfirmed = None
