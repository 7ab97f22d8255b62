"""One reading of the whole pool. It is what `status --json` prints, and what every other view shows."""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from ..bridge.dead import DeadLetters
from ..broker.connection import Broker
from ..broker.drains import Drains
from ..broker.ledger import Ledger
from ..broker.records import Holder
from ..broker.registry import Registry
from ..broker.rollouts import Rollouts
from ..broker.totals import Totals
from ..devices.inventory import Inventory
from ..errors import GpuWorkersError
from ..runtime import Runtime
from ..scheduling import traffic
from ..scheduling.accounting import Account
from ..scheduling.figures import histograms_in
from .reasons import Situation, why_waiting

FORMAT_VERSION = 1

Status = dict[str, Any]


class Observer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._models = {model.name: model for model in runtime.all_models()}
        self._local: Inventory | None = None
        # A fault in this host's driver must not hide the other hosts. `doctor` is what reports it.
        with suppress(GpuWorkersError):
            self._local = Inventory(replace(runtime.settings, require_gpu=False))

    def read(self, *, histograms: bool = False, history: bool = False) -> Status:
        """`histograms` adds each model's, for the metrics. `history` adds its last minutes, for charts."""
        with self._runtime.connected() as broker:
            holders, now = Registry(broker).holders(), broker.now()
            cards = self._cards(broker, holders)
            workers = [
                each for each in holders if each.kind == "worker" and each.namespace == broker.keys.namespace
            ]
            accounts = [account for _, account in cards]
            models, queues = [], {}
            for name in dict.fromkeys([*self._models, *(each.model for each in workers if each.model)]):
                own = [worker for worker in workers if worker.model == name]
                old = self._models[name].queues if name in self._models else ()
                extra = sorted({*old, *(queue for worker in own for queue in worker.extra_queues)})
                side = sorted({queue for worker in own for queue in worker.side_queues})
                backlog, totals = Registry(broker).backlog(name, [*extra, *side]), Totals(broker).read(name)
                situation = Situation(name, own, backlog, Registry(broker).note(name), accounts)
                model = _model(broker, situation, totals) | _recent(broker, name, now, history=history)
                models.append(model | {"histograms": histograms_in(totals)} if histograms else model)
                queues[name] = {each: n for each, n in backlog.queues.items() if n or each not in side}
            return {
                "version": FORMAT_VERSION,
                "broker": broker.address,
                "gpus": [describe_card(account, host) for host, account in cards],
                "workers": [_worker(worker) for worker in workers],
                "jobs": [_job(holder) for holder in holders if holder.kind == "job"],
                "queues": [
                    {"name": queue, "model": name, "waiting": waiting}
                    for name, lengths in queues.items()
                    for queue, waiting in lengths.items()
                ],
                "models": models,
                "dead_letters": DeadLetters(broker, self._runtime.payloads).count(),
            }

    def _cards(self, broker: Broker, holders: Sequence[Holder]) -> list[tuple[str, Account]]:
        """Each with its host."""
        drains, headroom = Drains(broker).all(), self._runtime.settings.headroom
        # The host of a drained card may be switched off, so all that is known of its use is out of date.
        cards = {
            uuid: (drain.host, replace(drain.card, used=0, utilisation=None), headroom)
            for uuid, drain in drains.items()
        }
        with suppress(GpuWorkersError):
            for card in self._local.cards() if self._local else ():
                cards[card.uuid] = (socket.gethostname(), card, headroom)
        cards |= {card.uuid: (each.host, card, each.headroom) for each in holders for card in each.cards}
        claims, alive = Ledger(broker).claims(cards), {holder.id for holder in holders}
        accounts = []
        for uuid, (host, card, kept_free) in cards.items():
            slots = tuple(claim for claim in claims[uuid] if claim.holder in alive or claim.user)
            accounts.append((host, Account(card, slots, kept_free, drained=uuid in drains)))
        return sorted(accounts, key=lambda each: (each[0], each[1].card.index))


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
        "free_bytes": 0 if account.drained else max(0, account.free),
        "drained": account.drained,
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
        "version",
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
        "gpus": [card.uuid for card in worker.cards],
        "memory_limit_bytes": worker.memory_limit,
        "memory_fraction": worker.memory_fraction,
        "capped": worker.gpu is not None and worker.framework != "other",
        "variants": sorted(worker.variants),
        "batch": worker.batch,
        "running": worker.running,
        "load_seconds": worker.load_seconds,
        "kept": asdict(worker.kept) if worker.kept else None,
        "waiting_for": worker.waiting_for,
        "reload": asdict(worker.reload) if worker.reload and worker.reload.stage != "done" else None,
        **{
            name: value
            for name, value in asdict(worker.figures).items()
            if name != "buckets" and name[0] != "_"
        },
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


def _model(broker: Broker, situation: Situation, totals: Mapping[str, float]) -> dict[str, Any]:
    name, workers, backlog = situation.name, situation.workers, situation.backlog
    rollout = Rollouts(broker).current(name)
    serving = [worker.figures for worker in workers if worker.accepting and worker.queue]
    waits = [figures.recent_wait for figures in serving if figures.recent_wait is not None]
    return {
        "name": name,
        "workers": len(workers),
        "serving": len(serving),
        "waiting": backlog.waiting,
        "delayed": backlog.delayed - backlog.due,
        "rate": sum(figures.rate or 0 for figures in serving) or None,
        "recent_wait": sum(waits) / len(waits) if waits else None,
        "oldest_wait": backlog.oldest,
        **{key: int(totals.get(key, 0)) for key in ("failures", "refusals", "missed_deadlines")},
        "reload": rollout and asdict(rollout),
        "why_waiting": why_waiting(situation),
    }


def _recent(broker: Broker, name: str, now: float, *, history: bool) -> dict[str, Any]:
    totals = Totals(broker)
    steps = totals.steps(name, now, traffic.KEPT_SECONDS if history else traffic.LATENCY_SECONDS)
    errors = [
        {
            "task": each.task or None,
            "text": each.text or "Other errors",
            "count": each.calls,
            "age": max(0.0, now - each.last_ms / 1000),
        }
        for each in totals.errors(name, now)
    ]
    recent = asdict(traffic.present(steps)) | {"errors": errors}
    return recent | {"history": list(map(vars, traffic.history(steps)))} if history else recent
