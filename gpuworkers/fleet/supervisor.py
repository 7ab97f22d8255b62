"""`up`: starts what the plan says, and keeps it running. Each host has its own, and none leads."""

import os
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ..broker.connection import REDIS_ERRORS, explained
from ..broker.ledger import Ledger
from ..broker.records import Holder, State
from ..broker.registry import Registry
from ..devices.inventory import Inventory
from ..devices.readings import CardReadings
from ..errors import ConfigError, GpuWorkersError, NoRoomError
from ..processes.heartbeat import HeartbeatFile
from ..processes.output import describe_exit
from ..runtime import Runtime
from ..scheduling.accounting import no_room
from ..settings.schema import ModelSettings, Replicas
from ..settings.units import format_size
from ..slots.lease import Lease
from .child import Child, Log
from .group import WorkerGroup
from .plan import Plan, make_plan

TICK_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Fleet:
    app: str
    """As given to `celery -A`."""
    models: Sequence[ModelSettings]
    solo: bool = False
    loglevel: str = "warning"
    flower_port: int | None = None
    serve: Sequence[str] | None = None
    """The flags of `gpuworkers serve`, if it is to run too."""
    filling_in: bool = False
    """Start a model's workers only while it has no others."""


class Supervisor:
    """Owns the workers that `up` runs on this host. Other threads only set its events, and describe it."""

    def __init__(self, runtime: Runtime, fleet: Fleet, log: Log) -> None:
        self.stop = threading.Event()
        """Let the workers finish their running batches, and end."""
        self.abort = threading.Event()
        """Do not wait for those batches."""
        self.ready = threading.Event()
        self._runtime = runtime
        self._fleet = fleet
        self._log = log
        self._host = socket.gethostname()
        self._inventory = Inventory(runtime.settings)
        self._broker = runtime.connect()
        self._registry = Registry(self._broker)
        self._ledger = Ledger(self._broker)
        self._models = [
            _unparkable(model) if fleet.solo else model for model in fleet.models if model.replicas.max
        ]
        self._groups: dict[str, WorkerGroup] = {}
        self._flower: Child | None = None
        self._server: Child | None = None
        self._planned = 1
        self._heartbeat = HeartbeatFile()
        self._cards = self._inventory.cards()
        self._readings = CardReadings(self._inventory.cards)
        self._lease = Lease(runtime, self._beat)
        self._turned = time.monotonic()

    def run(self) -> None:
        self._lease.start()
        try:
            with explained(self._broker.address):
                self._turn()
            if (port := self._fleet.flower_port) is not None:
                self._flower = self._celery(
                    "flower", ["flower", "--address=127.0.0.1", f"--port={port}", "--make-password"]
                )
                self._log("up", f"Flower is at http://127.0.0.1:{port}")
            while not self.stop.wait(TICK_SECONDS):
                with suppress(*REDIS_ERRORS):  # The workers wait for Redis, and so does their supervisor.
                    self._turn()
        finally:
            self._shut_down()
            self._lease.end()
            self._heartbeat.stop()

    def _turn(self) -> None:
        self._turned = time.monotonic()
        self._keep_serving()
        for group in self._groups.values():
            for record in group.reap():
                self._registry.reap(record.id, record.model or "")
        self._launch_the_unserved()
        self._observe()
        if self.ready.is_set() or all(group.registered for group in self._groups.values()):
            for name, replicas in self._ledger.replicas(list(self._groups)).items():
                self._groups[name].adjust(replicas)
        self._give_up_on_failures()
        if self._flower is not None and self._flower.poll() is not None:
            self._log("up", "Flower has exited, and the workers go on without it. Is its port taken?")
            self._flower = None
        if not self.ready.is_set() and all(group.settled for group in self._groups.values()):
            self.ready.set()
            self._log("up", "The pool is ready.")

    def _keep_serving(self) -> None:
        """A server that cannot start, as when its port is taken, ends `up`. One that dies is replaced."""
        if self._fleet.serve is None:
            return
        if self._server is not None:
            if (status := self._server.poll()) is None:
                return
            if status == ConfigError.exit_code:
                raise ConfigError(self._server.last_error or "`gpuworkers serve` could not start.")
            self._log("up", f"The HTTP server {describe_exit(status)}. Replacing it.")
        command = [sys.executable, "-P", "-m", "gpuworkers", "-A", self._fleet.app, "serve"]
        self._server = Child("serve", [*command, *self._fleet.serve], self._log)

    def _observe(self) -> None:
        """Reads only this host's workers once it knows them, so that the cost does not grow with the pool."""
        known = [
            m.record.id for group in self._groups.values() for m in group.members if m.record is not None
        ]
        workers = self._registry.holders(known)
        for name, group in self._groups.items():
            if not group.registered:
                workers += self._registry.workers(name)
        here = {worker.pid: worker for worker in workers if worker.host == self._host}
        for group in self._groups.values():
            group.observe(here)

    def _launch_the_unserved(self) -> None:
        models, active = [], Counter[str]()
        for model in self._models:
            if model.name not in self._groups:
                states = [w.state for w in self._registry.workers(model.name) if w.state != "draining"]
                active[model.name] = sum(state != "parked" for state in states)
                if not (states and self._fleet.filling_in):
                    models.append(model)
        if models:
            self._launch(models, active)

    def _launch(self, models: Sequence[ModelSettings], active: Counter[str]) -> None:
        plan = self._plan(models, active)
        for shortfall in plan.shortfalls:
            name = shortfall.model.name
            if shortfall.never or not (plan.count(name) or active[name] or shortfall.drained):
                self._registry.leave_note(name, f"On {self._host}: {shortfall.reason}")
                raise NoRoomError(shortfall.reason)
            self._log("up", f"Not every replica fits on this host: {shortfall.reason}")
        for model in models:
            if not plan.count(model.name) and (reason := self._shut_out(model, plan)):
                self._log("up", reason)
        if self._inventory.why_cpu:
            self._log("up", f"Running on the CPU: {self._inventory.why_cpu}.")
        for account in plan.accounts:
            names = ", ".join(claim.name for claim in account.claims) or "nothing yet"
            holds = f"holds {names}; {format_size(max(0, account.free))} left"
            self._log("up", f"{account.card.label} {'is drained' if account.drained else holds}.")
        self._planned = max(1, len(plan.placements))
        for model in models:
            fixed = self._fleet.solo or model.replicas.per_gpu
            cards = [each.card for each in plan.placements if each.model is model]
            if fixed and model.replicas.elastic:  # Each card's worker starts even if it must start parked.
                cards = [*self._inventory.select(model.gpus)] or cards
            elif fixed:  # A drained card's worker waits, parked, until the card is back.
                own = [each for each in plan.accounts if each.card.uuid in self._inventory.select(model.gpus)]
                waiting = [each.card.uuid for each in own if each.drained]
                missing = max(0, model.replicas.start - active[model.name] - len(cards))
                cards += waiting if model.replicas.per_gpu else waiting[:1] * missing
            if cards or not fixed:
                self._groups[model.name] = WorkerGroup(model, self._start_worker, self._log, fixed=fixed)
                self._groups[model.name].launch(cards)
            else:
                self._models.remove(model)

    def _shut_out(self, model: ModelSettings, plan: Plan) -> str | None:
        """Why a model that loads on demand would wait in vain on this host, if it would."""
        staying = {each.name for each in self._models if each.replicas.min} - {model.name}
        cards = self._inventory.select(model.gpus)
        accounts = [account for account in plan.accounts if account.card.uuid in cards]
        if not accounts or any(
            account.capacity - sum(claim.size for claim in account.claims if claim.name in staying)
            >= model.size
            for account in accounts
        ):
            return None
        return (
            f"{model.name} cannot load on this host while the other models keep their `replicas.min`. "
            + no_room(model.name, model.memory, model.overhead, accounts)
        )

    def _plan(self, models: Sequence[ModelSettings], active: Counter[str]) -> Plan:
        accounts = self._ledger.accounts(self._inventory.cards(), self._runtime.settings.headroom)
        return make_plan(models, accounts, {m.name: self._inventory.select(m.gpus) for m in models}, active)

    def _give_up_on_failures(self) -> None:
        """One model that fails later on is no reason to stop serving the others."""
        failed = [group for group in self._groups.values() if group.failure]
        if failed and (not self.ready.is_set() or self._fleet.filling_in or len(failed) == len(self._groups)):
            raise GpuWorkersError(failed[0].failure)
        for group in failed:
            if group.model in self._models:
                self._models.remove(group.model)
                self._log("up", f"No more workers are started for {group.model.name}: {group.failure}")

    def _start_worker(self, label: str, flags: list[str]) -> Child:
        fleet = self._fleet
        flags = [*flags, f"--neighbours={self._planned}", f"--loglevel={fleet.loglevel}", "--without-gossip"]
        flags += ["--pool=solo"] * fleet.solo + ["--task-events"] * (fleet.flower_port is not None)
        return self._celery(label, ["--quiet", "worker", *flags])

    def _celery(self, label: str, arguments: list[str]) -> Child:
        return Child(
            label, [sys.executable, "-P", "-m", "celery", "-A", self._fleet.app, *arguments], self._log
        )

    def _shut_down(self) -> None:
        if self._server is not None:  # First, since its open calls need the workers.
            self._server.stop()
            self._await_exit([self._server])
        children = [member.child for group in self._groups.values() for member in group.members]
        for child in children:
            child.stop()
        if self._flower is not None:
            self._flower.kill()
        self._await_exit(children)
        with suppress(*REDIS_ERRORS):
            for record in (record for group in self._groups.values() for record in group.reap()):
                self._registry.reap(record.id, record.model or "")

    def _await_exit(self, children: Sequence[Child]) -> None:
        while any(child.poll() is None for child in children) and not self.abort.is_set():
            time.sleep(0.02)
        for child in children:
            child.kill()

    def _beat(self) -> Holder:
        holder, stopping, served = self._describe(), self.stop.is_set(), self.ready.is_set()
        state: State = "draining" if stopping else "ready" if served else "loading"
        self._heartbeat.beat(
            replace(holder, state=state),
            broker=self._lease.reachable,
            stalled_for=0.0 if stopping else time.monotonic() - self._turned,
            served=served,
            models=[name for name, group in self._groups.copy().items() if not group.failure],
        )
        return holder

    def _describe(self) -> Holder:
        return Holder(
            kind="up",
            name=f"up@{self._host}",
            host=self._host,
            pid=os.getpid(),
            cards=self._readings.latest(self._cards),
            headroom=self._runtime.settings.headroom,
            device_fault=self._readings.fault,
        )


def _unparkable(model: ModelSettings) -> ModelSettings:
    """A solo worker cannot give its memory back, so it has a fixed number of replicas."""
    count = max(1, model.replicas.start)
    return replace(model, replicas=Replicas(count, count, count, model.replicas.per_gpu))
