"""The parts of a generator task, in a Redis stream that holds one run of it at a time.

A run is a mark at index 0, its parts as JSON from index 1, and another mark if the generator got to its end.
This layout is part of the keys' format, and has its version.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..settings.units import MiB
from .connection import Broker

MARK = b""
MOST_PARTS = 100_000
MOST_BYTES = 64 * MiB
ENTRIES_A_READ = 512
START = b"0"


class Written(NamedTuple):
    task_id: str
    run: str
    place: int
    text: bytes


class StoredPart(NamedTuple):
    position: bytes
    """To read on from."""
    run: str
    place: int
    replaced: int
    """How far any earlier run had got."""
    text: bytes


def parts_key(broker: Broker, task_id: str) -> str:
    """Also the channel on which new entries are announced."""
    return broker.keys("parts", task_id)


def write_parts(broker: Broker, entries: Sequence[Written], seconds: int) -> None:
    broker.run("write_parts", seconds, *(field for entry in entries for field in entry))


def read_parts(broker: Broker, task_id: str, position: bytes, wait: float = 0.0) -> list[StoredPart]:
    """The entries after `position`. If there are none, it waits up to `wait` seconds for one."""
    block = max(1, round(wait * 1000)) if wait else None
    found = broker.redis.xread({parts_key(broker, task_id): position}, ENTRIES_A_READ, block)
    return [
        StoredPart(
            at, fields[b"run"].decode(), int(fields[b"index"]), int(fields[b"replaced"]), fields[b"text"]
        )
        for _, entries in found or ()
        for at, fields in entries
    ]


def forget_parts(broker: Broker, task_id: str) -> None:
    broker.redis.delete(parts_key(broker, task_id))
