"""The one table of those who wait in a sending process. Threads, coroutines and greenlets wait on it alike.

Whatever reads from Redis delivers here: `live_sender.py` the events of live calls, `broker/listener.py`
stored results, and `broker/parts.py` stored parts. Callers never read for themselves, so a stalled Redis
cannot hold one past its deadline.
"""

import os
import threading
from collections.abc import Hashable, Iterable
from typing import Any

from .waiter import Waiter, hand_over


class Mailbox:
    """An address is whatever names the thing waited for: a live call's number, or a result's key."""

    def __init__(self) -> None:
        self.id = os.urandom(16).hex()
        self._waiters: dict[Hashable, tuple[Waiter, ...]] = {}
        self._lock = threading.RLock()  # A generator that is collected removes its waiter at any point.

    def __contains__(self, address: Hashable) -> bool:
        return address in self._waiters

    def add(self, waiter: Waiter, *addresses: Hashable) -> None:
        with self._lock:
            for address in addresses:
                self._waiters[address] = (*self._waiters.get(address, ()), waiter)

    def remove(self, waiter: Waiter, *addresses: Hashable) -> None:
        with self._lock:
            for address in addresses:
                waiters = self._waiters.get(address, ())
                if waiters == (waiter,):
                    del self._waiters[address]
                elif waiters:
                    self._waiters[address] = tuple(each for each in waiters if each is not waiter)

    def deliver(self, deliveries: Iterable[tuple[Hashable, Any]]) -> None:
        """What nobody waits for is dropped."""
        waiters = self._waiters.get
        hand_over([(waiter, what) for address, what in deliveries for waiter in waiters(address, ())])
