"""CPU time to the nanosecond. /proc counts in steps of 10 ms, which is too coarse for a short run."""

import ctypes
import time
from collections.abc import Iterable
from contextlib import suppress

_libc = ctypes.CDLL(None)


class CpuMeter:
    """Counts the user and system time of some processes, from when it is made."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._before = _seconds_by_pid(pids)

    def seconds(self) -> float:
        """One that has exited since, as Redis's child does after rewriting its log, counts for nothing."""
        return sum(now - self._before[pid] for pid, now in _seconds_by_pid(self._before).items())


def _seconds_by_pid(pids: Iterable[int]) -> dict[int, float]:
    found, clock = {}, ctypes.c_int()
    for pid in pids:
        if _libc.clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            with suppress(OSError):  # It exited just now.
                found[pid] = time.clock_gettime(clock.value)
    return found
