"""The host RAM that parked models keep, as the workers of a host show it to each other.

Each keeps one locked file in the host ledger's folder, so the kernel shows its death. The file holds a number
of bytes, and its name has the format's version and the time at which it was made.
"""

import fcntl
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from ..devices.cpu import cgroup_files
from ..devices.host_ledger import create_locked, ledger_folder, opened
from ..settings.units import format_size

_PREFIX = "gpuworkers-parked-1"
_NAME = re.compile(rf"{_PREFIX}\.\d{{20}}\.\w+")
_DIGITS = 20


def default_limit() -> int:
    """A quarter of the host's RAM, or of what a container or a systemd unit may have."""
    limits = cgroup_files("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return int(min([psutil.virtual_memory().total, *(int(text) for (text,) in limits if text != "max")])) // 4


class ParkedMemory:
    """One worker's share. First come, first served: it stands if it and all earlier ones fit the limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._folder = ledger_folder()
        self._file: tuple[Path, BinaryIO] | None = None

    def claim(self, size: int) -> str | None:
        """Take a share or change its size. If that is refused, there is none, and it returns why."""
        try:
            if self._file is None or not self._file[0].exists():  # systemd may clear /dev/shm.
                self.release()
                path = self._folder / f"{_PREFIX}.{time.time_ns():0{_DIGITS}d}.{os.urandom(8).hex()}"
                self._file = path, create_locked(path)
            path, file = self._file
            os.pwrite(file.fileno(), b"%0*d" % (_DIGITS, size), 0)
            names = [name for name in os.listdir(self._folder) if _NAME.fullmatch(name)]  # noqa: PTH208
            earlier = sum(_share(self._folder / name) for name in names if name < path.name)
        except OSError as error:
            self.release()
            return f"{self._folder} cannot be written to ({error.strerror})."
        if earlier + size <= self.limit:
            return None
        self.release()
        return (
            f"It needs {format_size(size)} of the host's RAM, and other parked models keep "
            f"{format_size(earlier)} of the {format_size(self.limit)} that `parked_memory` allows. Raise it."
        )

    def release(self) -> None:
        if self._file is not None:
            (path, file), self._file = self._file, None
            with suppress(OSError):
                path.unlink()
            file.close()


def _share(path: Path) -> int:
    """Anyone may have made the file. That of a dead worker is removed, if it is this user's."""
    with suppress(OSError), opened(path) as (file, _):
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(text) if (text := file.read(_DIGITS)).isdigit() else 0
        path.unlink()
    return 0
