"""`drain`: takes cards out of service on any host. The workers see that by themselves, and move."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ..broker.drains import Drain, Drains
from ..broker.ledger import Ledger
from ..broker.registry import Registry
from ..devices.inventory import Inventory
from ..errors import ConfigError, GpuWorkersError
from ..runtime import Runtime
from ..scheduling.accounting import Card
from ..scheduling.draining import WorkerCards, stranded
from .evacuation import Evacuation

POLL_SECONDS = 0.2


class Drainer:
    """The cards that one name stands for: one GPU, or all the MIG slices of one."""

    def __init__(self, runtime: Runtime, name: str, host: str | None) -> None:
        self._broker = runtime.connect()
        self._drains, self._registry = Drains(self._broker), Registry(self._broker)
        self._ledger = Ledger(self._broker)
        self._headroom = runtime.settings.headroom
        self._known = self._known_cards(runtime)
        self._host, self._cards = _choose(name, host, list(self._known.values()))
        self._uuids = frozenset(card.uuid for card in self._cards)
        label = self._cards[0].label if len(self._cards) == 1 else f"GPU {self._cards[0].index}"
        self.label = f"{label} on {self._host}"

    @property
    def drained(self) -> bool:
        return bool(self._uuids & self._drains.cards())

    def stranded_models(self) -> list[str]:
        workers = [
            WorkerCards(
                model=self._broker.keys.qualified(each.namespace, each.model),
                size=each.slot_size,
                cards=frozenset(card.uuid for card in each.cards),
                allowed=frozenset(each.allowed_cards),
                parkable=each.min_replicas == 0,
                count=each.cards_needed,
            )
            for each in self._registry.holders()
            if each.model
        ]
        accounts = self._ledger.accounts([card for _, card in self._known.values()], self._headroom)
        return stranded(workers, accounts, self._uuids)

    def undo(self) -> None:
        self._drains.remove(self._uuids)

    def drain(self, say: Callable[[str], None]) -> None:
        """Returns once the cards are empty."""
        evacuation, now = Evacuation(self.label, self._registry.holders(), say), self._broker.now()
        self._drains.add([Drain(host=self._host, card=card, since=now) for card in self._cards])
        say(f"Nothing more is booked on {self.label}.")
        while True:
            on_card = {claim.holder for each in self._ledger.claims(self._uuids).values() for claim in each}
            if not self.drained:
                raise GpuWorkersError(f"{self.label} was put back in service while this waited.")
            if evacuation.is_over(self._registry.holders(), on_card, time.monotonic()):
                return
            time.sleep(POLL_SECONDS)

    def _known_cards(self, runtime: Runtime) -> dict[str, tuple[str, Card]]:
        known = {uuid: (drain.host, drain.card) for uuid, drain in self._drains.all().items()}
        with suppress(GpuWorkersError):  # A broken driver here is a reason to drain, and must not prevent it.
            for card in Inventory(replace(runtime.settings, require_gpu=False)).cards():
                known[card.uuid] = (socket.gethostname(), card)
        return known | {
            card.uuid: (each.host, card) for each in self._registry.holders() for card in each.cards
        }


def _choose(name: str, host: str | None, known: Sequence[tuple[str, Card]]) -> tuple[str, list[Card]]:
    """An index means this host's card, where several hosts have one of that number."""
    found = [
        (its_host, card)
        for its_host, card in known
        if host in (None, its_host)
        and (str(card.index) == name if name.isdecimal() else name and card.uuid.startswith(name))
    ]
    if name.isdecimal():
        found = [each for each in found if each[0] == socket.gethostname()] or found
    if len({(its_host, card.index) for its_host, card in found}) == 1:
        return found[0][0], [card for _, card in found]
    choices = ", ".join(
        f"{card.index} on {its_host} ({card.uuid})"
        for its_host, card in sorted(found or known, key=lambda each: (each[0], each[1].index))
    )
    if found:
        raise ConfigError(f"GPU {name!r} could be {choices}. Give --host, or more of the UUID.")
    where = f" on {host!r}" if host else ""
    hint = f"Choose from: {choices}." if known else "Neither this host nor any running worker has a card."
    raise ConfigError(f"There is no GPU {name!r}{where}. {hint}")
