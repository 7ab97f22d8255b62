"""The life cycle of a worker's model: from parked, through a slot and a process, and back."""

import logging
import math
import time
from collections.abc import Callable
from enum import Enum

from ..broker.records import State
from ..errors import ConfigError, GpuWorkersError, LoadError, NoRoomError
from ..model.protocol import Broken, Finished, Loaded, LoadFailed, Ran, Report, Started
from ..scheduling.admission import MIN_STAY_SECONDS
from ..scheduling.blame import CRASH_LIMIT, Cause, restart_delay
from ..scheduling.scaling import idle_limit
from ..slots.booking import Booking
from .host import Exited, Host
from .launcher import Launcher
from .loop import Loop
from .options import Options
from .pipeline import Pipeline
from .waking import Waker

logger = logging.getLogger(__name__)

EXIT_SECONDS = 5.0
"""How long a model process gets to clean up before it is killed."""
STABLE_SECONDS = 60.0


class Phase(Enum):
    PARKED = "no slot and no process"
    PENDING = "a slot, and a process about to start"
    LOADING = "the hook is running"
    READY = "taking work"
    CLEARING = "finishing what has started"
    ENDING = "waiting for the process to exit"
    VACATING = "giving up the slot"
    DONE = "over"


_NEXT = {
    Phase.PARKED: {Phase.PENDING, Phase.DONE},
    Phase.PENDING: {Phase.LOADING, Phase.PARKED, Phase.VACATING, Phase.DONE},
    Phase.LOADING: {Phase.READY, Phase.ENDING, Phase.PENDING, Phase.DONE},
    Phase.READY: {Phase.CLEARING, Phase.ENDING, Phase.PENDING, Phase.DONE},
    Phase.CLEARING: {Phase.ENDING, Phase.PENDING, Phase.VACATING, Phase.DONE},
    Phase.ENDING: {Phase.PENDING, Phase.VACATING, Phase.DONE},
    Phase.VACATING: {Phase.PARKED, Phase.DONE},
    Phase.DONE: set(),
}


