"""Takes one system through a schedule."""

import json
import math
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from ..harness.journal import Journal
from ..harness.redis_server import connect
from ..harness.rig import Rig, open_rig
from .apps import SETUPS, TASK
from .schedule import Fault, FaultKind, Schedule
from .tally import Tally, take_tally
from .workers import SupervisedWorkers, Victim

WORKERS = 4
PAUSE_LEASES = 1.5
LAG_SECONDS = 2.0
"""How long a fault waits for its task count, which lost tasks can put out of reach."""
STALL_SECONDS = 20.0
"""With no task started or finished for this long, plus two leases, the work has stopped."""
FRESH_WORKERS = 2
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Outcome:
    system: str
    tally: Tally
    faults_struck: int
    messages_left: int
    unprovoked_exits: int
    seconds: float


def run_trial(system: str, schedule: Schedule, lease: float, logs: Path | None) -> Outcome:
    started = time.monotonic()
    with open_rig(fsync="always", logs=logs and logs / system) as rig:
        trial = _Trial(rig, system, schedule, lease)
        struck = sum(trial.strike(fault) for fault in schedule.faults)
        tally = trial.settle()
        return Outcome(
            system,
            tally,
            struck,
            trial.messages_left(),
            trial.workers.unprovoked_exits,
            time.monotonic() - started,
        )


class _Trial:
    """Sending and faults take turns, so every task was accepted and any loss is the workers' or Redis's."""

    def __init__(self, rig: Rig, name: str, schedule: Schedule, lease: float) -> None:
        self._name, self._setup, self._schedule, self._lease = name, SETUPS[name], schedule, lease
        self._server = rig.redis
        recipe = rig.recipe(self._setup.builder, lease=lease)
        self._app = rig.sender(recipe)
        self._app.set_current()
        self._redis = connect(recipe.url)
        self._journal = Journal(recipe)
        self._unsent = deque(schedule.workflows)
        self._sent = 0
        # Half a stretch: each fault finds a queue, and leaves unsent work for the next.
        self._backlog = schedule.tasks // (2 * len(schedule.faults) + 2)
        self._stall_seconds = STALL_SECONDS + 2 * lease
        self.workers = SupervisedWorkers(lambda: rig.worker(recipe, *self._setup.worker_flags), WORKERS)

    def strike(self, fault: Fault) -> bool:
        """False if no worker was working, so that the fault had nothing to strike."""
        victim = self._await_victim(fault)
        if victim is None:
            return False
        print(f"{self._name}: {fault.kind}, {len(self._journal.counts)} tasks in", file=sys.stderr)
        match fault.kind:
            case FaultKind.KILL_WORKER:
                self.workers.kill_worker(victim)
            case FaultKind.KILL_MODEL_PROCESS:
                self.workers.kill_model_process(victim)
            case FaultKind.PAUSE:
                self.workers.pause(victim, PAUSE_LEASES * self._lease)
            case FaultKind.DROP_CONNECTIONS:
                self._server.drop_connections()
            case FaultKind.RESTART_REDIS:
                self._server.crash_and_restart()
        return True

    def settle(self) -> Tally:
        while self._unsent:
            self._send_workflow()
        keys = [key for workflow in self._schedule.workflows for key in workflow.keys]
        names = [self._app.backend.get_key_for_task(key) for key in keys]
        if self._setup.needs_fresh_workers:
            for _ in range(FRESH_WORKERS):
                if not self._await_results(names, 2 * self._lease):
                    self.workers.add_worker()
        self._await_results(names, self._stall_seconds)
        self._journal.read_new()
        records = zip(keys, self._redis.mget(names), strict=True)
        stored = {key: json.loads(record) for key, record in records if record}
        return take_tally(self._schedule.workflows, stored, self._journal.counts)

    def _send_workflow(self) -> None:
        workflow = self._unsent.popleft()
        workflow.signature(self._app.tasks[TASK]).apply_async()
        self._sent += len(workflow.keys)

    def _await_victim(self, fault: Fault) -> Victim | None:
        """Keeps the workers fed until the fault is due and a task has just started."""
        self._journal.read_new()
        working: set[int] = set()
        allowance = fault.after_tasks + self._backlog
        moved, latest = time.monotonic(), math.inf
        while (now := time.monotonic()) - moved < self._stall_seconds:
            self.workers.supervise()
            if starts := self._journal.read_new():
                working.update(start.pid for start in starts)
                moved, latest = now, min(latest, now + LAG_SECONDS)
                is_due = len(self._journal.counts) >= fault.after_tasks or now > latest
                if is_due and (victims := self.workers.victims(working)):
                    return victims[int(fault.pick * len(victims))]
            if self._unsent and self._sent < allowance:
                self._send_workflow()
            else:
                if now > latest:  # Lost tasks may have used up the backlog.
                    allowance += 1
                time.sleep(POLL_SECONDS)
        return None

    def messages_left(self) -> int:
        """Those still queued or unacknowledged: a loss that waiting longer might mend."""
        values = [
            v
            for key in self._redis.scan_iter(count=1000, _type="list")
            for v in self._redis.lrange(key, 0, -1)
        ]
        values += [
            v for key in self._redis.scan_iter(count=1000, _type="hash") for v in self._redis.hvals(key)
        ]
        return sum(b"delivery_tag" in value for value in values)

    def _await_results(self, names: list[bytes], stall_seconds: float) -> bool:
        """Whether every task got a result before the work stopped."""
        finished, moved = 0, time.monotonic()
        while finished < len(names) and time.monotonic() - moved < stall_seconds:
            time.sleep(0.5)
            self.workers.supervise()
            before, finished = finished, self._redis.exists(*names)
            if self._journal.read_new() or finished > before:
                moved = time.monotonic()
        return finished == len(names)
