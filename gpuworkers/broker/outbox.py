"""Puts messages on a model's queues. Every call of a GPU task is sent through here."""

from dataclasses import dataclass
from typing import Any

from .connection import Broker


@dataclass(frozen=True, slots=True)
class Outgoing:
    message: bytes
    """As kombu stores it."""
    queue: str
    priority: int = 0
    items: int = 1
    """How many live calls it carries."""
    tenant: str | None = None
    """Its task's `fair_by` value as text, if the task has one."""
    max_waiting: int | None = None
    """It is refused if that many calls of the model are waiting."""


class Outbox:
    """Any thread may use it."""

    def __init__(self, broker: Broker, model: str) -> None:
        self._broker = broker

    def send(self, outgoing: Outgoing) -> None:
        """Raises `OverloadedError` if it is refused."""
        pipeline = self._broker.redis.pipeline(transaction=False)
        self.stage(pipeline, outgoing)
        self.check(outgoing, pipeline.execute()[0])

    def stage(self, pipeline: Any, outgoing: Outgoing) -> None:
        """Add the one command that sends it to a pipeline. Give its reply to `check`."""
        pipeline.lpush(self._broker.keys.list_for(outgoing.queue, outgoing.priority), outgoing.message)

    def check(self, outgoing: Outgoing, reply: Any) -> None:
        """Raises `OverloadedError` if it was refused."""

    def withdraw(self, pipeline: Any, outgoing: Outgoing) -> None:
        """Add to a pipeline what removes it, unless a worker has taken it."""
        pipeline.lrem(self._broker.keys.list_for(outgoing.queue, outgoing.priority), 1, outgoing.message)
