"""Ends a family of processes when its owner lets go or dies, even by kill -9.

A small guard process waits on a pipe from the owner. When the pipe closes it kills the process groups
that it was told of, and every process that inherited the tether's mark in its environment, which
catches those that moved to a session of their own. The guard is this file, run with no imports but
the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_MARK_PREFIX = "GPUWORKERS_TETHER_"
_PATIENCE_SECONDS = 10


def untethered_environment() -> dict[str, str]:
    """The environment for a process that must outlive this one's family."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_MARK_PREFIX)}


class Tether:
    def __init__(self) -> None:
        self._mark = _MARK_PREFIX + os.urandom(8).hex()
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, self._mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=untethered_environment(),
            start_new_session=True,
            bufsize=0,
        )

    def spawn(
        self, command: list[str], env: dict[str, str], *, own_session: bool = True, **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Start a tethered process. In a session of its own, it does not hear the terminal's Ctrl-C."""
        process = subprocess.Popen(
            command, env=env | {self._mark: "1"}, start_new_session=own_session, **options
        )
        self._tell(-process.pid if own_session else process.pid)
        return process

    def adopt_future_children(self) -> None:
        """Tether whatever this process starts from now on."""
        os.environ[self._mark] = "1"
        os.register_at_fork(after_in_child=self._report_fork)

    def cut(self) -> None:
        """Kill the family, and return once it is gone."""
        assert self._guard.stdin is not None
        self._guard.stdin.close()
        self._guard.wait()

    def _tell(self, target: int) -> None:
        assert self._guard.stdin is not None
        self._guard.stdin.write(b"%d\n" % target)

    def _report_fork(self) -> None:
        """A fork shows no mark, and its copy of the pipe would keep the guard waiting."""
        assert self._guard.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._tell(os.getpid())
            self._guard.stdin.close()


def _birth(target: int) -> bytes | None:
    """Tells a process from a later one with the same id. A group has none."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{target}/stat").read_bytes().rpartition(b") ")[2].split()[19]
    return None


def _marked(mark: bytes) -> list[int]:
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark in environ.read_bytes():
                found.append(int(environ.parent.name))
    return found


def _guard(mark: bytes) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    births = {int(line): _birth(int(line)) for line in sys.stdin}
    targets = [target for target, birth in births.items() if birth == _birth(target)]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        for target in targets:
            with contextlib.suppress(OSError):
                os.kill(target, signal.SIGKILL)
        if not (targets := _marked(mark)):
            return
        time.sleep(0.005)


if __name__ == "__main__":
    _guard(sys.argv[1].encode() + b"=")
