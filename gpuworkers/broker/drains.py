"""The cards that are out of service. They are one small document, which comes with every lease's renewal."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ..errors import ConfigError
from ..scheduling.accounting import Card
from .connection import Broker
from .records import dump, load

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Drain:
    host: str
    card: Card
    """Its last reading, since nobody reports a card whose host is switched off."""
    since: float


@dataclass(frozen=True, kw_only=True)
class _Document:
    version: int = FORMAT_VERSION
    cards: dict[str, Drain]


def drained_cards(document: bytes | None) -> frozenset[str]:
    """Their UUIDs. Every version of the document keeps those as the keys of `cards`."""
    return frozenset(json.loads(document)["cards"] if document else ())


class Drains:
    def __init__(self, broker: Broker) -> None:
        self._redis = broker.redis
        self._key = broker.keys("drains")

    def cards(self) -> frozenset[str]:
        return drained_cards(self._redis.get(self._key))

    def all(self) -> dict[str, Drain]:
        """By UUID."""
        return _read(self._redis.get(self._key))

    def add(self, drains: Collection[Drain]) -> None:
        self._change(lambda old: {drain.card.uuid: drain for drain in drains} | old)

    def remove(self, cards: Collection[str]) -> None:
        self._change(lambda old: {uuid: drain for uuid, drain in old.items() if uuid not in cards})

    def _change(self, change: Callable[[dict[str, Drain]], dict[str, Drain]]) -> None:
        def write(transaction: Any) -> None:
            drains = change(_read(transaction.get(self._key)))
            transaction.multi()
            if drains:
                transaction.set(self._key, dump(_Document(cards=drains)))
            else:
                transaction.delete(self._key)

        self._redis.transaction(write, self._key)


def _read(document: bytes | None) -> dict[str, Drain]:
    if document is None:
        return {}
    if json.loads(document)["version"] > FORMAT_VERSION:
        raise ConfigError("The list of drained cards was written by a newer gpuworkers. Upgrade this one.")
    return load(_Document, document).cards
