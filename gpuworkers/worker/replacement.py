"""The part of the state machine that replaces a working process: for a reload, or to leave a drained card.

A second replica, the spare, loads while the old one serves. The two then change places, and the old one
ends as the spare. With no room for a spare, the old process ends first and the new one loads in its slot.
"""

import itertools
import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from logging import ERROR, WARNING

from ..errors import GpuWorkersError, NoRoomError
from ..model.revision import Revision
from ..scheduling.blame import backoff
from ..scheduling.reloading import Progress, ReloadOrder, Stage
from ..settings.schema import ModelSettings
from . import commands, events
from .agenda import Agenda
from .holdings import Process
from .lifecycle import Lifecycle
from .replica import FIRST_REPLICA, Goal, Replica, died_loading
from .transitions import REPLACEMENT_TRANSITIONS, ReplacementState, ReplicaState

IDLE, PREPARING, LOADING, PREPARED, SWITCHING, RESIZING, RESTARTING, CLEARING = ReplacementState

_SPARE_IS_WANTED = (LOADING, PREPARED, SWITCHING)

CRAMPED_RETRY_SECONDS = 1.0


class Trigger(Enum):
    COMMAND = auto()
    """`gpuworkers reload`, which says when to switch and may withdraw."""
    RESTART = auto()
    """Celery's `pool_restart`."""
    DRAIN = auto()


@dataclass
class _Attempt:
    trigger: Trigger
    order: ReloadOrder
    load: bool
    old: Revision
    new: Revision | None = None
    needs_restart: tuple[str, ...] = ()
    has_loaded: bool = False
    has_switched: bool = False
    waits_for_room: bool = False
    failure: str | None = None


