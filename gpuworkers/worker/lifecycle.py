"""The part of the state machine that steers the serving replica: when to wake, restart, park and exit."""

import math
from logging import ERROR, INFO, WARNING
from typing import NamedTuple

from ..errors import GpuWorkersError, NoRoomError, OutOfMemoryError
from ..model.revision import Revision
from ..scheduling import blame
from ..scheduling.admission import MIN_STAY_SECONDS
from ..scheduling.blame import STABLE_SECONDS, Cause
from ..scheduling.figures import Figures
from ..scheduling.scaling import idle_limit, patience
from . import commands, events
from .agenda import Agenda
from .exits import judge
from .holdings import Process
from .options import Options
from .replica import EXIT_SECONDS, FIRST_REPLICA, Goal, Replica, died_loading
from .table import Table
from .transitions import ReplicaState

PARKED, BOOKED, LOADING, READY, DRAINING, OFFLOADING, STOPPING, VACATING, STOPPED = ReplicaState

STALL_SECONDS = 60.0
"""Storing that takes this long is a fault, even with no error."""
STALE_SECONDS = 60.0
"""A failed load is forgotten once its next try is this late, if others have served the model since."""


class FailedLoad(NamedTuple):
    revision: Revision
    message: str
    patient_until: float
    """Until then, the next try displaces no other model."""


