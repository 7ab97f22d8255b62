"""What an index holds, by the ids of its entries. It is the only way from a request to a file."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..media.database import Database, as_id
from ..media.results import Box
from ..sources import MediaError, display_name

_ENTRIES = """
    SELECT entries.id, path, size, mtime_ns, time, label, x0, y0, x1, y1
    FROM entries JOIN files ON files.id = file
"""


class Gone(MediaError):
    """An entry, or its file, is not what the index says."""

    http_status = 404


@dataclass(frozen=True)
class File:
    """As it was when it was indexed."""

    path: str
    size: int
    mtime_ns: int

    def check(self) -> None:
        """Raise `Gone` unless the same file is still there. A link that has taken its place is another."""
        name = display_name(self.path)
        try:
            now = Path(self.path).lstat()
        except OSError as error:
            raise Gone(
                f"{name}: {error.strerror}. If it has moved, run `gpuworkers index` again on its folder."
            ) from None
        if (now.st_size, now.st_mtime_ns) != (self.size, self.mtime_ns):
            raise Gone(f"{name}: it has changed since it was indexed. Run `gpuworkers index` again.")


@dataclass(frozen=True)
class Entry:
    """A photo, a frame, or an object in one."""

    id: int
    file: File
    time: float | None
    label: str | None
    box: Box | None


class Overview(NamedTuple):
    files: int
    labels: dict[str, int]
    """The number of files that show each, commonest first."""


class Catalog:
    """Any thread may use it. It has a connection of its own, so pictures never wait for a search."""

    def __init__(self, path: Path) -> None:
        self._database = Database(path, create=False)
        self._lock = threading.Lock()
        self._overview: tuple[object, Overview] | None = None

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def find(self, id: int | None) -> Entry | None:
        found = self._entries("WHERE entries.id = ?", [as_id(id)]) if id is not None else []
        return found[0] if found else None

    def entry(self, id: int) -> Entry:
        if (found := self.find(id)) is None:
            raise Gone("The index does not hold this picture, or it was indexed anew. Search again.")
        return found

    def in_same_picture(self, entry: Entry) -> list[Entry]:
        """The whole photo or frame, and then its objects."""
        return self._entries(
            "WHERE path = ? AND time IS ? ORDER BY label IS NOT NULL, entries.id",
            [os.fsencode(entry.file.path), entry.time],
        )

    def newest(self, top: int, offset: int) -> list[Entry]:
        """The first picture of each of the files that were modified last."""
        return self._entries(
            """WHERE entries.id IN (
                SELECT (SELECT min(id) FROM entries WHERE file = files.id) FROM files
                WHERE EXISTS (SELECT 1 FROM entries WHERE file = files.id)
                ORDER BY mtime_ns DESC, path LIMIT ? OFFSET ?
            ) ORDER BY mtime_ns DESC, path""",
            [top, offset],
        )

    def overview(self) -> Overview:
        with self._lock, self._database.snapshot() as state:
            if self._overview is None or self._overview[0] != state:
                [(files,)] = self._database.rows("SELECT count(DISTINCT file) FROM entries")
                labels = self._database.rows(
                    "SELECT label, count(DISTINCT file) AS files FROM entries WHERE label IS NOT NULL"
                    " GROUP BY label ORDER BY files DESC, label"
                )
                self._overview = state, Overview(files, dict(labels))
            return self._overview[1]

    def _entries(self, condition: str, parameters: Sequence[Any]) -> list[Entry]:
        with self._lock:
            rows = self._database.rows(_ENTRIES + condition, parameters)
        return [
            Entry(
                id,
                File(os.fsdecode(path), size, mtime_ns),
                time,
                label,
                None if label is None else tuple(box),
            )
            for id, path, size, mtime_ns, time, label, *box in rows
        ]
