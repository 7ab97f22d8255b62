"""What the state machine asks for. Each docstring names the event that answers, if one does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .events import LeaseLapsed
from .task import Ending, Return, Task
from .transitions import ModelState


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """Release some messages and fetch others: `Exchanged` or `ExchangeFailed`. It is safe to repeat."""

    acks: Sequence[Task] = ()
    returns: Sequence[Return] = ()
    dead_letters: Sequence[Ending] = ()
    wanted: int = 0
    wait: float = 0.0
    """How long to wait for a message, before fetching."""
    turns: Mapping[str, int] = field(default_factory=dict)
    """By task, how many calls may come from those that wait under its rate limit."""
    takes_chunk: bool = False
    steals: bool = False
    lapse: LeaseLapsed | None = None
    """If it was reaped, `HandedOn` comes first."""


@dataclass(frozen=True)
class Submit:
    """Stage a batch: `Started`, `Ran` and `Finished`."""

    batch: int
    tasks: Sequence[Task]


@dataclass(frozen=True)
class Recall:
    """Take the staged batch back: `Recalled`, unless it has started."""

    batch: int


@dataclass(frozen=True)
class Drop:
    """The model process is to store nothing for these."""

    tasks: Sequence[Task]


@dataclass(frozen=True)
class Announce:
    """Tell Celery that these have started."""

    tasks: Sequence[Task]
    pid: int
    time: float


@dataclass(frozen=True)
class Report:
    """Tell Celery and the callers how these ended: `Reported`."""

    endings: Sequence[Ending]


@dataclass(frozen=True)
class CheckChords:
    """`ChordsChecked`."""

    tasks: Sequence[Task]


@dataclass(frozen=True)
class RequestSlot:
    """Take a slot if the model needs another replica and there is room: `SlotAnswered`."""


@dataclass(frozen=True)
class StepDown:
    """Stop counting as a replica, unless the model would fall below its minimum: `StepDownAnswered`."""


@dataclass(frozen=True)
class ReleaseSlot:
    """`SlotReleased`."""


@dataclass(frozen=True)
class StartProcess:
    """`ProcessStarted`, and then `Loaded` or `LoadFailed`."""


@dataclass(frozen=True)
class StopProcess:
    """`ProcessExited`."""

    kill: bool


@dataclass(frozen=True)
class SignalProcess:
    signal: int


@dataclass(frozen=True)
class Publish:
    """The model has a new state."""

    state: ModelState


@dataclass(frozen=True)
class Log:
    level: int
    text: str


@dataclass(frozen=True)
class Exit:
    """The last command. What is still held goes back with the lease."""


_OfTasks = Exchange | Submit | Recall | Drop | Announce | Report | CheckChords
_OfTheModel = RequestSlot | StepDown | ReleaseSlot | StartProcess | StopProcess | SignalProcess | Publish
Command = _OfTasks | _OfTheModel | Log | Exit
