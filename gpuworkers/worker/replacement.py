"""The part of the state machine that replaces a working process: for a reload, or to leave a drained card.

The new process loads in a second slot, the spare, while the old one serves. The two then change places,
and the old one ends as the spare. With no room for a spare, the old process ends first.
"""

import itertools
import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from logging import ERROR, WARNING

from ..errors import NoRoomError
from ..model import protocol
from ..model.revision import Revision
from ..scheduling.reloading import Progress, ReloadOrder, Stage
from ..settings.schema import ModelSettings
from . import commands, events
from .agenda import Agenda
from .holdings import Process
from .lifecycle import EXIT_SECONDS, Goal, Lifecycle, died_loading, too_large, too_slow
from .transitions import REPLACEMENT_TRANSITIONS, ModelState, ReplacementState

IDLE, PREPARING, LOADING, PREPARED, SWITCHING, RESIZING, RESTARTING, CLEARING = ReplacementState

_WITHOUT_A_SLOT = (ModelState.PARKED, ModelState.VACATING, ModelState.STOPPED)


class Motive(Enum):
    COMMAND = auto()
    """`gpuworkers reload`, which says when to switch and may withdraw."""
    RESTART = auto()
    """Celery's `pool_restart`."""
    DRAIN = auto()


@dataclass
class _Attempt:
    motive: Motive
    order: ReloadOrder
    load: bool
    old: Revision
    new: Revision | None = None
    needs_restart: tuple[str, ...] = ()
    has_loaded: bool = False
    load_seconds: float = 0.0
    failure: str | None = None


@dataclass
class _Spare:
    """The second slot. Its process is the new one until the switch, and the old one afterwards."""

    process: Process | None = None
    stopped_at: float = math.inf
    released: bool = False
    """Whether that has been asked for."""


