"""A model's work and workers on all hosts, counted in one round trip."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from .connection import Broker
from .keys import shared_queue
from .records import Holder, load
from .registry import ROUTES_SAMPLED


@dataclass(frozen=True, kw_only=True)
class Census:
    overflow: int
    """Messages that no card's queue had room for."""
    routed: int
    """Messages in the queues of a sample of cards. Those are shallow, so many cards add little."""
    workers: int
    replicas: int
    """The workers that hold a slot."""
    serving: int
    """The replicas that have loaded."""
    rates: list[float]
    """Of a sample of those."""
    load_seconds: float
    """Of one of those, while there are messages waiting."""


def take_census(broker: Broker, model: str, extra_queues: Sequence[str] = ()) -> Census:
    lists = [name for queue in (shared_queue(model), *extra_queues) for name in broker.keys.lists(queue)]
    overflow, routed, workers, replicas, serving, capacities, record = broker.run(
        "census", model, json.dumps(lists), ROUTES_SAMPLED
    )
    return Census(
        overflow=overflow,
        routed=routed,
        workers=workers,
        replicas=replicas,
        serving=serving,
        rates=[rate for _, _, rate, *_ in map(json.loads, capacities) if rate],
        load_seconds=load(Holder, record).load_seconds if record else 0.0,
    )
