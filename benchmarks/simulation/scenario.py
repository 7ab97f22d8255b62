"""The cards, the models and the load: all drawn from one seed, and the same for every policy."""

import random
from dataclasses import dataclass

from gpuworkers.scheduling.accounting import Card
from gpuworkers.settings.units import GiB

CARDS_A_HOST = 8
KINDS = ((16, 0.5), (24, 0.8), (40, 1.2), (80, 2.0))
"""A card's GiB, and its speed."""
SLOT_GIB = (2, 3, 4, 4, 6, 8, 12, 20)
MEAN_BUSY_SHARE = 0.4
"""Of the pool's speed, with one replica a card."""
BURST_FACTOR = 10
BURST_SECONDS = 60
CALM_SECONDS = 540


@dataclass(frozen=True)
class Model:
    name: str
    size: int
    load_seconds: float
    task_seconds: float
    """Alone on a card of speed 1."""
    mean_busy: float
    """How many such cards it keeps busy in the long run, bursts included."""


@dataclass(frozen=True)
class Task:
    time: float
    model: int
    seconds: float


@dataclass(frozen=True)
class Scenario:
    seed: int
    hosts: list[list[Card]]
    speeds: dict[str, float]
    models: list[Model]
    tasks: list[Task]
    seconds: float
    warm_up: float
    """Nothing before this is counted."""


def make_scenario(seed: int, cards: int, models: int, seconds: float, warm_up: float) -> Scenario:
    chance = random.Random(seed)
    hosts: list[list[Card]] = []
    speeds: dict[str, float] = {}
    for first in range(0, cards, CARDS_A_HOST):
        gib, speed = chance.choice(KINDS)
        numbers = range(first, min(cards, first + CARDS_A_HOST))
        hosts.append(
            [Card(uuid=str(n), index=n - first, name=f"{gib} GiB", total=gib * GiB) for n in numbers]
        )
        speeds |= {card.uuid: speed for card in hosts[-1]}

    largest = max(card.total for host in hosts for card in host)
    sizes = [gib * GiB for gib in SLOT_GIB if gib * GiB < largest]
    popularity = [1 / rank for rank in range(1, models + 1)]
    busy = MEAN_BUSY_SHARE * sum(speeds.values()) / sum(popularity)
    made = []
    for number, weight in enumerate(popularity):
        size = chance.choice(sizes)
        load_seconds = 3 + size / GiB * chance.uniform(0.5, 1.5)
        made.append(Model(f"model{number}", size, load_seconds, chance.uniform(1, 4), weight * busy))

    tasks = [task for number, model in enumerate(made) for task in _arrivals(chance, number, model, seconds)]
    return Scenario(seed, hosts, speeds, made, sorted(tasks, key=lambda task: task.time), seconds, warm_up)


def _arrivals(chance: random.Random, number: int, model: Model, seconds: float) -> list[Task]:
    """Poisson, at a rate that switches between calm and bursts of random length."""
    share = BURST_SECONDS / (BURST_SECONDS + CALM_SECONDS)
    calm_rate = model.mean_busy / model.task_seconds / (1 + share * (BURST_FACTOR - 1))
    tasks, now, bursting = [], 0.0, chance.random() < share
    while now < seconds:
        end = min(seconds, now + chance.expovariate(1 / (BURST_SECONDS if bursting else CALM_SECONDS)))
        while (now := now + chance.expovariate(calm_rate * (BURST_FACTOR if bursting else 1))) < end:
            tasks.append(Task(now, number, model.task_seconds * chance.uniform(0.5, 1.5)))
        now, bursting = end, not bursting
    return tasks
