"""One message's worth of an `imap`: its items as they were read, and what became of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from kombu.utils.json import JSONEncoder

from ..broker.outage import is_outage
from ..broker.payloads import Reference
from ..broker.streams import Reply, undecodable
from ..errors import BrokerError, PayloadError
from ..settings.units import MiB
from ..values.capture import is_immutable
from ..values.envelope import Packer

Row = tuple[Any, ...]

FULL_BYTES = 32 * MiB

_encode = JSONEncoder().encode


@dataclass(frozen=True)
class Failure:
    error: BaseException


class Chunk:
    """Holds its rows encoded, since the input may change an object that it has yielded. It does no I/O."""

    def __init__(self, first: int, packer: Packer) -> None:
        self.first = first
        self.count = 0
        self.packer = packer
        self.message: bytes | None = None
        self.payload: Reference | None = None
        self.doubted = False
        """It has been sent again once, because a payload was missing."""
        self.outcomes: dict[int, Any] = {}
        """By place in the whole input. A crash splits a chunk, so they may come in parts, or twice."""
        self._rows: list[str | list[Any]] = []
        """As JSON. A row of plain values cannot change, and is quicker to encode with the others."""
        self._kwargs = "{}"

    @property
    def places(self) -> range:
        return range(self.first, self.first + self.count)

    @property
    def full(self) -> bool:
        return self.packer.size >= FULL_BYTES

    @property
    def done(self) -> bool:
        return len(self.outcomes) == self.count

    @property
    def body(self) -> str:
        runs = groupby(self._rows, key=type)
        rows = ", ".join(
            ", ".join(map(str, run)) if kind is str else _encode([*run])[1:-1] for kind, run in runs
        )
        return f"[[[{rows}]], {self._kwargs}, {{}}]"

    def add(self, row: Row, kwargs: Mapping[str, Any]) -> bool:
        """Returns False if the row needs a chunk of its own: it is large, or it cannot be sent.

        The first row is always taken. If it cannot be sent, the chunk is then done, with that error.
        """
        parts, size = len(self.packer.parts), self.packer.size
        try:
            if not self.count:
                self._kwargs = _encode(self.packer.pack_call((), kwargs)[1])
            packed = [self.packer.pack(value) for value in row]
            kept = packed if is_immutable(packed) else _encode(packed)
        except Exception as error:
            if not self.count:
                self.count, self.outcomes = 1, {self.first: Failure(error)}
                return True
        else:
            if not self.count or self.packer.size - size < FULL_BYTES:
                self._rows.append(kept)
                self.count += 1
                return True
        self.packer.keep_parts(parts)
        return False

    def record(self, first: int, outcomes: list[Any]) -> None:
        """An item's first outcome stands."""
        self.outcomes = dict(zip(range(first, self.places.stop), outcomes, strict=False)) | self.outcomes

    def fail(self, error: Exception) -> None:
        self.record(self.first, [Failure(error)] * self.count)


def outcomes_of(
    reply: Reply, chunk: Chunk, unpack: Callable[[Any], Any], to_exception: Callable[[Any], Any]
) -> list[Any]:
    """A value or a `Failure` for each item from `reply.first` on. One that cannot be decoded fails alone."""

    def failure(described: Any) -> Failure:
        raised = to_exception(described)
        raised.add_note(f"In the worker:\n{described['traceback'].rstrip()}")
        return Failure(raised)

    def outcome(place: int, value: Any) -> Any:
        try:
            if reply.errors and str(place) in reply.errors:
                return failure(reply.errors[str(place)])
            return unpack(value)
        except PayloadError as error:
            return Failure(error)
        except Exception as error:
            if is_outage(error) or isinstance(error, BrokerError):
                raise
            return Failure(undecodable(error))

    if not reply.values:
        return [outcome(0, None)] * chunk.count if "0" in reply.errors else []
    return [outcome(place, value) for place, value in enumerate(reply.values)]
