"""Which models a drain would leave with nowhere to run, and when a replica should wait to move."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .accounting import Account
from .placement import ReplicaSpec, arrange


@dataclass(frozen=True, kw_only=True)
class WorkerCards:
    model: str
    size: int
    cards: frozenset[str]
    """The UUIDs of those that it holds a slot on."""
    allowed: frozenset[str]
    """None at all means the CPU."""
    parkable: bool = False
    count: int = 1
    """How many cards it needs."""


def may_find_room(accounts: Sequence[Account], name: str, holder: str) -> bool:
    """Whether a replica that has found no room to move should serve on, and look again.

    A sibling that is loading in that room may fail. If this one had parked by then, neither would serve.
    """
    return any(
        claim.name == name and claim.holder != holder and (claim.job or claim.held is None)
        for account in accounts
        if not account.drained
        for claim in account.claims
    )


def stranded(
    workers: Sequence[WorkerCards], accounts: Sequence[Account], leaving: frozenset[str]
) -> list[str]:
    """The models that use the cards in `leaving`, and would have neither a replica nor room for one.

    A model that may be parked gives way to one that needs its room, so its slots count as free. So do
    those that a replica has on other cards, since it leaves all of its cards together.
    """
    closed = leaving | {account.card.uuid for account in accounts if account.drained}
    served = {each.model for each in workers if not each.allowed or (each.cards and not each.cards & closed)}
    affected = sorted({each.model for each in workers if each.allowed & leaving} - served)
    yielding = {each.model for each in workers if each.parkable}
    rest = [
        account.keeping(
            claim for claim in account.claims if claim.job or claim.name not in {*yielding, *affected}
        )
        for account in accounts
        if account.card.uuid not in closed
    ]
    # A replica's cards are all of one host, so each model is tried where it could be by itself.
    replicas = {
        name: _anywhere(options)
        for name in affected
        if (options := [each for each in _by_host(name, workers) if arrange(rest, [each])[0]])
    }
    staying = [replica for name, replica in replicas.items() if name not in yielding]
    crowded_out = [
        each.name for each, cards in zip(staying, arrange(rest, staying), strict=True) if not cards
    ]
    return [name for name in affected if name not in replicas or name in crowded_out]


def _by_host(name: str, workers: Sequence[WorkerCards]) -> list[ReplicaSpec]:
    """What each worker of the model would ask of its own host."""
    return [ReplicaSpec(name, each.size, each.allowed, each.count) for each in workers if each.model == name]


def _anywhere(options: Sequence[ReplicaSpec]) -> ReplicaSpec:
    cards = frozenset(card for each in options for card in each.cards)
    return replace(max(options, key=lambda each: each.size), cards=cards)
