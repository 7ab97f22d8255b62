"""The slots on every card, and the line of those who wait for one.

Redis has those of its own holders, on any host. Those who book this host's cards through another broker are
read from the host's folder.
"""

import json
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from redis.exceptions import WatchError

from ..devices.host_ledger import HostEntry, OtherBrokers
from ..scheduling.accounting import Account, Card, Claim
from ..scheduling.admission import Resident, Ticket
from .connection import Broker
from .drains import Drains
from .records import dump, load
from .registry import Registry

ASK_SECONDS = 1
DISPLACING_SECONDS = 2
BACK_OFF_SECONDS = 0.02

Named = TypeVar("Named", Claim, Ticket)


@dataclass(frozen=True)
class LedgerSnapshot:
    """The ledger for some cards, at one instant."""

    claims: dict[str, tuple[Claim, ...]]
    line: list[Ticket]
    residents: dict[str, Resident]
    replicas: int
    """Of the model in question, on all hosts, not counting the one who asks."""
    in_grace: bool
    drained: frozenset[str]


@dataclass(frozen=True)
class LedgerEntry:
    """What to write. Nothing, by default."""

    granted: bool = False
    claims: dict[str, Claim] = field(default_factory=dict)
    wait: Ticket | None = None


class Ledger:
    """Projects share it. Another's models are read under qualified names, so none is taken for a replica."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._redis = broker.redis
        self._keys = broker.keys
        self._host = OtherBrokers(partial(_are_known, broker))

    def claims(self, cards: Iterable[str]) -> dict[str, tuple[Claim, ...]]:
        cards = list(cards)
        pipeline = self._redis.pipeline(transaction=False)
        for card in cards:
            pipeline.hvals(self._keys("slots", card))
        found = {
            card: {claim.holder: claim for claim in (self._load(Claim, text) for text in texts)}
            for card, texts in zip(cards, pipeline.execute(), strict=True)
        }
        for card, claim in self._slots_of_other_brokers(cards):
            found[card].setdefault(claim.holder, claim)
        return {card: tuple(sorted(found[card].values(), key=lambda claim: claim.name)) for card in cards}

    def accounts(self, cards: Sequence[Card], headroom: int) -> list[Account]:
        claims, drained = self.claims(card.uuid for card in cards), Drains(self._broker).cards()
        return [Account(card, claims[card.uuid], headroom, card.uuid in drained) for card in cards]

    def reserve(
        self,
        holder: str,
        model: str | None,
        cards: Sequence[str],
        decide: Callable[[LedgerSnapshot], LedgerEntry],
        show: Callable[[dict[str, Claim]], None],
    ) -> LedgerEntry:
        """Write what `decide` makes of a snapshot, in one atomic step with reading them.

        If these cards, the line, the drains or the model's replicas change in between, it is asked again.

        Other brokers cannot be watched, so claims are first given to `show`, which puts them in the host's
        folder, and the folder is then read again. Of two that do so at once, at least one sees the other.
        """
        line, traces = self._keys("line"), self._keys("traces", holder)
        replicas = self._keys("replicas", model or "")
        while True:
            with self._redis.pipeline() as transaction:
                slots = [self._keys("slots", card) for card in cards]
                transaction.watch(line, replicas, traces, self._keys("drains"), *slots)
                if not transaction.exists(traces):  # With no lease, nobody would ever free the slot.
                    return LedgerEntry()
                snapshot = self._snapshot(holder, replicas, cards)
                entry = decide(snapshot)
                show(entry.claims)
                if self._was_overtaken(snapshot, list(entry.claims)):
                    show({})
                    time.sleep(random.uniform(0, BACK_OFF_SECONDS))
                    continue
                written = {
                    self._keys("slots", card): self._dump(claim) for card, claim in entry.claims.items()
                }
                if entry.granted and model:
                    written[replicas] = ""
                if entry.wait is not None and entry.wait not in snapshot.line:
                    written[line] = self._dump(entry.wait)
                transaction.multi()
                if entry.wait is None:
                    transaction.hdel(line, holder)
                for name, value in written.items():
                    transaction.hset(name, holder, value).sadd(traces, name)
                try:
                    transaction.execute()
                except WatchError:
                    continue
                return entry

    def amend(self, card: str, claim: Claim) -> None:
        """A slot that is no longer in the ledger stays out of it."""
        self._broker.run("amend", claim.holder, card, self._dump(claim))

    def swap(self, moves: Iterable[tuple[str, str, Claim]]) -> None:
        """Hand each slot on in one step. A move is its card, its holder until now, and what it becomes."""
        self._broker.run(
            "swap_slots",
            json.dumps([(card, was, claim.holder, self._dump(claim)) for card, was, claim in moves]),
        )

    def step_down(self, holder: str, model: str, minimum: int) -> bool:
        """Stop counting as a replica, unless the model would fall below `minimum`."""
        return bool(self._broker.run("step_down", holder, model, minimum))

    def release(self, holder: str, model: str | None, cards: Iterable[str]) -> None:
        """Give up slots, and any place in the line."""
        hashes = [self._keys("line"), self._keys("replicas", model or "")]
        pipeline = self._redis.pipeline(transaction=False)
        for name in hashes + [self._keys("slots", card) for card in cards]:
            pipeline.hdel(name, holder)
        pipeline.execute()

    def replicas(self, models: Sequence[str]) -> dict[str, int]:
        """How many workers of each model hold a slot, on all hosts."""
        pipeline = self._redis.pipeline(transaction=False)
        for model in models:
            pipeline.hlen(self._keys("replicas", model))
        return dict(zip(models, pipeline.execute(), strict=True))

    def may_displace(self, model: str, missing: int) -> bool:
        """Every host has a worker waiting, but only as many make room as the model lacks replicas."""
        name = self._keys("displacing", model)
        _, count = self._redis.pipeline().set(name, 0, ex=DISPLACING_SECONDS, nx=True).incr(name).execute()
        return bool(count <= missing)

    def ask_to_leave(self, holders: Iterable[str]) -> None:
        for holder in holders:
            self._redis.set(self._keys("asked", holder), 1, ex=ASK_SECONDS)

    def _other_brokers(self, cards: Sequence[str]) -> list[HostEntry]:
        return self._host.entries() if cards else []

    def _slots_of_other_brokers(self, cards: Sequence[str]) -> list[tuple[str, Claim]]:
        return [slot for entry in self._other_brokers(cards) for slot in entry.slots if slot[0] in cards]

    def _was_overtaken(self, snapshot: LedgerSnapshot, cards: Sequence[str]) -> bool:
        """Whether anyone on another broker has more of these cards than `snapshot` allowed for."""
        seen = {(card, claim.holder): claim.size for card in cards for claim in snapshot.claims[card]}
        return any(
            claim.size > seen.get((card, claim.holder), 0)
            for card, claim in self._slots_of_other_brokers(cards)
        )

    def _dump(self, record: Claim | Ticket) -> str:
        return dump(vars(record) | {"namespace": self._keys.namespace})

    def _load(self, kind: type[Named], text: bytes) -> Named:
        record, namespace = load(kind, text), json.loads(text).get("namespace", "")
        return record if record.job else replace(record, name=self._keys.qualified(namespace, record.name))

    def _snapshot(self, holder: str, replicas: str, cards: Sequence[str]) -> LedgerSnapshot:
        claims = self.claims(cards)
        holders = Registry(self._broker).holders([claim.holder for each in claims.values() for claim in each])
        residents = {
            each.id: Resident(
                loaded_for=each.loaded_for,
                load_seconds=each.load_seconds,
                idle_for=each.idle_for,
                spare=self._redis.hlen(self._keys.within(each.namespace, "replicas", each.model or ""))
                - each.min_replicas,
                leaving=each.state == "draining" or bool(self._redis.exists(self._keys("asked", each.id))),
            )
            for each in holders
            if each.min_replicas is not None
        }
        return LedgerSnapshot(
            claims=claims,
            line=[self._load(Ticket, text) for text in self._redis.hvals(self._keys("line"))]
            + [ticket for entry in self._other_brokers(cards) for ticket in entry.line],
            residents=residents,
            replicas=len(set(self._redis.hkeys(replicas)) - {holder.encode()}),
            in_grace=bool(self._redis.exists(self._keys("grace"))),
            drained=Drains(self._broker).cards(),
        )


def _are_known(broker: Broker, holders: Sequence[str]) -> list[bool]:
    """Redis alone speaks for a holder that it knows, so a lease that runs out still frees its slots."""
    pipeline = broker.redis.pipeline(transaction=False)
    for holder in holders:
        pipeline.exists(broker.keys("traces", holder), broker.keys("reaped", holder))
    return [bool(count) for count in pipeline.execute()]
