"""One copy of the model: a revision of its settings, a slot, and the process that runs in the slot.

A worker serves with one replica. During a reload or a move it has a second, the spare, which takes no calls.
The `replicas` setting and the ledger count only the first, and only while it has a slot. The ledger books a
spare as it does a job, so a reload never makes a model look as if it had a replica too many.
"""

import math
from dataclasses import replace
from enum import IntEnum
from logging import ERROR, WARNING
from typing import Protocol

from msgspec import structs

from ..errors import ConfigError, GpuWorkersError, LoadError
from ..model import protocol
from ..model.revision import Revision
from ..scheduling.blame import Cause
from ..settings.schema import ModelSettings
from . import commands, events
from .agenda import Agenda, handlers_of
from .delivery import ReturnCause
from .holdings import Process
from .transitions import REPLICA_TRANSITIONS, ReplicaState

PARKED, BOOKED, LOADING, READY, DRAINING, OFFLOADING, STOPPING, VACATING, STOPPED = ReplicaState

FIRST_REPLICA = 0
"""The number of the replica that a worker starts with. Each spare takes the next."""
EXIT_SECONDS = 5.0
"""At each step of stopping, how long to wait for a process or a Redis that does not answer."""
COPY_SECONDS = 60.0
"""How long the driver gets to move a process's memory off the card, or back."""


class Goal(IntEnum):
    """What follows the end of the replica's process. A later one overrides an earlier one."""

    SERVE = 0
    PARK = 1
    EXIT = 2


class Owner(Protocol):
    """Decides what to do next: `Lifecycle` for the replica that serves, and `Replacement` for a spare."""

    def loaded(self, process: Process) -> None: ...

    def load_failed(self, error: GpuWorkersError) -> None: ...

    def overran(self, message: str) -> None:
        """The process fitted its slot once, and has now been killed for outgrowing it."""

    def slot_lost(self) -> None: ...

    def exited(self, process: Process, exited: events.ProcessExited) -> None:
        """The replica is still in the state that it had while the process lived."""


