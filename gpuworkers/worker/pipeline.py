"""Keeps the model fed: while one batch runs, the next is being read and the last is being stored."""

import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..model.protocol import Finished, Order, Ran, Started
from ..runtime import Runtime
from ..scheduling.batching import HOLD_SECONDS, fetch_size, next_batch, reach_ahead_at
from ..scheduling.blame import Cause
from . import verdicts
from .fetcher import Fetcher
from .host import Exited, Host
from .job import Job
from .loop import Loop
from .meter import Meter
from .settlement import Settlement

TERMINATE_GRACE_SECONDS = 1.0
"""A batch that ends this soon after a revoke spares the worker a reload."""


@dataclass(eq=False)
class Batch:
    number: int
    jobs: list[Job]
    started: float = 0.0
    waited: float = 0.0
    deadline: float = math.inf
    kill_at: float = math.inf
    reached_ahead: bool = False
    overdue: bool = False
    items: int = field(init=False)

    def __post_init__(self) -> None:
        self.items = sum(job.items for job in self.jobs)

    @property
    def exclusive(self) -> bool:
        """Suspects have the process to themselves, so that a crash points at them alone."""
        return self.jobs[0].suspect_limit is not None


class Pipeline:
    def __init__(
        self,
        runtime: Runtime,
        model: str,
        loop: Loop,
        fetcher: Fetcher,
        settlement: Settlement,
        *,
        solo: bool,
    ) -> None:
        self.meter = Meter()
        self.waiting: list[Job] = []
        self.staged: Batch | None = None
        self.running: Batch | None = None
        self.finishing: dict[int, Batch] = {}
        self.idle_since = time.monotonic()
        self.allowance = math.inf
        """How many more tasks this model process may be given."""
        self.ending: Cause | None = None
        """Why the model process is about to exit, if that is known."""
        self._loop = loop
        self._fetcher = fetcher
        self._settlement = settlement
        self._solo = solo
        self._declared = {
            spec.name: 1 if solo else runtime.batch_size(spec) for spec in runtime.tasks_of(model)
        }
        self._sizes = dict(self._declared)
        self._numbers = itertools.count(1)
        self._host: Host | None = None
        self._accepting = False

    @property
    def batch_size(self) -> int:
        return max(self._sizes.values(), default=1)

    @property
    def empty(self) -> bool:
        return not (self.waiting or self.staged or self.running or self.finishing)

    def open(self, host: Host, allowance: float) -> None:
        self._host, self._accepting, self.allowance = host, True, allowance
        self._sizes = dict(self._declared)
        self.idle_since = time.monotonic()
        self._fetcher.reset()

    def close(self) -> None:
        """Take no more, and hand back all that has not started."""
        self._accepting = False
        self.recall()
        self._give_back(self.waiting)
        self._fetcher.reset()

    def enforce(self) -> None:
        """What must happen on time, with or without Redis."""
        running, due = self.running, self._loop.due
        if running and self._host and not self.ending and due(min(running.deadline, running.kill_at)):
            self.ending = Cause.TIME_LIMIT if due(running.deadline) else Cause.ORDERED
            running.overdue = self.ending is Cause.TIME_LIMIT
            self._host.kill()
        if self.staged is not None and due(self._held_since(self.staged) + HOLD_SECONDS):
            self.recall()
            self._give_back(self.waiting)
        if self.waiting and (running or self.finishing) and due(self.waiting[0].fetched + HOLD_SECONDS):
            self._give_back(self.waiting)

    def feed(self) -> None:
        running = self.running
        if not self._accepting or self.staged or self.ending or self.allowance <= 0:
            return
        if any(batch.exclusive for batch in self.finishing.values()):
            return
        if running is not None:
            expected = self.meter.seconds_by_task.get(running.jobs[0].spec.name)
            if self._solo or running.exclusive or running.reached_ahead:
                return
            if not self._loop.due(reach_ahead_at(running.started, expected)):
                return
            running.reached_ahead = True
        wanted = 1 if self._solo else fetch_size(self.batch_size, self.meter.latency)
        if len(self.waiting) < (wanted if self.batch_size > 1 else 1):
            more = wanted - len(self.waiting)
            self.waiting += self._fetcher.fetch(more, empty_handed=not self.waiting, idle=running is None)
            self.waiting.sort(key=lambda job: job.priority)
        if (
            not self._stage(crowded=len(self.waiting) >= wanted)
            and running is None
            and len(self.waiting) < wanted
        ):
            self._fetcher.listen()

    def recall(self) -> None:
        """Put the staged batch back among the waiting, unless it has started."""
        if self.staged is not None and self._host is not None and self._host.recall():
            self.allowance += len(self.staged.jobs)
            self.waiting[:0], self.staged = self.staged.jobs, None

    def drop_settled(self, terminate_with: int | None = None) -> None:
        """Let go of jobs that were revoked or handed on. With a signal, end the batch that runs one."""
        held = self._settlement.jobs
        self.waiting = [job for job in self.waiting if job.tag in held]
        gone = [job for batch in self._in_process() for job in batch.jobs if job.tag not in held]
        if gone and self._host is not None:
            self._host.drop([job.tag for job in gone])
            if terminate_with is not None and self.running and any(job in gone for job in self.running.jobs):
                self.running.kill_at = min(self.running.kill_at, time.monotonic() + TERMINATE_GRACE_SECONDS)
                if self.running.items == 1:
                    self._host.signal(terminate_with)

    def on_started(self, report: Started) -> None:
        now = time.monotonic()
        if self.staged is not None and self.staged.number == report.order:
            assert self._host is not None
            self.running, self.staged = self.staged, None
            self.running.started, clock = now, time.time()
            for job in self._unsettled(self.running):
                self.running.waited += job.items * max(0.0, clock - job.available)
                job.request.on_accepted(self._host.pid, now)
        assert self.running is not None
        if (limit := self.running.jobs[0].hard_limit) and not self._solo:
            self.running.deadline = now + limit

    def on_ran(self, report: Ran) -> None:
        if (batch := self.running) is not None and batch.number == report.order:
            self.meter.ran(batch.jobs[0].spec.name, batch.items, report.seconds, batch.waited)
            self.finishing[batch.number], self.running = batch, None

    def on_finished(self, report: Finished) -> None:
        batch = self.finishing.pop(report.order)
        self.idle_since = time.monotonic()
        if report.batch_limit is not None and not self._solo:
            self._sizes[batch.jobs[0].spec.name] = report.batch_limit
        for job in self._unsettled(batch):
            self.meter.failures += report.outcomes[job.tag].failed_items
            verdicts.report(self._settlement, job, report.outcomes[job.tag])

    def on_exit(self, exited: Exited, worker: str) -> Cause:
        """Settle what the model process held, and say why it ended."""
        cause = self.ending or Cause.CRASH
        # Until it starts, a batch can do harm only through its `prepare` step.
        if self.staged and (cause is not Cause.CRASH or self.staged.jobs[0].spec.prepare is None):
            self.recall()
        implicated = self._in_process() if cause is Cause.CRASH else [self.running]
        if cause is Cause.TIME_LIMIT and not (self.running and self.running.overdue):
            implicated = []  # The overdue batch ended just before the kill, and this is the next.
        suspects = [job for batch in implicated if batch for job in self._unsettled(batch)]
        bystanders = [job for batch in self._in_process() for job in batch.jobs if job not in suspects]
        self._give_back(bystanders + self.waiting)
        self._host = self.staged = self.running = self.ending = None
        self.finishing.clear()
        self.close()
        verdicts.sentence(self._settlement, suspects, cause, exited, worker)
        return cause

    def _stage(self, crowded: bool) -> bool:
        while self.waiting:
            head = self.waiting[0]
            limit = (
                1
                if head.chunk
                else min(self._sizes[head.spec.name], head.suspect_limit or math.inf, self.allowance)
            )
            jobs = next_batch(self.waiting, int(limit))
            if head.suspect_limit is not None and (self.running or self.finishing):
                return False
            # A short batch is left open for as long as the model is busy anyway.
            is_short = len(jobs) < limit and not crowded and head.suspect_limit is None
            if is_short and (self.running or not self._loop.due(head.fetched + head.spec.max_wait)):
                return False
            taken = set(jobs)
            self.waiting = [job for job in self.waiting if job not in taken]
            for job in jobs:  # It may have been revoked, or have expired, while it waited.
                self._settlement.conclude(job, job.request.revoked)
            jobs = [job for job in jobs if job.tag in self._settlement.jobs]
            if jobs and self._submit(jobs):
                return True
        return False

    def _submit(self, jobs: list[Job]) -> bool:
        assert self._host is not None
        head, batch = jobs[0], Batch(next(self._numbers), jobs, started=time.monotonic())
        requests = {job.tag: job.request.request_dict for job in jobs}
        try:
            self._host.submit(
                Order(batch.number, head.spec.name, requests, head.soft_limit, bool(head.hard_limit))
            )
        except RecursionError:
            verdicts.too_deep(self._settlement, jobs)
            return False
        self.staged = batch
        self.allowance -= len(jobs)
        if batch.exclusive:  # If it takes the whole worker down, it must not take these along.
            self._give_back(self.waiting)
        return True

    def _held_since(self, staged: Batch) -> float:
        """Time spent waiting for a fuller batch, with the model idle, is not held against a batch."""
        return staged.jobs[0].fetched if self.running else staged.started

    def _give_back(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._settlement.give_back(job)
        self.waiting = []

    def _in_process(self) -> list[Batch]:
        return [batch for batch in (*self.finishing.values(), self.running, self.staged) if batch is not None]

    def _unsettled(self, batch: Batch) -> list[Job]:
        return [job for job in batch.jobs if job.tag in self._settlement.jobs]
