"""The host's copy of the ledger: a folder in which each holder shows its slots to those on other brokers.

A holder has two files. It keeps `NAME.lock` locked, so the kernel shows its death, and it replaces
`NAME.json` whole. They lie directly in a sticky folder of root's, where no user can remove another's.
Nobody ever waits for a lock, so a holder that is stopped holds up nobody. See `Ledger.reserve`.
"""

import fcntl
import json
import logging
import os
import pwd
import re
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
import psutil

from ..scheduling.accounting import Claim
from ..scheduling.admission import Ticket
from ..settings.units import KiB

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER_VARIABLE = "GPUWORKERS_LEDGER_DIR"
DEFAULT_FOLDER = Path("/dev/shm")
TICKET_SECONDS = 10.0
"""A place in the line lapses unless it is written again, so that a stopped process does not keep it."""
LARGEST_FILE_BYTES = 256 * KiB
_LOCK_NAME = re.compile(r"gpuworkers\.(?P<holder>\w+)\.\w+\.lock")

Named = TypeVar("Named", Claim, Ticket)


@dataclass(frozen=True, kw_only=True)
class HostEntry:
    """What one holder has on this host. A worker's includes its spare's, so that they swap in one step."""

    version: int = FORMAT_VERSION
    pid: int
    slots: tuple[tuple[str, Claim], ...] = ()
    """Each with its card."""
    line: tuple[Ticket, ...] = ()


def ledger_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)


def why_unshared(folder: Path) -> str | None:
    """Why the host's other users and containers may not see what is written in `folder`, with the remedy."""
    if not folder.is_dir() or not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        return _unshared(f"{folder} is not a folder that this user can write to")
    # Docker, Podman and containerd give that name to the file system that they make for one container.
    mounts = {each.mountpoint: each.device for each in psutil.disk_partitions(all=True)}
    if mounts.get(str(folder)) == "shm" and FOLDER_VARIABLE not in os.environ:
        return _unshared(f"{folder} seems to be this container's own")
    return None


class OtherBrokers:
    """Reads the entries of the live holders that one broker does not know.

    It keeps their locks open. If a holder's files are cleared away, its slots then count until it writes
    them again, and a job that waits for them does not slip in.
    """

    def __init__(self, are_known: Callable[[Sequence[str]], Sequence[bool]]) -> None:
        self._folder, self._are_known = ledger_folder(), are_known
        self._known: set[Path] = set()
        self._last_read: dict[Path, _LastRead] = {}

    def entries(self) -> list[HostEntry]:
        # This comes before the listing, since a holder lets go of its old lock after it has a new one.
        held = {lock: last for lock, last in self._last_read.items() if last.is_held()}
        holders = _live_holders(self._folder, self._known)
        self._known.update(compress(holders, self._are_known(list(holders.values()))))
        read = {lock: entry for lock in holders.keys() - self._known if (entry := _read_entry(lock))}
        for lock, entry in read.items():
            with suppress(OSError):
                held[lock] = _LastRead(lock, entry)
        self._last_read = {lock: last for lock, last in held.items() if lock not in self._known}
        return [*read.values(), *(last.entry for lock, last in self._last_read.items() if lock not in read)]


