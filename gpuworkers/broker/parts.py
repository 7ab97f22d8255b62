"""The parts of a generator task, in a Redis stream that holds one run of it at a time.

A run is a mark at index 0, its parts as JSON from index 1, and another mark if the generator got to its end.
This layout is part of the keys' format, and has its version.
"""

import threading
import time
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ..settings.units import KiB
from .connection import REDIS_ERRORS, Broker
from .outage import RETRY_SECONDS

MARK = b""
ENTRIES_A_READ = 512
BYTES_A_READ = 256 * KiB
"""What a reader that stalls is left holding."""
READERS_A_READ = 32
QUIET_READ_SECONDS = 1.0
JOIN_SECONDS = 0.02
"""How long one read of the streams waits, and so how soon another reader is included."""

Position = tuple[int, int]
START: Position = (0, 0)
Address = tuple[str, Position]


class Written(NamedTuple):
    task_id: str
    run: str
    place: int
    text: bytes


class StoredPart(NamedTuple):
    position: Position
    """To read on from."""
    run: str
    place: int
    replaced: int
    """How far any earlier run had got."""
    text: bytes


def write_parts(broker: Broker, entries: Sequence[Written], seconds: int) -> None:
    broker.run("write_parts", seconds, *(field for entry in entries for field in entry))


def read_parts(broker: Broker, addresses: Sequence[Address]) -> dict[Address, list[StoredPart]]:
    """The next entries after each address that has any: `BYTES_A_READ` of them, and at most one more."""
    places = (word for task_id, position in addresses for word in (task_id, _entry_id(position)))
    found = broker.run("read_parts", ENTRIES_A_READ, BYTES_A_READ, *places)
    return {
        address: [
            _parsed(entry_id, dict(zip(words[::2], words[1::2], strict=True))) for entry_id, words in entries
        ]
        for address, entries in zip(addresses, found, strict=True)
        if entries
    }


def await_parts(
    broker: Broker, addresses: Collection[Address], seconds: float
) -> dict[Address, list[StoredPart]]:
    """Wait until some of the addresses have an entry after them. Each gets one, since it may be large."""
    # Of several readers of one stream, the one that is furthest behind comes last, and so counts.
    after = dict(sorted(addresses, key=itemgetter(1), reverse=True))
    task_ids = {broker.keys("parts", task_id).encode(): task_id for task_id in after}
    streams = {key: _entry_id(after[task_id]) for key, task_id in task_ids.items()}
    found = broker.redis.xread(streams, 1, round(seconds * 1000) or None)
    first = {task_ids[key]: _parsed(*entry) for key, (entry,) in found or ()}
    return {
        (task_id, at): [first[task_id]]
        for task_id, at in addresses
        if task_id in first and first[task_id].position > at
    }


def _entry_id(position: Position) -> str:
    return "{}-{}".format(*position)


def _parsed(position: bytes, fields: Mapping[bytes, bytes]) -> StoredPart:
    milliseconds, sequence = map(int, position.split(b"-"))
    place, replaced = int(fields[b"index"]), int(fields[b"replaced"])
    return StoredPart((milliseconds, sequence), fields[b"run"].decode(), place, replaced, fields[b"text"])


def forget_parts(broker: Broker, task_id: str) -> None:
    broker.redis.delete(broker.keys("parts", task_id))


class PartWatcher:
    """Waits for the next parts of all the streams that a process reads.

    The entries after a position go to the waiters of the address `(task id, position)`.

    A blocking read cannot take in another stream, so it is made anew many times a second, at a cost that
    grows with its streams. So those that have gone quiet move to a second thread, whose reads last long.
    """

    def __init__(
        self, broker: Broker, waited_for: Container[Address], deliver: Callable[[Iterable[Any]], None]
    ) -> None:
        self._broker, self._waited_for, self._deliver = broker, waited_for, deliver
        self._unread: set[Address] = set()
        self._brisk: dict[Address, float] = {}
        """Those that have had all there is, and since when."""
        self._has_unread, self._has_brisk = threading.Event(), threading.Event()
        threading.Thread(target=self._serve_brisk, name="gpuworkers-parts", daemon=True).start()
        threading.Thread(target=self._serve_quiet, name="gpuworkers-quiet-parts", daemon=True).start()

    def watch(self, address: Address) -> None:
        """Any thread may ask. An outage only delays the delivery."""
        self._unread.add(address)
        self._has_unread.set()

    def _serve_brisk(self) -> None:
        while True:
            if not self._brisk and not self._unread:
                self._has_unread.wait()
            self._has_unread.clear()
            if self._unread:
                self._catch_up([self._unread.pop() for _ in range(min(READERS_A_READ, len(self._unread)))])
            if self._brisk:
                for address in self._await(set(self._brisk.copy()), 0 if self._unread else JOIN_SECONDS):
                    self._brisk.pop(address, None)

    def _catch_up(self, addresses: list[Address]) -> None:
        try:
            found = read_parts(self._broker, addresses)
        except REDIS_ERRORS:
            self._unread.update(address for address in addresses if address in self._waited_for)
            time.sleep(RETRY_SECONDS)
            return
        self._deliver(found.items())
        self._brisk.update(dict.fromkeys(addresses - found.keys(), time.monotonic()))
        self._has_brisk.set()

    def _serve_quiet(self) -> None:
        quiet: set[Address] = set()
        while True:
            if not quiet and not self._brisk:
                self._has_brisk.wait()
            self._has_brisk.clear()
            # Parts that come together share a read.
            time.sleep(JOIN_SECONDS if quiet else QUIET_READ_SECONDS)
            for address, since in self._brisk.copy().items():
                if time.monotonic() - since >= QUIET_READ_SECONDS:
                    self._brisk.pop(address, None)
                    quiet.add(address)
            quiet -= self._await(quiet, QUIET_READ_SECONDS)

    def _await(self, addresses: set[Address], seconds: float) -> set[Address]:
        """Returns those that need no more waiting for."""
        wanted = {address for address in addresses if address in self._waited_for}
        try:
            found = await_parts(self._broker, wanted, seconds) if wanted else {}
        except REDIS_ERRORS:
            found = {}
            time.sleep(RETRY_SECONDS)
        self._deliver(found.items())
        return (addresses - wanted) | found.keys()
