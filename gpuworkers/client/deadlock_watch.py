"""Ends a live call that a task has made, if the pool could answer it only once that task has ended.

A model process whose call goes unanswered says so in Redis, about once a second, and reads what the others
have said. One process of a cycle then fails its call.
"""

import math
import os
import socket
from collections import Counter
from collections.abc import Mapping

import msgspec

from ..broker.records import Holder
from ..broker.registry import Registry
from ..runtime import Runtime
from ..scheduling.deadlocks import Deadlock, WorkerWaits, find_deadlocks

KEPT_SECONDS = 10
CONFIRMATIONS = 2
"""How often each process that is involved must say so again, since what one has said may be out of date."""


class _Waits(msgspec.Struct):
    since: dict[str, float] = {}
    """By model, when its oldest unanswered call was sent."""
    deadline: float = math.inf
    looks: int = 0
    takes_turns: bool = False


class DeadlockWatch:
    """Only the thread that receives uses it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._looks = 0
        self._suspected: dict[str, _Waits] = {}

    def look(
        self, since: Mapping[str, float], deadline: float, *, takes_turns: bool = False
    ) -> tuple[str, str] | None:
        """Returns the model whose calls are to fail, and why."""
        broker, [model] = self._runtime.connect(), self._runtime.loaded
        own_key = self._key(model, socket.gethostname(), os.getpid())
        self._looks += 1
        own = _Waits(dict(since), deadline, self._looks, takes_turns)
        broker.redis.set(own_key, msgspec.msgpack.encode(own), ex=KEPT_SECONDS)
        holders = Registry(broker).holders()
        running = {
            each.id: self._key(each.model or "", each.host, each.model_pid)
            for each in holders
            if each.busy_for and each.namespace == broker.keys.namespace
        }
        said = zip(running, broker.redis.mget(list(running.values())) if running else (), strict=True)
        waits = {holder: msgspec.msgpack.decode(text, type=_Waits) for holder, text in said if text}
        room = {card.uuid: card.total - each.headroom for each in holders for card in each.cards}
        replicas = Counter(self._model_of(each) for each in holders if _has_slot(each))
        workers = [
            self._worker(each, waits.get(each.id, _Waits()), replicas[self._model_of(each)])
            for each in holders
            if _has_slot(each) or self._may_grow(self._model_of(each), replicas)
        ]
        deadlock = next((d for d in find_deadlocks(workers, room) if running[d.cycle[0].id] == own_key), None)
        if self._is_confirmed({each: waits[each] for each in deadlock.involved} if deadlock else {}):
            assert deadlock is not None
            return deadlock.models[0], _explained(deadlock)
        return None

    def _is_confirmed(self, waits: dict[str, _Waits]) -> bool:
        first = self._suspected
        if waits.keys() != first.keys() or any(waits[each].since != first[each].since for each in waits):
            self._suspected = waits
            return False
        return bool(waits) and all(waits[each].looks >= first[each].looks + CONFIRMATIONS for each in waits)

    def _key(self, model: str, host: str, pid: int | None) -> str:
        return self._runtime.connect().keys("waits", f"{model}:{host}:{pid}")

    def _model_of(self, holder: Holder) -> str:
        return self._runtime.connect().keys.qualified(holder.namespace, holder.model or "")

    def _may_grow(self, model: str, replicas: Mapping[str, int]) -> bool:
        """Each host keeps a parked worker, even of a model that has all the replicas that it may have."""
        return model not in self._runtime.models or replicas[model] < self._runtime.model(model).replicas.max

    def _worker(self, holder: Holder, waits: _Waits, replicas: int) -> WorkerWaits:
        has_slot = _has_slot(holder)
        is_spare = holder.min_replicas is not None and replicas > holder.min_replicas
        return WorkerWaits(
            id=holder.id,
            model=self._model_of(holder),
            size=holder.slot_size,
            cards=[card.uuid for card in holder.cards] if has_slot and holder.kind != "up" else (),
            count=holder.cards_needed,
            has_slot=has_slot,
            may_leave=holder.kind == "job" or holder.stopping or is_spare,
            refused=holder.allowed_cards if holder.waiting_for else (),
            waits=waits.since,
            deadline=waits.deadline,
            takes_turns=waits.takes_turns,
        )


def _has_slot(holder: Holder) -> bool:
    return holder.state != "parked" if holder.kind == "worker" else holder.waiting_for is None


def _explained(deadlock: Deadlock) -> str:
    steps = []
    following = (*deadlock.cycle[1:], deadlock.cycle[0])
    for worker, model, blocker in zip(deadlock.cycle, deadlock.models, following, strict=True):
        room = "" if blocker.model == model else f", which has no room beside {blocker.model!r}"
        steps.append(f"a task of {worker.model!r} waits for {model!r}{room}")
    return (
        f"This call could never be answered: {'; '.join(steps)}. Link the tasks with a chain or with "
        "`self.replace`, which free one model before the next is needed."
    )
