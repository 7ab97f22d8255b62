"""Lets an idle worker sleep until a list has a message, without taking it."""

import select
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from .connection import REDIS_ERRORS, Broker
from .pipeline import Ahead
from .wire import Command, Wire

BELL_SECONDS = 60
"""How long a ring is kept for a worker that is busy, or has died."""


class Doorbell:
    """`BLMOVE list list RIGHT RIGHT` blocks until there is a message, and leaves it where it was.

    It needs one socket a list, and no help from senders. Behind each waits a push to the worker's own list,
    its bell, so that one command can block on them all. Every fetch empties the bell. A ring can be lost with
    its connection, so the worker polls as well. Only the thread that fetches uses it.
    """

    def __init__(self, broker: Broker, holder: str) -> None:
        self.has_rung = False
        """Whether the last wait ended before its time."""
        self._broker, self._holder, self._pool = broker, holder, broker.redis.connection_pool
        self._bell = broker.keys("bell", holder)
        self._wires: dict[str, Wire] = {}
        self._armed: dict[int, str] = {}
        """By descriptor, the lists whose sockets are blocked or have an unread ring."""
        self._poller = select.poll()

    def wait(self, lists: Sequence[str], seconds: float) -> None:
        """Until one of `lists` has a message, or `seconds` have passed."""
        self._arm(lists, seconds)
        self.has_rung = bool(self._poller.poll(seconds * 1000))

    def wait_ahead(self, lists: Sequence[str], seconds: float) -> Ahead:
        """The same wait, but in Redis, which runs the command behind it without another round trip."""
        self._arm(lists, seconds)
        wait, meanwhile = ("BLPOP", self._bell, seconds + 0.01), partial(self._end_within, seconds)
        return lambda command: self._broker.round_trip([wait, command], meanwhile)

    def prepare(self, lists: Sequence[str]) -> None:
        """Do now, while the model is busy, what the next wait would begin with."""
        try:
            self._arm(lists, 0)
        except REDIS_ERRORS:  # The next wait meets the same error, and reports it.
            self.reset()

    def reset(self) -> None:
        """Drop the connections, which may be broken or lead to a former master."""
        for wire in self._wires.values():
            wire.connection.disconnect()
            self._pool.release(wire.connection)
        self._wires, self._armed, self._poller = {}, {}, select.poll()

    def _end_within(self, seconds: float, wire: Wire) -> None:
        """Redis notices a timeout up to 100 ms late, which is too late for a countdown."""
        self.has_rung = wire.has_data(seconds)
        if not self.has_rung:
            ring(self._broker, self._holder)

    def _arm(self, lists: Sequence[str], seconds: float) -> None:
        if sum([self._is_refused(descriptor) for descriptor, _ in self._poller.poll(0)]):
            time.sleep(seconds)  # A full Redis refuses BLMOVE at once, which must not become a busy loop.
        for name in set(lists).difference(self._armed.values()):
            if name not in self._wires:
                self._wires[name] = Wire(self._pool.get_connection())
            wire = self._wires[name]
            wire.write([("BLMOVE", name, name, "RIGHT", "RIGHT", 0), *_ringing(self._bell)])
            self._armed[wire.fileno()] = name
            self._poller.register(wire, select.POLLIN)

    def _is_refused(self, descriptor: int) -> bool:
        self._poller.unregister(descriptor)
        moved, *_ = self._wires[self._armed.pop(descriptor)].read(3)
        return isinstance(moved, Exception)


def ring(broker: Broker, holder: str) -> None:
    """End a worker's wait in Redis. If Redis refuses, the wait ends by its own timeout."""
    with suppress(*REDIS_ERRORS):
        broker.round_trip(_ringing(broker.keys("bell", holder)))


def _ringing(bell: str) -> list[Command]:
    return [("LPUSH", bell, 1), ("EXPIRE", bell, BELL_SECONDS)]
