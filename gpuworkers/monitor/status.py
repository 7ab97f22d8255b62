"""One reading of the whole pool. It is what `status --json` prints, and what every other view shows."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from ..broker.connection import explained
from ..broker.dead import DeadLetters
from ..broker.ledger import Ledger
from ..broker.records import Holder
from ..broker.registry import Backlog, Registry
from ..devices.inventory import Inventory
from ..errors import GpuWorkersError
from ..runtime import Runtime
from ..scheduling.accounting import Account, Card

FORMAT_VERSION = 1

Status = dict[str, Any]


class Observer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._models = [model.name for model in runtime.all_models()]
        self._local: Inventory | None = None
        # A fault in this host's driver must not hide the other hosts. `doctor` is what reports it.
        with suppress(GpuWorkersError):
            self._local = Inventory(replace(runtime.settings, require_gpu=False))

    def read(self) -> Status:
        broker = self._runtime.connect()
        registry = Registry(broker)
        with explained(broker.address):
            holders = registry.holders()
            workers = [holder for holder in holders if holder.kind == "worker"]
            names = dict.fromkeys([*self._models, *(worker.model for worker in workers if worker.model)])
            backlogs = {name: registry.backlog(name, _side_queues(name, workers)) for name in names}
            cards = self._cards(holders)
            claims = Ledger(broker).claims(cards)
            alive = {holder.id for holder in holders}
            return {
                "version": FORMAT_VERSION,
                "broker": broker.address,
                "gpus": [
                    describe_card(
                        Account(card, tuple(c for c in claims[uuid] if c.holder in alive), headroom), host
                    )
                    for uuid, (host, card, headroom) in cards.items()
                ],
                "workers": [_worker(worker) for worker in workers],
                "jobs": [_job(holder) for holder in holders if holder.kind == "job"],
                "queues": [
                    {"name": queue, "model": name, "waiting": waiting}
                    for name, backlog in backlogs.items()
                    for queue, waiting in backlog.queues.items()
                    if waiting or queue not in _side_queues(name, workers)
                ],
                "models": [
                    _model(
                        name, backlog, [each for each in workers if each.model == name], registry.note(name)
                    )
                    for name, backlog in backlogs.items()
                ],
                "dead_letters": DeadLetters(broker, self._runtime.payloads).count(),
            }

    def _cards(self, holders: Sequence[Holder]) -> dict[str, tuple[str, Card, int]]:
        cards = {}
        with suppress(GpuWorkersError):
            for card in self._local.cards() if self._local else ():
                cards[card.uuid] = (socket.gethostname(), card, self._runtime.settings.headroom)
        cards |= {
            card.uuid: (holder.host, card, holder.headroom) for holder in holders for card in holder.cards
        }
        return dict(sorted(cards.items(), key=lambda pair: (pair[1][0], pair[1][1].index)))


def _side_queues(model: str, workers: Sequence[Holder]) -> list[str]:
    return sorted({queue for worker in workers if worker.model == model for queue in worker.side_queues})


def describe_card(account: Account, host: str | None) -> dict[str, Any]:
    card = account.card
    return {
        "host": host,
        "uuid": card.uuid,
        "index": card.index,
        "name": card.name,
        "total_bytes": card.total,
        "reserved_bytes": account.reserved,
        "other_bytes": account.others,
        "headroom_bytes": account.headroom,
        "free_bytes": max(0, account.free),
        "used_bytes": card.used,
        "utilisation": card.utilisation,
        "slots": [
            {"name": each.name, "bytes": each.size, "held_bytes": each.held, "excess_bytes": each.excess}
            for each in account.claims
        ],
    }


def _worker(worker: Holder) -> dict[str, Any]:
    same = (
        "name",
        "host",
        "model",
        "gpu",
        "state",
        "pid",
        "model_pid",
        "queue",
        "framework",
        "pool",
        "threads",
        "fault",
        "device_fault",
    )
    return {
        **{name: getattr(worker, name) for name in same},
        "memory_limit_bytes": worker.memory_limit,
        "memory_fraction": worker.memory_fraction,
        "capped": worker.gpu is not None and worker.framework != "other",
        "batch": worker.batch,
        "running": worker.running,
        "load_seconds": worker.load_seconds,
        "waiting_for": worker.waiting_for,
        **asdict(worker.figures),
    }


def _job(job: Holder) -> dict[str, Any]:
    return {
        "name": job.name,
        "host": job.host,
        "pid": job.pid,
        "gpus": [card.uuid for card in job.cards],
        "memory_limit_bytes": job.memory_limit,
        "waiting_for": job.waiting_for,
    }


def _model(name: str, backlog: Backlog, workers: Sequence[Holder], note: str | None) -> dict[str, Any]:
    serving = [worker.figures for worker in workers if worker.accepting]
    waits = [figures.recent_wait for figures in serving if figures.recent_wait is not None]
    return {
        "name": name,
        "workers": len(workers),
        "serving": len(serving),
        "waiting": backlog.waiting,
        "delayed": backlog.delayed - backlog.due,
        "rate": sum(figures.rate or 0 for figures in serving) or None,
        "recent_wait": sum(waits) / len(waits) if waits else None,
        "why_waiting": _why_waiting(name, workers, note)
        if backlog.waiting or (note and not workers)
        else None,
    }


def _why_waiting(name: str, workers: Sequence[Holder], note: str | None) -> str:
    if not workers:
        return f"No worker for this model. {note or f'Start one with `gpuworkers up` or `--model {name}`.'}"
    if any(worker.accepting for worker in workers):
        return "Its workers are busy."
    if fault := next((f"{worker.name}: {worker.fault}" for worker in workers if worker.fault), None):
        return fault
    if any(worker.state == "loading" for worker in workers):
        return "Still loading."
    if refusal := next((worker.waiting_for for worker in workers if worker.waiting_for), None):
        return f"No room: {refusal}"
    return note or "Its workers are parked or draining, and one is about to wake."