class Replacement:
    """The `Owner` of the spare replica. It tells the `Lifecycle` when to switch."""

    def __init__(self, model: Lifecycle, agenda: Agenda, *, solo: bool) -> None:
        self.state = IDLE
        self.spare: Replica | None = None
        self.progress: Progress | None = None
        self._model, self._agenda, self._solo = model, agenda, solo
        self._own_orders, self._spares = itertools.count(1), itertools.count(FIRST_REPLICA + 1)
        self._order: ReloadOrder | None = None
        """What `reload` wants now."""
        self._last_order: str | None = None
        self._restart_wanted = self._drained = False
        self._attempt: _Attempt | None = None
        self._previous: Revision | None = None
        """What served before the last reload."""
        self._move_at, self._failed_moves = -math.inf, 0

    @property
    def has_process(self) -> bool:
        return self.spare is not None and self.spare.process is not None

    def advance(self) -> None:
        """Runs before the lifecycle's step, which would end a process that has finished its batches."""
        if (attempt := self._attempt) is not None:
            self._pursue(attempt)
            if self.spare is not None:
                self._advance_spare(attempt, self.spare)
            if self.state is CLEARING and self.spare is None:  # The next worker may need the spare's room.
                self._conclude(attempt)
        if self.state is IDLE and (self._drained or self._order or self._restart_wanted):
            self._begin_next()

    def _begin_next(self) -> None:
        """A drain goes before an order of `reload`, and that before a restart."""
        model, replica, order = self._model, self._model.replica, self._order
        if not model.begun or replica.goal is Goal.EXIT:
            return
        if self._is_time_to_move():
            if self._solo:
                message = "Its card is drained, and a worker cannot move under --pool=solo. Start it again."
                model.shut_down(NoRoomError(message), at_once=False)
            elif replica.state is ReplicaState.READY:
                self._begin(Trigger.DRAIN, self._own_order())
            else:
                replica.leave(Goal.PARK)
        elif self._solo:
            self._restart_wanted = False
        elif order is not None and order.id != self._last_order:
            self._last_order = order.id
            self._begin(Trigger.COMMAND, order)
        elif self._restart_wanted:
            self._restart_wanted = False
            self._begin(Trigger.RESTART, self._own_order())

    def _is_time_to_move(self) -> bool:
        replica = self._model.replica
        if not self._drained or replica.goal is not Goal.SERVE or not replica.has_slot:
            return False
        if self._order and self._order.id == self._last_order:  # `reload` has yet to read how it ended.
            return False
        if self._failed_moves and replica.state is not ReplicaState.READY:  # It may load nowhere else.
            return False
        return self._agenda.due(self._move_at)

    def _own_order(self) -> ReloadOrder:
        return ReloadOrder(id=f"own-{next(self._own_orders)}", load=False, switch=True)

    def _begin(self, trigger: Trigger, order: ReloadOrder) -> None:
        old, previous, spare = self._model.replica.revision, self._previous, next(self._spares)
        load = order.load or self._model.replica.has_slot
        attempt = self._attempt = _Attempt(trigger, order, load, old)
        if trigger is Trigger.DRAIN:
            self._enter(PREPARING)
            self._agenda.ask(commands.Prepare(spare, old, load=True, moving=True))
            return
        self._enter(PREPARING, Stage.READING)
        self._model.retries_loads = True
        if not order.revert:
            self._agenda.ask(commands.Prepare(spare, None, load=load))
        elif previous is not None and previous.configured_options != old.configured_options:
            self._agenda.ask(commands.Prepare(spare, previous, load=load))
        else:  # It would load the new files again, under the old version's name.
            self._end(attempt, "It cannot go back, since the config's `options` do not name the old weights.")

    def _pursue(self, attempt: _Attempt) -> None:
        """Each step may lead straight on to a later one."""
        new, spare = attempt.new, self.spare
        if new is None:
            return
        if attempt.trigger is Trigger.COMMAND and self._order and self._order.id == attempt.order.id:
            attempt.order = self._order
        if self.state in (LOADING, PREPARED) and self._is_withdrawn(attempt):
            is_move = attempt.trigger is Trigger.DRAIN
            self._end(attempt, None if is_move else "It was called off before this worker had switched.")
        if self.state is LOADING and spare and spare.process and spare.process.is_fit:
            attempt.has_loaded = True
            self._enter(PREPARED, Stage.WARM)
        if self.state is PREPARED and attempt.order.switch:
            if spare is not None:
                self._enter(SWITCHING, Stage.SWITCHING)
            else:
                self._resize(attempt, new)
        if self.state is SWITCHING and spare is not None:
            self._switch(attempt, spare)
        if self.state is RESTARTING:
            self._watch_the_restart(attempt, new)

    def _is_withdrawn(self, attempt: _Attempt) -> bool:
        if attempt.trigger is Trigger.DRAIN:
            return not self._drained or self._model.replica.goal is not Goal.SERVE
        is_superseded = attempt.trigger is Trigger.COMMAND and self._order != attempt.order
        return is_superseded or self._model.replica.goal is Goal.EXIT

    def _switch(self, attempt: _Attempt, spare: Replica) -> None:
        model, old = self._model, self._model.replica
        if old.goal is Goal.EXIT:
            self._end(attempt, "The worker is stopping.")
        elif old.goal is Goal.PARK or not old.has_slot:
            self._resize(attempt, spare.revision)  # It has proved that it loads, and will when it next wakes.
        else:
            old.leave(Goal.SERVE)
            if model.may_switch:
                self.spare, attempt.has_switched = model.switch_to(spare), True
                self._end(attempt)

    def _resize(self, attempt: _Attempt, new: Revision) -> None:
        """Until the new version has loaded, the slot must be large enough to go back to the old one."""
        both = (attempt.old.model, new.model)
        larger: ModelSettings = max(both, key=lambda each: each.size)
        self._enter(RESIZING, Stage.SWITCHING)
        self._agenda.ask(commands.ResizeSlot(replace(larger, enforce=any(each.enforce for each in both))))

    def _watch_the_restart(self, attempt: _Attempt, new: Revision) -> None:
        model, process, failed = self._model, self._model.replica.process, self._model.failed_load
        has_loaded = process is not None and process.revision is new and process.is_fit
        if failed is not None and failed.revision is new:
            if process is not None:  # The slot stays as it is until that process has given its memory back.
                return
            model.revise(attempt.old)
            self._end(attempt, failed.message)
        elif has_loaded or not model.replica.has_slot:
            attempt.has_loaded |= has_loaded
            self._end(attempt)
        else:
            return
        self._agenda.ask(commands.ResizeSlot(model.replica.revision.model, answered=False))

    def _end(self, attempt: _Attempt, failure: str | None = None) -> None:
        attempt.failure = failure
        self._enter(CLEARING)

    def _advance_spare(self, attempt: _Attempt, spare: Replica) -> None:
        """One that is no longer wanted ends its process and gives up its slot, and is then forgotten."""
        if self.state in _SPARE_IS_WANTED:
            spare.advance()
        if self.state not in _SPARE_IS_WANTED:  # By now, its load may have timed out.
            spare.leave(Goal.PARK, at_once=self._model.stops_at_once or not attempt.has_switched)
            spare.advance()
        if spare.state is ReplicaState.PARKED:
            self.spare = None
        elif self.state is CLEARING and (stuck := spare.stuck_process()):
            self._report_a_stuck_process(attempt, stuck)

    def _conclude(self, attempt: _Attempt) -> None:
        if attempt.trigger is Trigger.DRAIN:
            self._conclude_a_move(attempt)
        elif not attempt.failure:
            self._enter(IDLE, Stage.DONE)
            self._previous = attempt.old
        else:
            self._enter(IDLE, Stage.FAILED, attempt.failure)
            if self._model.replica.goal is not Goal.EXIT:
                self._agenda.log(ERROR, f"{attempt.old.model.name} is not reloaded. {attempt.failure}")
        self._attempt = None

    def _conclude_a_move(self, attempt: _Attempt) -> None:
        """With nowhere to go, the replica parks. One whose copy has failed serves on, and tries again."""
        replica, name, now = self._model.replica, attempt.old.model.name, self._agenda.now
        is_over = not self._drained or replica.goal is not Goal.SERVE
        if is_over or not (attempt.failure or attempt.waits_for_room):
            self._enter(IDLE, Stage.DONE)
        elif attempt.waits_for_room:
            self._enter(IDLE, Stage.CRAMPED)
            self._move_at = now + CRAMPED_RETRY_SECONDS
        elif attempt.new is None:
            self._enter(IDLE, Stage.DONE)
            self._agenda.log(WARNING, f"Parking {name}, since its card is drained. {attempt.failure}")
            replica.leave(Goal.PARK)
        else:
            self._enter(IDLE, Stage.FAILED, attempt.failure)
            self._agenda.log(
                ERROR, f"{name} serves on its drained card, since it cannot move. {attempt.failure}"
            )
            self._failed_moves += 1
            self._move_at = now + backoff(self._failed_moves)

    def _report_a_stuck_process(self, attempt: _Attempt, process: Process) -> None:
        """It keeps the spare slot, so every order and every move fails until it has gone."""
        detail = f"Process {process.pid} was killed, and does not exit. Check `nvidia-smi`."
        if self._order:
            self._publish(Progress(order=self._order.id, stage=Stage.FAILED, detail=detail))
        elif self._drained or attempt.trigger is Trigger.DRAIN:
            self._publish(Progress(order=attempt.order.id, stage=Stage.FAILED, detail=detail, moving=True))

    def _publish(self, progress: Progress) -> None:
        if progress != self.progress:
            self.progress = progress
            self._agenda.ask(commands.PublishProgress())

    def _enter(self, state: ReplacementState, stage: Stage | None = None, detail: str | None = None) -> None:
        assert state in REPLACEMENT_TRANSITIONS[self.state], f"it cannot go from {self.state} to {state}"
        self.state, attempt = state, self._attempt
        if stage is not None and attempt is not None:
            progress = Progress(
                order=attempt.order.id,
                stage=stage,
                version=attempt.new.model.version if attempt.new else None,
                has_loaded=attempt.has_loaded,
                detail=detail,
                needs_restart=attempt.needs_restart,
                moving=attempt.trigger is Trigger.DRAIN,
            )
            self._publish(progress)

    # As the spare's owner. A spare is never restarted: whatever goes wrong with it ends the attempt.

    def loaded(self, process: Process) -> None:
        """`_pursue` goes on once the process is also known to fit its slot."""

    def load_failed(self, error: GpuWorkersError) -> None:
        self._abort(str(error))

    def overran(self, message: str) -> None:
        self._abort(message)

    def slot_lost(self) -> None:
        self._abort("The new process's place was given away while this worker was paused or cut off.")

    def exited(self, process: Process, exited: events.ProcessExited) -> None:
        self._abort(str(died_loading(process.revision.model, exited)))

    def _abort(self, failure: str) -> None:
        if self._attempt is not None and self.state in _SPARE_IS_WANTED:
            self._end(self._attempt, failure)

    # The worker's own events.

    def _on_ordered(self, event: events.Ordered) -> None:
        self._order = event.order

    def _on_restart(self, event: events.Restart) -> None:
        self._restart_wanted = True

    def _on_drained(self, event: events.Drained) -> None:
        self._drained, self._move_at, self._failed_moves = event.drained, -math.inf, 0
        if self.state is IDLE and self.progress and self.progress.moving:
            self._publish(replace(self.progress, stage=Stage.DONE, detail=None))

    def _on_prepared(self, event: events.Prepared) -> None:
        attempt = self._attempt
        assert attempt is not None
        attempt.new, attempt.needs_restart = event.revision, event.needs_restart
        if event.spare is not None:
            self.spare = Replica(event.spare, event.revision, self, self._agenda)
            self._enter(LOADING, Stage.LOADING)
        elif attempt.trigger is Trigger.DRAIN:
            attempt.waits_for_room = True
            self._end(attempt)
        else:
            self._enter(PREPARED, Stage.CRAMPED if attempt.load else Stage.WARM)

    def _on_prepare_failed(self, event: events.PrepareFailed) -> None:
        assert self._attempt is not None
        self._end(self._attempt, event.error)

    def _on_slot_resized(self, event: events.SlotResized) -> None:
        attempt = self._attempt
        assert attempt is not None and attempt.new is not None
        if event.refusal is not None:
            self._end(attempt, event.refusal)
            return
        self._enter(RESTARTING)
        self._model.revise(attempt.new)
        self._model.replica.leave(Goal.SERVE)
