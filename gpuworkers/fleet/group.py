"""The workers of one model on this host: as many as it needs, replaced when they die."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..broker.records import Holder
from ..processes.output import describe_exit
from ..scheduling.blame import restart_delay
from ..scheduling.scaling import wanted_workers
from ..settings.schema import ModelSettings
from .child import Child, Log

FAILED_STARTS_LIMIT = 3
SURPLUS_SECONDS = 5.0
"""How long a parked worker is one too many before it is ended."""


@dataclass
class Member:
    child: Child
    flags: list[str]
    number: int
    record: Holder | None = None
    has_served: bool = False
    surplus_since: float | None = None

    @property
    def active(self) -> bool:
        return self.record is not None and self.record.state != "parked"


class WorkerGroup:
    """Its workers decide by themselves when to load and when to park. It only keeps one ready to wake.

    A `fixed` group has one worker a planned replica, and nothing else: that is "per-gpu" and --pool solo.
    """

    def __init__(
        self, model: ModelSettings, start: Callable[[str, list[str]], Child], log: Log, *, fixed: bool
    ) -> None:
        self.model = model
        self.members: list[Member] = []
        self.failure: str | None = None
        """Why it has given up."""
        self.has_served = False
        self._start = start
        self._log = log
        self._fixed = fixed
        self._to_replace: list[list[str]] = []
        self._failed_starts = self._deaths = 0
        self._not_before = 0.0

    @property
    def registered(self) -> bool:
        """Whether every worker has shown up in Redis."""
        return all(member.record is not None for member in self.members)

    @property
    def settled(self) -> bool:
        """Whether every worker has got as far as it will without work. One whose hook failed is draining."""
        states = {member.record and member.record.state for member in self.members}
        return bool(states) and states <= {"ready", "busy", "parked"}

    def launch(self, cards: Sequence[str | None]) -> None:
        for card in cards:
            self._add_worker(
                (["--gpu", card] if card else [])
                if self._fixed
                else ["--standby", "--planned", card or "cpu"]
            )

    def observe(self, here: dict[int, Holder]) -> None:
        for member in self.members:
            member.record = here.get(member.child.pid, member.record)
            if member.record is not None and member.record.accepting:
                if not member.has_served:
                    self._failed_starts = 0
                member.has_served = self.has_served = True
                if member.record.figures.items:
                    self._deaths = 0

    def reap(self) -> list[Holder]:
        """Notice the workers that have exited, and return their last records."""
        gone = [(member, status) for member in self.members if (status := member.child.poll()) is not None]
        for member, status in gone:
            self.members.remove(member)
            if not member.child.stopping:
                self._on_unexpected_exit(member, status)
        return [member.record for member, _ in gone if member.record is not None]

    def adjust(self, replicas: int) -> None:
        """`replicas` is how many the model has on all hosts."""
        now = time.monotonic()
        if self.failure or now < self._not_before:
            return
        while self._to_replace:
            self._add_worker(self._to_replace.pop())
        staying = [member for member in self.members if not member.child.stopping]
        if self._fixed or not self.registered:
            return
        active = sum(member.active for member in staying)
        surplus = len(staying) - wanted_workers(self.model.replicas, active, max(0, replicas - active))
        for _ in range(-surplus):
            self._add_worker(["--standby"])
        for member in reversed(staying):
            if surplus > 0 and not member.active:
                surplus -= 1
                member.surplus_since = member.surplus_since or now
                if now - member.surplus_since >= SURPLUS_SECONDS:
                    member.child.stop()
            else:
                member.surplus_since = None

    def _add_worker(self, flags: list[str]) -> None:
        number = min(set(range(1, len(self.members) + 2)) - {member.number for member in self.members})
        child = self._start(f"{self.model.name}.{number}", [f"--model={self.model.name}", *flags])
        self.members.append(Member(child, flags, number))

    def _on_unexpected_exit(self, member: Member, status: int) -> None:
        self._deaths += 1
        if status > 0 and not member.has_served:
            self._failed_starts += 1
            # A model that has never loaded here has a fault that trying again will not mend. One that
            # still serves may have a bad new version on disk, which will be put right.
            is_serving = any(each.record is not None and each.record.accepting for each in self.members)
            if not self.has_served or (self._failed_starts >= FAILED_STARTS_LIMIT and not is_serving):
                self.failure = member.child.last_error or f"{member.child.label} {describe_exit(status)}."
                return
        self._log("up", f"{member.child.label} {describe_exit(status)}. Replacing it.")
        self._not_before = time.monotonic() + restart_delay(max(self._deaths, self._failed_starts))
        if self._fixed:
            self._to_replace.append(member.flags)
