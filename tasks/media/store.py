"""An index's files and their entries, written a piece at a time so that a killed run loses only its last."""

from __future__ import annotations

import sqlite3
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .damage import Tally, describe
from .database import Database, IndexFileError
from .results import Box

VECTOR_TYPE = np.dtype("<f4")
_NO_RECIPE = "{}"
_TALLY = "frames_read, frames_lost, frames_blemished"
_CONTENT = f"recipe, next_tick, digest, sound_only, warning, {_TALLY}"
_ENTRY = "time, label, x0, y0, x1, y1, vector, confidence"
_COPY_OF_FORMAT_1 = (
    "DROP TABLE IF EXISTS temp.old_files",
    """CREATE TEMP TABLE old_files AS SELECT
        id, path, size, mtime_ns, recipe, next_tick, NULL AS digest, 0 AS sound_only, NULL AS warning,
        0 AS frames_read, 0 AS frames_lost, 0 AS frames_blemished FROM files""",
    "CREATE INDEX temp.old_files_by_path ON old_files (path)",
    "CREATE INDEX temp.old_files_by_size ON old_files (size)",
)
"""The `files` table as the upgrade will leave it, in a copy that lies outside the index file."""


class FileState(NamedTuple):
    """A file as `stat` shows it. While this stays the same, so does the content."""

    path: bytes
    size: int
    mtime_ns: int


class FileRecord(NamedTuple):
    """What the index knows of one path."""

    state: FileState
    recipe: str
    next_tick: int | None
    """Where indexing goes on, or None once it has reached the end."""
    digest: bytes | None
    sound_only: bool
    warning: str | None
    """What of the file could not be read."""


class Entry(NamedTuple):
    time: float | None
    label: str | None
    box: Box | None
    vector: NDArray[np.float32]
    confidence: float | None = None


class Addition(NamedTuple):
    """The ticks of a file from `first` to `stop` (None: its end). A photo is all of its ticks."""

    first: int
    stop: int | None
    model: str
    entries: Iterable[Entry]
    tally: Tally = Tally()
    warning: str | None = None
    digest: bytes | None = None


class Reuse(NamedTuple):
    """`target` has the content that was indexed at `source`, and takes over its entries or a copy of them."""

    source: FileState
    target: FileState
    copy: bool


