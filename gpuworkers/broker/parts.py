"""The parts of a generator task, in a Redis stream that holds one run of it at a time.

A run is a mark at index 0, its parts as JSON from index 1, and another mark if the generator got to its end.
This layout is part of the keys' format, and has its version.
"""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from operator import itemgetter
from queue import SimpleQueue
from typing import NamedTuple

from ..settings.units import MiB
from .connection import REDIS_ERRORS, Broker
from .outage import RETRY_SECONDS

MARK = b""
MOST_PARTS = 100_000
MOST_BYTES = 64 * MiB
ENTRIES_A_READ = 512
JOIN_SECONDS = 0.02
"""How long one read of the streams waits, and so how soon another reader is included."""

Position = tuple[int, int]
START: Position = (0, 0)
_Waiter = tuple[str, Position, "Future[list[StoredPart]]"]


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


def read_parts(
    broker: Broker, after: Mapping[str, Position], wait: float = 0.0
) -> dict[str, list[StoredPart]]:
    """By task id, the entries after a position. If no stream has any, it waits up to `wait` seconds."""
    task_ids = {broker.keys("parts", task_id).encode(): task_id for task_id in after}
    streams = {key: "{}-{}".format(*after[task_id]) for key, task_id in task_ids.items()}
    found = broker.redis.xread(streams, ENTRIES_A_READ, round(wait * 1000) or None)
    return {task_ids[key]: [_parsed(*entry) for entry in entries] for key, entries in found or ()}


def _parsed(position: bytes, fields: Mapping[bytes, bytes]) -> StoredPart:
    milliseconds, sequence = map(int, position.split(b"-"))
    place, replaced = int(fields[b"index"]), int(fields[b"replaced"])
    return StoredPart((milliseconds, sequence), fields[b"run"].decode(), place, replaced, fields[b"text"])


def forget_parts(broker: Broker, task_id: str) -> None:
    broker.redis.delete(broker.keys("parts", task_id))


class PartWatcher:
    """Waits for the next parts of all the streams that a process reads, on one thread and one connection."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._new: SimpleQueue[_Waiter] = SimpleQueue()
        threading.Thread(target=self._run, name="gpuworkers-parts", daemon=True).start()

    def watch(self, task_id: str, after: Position) -> Future[list[StoredPart]]:
        """Any thread may ask, and must cancel the future if it stops waiting. An outage only delays it."""
        arrival: Future[list[StoredPart]] = Future()
        self._new.put((task_id, after, arrival))
        return arrival

    def _run(self) -> None:
        waiters: list[_Waiter] = []
        while True:
            while not (waiters and self._new.empty()):
                waiters.append(self._new.get())
            # Of several readers of one stream, the one that is furthest behind comes last, and so counts.
            after = {task_id: at for task_id, at, _ in sorted(waiters, key=itemgetter(1), reverse=True)}
            try:
                found = read_parts(self._broker, after, JOIN_SECONDS)
            except REDIS_ERRORS:
                found = {}
                time.sleep(RETRY_SECONDS)
            for task_id, at, arrival in waiters:
                entries = [entry for entry in found.get(task_id, ()) if entry.position > at]
                if entries and arrival.set_running_or_notify_cancel():
                    arrival.set_result(entries)
            waiters = [waiter for waiter in waiters if not waiter[2].done()]


watcher_of = cache(PartWatcher)
os.register_at_fork(after_in_child=watcher_of.cache_clear)
