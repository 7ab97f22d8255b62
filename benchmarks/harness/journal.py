"""A record of every start of a task, kept outside Redis so that no fault can touch it."""

import os
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .recipe import Recipe


@dataclass(frozen=True)
class Start:
    key: str
    pid: int
    time: float


class Journal:
    def __init__(self, recipe: Recipe) -> None:
        self._path: Path = recipe.path("journal")
        self._path.touch()
        self._offset = 0
        self.counts: Counter[str] = Counter()
        """How often each task has started, as far as `read_new` has read."""

    def record(self, keys: Iterable[str]) -> None:
        lines = "".join(f"{key} {os.getpid()} {time.monotonic()}\n" for key in keys)
        with self._path.open("ab", buffering=0) as file:  # One appending write, so writers never interleave.
            file.write(lines.encode())

    def read_new(self) -> list[Start]:
        """The starts since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            complete, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(complete + newline)
        fields = (line.split() for line in complete.decode().splitlines())
        starts = [Start(key, int(pid), float(when)) for key, pid, when in fields]
        self.counts.update(start.key for start in starts)
        return starts
