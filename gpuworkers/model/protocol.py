"""What a worker and its model process say to each other.

They are one release started from one command, so the format has no version, and pickle is safe.
"""

import pickle
import struct
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from ..slot import Slot

TOKEN = struct.Struct("!Q")
"""An order's number. Whoever reads it from the token socket owns the order: the model process to start
it, or the worker to take it back. That holds even while a task keeps the GIL."""

_LENGTH = struct.Struct("!Q")


class Origin(NamedTuple):
    """How a fresh process finds the user's app."""

    sys_path: list[str]
    app_argument: str | None
    app_name: str | None
    modules: list[str]
    main_file: str | None


class Boot(NamedTuple):
    origin: Origin
    slot: Slot
    hostname: str
    loglevel: int
    logfile: str | None


class Order(NamedTuple):
    """Calls of one task to run together."""

    number: int
    task: str
    requests: dict[str, bytes]
    """Celery's request dicts by delivery tag, each pickled, with arguments still packed."""
    soft_limit: float | None
    timed: bool
    """Whether a hard limit applies, so that the worker must hear of each call of the function."""


class Drop(NamedTuple):
    """These calls were revoked or handed on. Store nothing for them."""

    tags: list[str]


class Loaded(NamedTuple):
    held: int | None


class LoadFailed(NamedTuple):
    message: str
    exit_code: int


class Started(NamedTuple):
    order: int


class Ran(NamedTuple):
    """The model is free again. The results have yet to be stored."""

    order: int
    seconds: float


class Broken(NamedTuple):
    """The CUDA context no longer works, and the process is about to exit."""

    reason: str


class Outage(NamedTuple):
    """The process has begun to wait for Redis or the result backend, or with None has stopped waiting."""

    error: str | None


class Kind(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    RETRIED = auto()
    IGNORED = auto()
    REJECTED = auto()
    REQUEUED = auto()
    UNSTORED = auto()
    """The backend works, but refuses this result. The message must not be acknowledged."""


class Outcome(NamedTuple):
    """Text only: unpickling a framework's exception would import that framework into the worker."""

    kind: Kind
    text: str = ""
    traceback: str = ""
    runtime: float = 0.0
    failed_items: int = 0


class Finished(NamedTuple):
    order: int
    outcomes: dict[str, Outcome]
    batch_limit: int | None
    """The task's largest batch, if running out of memory has lowered it."""
    held: int | None


Report = Loaded | LoadFailed | Started | Ran | Broken | Outage | Finished


def frame(*messages: object) -> bytes:
    body = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def unframe(buffer: bytearray) -> Iterator[Any]:
    """Take the whole messages off the front of `buffer`."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            return
        messages = pickle.loads(buffer[_LENGTH.size : end])
        del buffer[:end]
        yield from messages
