"""What the state machine asks for. Each docstring names the event that answers, if one does.

A command with a `replica` is for the replica of that number, and its answer comes in a `FromReplica`. The
others that concern a slot or a process are for the replica that serves.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from ..model.revision import Revision
from ..scheduling.affinity import Appetite
from ..settings.schema import ModelSettings
from .delivery import Delivery, Ending, Return
from .events import LeaseLapsed
from .transitions import ReplicaState


class Exchange(Struct, frozen=True, kw_only=True):
    """Release some messages and fetch others: `Exchanged` or `ExchangeFailed`. It is safe to repeat."""

    acks: Sequence[Delivery] = ()
    returns: Sequence[Return] = ()
    dead_letters: Sequence[Ending] = ()
    wanted: int = 0
    batch: int = 1
    """How many of those are expected to run together."""
    wait: float = 0.0
    """How long to wait for a message, before fetching."""
    turns: Mapping[str, int] = {}
    """By task, how many calls may come from those that wait under its rate limit."""
    takes_whole_batch: bool = False
    steals: bool = False
    appetite: Appetite | None = None
    """For the choice of a variant."""
    lapse: LeaseLapsed | None = None
    """If it was reaped, `HandedOn` comes first."""


class Submit(Struct, frozen=True):
    """Stage a batch: `Started`, `Ran` and `Finished`."""

    batch: int
    deliveries: Sequence[Delivery]


class Recall(Struct, frozen=True):
    """Take the staged batch back: `Recalled`, unless it has started."""

    batch: int


class Drop(Struct, frozen=True):
    """The model process is to store nothing for these."""

    deliveries: Sequence[Delivery]


class Interrupt(Struct, frozen=True):
    """Get these dropped deliveries out of the function: `Interrupted`, or `Ran`."""

    tags: Sequence[str]
    signal: int


class ReportStart(Struct, frozen=True):
    """Tell Celery that these have started."""

    deliveries: Sequence[Delivery]
    pid: int
    time: float


class Report(Struct, frozen=True):
    """Tell Celery and the callers how these ended: `Reported`."""

    endings: Sequence[Ending]


class CheckChords(Struct, frozen=True):
    """`ChordsChecked`."""

    deliveries: Sequence[Delivery]


class RequestSlot(Struct, frozen=True):
    """Take a slot if the model needs another replica and there is room: `SlotAnswered`."""

    retrying: bool = False
    """Its last load failed, so the model needs one even with no call waiting."""
    patient: bool = False
    """That was lately, so it takes only room that is free and that nobody waits for."""


class StepDown(Struct, frozen=True):
    """Stop counting as a replica, unless the model would fall below its minimum: `StepDownAnswered`."""


class ReleaseSlot(Struct, frozen=True):
    """`SlotReleased`."""

    replica: int


class StartProcess(Struct, frozen=True):
    """`ProcessStarted`, and then `Loaded` or `LoadFailed`."""

    replica: int
    revision: Revision


class StopProcess(Struct, frozen=True):
    """`ProcessExited`."""

    replica: int
    kill: bool


class Offload(Struct, frozen=True):
    """Move the process's memory from the card to host RAM: `Offloaded`."""

    revision: Revision


class Keep(Struct, frozen=True):
    """Keep a process of this revision for the next `StartProcess`, and none of any other.

    That is the one that was offloaded, or else one that does its imports.
    """

    revision: Revision | None


class SignalProcess(Struct, frozen=True):
    signal: int


class Publish(Struct, frozen=True):
    """A replica has a new state. Under `enforce`, `Measured` follows when that is READY."""

    replica: int
    state: ReplicaState


class Prepare(Struct, frozen=True):
    """Find room for the next process: `Prepared` or `PrepareFailed`."""

    spare: int
    """The number of the spare replica, if it gets a slot."""
    revision: Revision | None
    """None to read the config and the code again."""
    load: bool
    """Whether to book a spare slot, if there is room for one."""
    moving: bool = False
    """The worker's card is drained, so only a spare slot will do. With none, there may be one later."""


class Switch(Struct, frozen=True):
    """This replica serves from now on, and the one that did is the spare."""

    replica: int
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


_OfTasks = Exchange | Submit | Recall | Drop | Interrupt | ReportStart | Report | CheckChords
_OfTheSlot = RequestSlot | StepDown | ResizeSlot | Offload | Keep
_OfAReplica = ReleaseSlot | StartProcess | StopProcess | Publish | Switch
Command = _OfTasks | SignalProcess | _OfTheSlot | _OfAReplica | Prepare | PublishProgress | Log | Exit
