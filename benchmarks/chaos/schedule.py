"""What a seed decides: the workflows, and which fault strikes when."""

import itertools
import random
from dataclasses import dataclass
from enum import StrEnum

from .workflows import Workflow, draw_workflows


class FaultKind(StrEnum):
    KILL_WORKER = "kill -9 of a worker"
    KILL_MODEL_PROCESS = "kill -9 of a model process"
    PAUSE = "pause longer than the lease"
    DROP_CONNECTIONS = "dropped connections"
    RESTART_REDIS = "kill -9 and restart of Redis"


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    after_tasks: int
    """It is due once this many tasks have started."""
    pick: float
    """From 0 to 1: which of the working processes it strikes."""


@dataclass(frozen=True)
class Schedule:
    workflows: list[Workflow]
    faults: list[Fault]
    tasks: int


def draw_schedule(seed: int, tasks: int, faults: int) -> Schedule:
    """The kinds come in equal numbers, and one fault falls in each equal stretch of the work."""
    chance = random.Random(seed)
    kinds = list(itertools.islice(itertools.cycle(FaultKind), faults))
    chance.shuffle(kinds)
    stretch = tasks / (faults + 1)
    series = [
        Fault(kind, round((place + 0.5 + chance.random() / 2) * stretch), chance.random())
        for place, kind in enumerate(kinds)
    ]
    return Schedule(draw_workflows(tasks, chance), series, tasks)
