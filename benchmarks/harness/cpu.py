"""CPU time to the nanosecond. /proc counts in steps of 10 ms, which is too coarse for a short run."""

import ctypes
import time
from collections.abc import Iterable

_libc = ctypes.CDLL(None)


def cpu_seconds(pids: Iterable[int]) -> float:
    """The user and system time of these processes, less any that have exited."""
    total, clock = 0.0, ctypes.c_int()
    for pid in pids:
        if _libc.clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            total += time.clock_gettime(clock.value)
    return total
