"""The Redis that gpuworkers runs by itself when no broker is configured.

Each process that uses it holds a shared lock on one file, which the kernel drops however the process
ends. A keeper process runs the server for as long as anyone holds that lock. The data stays on disk.
"""

import atexit
import fcntl
import hashlib
import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO
from urllib.parse import quote

from ..errors import BrokerError
from ..processes.tether import untethered_environment
from ..settings.home import state_folder
from .binary import find_or_install

START_SECONDS = 120
STOP_SECONDS = 10
_LONGEST_SOCKET_PATH = 100
_KEEPER_MODULE = "gpuworkers.broker.keeper"

_joining = threading.Lock()
_memberships: dict[Path, IO[str]] = {}


class PrivateRedis:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or state_folder("broker")
        self.socket = _socket_path(self.folder)
        self.url = f"redis+socket://{quote(str(self.socket))}"
        self.log = self.folder / "redis.log"

    def lock_file(self, name: str) -> IO[str]:
        return (self.folder / f"{name}.lock").open("a")

    def join(self) -> None:
        """Make sure that the server runs until this process ends."""
        with _joining:
            if self.folder in _memberships:
                return
            membership = self.lock_file("users")
            fcntl.flock(membership, fcntl.LOCK_SH)  # Waits while a keeper is shutting down.
            with self.lock_file("start") as starting:
                fcntl.flock(starting, fcntl.LOCK_EX)
                self._start()
            _memberships[self.folder] = membership
            atexit.register(self._leave, os.getpid())

    def answers(self) -> bool:
        try:
            with socket.socket(socket.AF_UNIX) as client:
                client.settimeout(1)
                client.connect(str(self.socket))
                client.sendall(b"PING\r\n")
                return client.recv(64).startswith(b"+PONG")
        except OSError:
            return False

    def _start(self) -> None:
        keeper = None
        if not self._locked("keeper") and not self.answers():
            with self.log.open("w") as log:
                keeper = subprocess.Popen(
                    [sys.executable, "-P", "-m", _KEEPER_MODULE, str(self.folder), find_or_install()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=untethered_environment(),
                    start_new_session=True,
                )
            threading.Thread(target=keeper.wait, name="gpuworkers-keeper", daemon=True).start()
        deadline = time.monotonic() + START_SECONDS
        while not self.answers():
            if time.monotonic() > deadline or (keeper is not None and keeper.returncode is not None):
                last = " ".join(self.log.read_text(errors="replace").splitlines()[-3:])
                raise BrokerError(
                    f"The private Redis did not start: {last} See {self.log}, or set CELERY_BROKER_URL."
                )
            time.sleep(0.01)

    def _leave(self, pid: int) -> None:
        """The last user waits for the server to stop, so that nothing is left running behind it."""
        if pid != os.getpid():
            return
        _memberships.pop(self.folder).close()
        deadline = time.monotonic() + STOP_SECONDS
        while self.folder.exists() and time.monotonic() < deadline and self._locked("keeper"):
            if self._locked("users") and not self._locked("users", fcntl.LOCK_SH):
                return  # Others still use it: only a keeper that is stopping holds this lock alone.
            time.sleep(0.01)

    def _locked(self, name: str, mode: int = fcntl.LOCK_EX) -> bool:
        with self.lock_file(name) as file:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def _socket_path(folder: Path) -> Path:
    path = folder / "redis.sock"
    # The kernel limits a socket's path, and Celery's readers of URLs disagree about escapes.
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH and quote(os.fsencode(path)) == str(path):
        return path
    short = Path("/tmp" if Path("/tmp").is_dir() else tempfile.gettempdir()) / f"gpuworkers-{os.getuid()}"
    short.mkdir(mode=0o700, exist_ok=True)
    found = short.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise BrokerError(
            f"{short} is open to other users. Remove it, or set GPUWORKERS_HOME to a short path."
        )
    return short / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.sock"