class Residency:
    def __init__(
        self,
        options: Options,
        hostname: str,
        loop: Loop,
        booking: Booking,
        pipeline: Pipeline,
        waker: Waker,
        launcher: Launcher,
        on_change: Callable[[], None],
    ) -> None:
        model, solo = options.model, options.solo
        self.phase = Phase.PENDING
        self.host: Host | None = None
        self.error: GpuWorkersError | None = None
        self.loaded_at = self.load_seconds = 0.0
        self.parkable = model.replicas.elastic and not solo
        self._model = model
        self._hostname = hostname
        self._loop = loop
        self._booking = booking
        self._pipeline = pipeline
        self._waker = waker
        self._launcher = launcher
        self._on_change = on_change
        self._solo = solo
        self._then = Phase.PENDING
        """Where the end of the process leads."""
        self._entered = time.monotonic()
        self._not_before = 0.0
        self._failures = self._killed_loads = 0
        self._asked = False

    @property
    def state(self) -> State:
        if self.phase is Phase.PARKED:
            return "parked"
        if self.phase is Phase.READY:
            return "ready" if self._pipeline.empty else "busy"
        return "loading" if self._then is Phase.PENDING and self.phase is not Phase.DONE else "draining"

    def begin(self) -> None:
        """After the first try for a slot. Until then the worker shows as loading."""
        if not self._booking.granted:
            self._enter(Phase.PARKED)

    def enforce(self) -> None:
        """What must happen on time, with or without Redis."""
        due, model = self._loop.due, self._model
        if self.phase is Phase.LOADING and due(self._entered + model.load_timeout):
            self.fail(
                LoadError(
                    f"Model {model.name!r} did not load within {model.load_timeout:g} s. "
                    "If its hook is slow and not stuck, raise `load_timeout`."
                )
            )
        if self.phase is Phase.READY and self._pipeline.allowance <= 0 and self._pipeline.staged is None:
            self.leave(Phase.PENDING)
        if self.phase is Phase.CLEARING and self._pipeline.empty and self.host is not None:
            self.host.stop()
            self._enter(Phase.ENDING)
        if self.phase is Phase.ENDING and due(self._entered + EXIT_SECONDS) and self.host is not None:
            self.host.kill()

    def step(self) -> None:
        """What needs Redis."""
        if self.phase is Phase.READY and self.parkable:
            self._consider_parking()
        if self.phase is Phase.VACATING:
            self._booking.release()
            self._launcher.vacate()
            self._then = Phase.PENDING
            self._enter(Phase.PARKED)
        if self.phase is Phase.PARKED and self._loop.due(self._waker.look_at) and self._waker.try_to_wake():
            self._enter(Phase.PENDING)
        if self.phase is Phase.PENDING and self._loop.due(self._not_before):
            self.host = self._launcher.launch(self._booking.cards, self._on_report)
            self._enter(Phase.LOADING)

    def asked_to_leave(self) -> None:
        self._asked = self.phase is Phase.READY and time.monotonic() - self.loaded_at >= MIN_STAY_SECONDS

    def lose_slot(self) -> None:
        if self.phase in (Phase.PENDING, Phase.LOADING, Phase.READY, Phase.CLEARING):
            message = "This worker's place was given away while it was paused or cut off"
            if self._solo:
                self.fail(NoRoomError(f"{message}. Start it again when there is room."))
            else:
                logger.warning("%s. It ends its model process.", message)
                self.leave(Phase.VACATING, at_once=True)

    def leave(self, then: Phase, *, at_once: bool = False) -> None:
        """End the model process once its running batch is done, or `at_once`, and go on to `then`."""
        if self._then is not Phase.DONE and (then is not Phase.PENDING or self.phase is Phase.READY):
            self._then = then
        if self.host is None:
            if self._then in _NEXT[self.phase] and then is not Phase.PENDING:
                self._enter(self._then)
            return
        self._pipeline.close()
        if at_once or self.phase is Phase.LOADING:
            self._pipeline.ending = self._pipeline.ending or Cause.ORDERED
            self.host.kill()
            if self.phase is not Phase.ENDING:
                self._enter(Phase.ENDING)
        elif self.phase is Phase.READY:
            self._enter(Phase.CLEARING)

    def fail(self, error: GpuWorkersError) -> None:
        self.error = self.error or error
        self.leave(Phase.DONE, at_once=True)

    def _enter(self, phase: Phase) -> None:
        assert phase in _NEXT[self.phase], f"{self.phase} cannot lead to {phase}"
        self.phase, self._entered = phase, time.monotonic()
        if phase is Phase.ENDING:
            self._booking.emptied()
        self._loop.again()
        self._on_change()

    def _consider_parking(self) -> None:
        pipeline, model = self._pipeline, self._model
        parks_at = pipeline.idle_since + idle_limit(model.idle_timeout, self.load_seconds)
        if self._asked or (pipeline.empty and self._loop.due(max(parks_at, self._not_before))):
            why, self._asked = "another model needs the room" if self._asked else "it is idle", False
            if self._booking.step_down(model.replicas.min):
                logger.info("Parking %s, since %s.", model.name, why)
                self.leave(Phase.VACATING)
            self._not_before = time.monotonic() + (MIN_STAY_SECONDS if self.phase is Phase.READY else 0)

    def _on_report(self, report: Report | Exited) -> None:
        pipeline = self._pipeline
        match report:
            case Started():
                pipeline.on_started(report)
            case Ran():
                pipeline.on_ran(report)
            case Finished():
                pipeline.on_finished(report)
                self._booking.in_framework, self._failures = report.held, 0
            case Loaded() if self.phase is Phase.LOADING:
                self._on_loaded(report)
            case LoadFailed():
                self.fail(
                    (ConfigError if report.exit_code == ConfigError.exit_code else LoadError)(report.message)
                )
            case Broken():
                logger.error("The CUDA context of %s is broken, after %s", self._model.name, report.reason)
                pipeline.ending = pipeline.ending or Cause.BROKEN_CONTEXT
            case Exited():
                self._on_exit(report)

    def _on_loaded(self, report: Loaded) -> None:
        assert self.host is not None
        self.loaded_at = time.monotonic()
        self.load_seconds, self._killed_loads = self.loaded_at - self._entered, 0
        self._booking.loaded(self.host.pid)
        self._booking.in_framework = report.held
        self._pipeline.meter.loads += 1
        self._pipeline.open(self.host, math.inf if self._solo else self._model.max_tasks or math.inf)
        self._enter(Phase.READY)

    def _on_exit(self, exited: Exited) -> None:
        name = self._model.name
        self.host = None
        self._booking.emptied()
        cause = self._pipeline.on_exit(exited, self._hostname)
        if self.phase is Phase.LOADING:
            self._killed_loads += 1
            if not exited.killed or self._killed_loads >= CRASH_LIMIT:
                advice = "Check the host's free memory." if exited.killed else "Its last output is above."
                self.fail(LoadError(f"The process of model {name!r} {exited.how} while loading. {advice}"))
                return
        if self.phase is not Phase.ENDING:
            self._pipeline.meter.restarts += 1
            if cause is Cause.CRASH:
                logger.error("The process of model %s %s. Replacing it.", name, exited.how)
            is_stable = self.phase is Phase.READY and time.monotonic() - self.loaded_at > STABLE_SECONDS
            self._failures = 1 if is_stable else self._failures + 1
            self._not_before = time.monotonic() + restart_delay(self._failures)
        if self._solo and self._then is not Phase.DONE:
            self.fail(
                GpuWorkersError(
                    f"Model {name!r} {exited.how}, and under --pool=solo only a restart mends that."
                )
            )
        else:
            self._enter(self._then)
