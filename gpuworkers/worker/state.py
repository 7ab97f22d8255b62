"""The worker as a state machine: events in, commands out, and no I/O, clock or thread.

Its parts share an `Agenda` and the `Table` of deliveries. `transitions.py` lists the moves of a delivery, a
replica and a reload. A handler only records what happened. `_advance` then works out from the state alone
what is due, so no order of events can strand anything.
"""

from ..errors import GpuWorkersError
from ..model.revision import Revision
from ..scheduling.figures import Figures
from . import commands, events
from .agenda import Agenda, handlers_of
from .cancelling import Cancelling
from .delivery import Delivery, ReturnCause, throttled
from .exchanges import Exchanges
from .faults import fault_of
from .lifecycle import READY, STOPPED, Lifecycle
from .options import Options
from .replacement import Replacement
from .replica import EXIT_SECONDS, Goal
from .running import Running
from .settling import Settling
from .sizes import Sizes
from .snapshot import Snapshot
from .staging import Staging
from .table import FETCHED, STAGED, Table
from .throttle import Throttle
from .transitions import ReplicaState


class WorkerState:
    """Gives each event to the part that handles it, and then has every part take its step.

    Only the engine's thread uses it. It cannot end a handler or a backend call that hangs: it stops
    fetching, and reports a fault.
    """

    def __init__(self, options: Options, revision: Revision, now: float) -> None:
        solo, self._exited = options.solo, False
        self._agenda = agenda = Agenda(now)
        self._figures = figures = Figures()
        self._table = table = Table(agenda, figures)
        self._model = model = Lifecycle(options, revision, agenda, table, figures)
        self._replacement = Replacement(model, agenda, solo=solo)
        self._sizes = sizes = Sizes(model, table, figures, solo=solo)
        self._throttle = throttle = Throttle(table, sizes, agenda)
        self._cancelling = cancelling = Cancelling(model, table, agenda, solo=solo)
        self._running = running = Running(model, table, throttle, cancelling, agenda, figures, solo=solo)
        self._staging = staging = Staging(model, table, sizes, running, agenda, solo=solo)
        self._exchanges = Exchanges(
            model, table, sizes, throttle, staging, running.durations, agenda, solo=solo
        )
        self._settling = Settling(table, agenda)
        listening = model, self._replacement, throttle, cancelling, running, staging
        self._handlers = handlers_of(self, *listening, self._exchanges, self._settling)

    def handle(self, event: events.Event, now: float, *, is_last: bool = True) -> list[commands.Command]:
        """Of events that have come together, only the last leads to a step. The others are just recorded."""
        self._agenda.begin(now)
        if not self._exited:
            if not isinstance(event, events.Tick):
                self._handlers[type(event)](event)
            if is_last:
                self._advance()
        return self._agenda.commands

    @property
    def model(self) -> ReplicaState:
        return self._model.replica.state

    @property
    def error(self) -> GpuWorkersError | None:
        return self._model.error

    @property
    def wake_at(self) -> float:
        """When to send a `Tick`, if no other event has come by then."""
        return self._agenda.wake_at

    def revocable(self) -> list[Delivery]:
        """A generator that was revoked may go on until its next yield, so `terminate` can still reach it."""
        started = process.started if (process := self._model.replica.process) else ()
        unstarted = self._table.deliveries(FETCHED, STAGED)
        return unstarted + [held.delivery for each in started for held in each.members]

    def snapshot(self, now: float) -> Snapshot:
        replica, process = self._model.replica, self._model.replica.process
        busy_for = now - started[0].since if process and (started := process.started) else 0.0
        return Snapshot(
            time=now,
            model=replica.state,
            leaving=replica.goal is not Goal.SERVE,
            stopping=replica.goal is Goal.EXIT,
            pid=process.pid if process else None,
            settings=replica.settings,
            version=process.version if process else replica.settings.version,
            reload=self._replacement.progress,
            deliveries={state: tuple(self._table.deliveries(state)) for state in self._table.by_state},
            batch_size=self._sizes.largest_batch(),
            busy_for=busy_for,
            idle_for=now - self._model.idle_since if self._table.is_idle(process) else None,
            loaded_for=now - replica.since if replica.state is READY else 0.0,
            load_seconds=replica.load_seconds,
            variants=process.variants.contents.names if process else (),
            figures=self._figures.reading(0.0 if process and process.concurrent else busy_for),
            throttled=tuple(map(throttled, self._throttle.rates)),
            fault=fault_of(self._model, self._table, self._running, self._exchanges, now),
            load_failure=failed.message if (failed := self._model.failed_load) else None,
        )

    def _advance(self) -> None:
        if (process := self._model.replica.process) is not None:
            self._cancelling.enforce_time_limits(process)
            self._staging.return_what_cannot_start(process)
            self._throttle.advance()
            self._staging.stage(process)
        self._replacement.advance()
        self._model.advance()
        if self._model.replica.state is not READY:
            self._table.hand_back(self._table.by_state[FETCHED].values(), ReturnCause.DRAINING)
        self._settling.advance()
        self._exchanges.advance()
        if self._model.replica.state is STOPPED:
            self._exit_when_released()

    def _on_from_replica(self, event: events.FromReplica) -> None:
        for replica in (self._model.replica, self._replacement.spare):
            if replica is not None and replica.number == event.replica:
                replica.handle(event.event)

    def _exit_when_released(self) -> None:
        is_released = (
            not self._table.held and self._exchanges.under_way is None and not self._replacement.has_process
        )
        if (
            is_released
            or self._exchanges.error is not None
            or self._agenda.due(self._model.replica.since + EXIT_SECONDS)
        ):
            self._exited = True
            self._agenda.ask(commands.Exit())
