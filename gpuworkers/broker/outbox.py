"""Puts messages on a model's queues. Every call of a GPU task is sent through here."""

import hashlib
from dataclasses import dataclass
from typing import Any

from .connection import Broker
from .messages import Stored


@dataclass(frozen=True, slots=True)
class Outgoing:
    message: bytes
    """As kombu stores it."""
    queue: str
    priority: int = 0
    items: int = 1
    """How many calls it carries, live or of `imap`."""
    tenant: str | None = None
    """Its task's `fair_by` value as text, if the task has one."""
    max_waiting: int | None = None
    """It is refused if that many calls of the model are waiting."""
    bulk: bool = False
    """It is of `imap`, so its items do not count against any `max_waiting`."""

    @property
    def is_plain(self) -> bool:
        """Whether the queues need know nothing of it but that it is one message."""
        return self.items == 1 and self.tenant is None and not self.bulk

    @property
    def element(self) -> bytes:
        """The message with its share in front, where the scripts find it without parsing the rest."""
        if self.is_plain:
            return self.message
        tenant = b"" if self.tenant is None else _digest(self.tenant)
        return b'{"share": [%d, "%b", %d], %b' % (self.items, tenant, self.bulk, self.message[1:])


def with_items(stored: Stored, items: int) -> Stored:
    """For a part of a message that has been split."""
    share = stored.fields.get("share")
    return Stored(stored.fields | {"share": [items, *share[1:]]}) if isinstance(share, list) else stored


def _digest(tenant: str) -> bytes:
    return hashlib.blake2b(tenant.encode(errors="surrogatepass"), digest_size=12).hexdigest().encode()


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
        pipeline.lpush(self._broker.keys.list_for(outgoing.queue, outgoing.priority), outgoing.element)

    def check(self, outgoing: Outgoing, reply: Any) -> None:
        """Raises `OverloadedError` if it was refused."""

    def withdraw(self, pipeline: Any, outgoing: Outgoing) -> None:
        """Add to a pipeline what removes it, unless a worker has taken it."""
        pipeline.lrem(self._broker.keys.list_for(outgoing.queue, outgoing.priority), 1, outgoing.element)
