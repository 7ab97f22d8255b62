"""Objects that own threads or locks, and so must be made in the process that uses them."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Makes an object when a process first asks for it.

    Threads do not survive a fork, and under `gunicorn -k gevent --preload` a lock from before the fork would
    block every greenlet. It goes by the process id, because uWSGI forks without running Python's hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[int, T] = {}
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> T:
        pid = os.getpid()
        if pid not in self._made:
            with self._locks.setdefault(pid, threading.RLock()):
                if pid not in self._made:
                    made = self._make()
                    # A signal handler may have asked meanwhile, and is using the one that it made.
                    self._made = {pid: self._made.get(pid, made)}
        return self._made[pid]
