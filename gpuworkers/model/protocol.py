"""What a worker and its model process say to each other.

They are one release started from one command, so the format has no version, and pickle is safe.
"""

import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from ..calls.call import Call
from ..calls.error_text import ErrorText
from ..settings.schema import Settings
from ..settings.units import KiB
from ..slot import Slot
from ..variants.contents import Contents

TOKEN = struct.Struct("!Q?")
"""An order's number, and whether the process was idle.

Whoever reads it from the token socket owns the order: the model process to start it, or the worker to take it
back. That holds even while a task keeps the GIL.
"""
TOKEN_BYTES = 32 * KiB
"""A small order follows in its token where reading ahead would gain nothing, and so is spared that thread."""

_LENGTH = struct.Struct("!Q")


class Origin(NamedTuple):
    """How a fresh process finds the user's app."""

    sys_path: list[str]
    app_argument: str | None
    app_name: str | None
    modules: list[str]
    main_file: str | None
    argv: Sequence[str] = ()
    """The worker's command line, which the app may look at as it is imported."""
    flags: Mapping[str, Any] = {}
    """The worker's flags by name, for the handlers of its start-up signals."""
    overrides: Sequence[str] = ()
    """The settings given after `--` on that command line."""


class Boot(NamedTuple):
    origin: Origin
    slot: Slot
    hostname: str
    loglevel: int
    logfile: str | None
    settings: Settings | None = None
    """To be used in the place of what the config file says now."""
    environment: Mapping[str, str | None] = {}
    """Its pin and its cap. A process that was preloaded has started without them."""


class Preload(NamedTuple):
    """What a process is sent first if its model is parked: `Dormant`."""

    sys_path: list[str]
    slot: Slot
    """One like that which it will get."""
    modules: Sequence[str]


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """These pass several times a call, and pickle would take a tenth of the worker's time for them."""


class Order(_Message, frozen=True):
    """Calls of one task to run together.

    Those of an async task only start together. Each is then an order of its own, numbered on from this one.
    """

    number: int
    task: str
    calls: dict[str, Call]
    """By delivery tag."""
    clock_offset: float
    """What makes a time by Redis's clock into one by the monotonic clock, which both processes share."""
    soft_limit: float | None
    hard_limit: float | None
    suspect: bool = False
    """It was in a process that died, so what is printed from now on is its own."""
    is_quick_to_open: bool = False
    """It is one item, with no payload to read and no `prepare` to run."""

    @property
    def timed(self) -> bool:
        """Whether the worker must hear of each call of the function."""
        return bool(self.hard_limit)


class Drop(_Message, frozen=True):
    """These calls were revoked or handed on. Store nothing for them."""

    tags: list[str]
    interrupt_as: int | None = None
    """The signal that `terminate` asked for, if the function is to be interrupted."""


class RanOut(_Message, frozen=True):
    """The process has run out of memory, and waits for `Reclaimed`. The state machine never hears of it."""


class Reclaimed(_Message, frozen=True):
    has_room: bool
    """A neighbour had grown into its slot, and has given way."""


class Offload(_Message, frozen=True):
    """Move what is on the card to host RAM: `Dormant`."""


class Dormant(_Message, frozen=True):
    """The process holds no card, and waits for a `Boot`. The state machine never hears of it."""

    error: str | None = None
    """Why it cannot do that."""
    variants: tuple[str, ...] = ()
    """The names of those that it sleeps with."""


class Loaded(_Message, frozen=True):
    held: int | None
    version: str | None = None
    variants: Contents | None = None


class LoadFailed(_Message, frozen=True):
    message: str
    exit_code: int


class Started(_Message, frozen=True):
    order: int
    timed: bool = True
    """The hard limit counts from now. If False, it does not count until the next `Started`."""


class Ran(_Message, frozen=True):
    """The model is free again. The results have yet to be stored."""

    order: int
    seconds: float


class Interrupted(_Message, frozen=True):
    """These calls are out of the function, which goes on with the rest of their batch."""

    tags: list[str]


class Outgrown(_Message, frozen=True):
    """The process has taken too much of something, and is to be replaced once it has finished its calls."""

    how: str | None = None
    """Stands in for `ProcessExited.how`, should it die of that first."""


class Stuck(_Message, frozen=True):
    """It cannot get on with its load or its running batch, which is not to blame. Only a new process can."""


class Broken(_Message, frozen=True):
    """The CUDA context no longer works, and the process is about to exit."""

    reason: str


class VariantsChanged(_Message, frozen=True):
    contents: Contents


class Outage(_Message, frozen=True):
    """The process has begun to wait for Redis or the result backend, or with None has stopped waiting."""

    error: str | None


class OutcomeKind(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    RETRIED = auto()
    IGNORED = auto()
    REJECTED = auto()
    REQUEUED = auto()
    UNSTORED = auto()
    """The backend works, but refuses this result. The message must not be acknowledged."""
    TIMED_OUT = auto()
    """An async call was cancelled at its hard limit. It is the worker that stores that ending."""


class Outcome(_Message, frozen=True):
    """Text only: unpickling a framework's exception would import that framework into the worker."""

    kind: OutcomeKind
    text: str = ""
    traceback: str = ""
    runtime: float = 0.0
    failed_items: int = 0
    errors: Sequence[ErrorText] = ()
    """Of those items."""


class Finished(_Message, frozen=True):
    order: int
    outcomes: dict[str, Outcome]
    batch_limit: int | None
    """The task's largest batch, if running out of memory has lowered it."""
    held: int | None
    late_items: int = 0
    """Those that were kept from the function, since their deadline had passed."""


_OfOrders = Started | Ran | Interrupted | VariantsChanged | Finished
Report = Loaded | LoadFailed | Outgrown | Stuck | Broken | Outage | _OfOrders
_DECODER = msgspec.msgpack.Decoder(
    list[Order | Drop | RanOut | Reclaimed | Offload | Dormant | Report | bytes]
)


def frame(*messages: object) -> bytes:
    """Each is a `_Message` or bytes."""
    try:
        body = msgspec.msgpack.encode(messages)
    except UnicodeEncodeError:  # The text of an error may hold lone surrogates.
        text = json.dumps(msgspec.to_builtins(messages), ensure_ascii=False)
        body = msgspec.msgpack.encode(json.loads(text.encode(errors="replace")))
    return _LENGTH.pack(len(body)) + body


def unframe(buffer: bytearray) -> Iterator[Any]:
    """Take the whole messages off the front of `buffer`."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            return
        messages = _DECODER.decode(buffer[_LENGTH.size : end])
        del buffer[:end]
        yield from messages


class FrameReader:
    def __init__(self, receive_into: Callable[[memoryview], int]) -> None:
        self._receive_into = receive_into
        self._piece, self._received = memoryview(bytearray(256 * KiB)), bytearray()

    def read(self) -> list[Any] | None:
        """The messages that one more read of the socket completes. None once the other end has closed."""
        try:
            size = self._receive_into(self._piece)
        except ConnectionError:
            return None
        self._received += self._piece[:size]
        return list(unframe(self._received)) if size else None