class Replacement:
    """Owns the spare slot and its process, and tells the model's `Lifecycle` when to change over."""

    def __init__(self, model: Lifecycle, agenda: Agenda, *, solo: bool) -> None:
        self.state = IDLE
        self.progress: Progress | None = None
        self._model, self._agenda, self._solo = model, agenda, solo
        self._since = agenda.now
        self._numbers = itertools.count(1)
        self._order: ReloadOrder | None = None
        """What `reload` wants now."""
        self._last_order: str | None = None
        self._restart_wanted = self._drained = False
        self._attempt: _Attempt | None = None
        self._spare: _Spare | None = None
        self._previous: Revision | None = None
        """What served before the last reload."""

    @property
    def has_process(self) -> bool:
        return self._spare is not None and self._spare.process is not None

    def advance(self) -> None:
        """Runs before the model's own step, which would end a process that has finished its batches."""
        if self._attempt is not None:
            self._pursue(self._attempt)
            self._tend_spare()
        if self._attempt is not None and self.state is CLEARING:
            self._conclude(self._attempt)
        if self.state is IDLE and (self._drained or self._order or self._restart_wanted):
            self._take_up_a_wish()

    def _take_up_a_wish(self) -> None:
        model, order = self._model, self._order
        if not model.begun or model.goal is Goal.EXIT:
            return
        if self._drained and model.goal is Goal.SERVE and model.state not in _WITHOUT_A_SLOT:
            if self._solo:
                message = "Its card is drained, and a worker cannot move under --pool=solo. Start it again."
                model.shut_down(NoRoomError(message), at_once=False)
            elif model.state is ModelState.READY:
                self._begin(Motive.DRAIN, self._own_order())
            else:
                model.leave(Goal.PARK)
        elif self._solo:
            self._restart_wanted = False
        elif order is not None and order.id != self._last_order:
            self._last_order = order.id
            self._begin(Motive.COMMAND, order)
        elif self._restart_wanted:
            self._restart_wanted = False
            self._begin(Motive.RESTART, self._own_order())

    def _own_order(self) -> ReloadOrder:
        return ReloadOrder(id=f"own-{next(self._numbers)}", load=False, switch=True)

    def _begin(self, motive: Motive, order: ReloadOrder) -> None:
        model, previous = self._model, self._previous
        load = order.load or model.state not in _WITHOUT_A_SLOT
        attempt = self._attempt = _Attempt(motive, order, load, model.revision)
        self._enter(PREPARING, Stage.READING)
        if motive is Motive.DRAIN:
            self._agenda.ask(commands.Prepare(model.revision, load=True, moving=True))
            return
        model.retries_loads = True
        if not order.revert:
            self._agenda.ask(commands.Prepare(None, load=load))
        elif previous is not None and previous.configured_options != model.revision.configured_options:
            self._agenda.ask(commands.Prepare(previous, load=load))
        else:  # It would load the new files again, under the old version's name.
            self._end(attempt, "It cannot go back, since the config's `options` do not name the old weights.")

    def _pursue(self, attempt: _Attempt) -> None:
        """Each step may lead straight on to a later one."""
        agenda, new = self._agenda, attempt.new
        if new is None:
            return
        if attempt.motive is Motive.COMMAND and self._order and self._order.id == attempt.order.id:
            attempt.order = self._order
        if self.state in (LOADING, PREPARED) and self._is_withdrawn(attempt):
            self._end(attempt, "It was called off before this worker had switched.")
        if self.state is LOADING and agenda.due(self._since + new.model.load_timeout):
            self._end(attempt, too_slow(new.model))
        if self.state is PREPARED and attempt.order.switch:
            if self.has_process:
                self._enter(SWITCHING, Stage.SWITCHING)
            else:
                self._resize(attempt, new)
        if self.state is SWITCHING:
            self._switch(attempt, new)
        if self.state is RESTARTING:
            self._watch_the_restart(attempt, new)

    def _is_withdrawn(self, attempt: _Attempt) -> bool:
        if attempt.motive is Motive.DRAIN:
            return not self._drained or self._model.goal is not Goal.SERVE
        is_superseded = attempt.motive is Motive.COMMAND and self._order != attempt.order
        return is_superseded or self._model.goal is Goal.EXIT

    def _switch(self, attempt: _Attempt, new: Revision) -> None:
        model, spare = self._model, self._spare
        assert spare is not None and spare.process is not None
        if model.goal is Goal.EXIT:
            self._end(attempt, "The worker is stopping.")
        elif model.goal is Goal.PARK or model.state in _WITHOUT_A_SLOT:
            self._resize(attempt, new)  # It has proved that it loads, and will when it next wakes.
        else:
            model.leave(Goal.SERVE)
            if model.may_adopt:
                self._agenda.ask(commands.Switch(new))
                spare.process = model.adopt(spare.process, attempt.load_seconds)
                self._end(attempt)

    def _resize(self, attempt: _Attempt, new: Revision) -> None:
        """Until the new version has loaded, the slot must be large enough to go back to the old one."""
        both = (attempt.old.model, new.model)
        larger: ModelSettings = max(both, key=lambda each: each.size)
        self._enter(RESIZING, Stage.SWITCHING)
        self._agenda.ask(commands.ResizeSlot(replace(larger, enforce=any(each.enforce for each in both))))

    def _watch_the_restart(self, attempt: _Attempt, new: Revision) -> None:
        model, process, failed = self._model, self._model.process, self._model.failed_load
        has_loaded = process is not None and process.revision is new and process.loaded_at is not None
        is_sound = process is not None and (process.was_within_slot or not new.model.enforce)
        if failed is not None and failed.revision is new:
            if process is not None:  # The slot stays as it is until that process has given its memory back.
                return
            model.revise(attempt.old)
            self._end(attempt, failed.message)
        elif (has_loaded and is_sound) or model.state in _WITHOUT_A_SLOT:
            attempt.has_loaded |= has_loaded and is_sound
            self._end(attempt)
        else:
            return
        self._agenda.ask(commands.ResizeSlot(model.revision.model, answered=False))

    def _end(self, attempt: _Attempt, failure: str | None = None) -> None:
        attempt.failure = failure
        self._enter(CLEARING)

    def _tend_spare(self) -> None:
        """Once the spare is of no more use, end its process, and after that give up its slot."""
        spare, agenda = self._spare, self._agenda
        if spare is None or spare.released or self.state in (LOADING, PREPARED, SWITCHING):
            return
        if (process := spare.process) is None:
            spare.released = True
            agenda.ask(commands.ReleaseSpare())
        elif process.pid is not None and not process.killed:
            may_tidy_up = process.expected_to_exit and not self._model.stops_at_once
            if may_tidy_up and spare.stopped_at == math.inf:
                spare.stopped_at = agenda.now
                agenda.ask(commands.StopSpare(kill=False))
            if not may_tidy_up or agenda.due(spare.stopped_at + EXIT_SECONDS):
                process.killed_at = agenda.now
                agenda.ask(commands.StopSpare(kill=True))

    def _conclude(self, attempt: _Attempt) -> None:
        """The outcome waits until the spare's room is free, since the next replica may need it."""
        model, name = self._model, attempt.old.model.name
        if self._spare is not None:
            process = self._spare.process
            if process is not None and self._agenda.due(process.killed_at + EXIT_SECONDS):
                self._report_a_stuck_process(process)
            return
        self._enter(IDLE, Stage.FAILED if attempt.failure else Stage.DONE, attempt.failure)
        self._attempt = None
        if attempt.motive is Motive.DRAIN:
            if attempt.failure and self._drained and model.state not in _WITHOUT_A_SLOT:
                self._agenda.log(WARNING, f"Parking {name}, since its card is drained. {attempt.failure}")
                model.leave(Goal.PARK)
        elif attempt.failure:
            self._agenda.log(ERROR, f"{name} is not reloaded. {attempt.failure}")
        else:
            self._previous, model.retries_loads = attempt.old, attempt.order.revert or not attempt.has_loaded

    def _report_a_stuck_process(self, process: Process) -> None:
        """It keeps the spare slot, so every order fails until it has gone."""
        detail = f"Process {process.pid} was killed, and does not exit. Check `nvidia-smi`."
        failed = self._order and Progress(order=self._order.id, stage=Stage.FAILED, detail=detail)
        if failed and failed != self.progress:
            self.progress = failed
            self._agenda.ask(commands.PublishProgress())

    def _enter(self, state: ReplacementState, stage: Stage | None = None, detail: str | None = None) -> None:
        assert state in REPLACEMENT_TRANSITIONS[self.state], f"it cannot go from {self.state} to {state}"
        self.state, self._since, attempt = state, self._agenda.now, self._attempt
        if stage is not None and attempt is not None and attempt.motive is not Motive.DRAIN:
            self.progress = Progress(
                order=attempt.order.id,
                stage=stage,
                version=attempt.new.model.version if attempt.new else None,
                has_loaded=attempt.has_loaded,
                detail=detail,
                needs_restart=attempt.needs_restart,
            )
            self._agenda.ask(commands.PublishProgress())

    def _on_ordered(self, event: events.Ordered) -> None:
        self._order = event.order

    def _on_restart(self, event: events.Restart) -> None:
        self._restart_wanted = True

    def _on_drained(self, event: events.Drained) -> None:
        self._drained = event.drained

    def _on_prepared(self, event: events.Prepared) -> None:
        attempt = self._attempt
        assert attempt is not None
        attempt.new, attempt.needs_restart = event.revision, event.needs_restart
        if not event.has_spare:
            self._enter(PREPARED, Stage.CRAMPED if attempt.load else Stage.WARM)
            return
        self._spare = _Spare()
        self._enter(LOADING, Stage.LOADING)
        if not self._is_withdrawn(attempt):
            self._spare.process = Process.of(event.revision)
            self._agenda.ask(commands.StartSpare(event.revision))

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
        self._model.leave(Goal.SERVE)

    def _on_spare_released(self, event: events.SpareReleased) -> None:
        self._spare = None

    def _on_from_spare(self, event: events.FromSpare) -> None:
        attempt, spare, failure = self._attempt, self._spare, None
        if attempt is None or spare is None or (process := spare.process) is None:
            return
        settings = process.revision.model
        match event.event:
            case events.ProcessStarted(pid):
                process.pid = pid
            case protocol.Loaded() as loaded if self.state is LOADING and process.pid is not None:
                process.version = loaded.version or process.version
                attempt.load_seconds = self._agenda.now - self._since
                self._agenda.ask(commands.MeasureSpare(process.pid, loaded.held))
            case events.Measured(pid, None) if self.state is LOADING and pid == process.pid:
                process.was_within_slot = attempt.has_loaded = True
                self._enter(PREPARED, Stage.WARM)
            case events.Measured(pid, str(overrun)) if pid == process.pid:
                failure = too_large(settings, overrun)
            case protocol.LoadFailed(message):
                failure = message
            case events.SlotLost():
                failure = "The new process's place was given away while this worker was paused or cut off."
                process.expected_to_exit = False
            case events.ProcessExited() as exited:
                spare.process, failure = None, died_loading(settings, exited)
        if failure is not None and self.state in (LOADING, PREPARED, SWITCHING):
            self._end(attempt, failure)