class _LastRead:
    """A holder's slots, with its lock, which can be tried even when it no longer has a name."""

    def __init__(self, lock: Path, entry: HostEntry) -> None:
        self.entry = replace(entry, line=())
        with opened(lock) as (file, _):
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def is_held(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


def _live_holders(folder: Path, known: set[Path]) -> dict[Path, str]:
    """By its lock file, each live holder that is not in `known`. Files that have gone are taken out of that.

    The files of a dead holder are removed, if they are this user's.
    """
    try:
        names = os.listdir(folder)  # noqa: PTH208  The folder is everybody's, and most names are not ours.
    except OSError:
        return {}
    listed = {folder / name: found["holder"] for name in names if (found := _LOCK_NAME.fullmatch(name))}
    known.intersection_update(listed)
    return {lock: holder for lock, holder in listed.items() if lock not in known and _is_held(lock)}


def _read_entry(lock: Path) -> HostEntry | None:
    """With its user in each record and name. None if it is damaged, or has not been written yet."""
    path = lock.with_suffix(".json")
    try:
        with opened(path) as (file, status):
            document = json.loads(file.read(LARGEST_FILE_BYTES))
        if status.st_uid != lock.lstat().st_uid:
            raise ValueError("its lock is another user's")
        if document["version"] != FORMAT_VERSION:
            raise ValueError("it is of another format, so this gpuworkers may need an upgrade")
        entry = msgspec.convert(document, HostEntry)
        if not all(_is_sound(claim) for _, claim in entry.slots):
            raise ValueError("its sizes are impossible")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        _say_once(f"{path} is passed over ({error}). Its memory counts only as NVML shows it.")
        return None
    user = _user_name(status.st_uid)

    def signed(record: Named) -> Named:
        name = "".join(each if each.isprintable() else "?" for each in record.name)
        return replace(record, user=user, name=f"{name} ({user}, pid {entry.pid})")

    is_fresh = abs(time.time() - status.st_mtime) < TICKET_SECONDS
    return replace(
        entry,
        slots=tuple((card, signed(claim)) for card, claim in entry.slots),
        line=tuple(map(signed, entry.line)) if is_fresh else (),
    )


@dataclass(frozen=True)
class Holding:
    claims: Mapping[str, Claim] = field(default_factory=dict)
    """By card."""
    ticket: Ticket | None = None


class HostFile:
    """One holder's files, which exist while it has a slot or waits for one. Any thread may call it."""

    def __init__(self, holder: str) -> None:
        self._holder, self._folder = holder, ledger_folder()
        self._holdings: dict[str, Holding] = {}
        self._ended: set[str] = set()
        self._writing = threading.Lock()
        self._lock: tuple[Path, BinaryIO] | None = None
        self._written: HostEntry | None = None
        self._written_at = 0.0
        _FILES.add(self)

    def show(self, holdings: Mapping[str, Holding]) -> None:
        """Change what these holders have, in one step. If the folder fails, Redis's ledger still stands."""
        with self._writing:
            self._holdings = {
                holder: each
                for holder, each in {**self._holdings, **holdings}.items()
                if holder not in self._ended
            }
            entry = HostEntry(
                pid=os.getpid(),
                slots=tuple(slot for each in self._holdings.values() for slot in each.claims.items()),
                line=tuple(each.ticket for each in self._holdings.values() if each.ticket),
            )
            try:
                self._write(entry)
            except OSError as error:
                cause = _unshared(f"{self._folder} cannot be written to ({error.strerror})")
                _say_once(why_unshared(self._folder) or cause)

    def end(self, holder: str) -> None:
        """For good, even if another thread is about to show what it had."""
        self._ended.add(holder)
        self.show({})

    def _write(self, entry: HostEntry) -> None:
        is_empty = not entry.slots and not entry.line
        is_lapsing = entry.line and time.monotonic() - self._written_at > TICKET_SECONDS / 10
        with ExitStack() as afterwards:
            # systemd may clear a user's files out of /dev/shm when they log out.
            if self._lock is not None and (is_empty or not self._is_intact(self._lock[0])):
                afterwards.callback(_give_up, *self._lock)
                self._lock = self._written = None
            if not is_empty and (entry != self._written or is_lapsing):
                self._replace(entry)

    def _replace(self, entry: HostEntry) -> None:
        lock, _ = self._lock = self._lock or self._take_lock()
        draft = _draft_of(lock)
        try:
            with _created(draft) as file:
                file.write(json.dumps(msgspec.to_builtins(entry)).encode())
            draft.replace(lock.with_suffix(".json"))
        finally:
            draft.unlink(missing_ok=True)
        self._written, self._written_at = entry, time.monotonic()

    def _take_lock(self) -> tuple[Path, BinaryIO]:
        if warning := why_unshared(self._folder):
            _say_once(warning)
        lock = self._folder / f"gpuworkers.{self._holder}.{os.urandom(8).hex()}.lock"
        return lock, create_locked(lock)

    @staticmethod
    def _is_intact(lock: Path) -> bool:
        return lock.exists() and lock.with_suffix(".json").exists()


_FILES: "weakref.WeakSet[HostFile]" = weakref.WeakSet()


def _let_go_in_a_fork() -> None:
    """A fork that outlived its parent would keep the parent's slots booked."""
    for each in _FILES:
        if each._lock is not None:
            each._lock[1].close()
        each._lock = each._written = None
        each._writing, each._ended = threading.Lock(), {*each._ended, *each._holdings}


os.register_at_fork(after_in_child=_let_go_in_a_fork)


def create_locked(path: Path) -> BinaryIO:
    """It is locked before it has its name, or another process might clear it away as a dead holder's."""
    draft = _draft_of(path)
    file = _created(draft, mode=0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.fchmod(file.fileno(), 0o644)
        draft.replace(path)
    except OSError:
        file.close()
        draft.unlink(missing_ok=True)
        raise
    return file


def _draft_of(path: Path) -> Path:
    """Nobody can guess it, and so nobody can put a file in its way."""
    return path.with_suffix(f".{os.urandom(8).hex()}.new")


def _created(path: Path, mode: int = 0o644) -> BinaryIO:
    """With that mode whatever the umask, since other users must read it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    os.fchmod(descriptor, mode)
    return os.fdopen(descriptor, "wb")


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, os.stat_result]]:
    """Anyone may have made it, so it may be a link, or a pipe that would never answer."""
    with open(
        path, "rb", opener=lambda name, how: os.open(name, how | os.O_NOFOLLOW | os.O_NONBLOCK)
    ) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a plain file")
        yield file, status


def _is_held(lock: Path) -> bool:
    try:
        with opened(lock) as (file, status):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    if status.st_uid == os.geteuid():
        _remove(lock)
    return False


def _remove(lock: Path) -> None:
    for path in (lock.with_suffix(".json"), lock):
        with suppress(OSError):
            path.unlink()


def _give_up(lock: Path, file: BinaryIO) -> None:
    """Closing alone would leave it locked, if a fork made by C code has the file open."""
    _remove(lock)
    with file:
        fcntl.flock(file, fcntl.LOCK_UN)


def _is_sound(claim: Claim) -> bool:
    sizes = (claim.size, claim.held or 0, claim.booked or 0, claim.others_before)
    return all(0 <= size < 2**63 for size in sizes)


@cache
def _user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"


def _unshared(cause: str) -> str:
    return (
        f"{cause}, so pools on other brokers may book the same memory of a card. Give all that share the "
        f"card one Redis, or set {FOLDER_VARIABLE} to a folder of the host that they all can write to."
    )


@cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)
