"""What a child process prints, and how its end is put into words."""

import contextlib
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import IO

LAST_LINES = 40
"""Enough for the stack that a crash prints, and what the task itself printed before it."""
LONGEST_KEPT_LINE = 400
_MARK = b"gpuworkers: this call was in a process that died, so nothing runs beside it:"


def mark_output(task: str) -> None:
    """In a child: have its relay forget the lines so far, which other tasks printed."""
    with contextlib.suppress(OSError):
        os.write(2, b"%s %s\n" % (_MARK, task.encode(errors="replace")))


class OutputRelay:
    """Reads a child's pipe on a thread of its own, passes each line on, and keeps the last few."""

    def __init__(self, pipe: IO[bytes] | None, forward: Callable[[bytes], object]) -> None:
        assert pipe is not None
        self._last: deque[bytes] = deque(maxlen=LAST_LINES)
        self._thread = threading.Thread(
            target=self._relay, args=(pipe, forward), name="gpuworkers-output", daemon=True
        )
        self._thread.start()

    def finish(self) -> str:
        """Call it once the child has exited. Returns the last lines."""
        self._thread.join(1)
        # Python's fault handler ends with a long list of modules, which would crowd out the cause.
        lines = [line for line in list(self._last) if line and not line.startswith(b"Extension modules:")]
        return b"\n".join(lines).decode(errors="replace")

    def _relay(self, pipe: IO[bytes], forward: Callable[[bytes], object]) -> None:
        with pipe:
            while line := pipe.readline(1 << 16):
                if _MARK in line:
                    self._last.clear()
                else:
                    self._last.append(line[:LONGEST_KEPT_LINE].rstrip())
                with contextlib.suppress(OSError):
                    forward(line)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"
