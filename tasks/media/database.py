"""Opens an index file, brings its format up to date, and explains SQLite's errors."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpuworkers import GpuWorkersError

from ..sources import display_name
from .schema import APPLICATION_ID, FORMAT_VERSION, STEPS

_BUSY_TIMEOUT_SECONDS = 60
_PAGE_BYTES = 16384  # The default 4 KiB page holds two vectors and wastes a quarter of the file.


class IndexFileError(GpuWorkersError):
    """The index file cannot be used. The message gives the cause and the remedy."""


def as_id(entry: int) -> int:
    """SQLite refuses a number past 64 bits, and no entry has the id 0."""
    return int(entry) if 0 < entry < 2**63 else 0


class Database:
    """One connection to an index file, for one thread at a time. Opening changes no file that holds data."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.name = display_name(path)
        if not create and not path.exists():
            raise IndexFileError(f"{self.name}: there is no such index. Make it with `gpuworkers index`.")
        if path.is_file() and path.stat().st_size == 1:  # SQLite would take it for empty, and overwrite it.
            raise self._foreign()
        with self._explained():
            self._db = sqlite3.connect(
                path.absolute(), timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
        try:
            if create and self._is_blank():
                self.rows(f"PRAGMA page_size = {_PAGE_BYTES}")
                self.rows("PRAGMA journal_mode = WAL")
                self.upgrade()
            self._check_format()
            self.rows("PRAGMA foreign_keys = ON")
            # With a write-ahead log, a power cut can then cost the last pieces, but never consistency.
            self.rows("PRAGMA synchronous = NORMAL")
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    @property
    def format(self) -> int:
        return int(self.rows("PRAGMA user_version")[0][0])

    def upgrade(self) -> None:
        """Move to the current format in one transaction, so that a kill leaves the earlier one whole."""
        if self.format < FORMAT_VERSION:
            with self.writing() as db:
                for version in range(self.format, FORMAT_VERSION):  # Another process may have got here first.
                    for statement in STEPS[version]:
                        db.execute(statement)
                    db.execute(f"PRAGMA user_version = {version + 1}")

    def rows(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        with self._explained():
            return self._db.execute(query, parameters).fetchall()

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All of the block's changes are made, or none."""
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db

    @contextmanager
    def snapshot(self) -> Iterator[tuple[int, int]]:
        """Reads in the block see one state of the file. Yields a token that differs after any change."""
        with self._explained(), self._db:
            self._db.execute("BEGIN DEFERRED")
            self.rows("SELECT 1 FROM meta")
            yield self.rows("PRAGMA data_version")[0][0], self._db.total_changes

    def _is_blank(self) -> bool:
        marks = self.rows("SELECT * FROM pragma_application_id, pragma_user_version")
        return marks == [(0, 0)] and not self.rows("SELECT 1 FROM sqlite_master")

    def _check_format(self) -> None:
        if self.rows("PRAGMA application_id") != [(APPLICATION_ID,)]:
            raise self._foreign()
        if self.format > FORMAT_VERSION:
            raise IndexFileError(
                f"{self.name}: this index has format {self.format}, and this gpuworkers reads up to format "
                f"{FORMAT_VERSION}. Upgrade gpuworkers, or make a new index."
            )

    def _foreign(self) -> IndexFileError:
        return IndexFileError(f"{self.name}: this is not a gpuworkers index. Name another file.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise self._foreign() from None
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_CORRUPT:
                remedy = "Restore it from a backup, or make a new index."
            else:
                remedy = (
                    "An index needs a folder that exists and can be written to, on a local disk with room."
                )
            raise IndexFileError(f"{self.name}: {error}. {remedy}") from error
