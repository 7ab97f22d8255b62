"""What `up` starts, and where."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..scheduling.accounting import Account, no_room
from ..scheduling.placement import Cards, ReplicaSpec, arrange, with_replica
from ..settings.schema import ModelSettings


@dataclass(frozen=True)
class Placement:
    model: ModelSettings
    cards: Cards
    """In the order of their indices. There are none on the CPU."""


@dataclass(frozen=True)
class Shortfall:
    model: ModelSettings
    reason: str
    never: bool
    """The cards here could not hold even one replica."""
    drained: bool = False
    """A card that could hold it is out of service, so its workers wait for that card."""


@dataclass(frozen=True)
class Plan:
    accounts: Sequence[Account]
    """The cards as they will be."""
    placements: Sequence[Placement]
    shortfalls: Sequence[Shortfall]

    def count(self, model: str) -> int:
        return sum(placement.model.name == model for placement in self.placements)


def make_plan(
    models: Sequence[ModelSettings],
    accounts: Sequence[Account],
    allowed: Mapping[str, Sequence[str]],
    running: Mapping[str, int],
) -> Plan:
    """`allowed` gives each model's cards, and `running` the replicas that it has already, on any host."""
    on_cpu = [model for model in models if not (accounts and model.cards)]
    placements = [Placement(model, ()) for model in on_cpu for _ in _replicas(model, [], [], running)]
    models = [model for model in models if model not in on_cpu]
    wanted = [each for model in models for each in _replicas(model, accounts, allowed[model.name], running)]
    on_demand = [
        ReplicaSpec.of(model, allowed[model.name])
        for model in models
        if model.replicas.max and not model.replicas.start
    ]
    # If not everything fits, a replica that could load on demand must not crowd out one that must run.
    fits = all(arrange(accounts, [replica for _, replica, _ in wanted]))
    rounds = [wanted] if fits else [[each for each in wanted if each[2] is must] for must in (True, False)]
    missing, indices = [], {account.card.uuid: account.card.index for account in accounts}
    for group in rounds:
        found = arrange(accounts, [each[1] for each in group], on_demand if fits else ())
        for (model, replica, must), cards in zip(group, found, strict=True):
            if cards:
                placements.append(Placement(model, tuple(sorted(cards, key=indices.__getitem__))))
                accounts = with_replica(accounts, replica, cards)
            elif must:
                missing.append(model.name)

    shortfalls = []
    for model in models:
        own = [account for account in accounts if account.card.uuid in allowed[model.name]]
        large_enough = [account for account in own if account.capacity >= model.size]
        never = model.replicas.max > 0 and len(large_enough) < model.cards
        if never or model.name in missing:
            reason = no_room(model.name, model.memory, model.overhead, own, model.cards)
            drained = any(account.drained for account in large_enough)
            shortfalls.append(Shortfall(model, reason, never, drained))
    return Plan(accounts, placements, shortfalls)


def per_gpu_sets(
    model: ModelSettings, accounts: Sequence[Account], allowed: Collection[str]
) -> list[Sequence[Account]]:
    """The cards of each replica that "per-gpu" calls for. Those that are too small come last."""
    own = [each for each in accounts if each.card.uuid in allowed]
    own.sort(key=lambda each: (each.capacity < model.size, each.card.index))
    return list(zip(*[iter(own)] * model.cards, strict=False))


def is_vacant(cards: Sequence[Account], model: ModelSettings) -> bool:
    return not any(account.replicas(model.name) for account in cards)


def uuids_of(cards: Sequence[Account]) -> Cards:
    return tuple(account.card.uuid for account in cards)


def _replicas(
    model: ModelSettings, accounts: Sequence[Account], allowed: Sequence[str], running: Mapping[str, int]
) -> list[tuple[ModelSettings, ReplicaSpec, bool]]:
    """Each replica to start, and whether it is one that the model must have."""
    bounds = model.replicas
    if bounds.per_gpu and accounts:
        sets = per_gpu_sets(model, accounts, allowed)
        # A drained card has no replica, unless that leaves none at all, which is then a shortfall.
        sets = [cards for cards in sets if not any(each.drained for each in cards)] or sets[:1]
        vacant = [uuids_of(cards) for cards in sets if is_vacant(cards, model)]
        return [(model, ReplicaSpec.of(model, cards), bounds.min > 0) for cards in vacant]
    first = 0 if bounds.per_gpu else running.get(model.name, 0)
    return [
        (model, ReplicaSpec.of(model, allowed), number < bounds.min) for number in range(first, bounds.start)
    ]
