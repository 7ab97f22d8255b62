"""What a worker and its model process say to each other.

They are one release started from one command, so the format has no version, and pickle is safe.
"""

import json
import struct
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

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


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """These pass several times a call, and pickle would take a tenth of the worker's time for them."""


class Order(_Message, frozen=True):
    """Calls of one task to run together."""

    number: int
    task: str
    requests: dict[str, bytes]
    """Celery's request dicts by delivery tag, each pickled, with arguments still packed."""
    soft_limit: float | None
    timed: bool
    """Whether a hard limit applies, so that the worker must hear of each call of the function."""


class Drop(_Message, frozen=True):
    """These calls were revoked or handed on. Store nothing for them."""

    tags: list[str]


class Loaded(_Message, frozen=True):
    held: int | None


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


class Broken(_Message, frozen=True):
    """The CUDA context no longer works, and the process is about to exit."""

    reason: str


class Outage(_Message, frozen=True):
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


class Outcome(_Message, frozen=True):
    """Text only: unpickling a framework's exception would import that framework into the worker."""

    kind: Kind
    text: str = ""
    traceback: str = ""
    runtime: float = 0.0
    failed_items: int = 0


class Finished(_Message, frozen=True):
    order: int
    outcomes: dict[str, Outcome]
    batch_limit: int | None
    """The task's largest batch, if running out of memory has lowered it."""
    held: int | None


Report = Loaded | LoadFailed | Started | Ran | Broken | Outage | Finished
_DECODER = msgspec.msgpack.Decoder(list[Order | Drop | Report | bytes])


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