class Lifecycle:
    """The `Owner` of the replica that serves. What it knows of the worker outlasts a change of replica."""

    def __init__(
        self, options: Options, revision: Revision, agenda: Agenda, table: Table, figures: Figures
    ) -> None:
        self.replica = Replica(FIRST_REPLICA, revision, self, agenda, solo=options.solo)
        self.replica.start_at = math.inf  # Until `Begin`.
        self.idle_since = agenda.now
        self.error: GpuWorkersError | None = None
        self.begun = self.stops_at_once = False
        self.retries_loads = options.supervised and not options.solo
        """False only for the load that a person starts a worker with, whose failure ends the worker."""
        self.failed_load: FailedLoad | None = None
        self._name, self._solo, self._parkable = options.model.name, options.solo, options.parkable
        self._backs_off_parked = options.standby or options.parkable
        """Between failed loads, another model may then use its room, and another host its place."""
        self._agenda, self._table, self._figures = agenda, table, figures
        self._slot_wanted = False
        self._ask_at = -math.inf
        """When to ask to wake or to park: infinite while a request is out."""
        self._failures_in_a_row = self._killed_loads = 0
        self._failing_since = self._forget_at = math.inf

    def advance(self) -> None:
        """Each step may lead straight on to a later one."""
        agenda, replica, process = self._agenda, self.replica, self.replica.process
        if replica.state is READY and process is not None:
            if process.allowance <= 0 and process.staged is None:
                replica.leave(Goal.SERVE)
            elif self._parkable:
                self._consider_parking()
        elif self.failed_load and self._backs_off_parked and replica.state is BOOKED:
            self._consider_backing_off()
        if replica.state is READY:  # It has a slot and a sound process, so none of the rest applies.
            return
        if replica.state is DRAINING and replica.goal is Goal.EXIT and process and process.batches:
            give_up_at = min(
                process.outage_since + EXIT_SECONDS, self._table.storing_since(process) + STALL_SECONDS
            )
            if agenda.due(max(give_up_at, replica.since + EXIT_SECONDS)):
                agenda.log(WARNING, "Results cannot be stored, so their tasks are handed back to run again.")
                replica.kill()
        replica.advance()
        # After a failed load the next is a cold one, in case it was the kept process that was at fault.
        may_wake = not (replica.has_slot or replica.goal is Goal.EXIT or self.failed_load or self._solo)
        replica.keep(replica.revision if may_wake else None)
        if stuck := replica.stuck_process():
            exited = events.ProcessExited("was killed, and did not exit")
            judge(self._table, stuck, exited, stops_at_once=self.stops_at_once)
            if replica.goal is Goal.EXIT:
                replica.enter(STOPPED)
        elif replica.state is PARKED and agenda.due(max(self._ask_at, replica.start_at)):
            self._ask_at, failed = math.inf, self.failed_load
            is_patient = failed is not None and agenda.now < failed.patient_until
            agenda.ask(commands.RequestSlot(retrying=failed is not None, patient=is_patient))

    def shut_down(self, error: GpuWorkersError | None, *, at_once: bool = True) -> None:
        self.error, self.stops_at_once = self.error or error, self.stops_at_once or at_once
        self.replica.leave(Goal.EXIT, at_once=at_once)

    def revise(self, revision: Revision) -> None:
        """Start the next process with `revision`, and with no back-off for what became of earlier ones."""
        self.replica.revision, self.replica.start_at = revision, -math.inf
        self.failed_load, self._failures_in_a_row, self._killed_loads = None, 0, 0
        self._failing_since = math.inf

    @property
    def may_switch(self) -> bool:
        replica = self.replica
        has_finished = (
            replica.state is DRAINING and replica.process is not None and not replica.process.batches
        )
        return replica.goal is Goal.SERVE and (has_finished or replica.state is BOOKED)

    def switch_to(self, new: Replica) -> Replica:
        """Serve with a replica that has loaded. Returns the old one, which goes to the new one's owner."""
        assert new.process is not None
        old, self.replica = self.replica, new
        old.owner, new.owner = new.owner, self
        new.since = new.process.loaded_at = self._agenda.now  # Its stay counts from when it serves.
        self._agenda.ask(commands.Switch(new.number, new.revision))
        self.revise(new.revision)
        self.loaded(new.process)
        return old

    def note_a_finished_batch(self) -> None:
        self.idle_since, self._failures_in_a_row = self._agenda.now, 0

    def _consider_parking(self) -> None:
        due, replica = self._agenda.due, self.replica
        parks_at = self.idle_since + idle_limit(replica.settings.idle_timeout, replica.load_seconds)
        if (self._slot_wanted or (self._table.is_idle(replica.process) and due(parks_at))) and due(
            self._ask_at
        ):
            self._ask_at = math.inf
            self._agenda.ask(commands.StepDown())

    def _consider_backing_off(self) -> None:
        if not self._agenda.due(self.replica.start_at):
            self.replica.leave(Goal.PARK)

    # As the replica's owner.

    def loaded(self, process: Process) -> None:
        self.failed_load, self._killed_loads = None, 0
        self.idle_since, self._slot_wanted = self._agenda.now, False
        self._figures.loads += not self.replica.has_slept
        self._table.more_queued = True

    def load_failed(self, error: GpuWorkersError) -> None:
        if not self.retries_loads:
            self.shut_down(error)
            return
        now = self._agenda.now
        self._failing_since, self._forget_at = min(self._failing_since, now), math.inf
        self.failed_load = FailedLoad(
            self.replica.current, str(error), now + patience(now - self._failing_since)
        )
        self._failures_in_a_row += 1
        self.replica.start_at = now + blame.backoff(self._failures_in_a_row)
        self.replica.leave(Goal.SERVE, at_once=True)

    def overran(self, message: str) -> None:
        if self._solo:  # Not `at_once`, which would excuse the task that did it.
            self.shut_down(OutOfMemoryError(message), at_once=False)

    def slot_lost(self) -> None:
        message = "This worker's place was given away while it was paused or cut off"
        if self._solo:
            self.shut_down(NoRoomError(f"{message}. Start it again when there is room."))
        elif not (self.replica.process and self.replica.process.killed):
            self._agenda.log(WARNING, f"{message}. It ends its model process.")

    def exited(self, process: Process, exited: events.ProcessExited) -> None:
        replica, now = self.replica, self._agenda.now
        cause = judge(self._table, process, exited, stops_at_once=self.stops_at_once)
        if replica.state is STOPPED:
            return
        if process.is_fit:
            self.retries_loads, self._failing_since = not self._solo, math.inf
        if replica.state is LOADING:
            self._killed_loads += 1
            if not exited.killed or self._killed_loads >= blame.CRASH_LIMIT:
                self.load_failed(died_loading(replica.settings, exited))
        if self._solo and replica.goal is not Goal.EXIT:
            message = f"Model {self._name!r} {exited.how}, and under --pool=solo only a restart mends that."
            self.shut_down(GpuWorkersError(message))
        is_untimely = process.batches or not process.expected_to_exit
        if is_untimely and self.error is None and not self.stops_at_once:
            if cause is Cause.CRASH:
                self._agenda.log(ERROR, f"The process of model {self._name} {exited.how}. Replacing it.")
            # A time limit or a revoke ends one call. Delaying the next process would punish the others.
            if cause in (Cause.CRASH, Cause.BROKEN_CONTEXT):
                is_stable = process.loaded_at is not None and now - process.loaded_at > STABLE_SECONDS
                self._failures_in_a_row = 1 if is_stable else self._failures_in_a_row + 1
                replica.start_at = now + blame.restart_delay(self._failures_in_a_row)
            self._figures.restarts += 1

    # The worker's own events.

    def _on_shutdown(self, event: events.Shutdown) -> None:
        self.shut_down(event.error, at_once=event.at_once)

    def _on_begin(self, event: events.Begin) -> None:
        if not self.begun:
            self.begun, self.replica.start_at = True, -math.inf
            if not event.has_slot and self.replica.state is BOOKED:
                self.retries_loads = not self._solo
                self.replica.enter(PARKED)

    def _on_slot_answered(self, event: events.SlotAnswered) -> None:
        self._ask_at = self._agenda.now + event.retry_in
        if not event.needed:
            self._forget_at = self.replica.start_at + STALE_SECONDS
        if not event.granted and self._agenda.now >= self._forget_at:
            self.failed_load, self._failing_since = None, math.inf
        if event.granted and self.replica.state is PARKED:
            self.replica.goal = Goal.SERVE
            self.replica.enter(BOOKED)

    def _on_slot_wanted(self, event: events.SlotWanted) -> None:
        self._slot_wanted = (
            self.replica.state is READY and self._agenda.now - self.replica.since >= MIN_STAY_SECONDS
        )

    def _on_step_down_answered(self, event: events.StepDownAnswered) -> None:
        why, self._slot_wanted = "another model needs the room" if self._slot_wanted else "it is idle", False
        self._ask_at = self._agenda.now + (0.0 if event.allowed else MIN_STAY_SECONDS)
        if event.allowed:
            self._agenda.log(INFO, f"Parking {self._name}, since {why}.")
            self.replica.park()