class Store:
    """Reads and changes which files an index holds. Each change is atomic, and safe beside another run.

    An index of format 1 can be read as it stands, and needs `upgrade` before the first change.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._files = database, "files"
        if database.format == 1:
            for statement in _COPY_OF_FORMAT_1:
                database.rows(statement)
            self._files = "old_files"

    def upgrade(self) -> None:
        self._database.upgrade()
        self._files = "files"

    def check_model(self, model: str) -> None:
        check_model(self._database, model)

    def record(self, path: bytes) -> FileRecord | None:
        return next(iter(self._records("path = ?", path)), None)

    def records_of_size(self, size: int) -> list[FileRecord]:
        return self._records("size = ?", size)

    def wholly_read(self, recipes: Collection[str]) -> set[tuple[bytes, int, int]]:
        """The state of each file that was read to its end by one of these recipes, with nothing missing."""
        query = (
            f"SELECT path, size, mtime_ns FROM {self._files} WHERE next_tick IS NULL AND warning IS NULL"
            f" AND NOT (frames_lost OR frames_blemished) AND recipe IN ({', '.join('?' * len(recipes))})"
        )
        return set(self._database.rows(query, list(recipes)))

    def without_digest(self) -> list[FileState]:
        query = (
            f"SELECT path, size, mtime_ns FROM {self._files}"
            " WHERE digest IS NULL AND next_tick IS NULL AND NOT sound_only"
        )
        return [FileState(*row) for row in self._database.rows(query)]

    def has_entries(self, state: FileState) -> bool:
        query = "SELECT 1 FROM entries JOIN files ON files.id = file WHERE path = ? LIMIT 1"
        return bool(self._database.rows(query, [state.path]))

    def entry_counts(self) -> dict[bytes, int]:
        query = "SELECT path, (SELECT count(*) FROM entries WHERE file = files.id) FROM files"
        return dict(self._database.rows(query))

    def add(self, state: FileState, recipe: str, addition: Addition) -> int:
        """Return how many entries were made. What an earlier state or recipe of the file had is dropped.

        The file must have got exactly as far as `addition.first`, so that two runs at once double nothing.
        """
        with self._database.writing() as db:
            check_model(self._database, addition.model)
            record = self.record(state.path)
            goes_on = record is not None and (record.state, record.recipe) == (state, recipe)
            if addition.first != (record.next_tick if record and goes_on else 0):
                return 0
            file = _adopt(db, state, recipe)
            db.execute("INSERT OR IGNORE INTO meta VALUES ('model', ?)", (addition.model,))
            db.execute(
                f"UPDATE files SET (next_tick, warning, digest, {_TALLY}) ="
                " (?, ?, ?, frames_read + ?, frames_lost + ?, frames_blemished + ?) WHERE id = ?",
                (addition.stop, addition.warning, addition.digest, *addition.tally, file),
            )
            return db.executemany(
                f"INSERT INTO entries (file, {_ENTRY}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    (file, time, label, *(box or (None,) * 4), vector.astype(VECTOR_TYPE).tobytes(), score)
                    for time, label, box, vector, score in addition.entries
                ),
            ).rowcount

    def reuse(self, reuses: Sequence[Reuse]) -> None:
        """All at once, since one's target may be another's source, as when two files swap names."""
        with self._database.writing() as db:
            sources = [_id_of(db, each.source) for each in reuses]
            parked = []
            for source, each in zip(sources, reuses, strict=True):
                if source is not None:  # Else another run has been here first.
                    file = _copy(db, source) if each.copy else source
                    db.execute("UPDATE files SET path = ? WHERE id = ?", (b"%d" % file, file))
                    parked.append((*each.target, file))
            db.executemany("DELETE FROM files WHERE path = ?", [row[:1] for row in parked])
            db.executemany("UPDATE files SET (path, size, mtime_ns) = (?, ?, ?) WHERE id = ?", parked)

    def note_failure(self, state: FileState) -> None:
        """Remember that this state of the file was tried. It keeps its entries, and an earlier one's go."""
        with self._database.writing() as db:
            file = _id_of(db, state) or _adopt(db, state, _NO_RECIPE)
            db.execute(
                f"UPDATE files SET (next_tick, {_TALLY}) = (0, 0, 0, 0)"
                " WHERE id = ? AND NOT EXISTS (SELECT 1 FROM entries WHERE file = files.id)",
                (file,),
            )

    def note_sound_only(self, state: FileState) -> None:
        with self._database.writing() as db:
            file = _adopt(db, state, _NO_RECIPE)
            db.execute("UPDATE files SET sound_only = 1, next_tick = NULL WHERE id = ?", (file,))

    def note_digest(self, state: FileState, digest: bytes) -> None:
        with self._database.writing() as db:
            db.execute("UPDATE files SET digest = ? WHERE id = ?", (digest, _id_of(db, state)))

    def expire(self, paths: Iterable[bytes]) -> None:
        """Make these files match no recipe. Their entries stay until new ones come."""
        with self._database.writing() as db:
            db.executemany("UPDATE files SET recipe = ? WHERE path = ?", ((_NO_RECIPE, p) for p in paths))

    def remove(self, paths: Iterable[bytes]) -> None:
        with self._database.writing() as db:
            db.executemany("DELETE FROM files WHERE path = ?", zip(paths))

    def _records(self, condition: str, value: object) -> list[FileRecord]:
        rows = self._database.rows(
            f"SELECT path, size, mtime_ns, {_CONTENT} FROM {self._files} WHERE {condition}", [value]
        )
        records = []
        for path, size, mtime_ns, recipe, next_tick, digest, sound_only, warning, *counts in rows:
            state = FileState(path, size, mtime_ns)
            warning = describe([warning] if warning else [], Tally(*counts))
            records.append(FileRecord(state, recipe, next_tick, digest, bool(sound_only), warning))
        return records


def check_model(database: Database, model: str) -> None:
    """Refuse a model other than the one that wrote the first vector."""
    for (earlier,) in database.rows("SELECT value FROM meta WHERE key = 'model' AND value != ?", [model]):
        raise IndexFileError(
            f"{database.name}: this index was made by {earlier}, but the indexer is {model}, and their "
            "vectors cannot be compared. Run the indexer with the earlier weights, or make a new index."
        )


def _id_of(db: sqlite3.Connection, state: FileState) -> int | None:
    row = db.execute("SELECT id FROM files WHERE (path, size, mtime_ns) = (?, ?, ?)", state).fetchone()
    return int(row[0]) if row else None


def _adopt(db: sqlite3.Connection, state: FileState, recipe: str) -> int | None:
    """Make this the only record of the file's path, and return its id."""
    values = (*state, recipe)
    db.execute("DELETE FROM files WHERE path = ? AND (size, mtime_ns, recipe) != (?, ?, ?)", values)
    db.execute(
        "INSERT OR IGNORE INTO files (path, size, mtime_ns, recipe, next_tick) VALUES (?, ?, ?, ?, 0)", values
    )
    return _id_of(db, state)


def _copy(db: sqlite3.Connection, source: int) -> int:
    columns = f"size, mtime_ns, {_CONTENT}"
    query = f"INSERT INTO files (path, {columns}) SELECT x'', {columns} FROM files WHERE id = ?"
    file = db.execute(query, (source,)).lastrowid
    assert file is not None
    query = f"INSERT INTO entries (file, {_ENTRY}) SELECT ?, {_ENTRY} FROM entries WHERE file = ? ORDER BY id"
    db.execute(query, (file, source))
    return file
