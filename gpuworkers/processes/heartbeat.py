"""A file that each worker and each `up` keeps fresh, so that a probe needs neither Redis nor the app.

Beside it lies a lock file that the process holds. The kernel drops the lock however the process ends,
which tells a dead process from a stuck one even in a restarted container, where process ids repeat.
"""

import contextlib
import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ..settings.home import home, state_folder

if TYPE_CHECKING:
    from ..broker.records import Holder

HEARTBEAT_FOLDER = "pulses"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    kind: str
    name: str
    pid: int
    state: str
    models: Sequence[str]
    """A worker's model, or those that `up` keeps a worker for."""
    served: bool
    """Whether it has finished starting."""
    broker: bool
    """Whether Redis took its last renewal."""
    busy_for: float
    stalled_for: float
    """Since its loop last turned."""
    time: float
    """By the monotonic clock, which all processes of a host share and nobody can set."""


class HeartbeatFile:
    def __init__(self) -> None:
        self._path = state_folder(HEARTBEAT_FOLDER) / f"{_prefix()}{os.urandom(8).hex()}.json"
        self._lock: IO[str] | None = None

    def beat(
        self, holder: "Holder", *, broker: bool, stalled_for: float, served: bool, models: Sequence[str] = ()
    ) -> None:
        beat = Heartbeat(
            kind=holder.kind,
            name=holder.name,
            pid=holder.pid,
            state=holder.state or "loading",
            models=[holder.model] if holder.model else models,
            served=served,
            broker=broker,
            busy_for=holder.busy_for,
            stalled_for=stalled_for,
            time=time.monotonic(),
        )
        with contextlib.suppress(OSError):  # A full disk must not end the lease that this beats with.
            if self._lock is None:
                self._begin()
            draft = self._path.with_suffix(".new")
            draft.write_text(json.dumps(asdict(beat)))
            draft.replace(self._path)

    def stop(self) -> None:
        _remove(self._path)
        if self._lock is not None:
            self._lock.close()

    def _begin(self) -> None:
        self._lock = self._path.with_suffix(".lock").open("w")
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        for path in _paths():
            if not _is_alive(path):
                _remove(path)


def read_heartbeats() -> list[Heartbeat]:
    """The last beat of each live process on this host. It changes nothing on disk."""
    beats = []
    for path in filter(_is_alive, _paths()):
        with contextlib.suppress(FileNotFoundError):
            beats.append(Heartbeat(**json.loads(path.read_text())))
    return sorted(beats, key=lambda beat: (beat.kind, beat.name))


def _prefix() -> str:
    """Hosts may share a home folder, and releases may share a host."""
    return f"v{FORMAT_VERSION}@{socket.gethostname()}@"


def _paths() -> Iterator[Path]:
    return (path for path in (home() / HEARTBEAT_FOLDER).glob("*.json") if path.name.startswith(_prefix()))


def _is_alive(path: Path) -> bool:
    try:
        with path.with_suffix(".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # The lock is held. Or the file system has no locks, and the dead then show as stuck.
        return True
    return False


def _remove(path: Path) -> None:
    for suffix in (".json", ".new", ".lock"):
        with contextlib.suppress(OSError):
            path.with_suffix(suffix).unlink()
