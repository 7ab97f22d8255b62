"""What the state machine asks for. Each docstring names the event that answers, if one does."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from ..model.revision import Revision
from ..settings.schema import ModelSettings
from .events import LeaseLapsed
from .task import Ending, Return, Task
from .transitions import ModelState


class Exchange(Struct, frozen=True, kw_only=True):
    """Release some messages and fetch others: `Exchanged` or `ExchangeFailed`. It is safe to repeat."""

    acks: Sequence[Task] = ()
    returns: Sequence[Return] = ()
    dead_letters: Sequence[Ending] = ()
    wanted: int = 0
    wait: float = 0.0
    """How long to wait for a message, before fetching."""
    turns: Mapping[str, int] = {}
    """By task, how many calls may come from those that wait under its rate limit."""
    takes_chunk: bool = False
    steals: bool = False
    lapse: LeaseLapsed | None = None
    """If it was reaped, `HandedOn` comes first."""


class Submit(Struct, frozen=True):
    """Stage a batch: `Started`, `Ran` and `Finished`."""

    batch: int
    tasks: Sequence[Task]


class Recall(Struct, frozen=True):
    """Take the staged batch back: `Recalled`, unless it has started."""

    batch: int


class Drop(Struct, frozen=True):
    """The model process is to store nothing for these."""

    tasks: Sequence[Task]


class Interrupt(Struct, frozen=True):
    """Get these dropped tasks out of the function: `Interrupted`, or `Ran`."""

    tags: Sequence[str]
    signal: int


class Announce(Struct, frozen=True):
    """Tell Celery that these have started."""

    tasks: Sequence[Task]
    pid: int
    time: float


class Report(Struct, frozen=True):
    """Tell Celery and the callers how these ended: `Reported`."""

    endings: Sequence[Ending]


class CheckChords(Struct, frozen=True):
    """`ChordsChecked`."""

    tasks: Sequence[Task]


class RequestSlot(Struct, frozen=True):
    """Take a slot if the model needs another replica and there is room: `SlotAnswered`."""


class StepDown(Struct, frozen=True):
    """Stop counting as a replica, unless the model would fall below its minimum: `StepDownAnswered`."""


class ReleaseSlot(Struct, frozen=True):
    """`SlotReleased`."""


class StartProcess(Struct, frozen=True):
    """`ProcessStarted`, and then `Loaded` or `LoadFailed`."""

    revision: Revision


class StopProcess(Struct, frozen=True):
    """`ProcessExited`."""

    kill: bool


class SignalProcess(Struct, frozen=True):
    signal: int


class Publish(Struct, frozen=True):
    """The model has a new state."""

    state: ModelState


class Prepare(Struct, frozen=True):
    """Find room for the next process: `Prepared` or `PrepareFailed`."""

    revision: Revision | None
    """None to read the config and the code again."""
    load: bool
    """Whether to book a spare slot, if there is room for one."""
    moving: bool = False
    """The worker's card is drained, so only a spare slot will do."""


class StartSpare(Struct, frozen=True):
    """Like `StartProcess`, in the spare slot. Each answer comes inside a `FromSpare`."""

    revision: Revision


class MeasureSpare(Struct, frozen=True):
    """It has loaded: `Measured`."""

    pid: int
    in_framework: int | None


class StopSpare(Struct, frozen=True):
    """`ProcessExited`."""

    kill: bool


class ReleaseSpare(Struct, frozen=True):
    """`SpareReleased`."""


class Switch(Struct, frozen=True):
    """The worker's slot and process change places with the spare ones."""

    revision: Revision


class ResizeSlot(Struct, frozen=True):
    """`SlotResized`, if it is to be `answered`. A slot that shrinks cannot be refused."""

    model: ModelSettings
    answered: bool = True


class PublishProgress(Struct, frozen=True):
    """A reload has reached a new stage."""


class Log(Struct, frozen=True):
    level: int
    text: str


class Exit(Struct, frozen=True):
    """The last command. What is still held goes back with the lease."""


_OfTasks = Exchange | Submit | Recall | Drop | Interrupt | Announce | Report | CheckChords
_OfTheModel = RequestSlot | StepDown | ReleaseSlot | StartProcess | StopProcess | SignalProcess | Publish
_OfTheSpare = Prepare | StartSpare | MeasureSpare | StopSpare | ReleaseSpare
_OfAReload = _OfTheSpare | Switch | ResizeSlot | PublishProgress
Command = _OfTasks | _OfTheModel | _OfAReload | Log | Exit
