"""What the state machine is told. The model process's own reports, in `model.protocol`, are events too."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..errors import GpuWorkersError
from ..model.protocol import Report
from ..scheduling.blame import ChordState
from .task import Task


@dataclass(frozen=True)
class Begin:
    """Celery has connected, and has synchronised its revoked tasks with the other workers."""

    has_slot: bool


@dataclass(frozen=True)
class Tick:
    """The time in `WorkerState.wake_at` has come."""


@dataclass(frozen=True)
class Exchanged:
    """Redis has taken all that the last `Exchange` released."""

    tasks: Sequence[Task] = ()
    more_queued: bool = False
    revoked: Collection[str] = ()
    """The tags of those of `tasks` that were revoked before they came."""


@dataclass(frozen=True)
class ExchangeFailed:
    error: str


@dataclass(frozen=True)
class Reported:
    """Of `tags`, those in `requeued` asked to run again, and those in `unstored` have no stored ending."""

    tags: Sequence[str]
    requeued: Collection[str] = ()
    unstored: Collection[str] = ()


@dataclass(frozen=True)
class ChordsChecked:
    states: Mapping[str, ChordState]


@dataclass(frozen=True)
class Revoke:
    tags: Collection[str]
    terminate_with: int | None = None
    """A signal. Without one, a task that is running is left to finish."""


@dataclass(frozen=True)
class RateLimits:
    rates: Mapping[str, float]
    """Calls a second, for each task that has a limit now."""


@dataclass(frozen=True)
class Recalled:
    """The staged batch was taken back before it started."""

    batch: int


@dataclass(frozen=True)
class LeaseLapsed:
    reaped: bool
    """Its tasks were handed on. Otherwise Redis may merely have lost its record of them."""


@dataclass(frozen=True)
class HandedOn:
    tags: Collection[str]


@dataclass(frozen=True)
class SlotAnswered:
    granted: bool
    retry_in: float = 0.0


@dataclass(frozen=True)
class StepDownAnswered:
    allowed: bool


@dataclass(frozen=True)
class SlotReleased:
    pass


@dataclass(frozen=True)
class SlotWanted:
    """Another model needs the room."""


@dataclass(frozen=True)
class SlotLost:
    """The room was given away while the lease had lapsed."""


@dataclass(frozen=True)
class ProcessStarted:
    pid: int


@dataclass(frozen=True)
class Measured:
    """With `enforce`, NVML's figure for a loaded process has been compared with its slot."""

    pid: int
    overrun: str | None = None
    """If it is past its slot, how it is said to have exited, with both figures."""


@dataclass(frozen=True)
class ProcessExited:
    how: str
    """Such as "was killed by SIGSEGV"."""
    output: str = ""
    """Its last lines."""
    killed: bool = False
    """By SIGKILL, which comes from outside more often than from the process itself."""


@dataclass(frozen=True)
class Restart:
    """Replace the model process once it has finished what it has started."""


@dataclass(frozen=True)
class Shutdown:
    at_once: bool = False
    error: GpuWorkersError | None = None


_OfTasks = Exchanged | ExchangeFailed | Reported | ChordsChecked | Revoke | RateLimits | Recalled | HandedOn
_OfTheSlot = LeaseLapsed | SlotAnswered | StepDownAnswered | SlotReleased | SlotWanted | SlotLost
_OfTheProcess = ProcessStarted | Report | Measured | ProcessExited
Event = Begin | Tick | _OfTasks | _OfTheSlot | _OfTheProcess | Restart | Shutdown