class Replica:
    """Starts a process whenever it has a slot and none, and stops it and gives up the slot when told to."""

    def __init__(
        self, number: int, revision: Revision, owner: Owner, agenda: Agenda, *, solo: bool = False
    ) -> None:
        self.number, self.owner = number, owner
        self.state, self.goal, self.since = BOOKED, Goal.SERVE, agenda.now
        self.process: Process | None = None
        self.revision = revision
        """What the next process is started with."""
        self.start_at = -math.inf
        """The earliest time for that."""
        self.load_seconds = 0.0
        """What it cost to bring the process onto the card. If it slept, that includes moving it off."""
        self.has_slept = False
        """Whether the process is one that was offloaded, so that it ran no hook for this stay."""
        self._kept: Revision | None = None
        self._sleeper: Process | None = None
        self._is_to_sleep, self._offload_seconds = False, 0.0
        self._agenda, self._solo = agenda, solo
        self._handlers = handlers_of(self)

    @property
    def current(self) -> Revision:
        """That of the process, if there is one."""
        return self.process.revision if self.process else self.revision

    @property
    def settings(self) -> ModelSettings:
        return self.current.model

    @property
    def has_slot(self) -> bool:
        return self.state not in (PARKED, VACATING, STOPPED)

    def handle(self, event: events.ReplicaEvent) -> None:
        self._handlers[type(event)](event)

    def advance(self) -> None:
        """Each step may lead straight on to a later one."""
        agenda, process = self._agenda, self.process
        if self.state is OFFLOADING or (self.state is LOADING and self.has_slept):
            if agenda.due(self.since + COPY_SECONDS):
                self._give_up_sleep(f"Moving its memory took over {COPY_SECONDS:g} s.")
                self.leave(Goal.SERVE)
        elif self.state is LOADING and agenda.due(self.since + self.settings.load_timeout):
            self.owner.load_failed(LoadError(_too_slow(self.settings)))
        if self.state is DRAINING and process is not None and not process.batches:
            if self._is_to_sleep and process.allowance > 0 and process.ending is None:
                self.enter(OFFLOADING)
                agenda.due(agenda.now + COPY_SECONDS)
                agenda.ask(commands.Offload(process.revision))
            else:
                self._stop()
        if self.state is STOPPING and agenda.due(self.since + EXIT_SECONDS):
            self.kill()
        if not self.has_slot or self.state is BOOKED:
            self._pursue_goal()

    def leave(self, goal: Goal, *, at_once: bool = False) -> None:
        """End the process once it has finished what it has started, or `at_once`."""
        self.goal, self._is_to_sleep = max(self.goal, goal), False
        if (process := self.process) is None:
            return
        process.expected_to_exit = process.expected_to_exit or self.state is not STOPPING
        if at_once or self.state in (LOADING, OFFLOADING):
            self.kill()
        elif self.state is READY:
            self.enter(DRAINING)
            self.recall(ReturnCause.DRAINING)

    def park(self) -> None:
        """Give up the slot. Under `sleep` the process is kept, if nothing else is wrong with it by then."""
        is_sound = self.state is READY and self.process is not None and self.process.is_fit
        self.leave(Goal.PARK)
        self._is_to_sleep = is_sound and self.settings.sleep

    def keep(self, revision: Revision | None) -> None:
        """Have a process of `revision` ready for the next wake, and none of any other."""
        if revision is not self._kept:
            self._kept = revision
            self._agenda.ask(commands.Keep(revision))

    def recall(self, cause: ReturnCause) -> None:
        """Take back the batch that the process has not started, if there is one."""
        if self.process and (staged := self.process.staged) and staged.recalled_as is None:
            staged.recalled_as = cause
            self._agenda.ask(commands.Recall(staged.number))

    def kill(self) -> None:
        process = self.process
        assert process is not None
        if self.state is not STOPPING:
            self.enter(STOPPING)
        if not process.killed and process.pid is not None:
            self._agenda.ask(commands.StopProcess(self.number, kill=True))
        process.killed_at = min(process.killed_at, self._agenda.now)
        process.ending = process.ending or Cause.ORDERED

    def stuck_process(self) -> Process | None:
        """One that was killed and does not exit, as happens inside a driver. It keeps its slot."""
        process = self.process if self.state is STOPPING else None
        return process if process and self._agenda.due(process.killed_at + EXIT_SECONDS) else None

    def enter(self, state: ReplicaState) -> None:
        assert state in REPLICA_TRANSITIONS[self.state], f"a replica cannot go from {self.state} to {state}"
        self.state, self.since = state, self._agenda.now
        self._agenda.ask(commands.Publish(self.number, state))

    def _stop(self) -> None:
        self.enter(STOPPING)
        self._agenda.ask(commands.StopProcess(self.number, kill=False))

    def _give_up_sleep(self, why: str) -> None:
        self._agenda.log(WARNING, f"{self.settings.name} cannot sleep, and will load afresh. {why}")

    def _pursue_goal(self) -> None:
        """It has no process."""
        agenda = self._agenda
        if self.goal is Goal.EXIT and self.state is not STOPPED:
            self.enter(STOPPED)
        elif self.state is BOOKED and self.goal is Goal.PARK:
            self.enter(VACATING)
            agenda.ask(commands.ReleaseSlot(self.number))
        elif self.state is BOOKED and agenda.due(self.start_at):
            self.process, self.has_slept = Process.of(self.revision, solo=self._solo), False
            self.enter(LOADING)
            agenda.due(agenda.now + self.settings.load_timeout)
            agenda.ask(commands.StartProcess(self.number, self.revision))

    def _on_slot_released(self, event: events.SlotReleased) -> None:
        if self.state is VACATING:
            self.enter(PARKED)

    def _on_slot_lost(self, event: events.SlotLost) -> None:
        if self.has_slot:
            self.owner.slot_lost()
            self.leave(Goal.PARK, at_once=True)

    def _on_process_started(self, event: events.ProcessStarted) -> None:
        assert self.process is not None
        self.process.pid, sleeper, self._sleeper = event.pid, self._sleeper, None
        if self.state is LOADING and sleeper is not None and sleeper.pid == event.pid:
            self.process = replace(sleeper, loaded_at=None, was_within_slot=False, expected_to_exit=False)
            self.has_slept = True
        if self.process.killed:
            self._agenda.ask(commands.StopProcess(self.number, kill=True))

    def _on_loaded(self, event: protocol.Loaded) -> None:
        if self.state is LOADING and (process := self.process) is not None:
            process.version, process.loaded_at = event.version or process.version, self._agenda.now
            self.load_seconds = self._agenda.now - self.since + self.has_slept * self._offload_seconds
            process.variants.begin(event.variants, self._agenda.now)
            self.enter(READY)
            self.owner.loaded(process)

    def _on_offloaded(self, event: events.Offloaded) -> None:
        if self.state is not OFFLOADING or self.process is None or self.process.pid != event.pid:
            return
        if event.error is not None:
            self._give_up_sleep(event.error)
            self._stop()
            return
        self._sleeper, self.process = self.process, None
        self._offload_seconds = self._agenda.now - self.since
        self.enter(BOOKED)

    def _on_load_failed(self, event: protocol.LoadFailed) -> None:
        is_config = event.exit_code == ConfigError.exit_code
        self.owner.load_failed((ConfigError if is_config else LoadError)(event.message))

    def _on_outgrown(self, event: protocol.Outgrown) -> None:
        if self.process is not None:
            self.process.overrun = self.process.overrun or event.how
        if self.state in (READY, DRAINING, OFFLOADING):
            self.leave(Goal.SERVE)

    def _on_stuck(self, event: protocol.Stuck) -> None:
        self.leave(Goal.SERVE, at_once=True)

    def _on_broken(self, event: protocol.Broken) -> None:
        assert self.process is not None
        self._agenda.log(ERROR, f"The CUDA context of {self.settings.name} is broken, after {event.reason}")
        self.process.ending = self.process.ending or Cause.BROKEN_CONTEXT

    def _on_measured(self, event: events.Measured) -> None:
        process = self.process
        counts = self.settings.enforce or event.crowding
        if process is None or process.pid != event.pid or process.killed or not counts:
            return
        if event.overrun is None:
            process.was_within_slot = True
        elif not process.is_fit:
            self.owner.load_failed(LoadError(_too_large(self.settings, event.overrun)))
        else:
            process.overrun, process.ending = event.overrun, process.ending or Cause.CRASH
            self.kill()
            self.owner.overran(_too_large(self.settings, event.overrun))

    def _on_outage(self, event: protocol.Outage) -> None:
        process = self.process
        assert process is not None
        process.outage = event.error
        process.outage_since = min(process.outage_since, self._agenda.now) if event.error else math.inf

    def _on_process_exited(self, event: events.ProcessExited) -> None:
        process = self.process
        assert process is not None
        process.killed_at = min(process.killed_at, self._agenda.now)  # There is nothing left to kill.
        if self.state is LOADING and self.has_slept:  # That is no failure of the model's hook.
            self._give_up_sleep(f"Its process {event.how} as it woke.")
            process.expected_to_exit = True
            self.enter(STOPPING)
        self.owner.exited(process, structs.replace(event, how=process.overrun or event.how))
        self.process = None
        if self.state is not STOPPED:
            if self.state is not STOPPING:
                self.enter(STOPPING)
            self.enter(BOOKED)


def died_loading(model: ModelSettings, exited: events.ProcessExited) -> LoadError:
    advice = "Check the host's free memory." if exited.killed else "Its last output is above."
    return LoadError(f"The process of model {model.name!r} {exited.how} while loading. {advice}")


def _too_slow(model: ModelSettings) -> str:
    return (
        f"Model {model.name!r} did not load within {model.load_timeout:g} s. "
        "If its hook is slow and not stuck, raise `load_timeout`."
    )


def _too_large(model: ModelSettings, overrun: str) -> str:
    return f"Model {model.name!r} {overrun}. Raise its `memory` or `overhead`."
