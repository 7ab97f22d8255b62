"""Where large values wait: a folder if one is configured, else Redis keys of their own.

In a folder, a file's modification time is when it expires, by Redis's clock. No other folder is ever used,
whatever a message names.
"""

import contextlib
import fcntl
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..calls.envelope import Packer, Unpacker
from ..calls.payload import Buffer, Payload, Reference
from ..errors import GpuWorkersError, PayloadError
from ..settings.units import KiB, MiB, format_size
from .connection import Broker

IN_REDIS = "redis"
REDIS_LIMIT_BYTES = 256 * MiB
GRACE_SECONDS = 30
"""How long a payload outlives its message, for a duplicate that may be on its way."""
UNCLAIMED_SECONDS = 7 * 86400
"""How long one waits for its task to run. It is what removes those whose message was purged."""
FOREVER_SECONDS = 10 * 365 * 86400

_ID = re.compile(r"[0-9a-f]{32}")
_WRITE_BYTES = 2 * MiB
_SUFFIX = ".payload"


def _is_well_formed(value: Any) -> bool:
    """References come from messages, which may hold anything."""
    match value:
        case [str(name), str()]:
            return bool(_ID.fullmatch(name))
    return False


class Payloads:
    """Writes, reads and expires payloads. It has no state of its own, so any thread may use it."""

    def __init__(self, folder: Path | None, broker: Callable[[], Broker]) -> None:
        self.folder = folder
        self._broker = broker
        self._where = IN_REDIS if folder is None else str(folder)

    def packer(self, *, native: bool = False) -> Packer:
        return Packer(self._where, native=native)

    def for_live_call(self, data: bytes, seconds: float) -> Payload:
        return Payload(self._where, [data], seconds, is_durable=False)

    def store(self, payload: Payload) -> None:
        pipeline = self._broker().pipeline() if self.folder is None else None
        self.stage(pipeline, payload)
        if pipeline is not None:
            pipeline.execute()
        self.sync([payload])

    def stage(self, pipeline: Any, payload: Payload) -> None:
        """`store`, by commands that are added to a pipeline of the broker's. A file is written at once.

        Follow it with `sync`, which takes far less time for many files together than for each in turn.
        """
        if self.folder is None:
            self._stage_key(pipeline, payload.id, payload.parts, payload.seconds)
        else:
            self._write_file(self._path(*payload.reference), payload)

    def sync(self, staged: Iterable[Payload]) -> None:
        """Put files on the disk, with their expiry and their names. If that fails, they are all removed."""
        if self.folder is None or not (paths := [self._path(*p.reference) for p in staged if p.is_durable]):
            return
        with _removed_on_error(self.folder, paths):
            for path in (*paths, self.folder):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def read(self, name: str, where: str) -> bytes:
        if where == IN_REDIS:
            broker = self._broker()
            data: bytes | None = broker.command("GET", broker.keys("payload", name))
            if data is None and broker.has_sentinel:  # A master that was just replaced still answers reads.
                data = broker.run("read_payload", name)
            if data is None:
                raise PayloadError(f"Payload {name} has expired, or Redis has lost it. Send the task again.")
            return data
        path = self._path(name, where)
        try:
            return path.read_bytes()
        except OSError as error:
            cause = (
                f"{path.name}, which was written to {where}, has expired or is not there ({error.strerror})"
            )
            raise _out_of_reach(path.parent, cause) from None

    def read_many(self, references: Iterable[Reference]) -> dict[str, bytes]:
        """By id, those that are in Redis, in one round trip. Any other is left for `read` to find or miss."""
        names = list({name for name, where in filter(_is_well_formed, references) if where == IN_REDIS})
        if not names:
            return {}
        broker = self._broker()
        found = broker.command("MGET", *(broker.keys("payload", name) for name in names))
        return {name: data for name, data in zip(names, found, strict=True) if data is not None}

    def unpacker(self, known: Mapping[str, bytes] = {}) -> Unpacker:
        """`known` holds payloads that have been read already, by id."""
        return Unpacker(lambda name, where: known.get(name) or self.read(name, where))

    def unpack(self, value: Any) -> Any:
        return self.unpacker().unpack(value)

    def keep(self, references: Sequence[Reference], seconds: float) -> None:
        """Set how much longer payloads live. At zero they go now."""
        in_redis = any(where == IN_REDIS for _, where in filter(_is_well_formed, references))
        pipeline = self._broker().pipeline() if in_redis else None
        self.stage_keep(pipeline, references, seconds)
        if pipeline is not None:
            pipeline.execute()

    def stage_keep(self, pipeline: Any, references: Iterable[Reference], seconds: float) -> None:
        """`keep`, by commands that are added to a pipeline of the broker's. Files are seen to at once."""
        for name, where in filter(_is_well_formed, references):
            if where == IN_REDIS:
                pipeline.expire(self._broker().keys("payload", name), int(seconds))
            else:
                with contextlib.suppress(OSError, PayloadError):
                    self._keep_file(self._path(name, where), seconds)

    def sweep(self) -> None:
        """Remove expired files, unless another process is doing so."""
        if self.folder is None:
            return
        with contextlib.suppress(OSError), (self.folder / ".sweep").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            expired = self._now() - GRACE_SECONDS
            for entry in os.scandir(self.folder):
                with contextlib.suppress(OSError):
                    if entry.name.endswith(_SUFFIX) and entry.stat().st_mtime < expired:
                        Path(entry).unlink()

    def check(self) -> None:
        """Raise unless this process can use the folder."""
        if self.folder is not None and not os.access(self.folder, os.R_OK | os.W_OK | os.X_OK):
            raise _out_of_reach(self.folder, "it is missing, or not open to this user")

    def _path(self, name: str, where: str) -> Path:
        if not _ID.fullmatch(name):
            raise PayloadError(f"{name!r} is not the id of a payload.")
        if self.folder is None:
            raise PayloadError(
                f"A value is in the folder {where}, but {socket.gethostname()} has no `payload_dir`. "
                "Give every sender and worker the same `payload_dir`, or give it to none."
            )
        return self.folder / (name + _SUFFIX)  # Not `where`: hosts may mount one volume at different paths.

    def _now(self) -> float:
        """Hosts share the folder, and must agree on when a file expires."""
        with contextlib.suppress(GpuWorkersError):
            return time.time() + self._broker().clock.offset()
        return time.time()

    def _keep_file(self, path: Path, seconds: float) -> None:
        if seconds <= 0:
            path.unlink()
        elif seconds <= GRACE_SECONDS:
            os.utime(path)  # Unlike setting a time, this needs no ownership. The sweep adds the grace.
        else:
            now = self._now()
            os.utime(path, (now, now + seconds - GRACE_SECONDS))

    def _stage_key(self, pipeline: Any, name: str, parts: Sequence[Buffer], seconds: float) -> None:
        if (size := sum(map(len, parts))) > REDIS_LIMIT_BYTES:
            raise PayloadError(
                f"{format_size(size)} is over the {format_size(REDIS_LIMIT_BYTES)} that one call may put in "
                "Redis. Pass a path, or set `payload_dir` to a folder that senders and workers share."
            )
        pipeline.set(self._broker().keys("payload", name), b"".join(parts), ex=max(1, int(seconds)))

    def _write_file(self, path: Path, payload: Payload) -> None:
        with _removed_on_error(path.parent, [path]):
            # Few writes, since each one passes the GIL to and from the thread that feeds the card.
            with path.open("wb", buffering=min(max(payload.size, KiB), _WRITE_BYTES)) as file:
                file.writelines(payload.parts)
                if payload.is_durable and sys.platform == "linux":
                    file.flush()  # The advice sets the disk going, so `sync` waits for all files at once.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._keep_file(path, payload.seconds)


@contextlib.contextmanager
def _removed_on_error(folder: Path, paths: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()
        raise _out_of_reach(folder, error.strerror) from None


def _out_of_reach(folder: Path, cause: str | None) -> PayloadError:
    return PayloadError(
        f"{socket.gethostname()} cannot use the payload directory {folder}: {cause}. Mount one volume "
        "there on every sender and worker, or unset `payload_dir` to pass large values through Redis."
    )
