"""Whether tasks that wait for other models' answers can ever get them."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class WorkerWaits:
    id: str
    model: str
    size: int = 0
    """Of its slot, or of the one that it asks for."""
    cards: Sequence[str] = ()
    count: int = 1
    """How many cards it needs."""
    has_slot: bool = True
    may_leave: bool = False
    """It would give its slot up for another model, once its call has ended."""
    refused: Sequence[str] = ()
    """With no slot, the cards on which it has found no room. With none, it may yet take one."""
    waits: Mapping[str, float] = field(default_factory=dict)
    """The models that its running task waits for, and since when."""
    deadline: float = math.inf
    """When the last of those calls will have failed by itself."""
    takes_turns: bool = False
    """Those that wait are async calls, so an answer from any of the models may free a place."""


@dataclass(frozen=True)
class Deadlock:
    cycle: tuple[WorkerWaits, ...]
    """Each keeps the one before it waiting. The first one's call is to fail."""
    models: tuple[str, ...]
    """For each of those, the model that it waits for: the next one's, or one that cannot fit beside that."""
    involved: Set[str]
    """The cycle's workers, and all others that must be stuck for it to hold, such as their replicas."""


def find_deadlocks(workers: Sequence[WorkerWaits], room: Mapping[str, int]) -> list[Deadlock]:
    """`room` is what each card has for slots in all. Those that only wait behind a cycle are in none.

    The call to fail is the one that its deadline would fail first, since its task may have an answer for
    that. With no deadline, it is the one that has waited longest.
    """
    stuck = {worker.id for worker in workers if worker.waits}
    while True:
        edges = {worker.id: _edges(worker, workers, stuck, room) for worker in workers if worker.id in stuck}
        if all(edges.values()):
            break
        stuck = {each for each, blockers in edges.items() if blockers}
    found: list[Deadlock] = []
    waiting = [worker for worker in workers if worker.id in stuck]
    for worker in sorted(waiting, key=lambda w: (w.deadline, min(w.waits.values()), w.id)):
        if (deadlock := _cycle_from(worker, edges)) and not any(_meet(deadlock, each) for each in found):
            found.append(deadlock)
    return found


def _edges(
    worker: WorkerWaits, workers: Sequence[WorkerWaits], stuck: Set[str], room: Mapping[str, int]
) -> list[tuple[str, WorkerWaits]]:
    """Each model that keeps it stuck, with each of that model's blockers."""
    blockers = {model: _blockers(model, workers, stuck, room) for model in worker.waits}
    if worker.takes_turns and not all(blockers.values()):
        return []
    return [(model, blocker) for model, each in blockers.items() for blocker in each]


def _blockers(
    model: str, workers: Sequence[WorkerWaits], stuck: Set[str], room: Mapping[str, int]
) -> list[WorkerWaits]:
    """The stuck workers that keep `model` from answering. There are none if it may yet answer."""
    own = [worker for worker in workers if worker.model == model]
    if any(worker.id not in stuck and (worker.has_slot or not worker.refused) for worker in own):
        return []
    blockers = [worker for worker in own if worker.has_slot]
    for asking in own:
        will_fit, is_changing = 0, False
        for card in asking.refused:
            there = [worker for worker in workers if card in worker.cards]
            staying = [worker for worker in there if worker.id in stuck or not worker.may_leave]
            if not there or sum(w.size for w in staying) + asking.size <= room[card]:
                will_fit += 1
                is_changing |= len(staying) < len(there)
            blockers += [worker for worker in there if worker.id in stuck]
        if is_changing and will_fit >= asking.count:
            return []
    return blockers


def _cycle_from(
    first: WorkerWaits, edges: Mapping[str, Sequence[tuple[str, WorkerWaits]]]
) -> Deadlock | None:
    seen = {first.id}
    paths, shortest = [Deadlock((first,), (), seen)], None
    for path in paths:
        for model, blocker in edges[path.cycle[-1].id]:
            if blocker.id == first.id and shortest is None:
                shortest = Deadlock(path.cycle, (*path.models, model), seen)
            if blocker.id not in seen:
                seen.add(blocker.id)
                paths.append(Deadlock((*path.cycle, blocker), (*path.models, model), seen))
    return shortest


def _meet(one: Deadlock, other: Deadlock) -> bool:
    return not {worker.id for worker in one.cycle}.isdisjoint(worker.id for worker in other.cycle)
