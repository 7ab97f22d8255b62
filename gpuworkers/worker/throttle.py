"""The part of the state machine that keeps tasks to their rate limits."""

import math

from ..scheduling import batching
from . import events
from .agenda import Agenda
from .delivery import ReturnCause, throttled
from .sizes import Sizes
from .table import FETCHED, STAGED, Table


class Throttle:
    """A call that has no turn waits in its task's side queue, where it holds up no other."""

    def __init__(self, table: Table, sizes: Sizes, agenda: Agenda) -> None:
        self.rates: dict[str, float] = {}
        """By task, in calls a second."""
        self.next_turn: dict[str, float] = {}
        """By task, when its next batch may start."""
        self._table, self._sizes, self._agenda = table, sizes, agenda

    def advance(self) -> None:
        for name in self.rates:
            if (spare := self.spare_turns(name)) < 0:
                calls = [
                    held for held in self._table.by_state[FETCHED].values() if held.delivery.name == name
                ]
                self._table.hand_back(calls[spare:], ReturnCause.RATE_LIMIT, side_queue=throttled(name))

    def spare_turns(self, name: str) -> int:
        """How many more calls of a task with a rate limit may start now. Below zero, it holds too many."""
        turns = max(1, int(min(self.rates[name] * batching.BURST_SECONDS, self._sizes.capacity())))
        is_taken = any(delivery.name == name for delivery in self._table.deliveries(STAGED))
        if self.rates[name] < math.inf and (
            is_taken or self._agenda.now < self.next_turn.get(name, -math.inf)
        ):
            turns = 0
        return turns - sum(delivery.name == name for delivery in self._table.deliveries(FETCHED))

    def _on_rate_limits(self, event: events.RateLimits) -> None:
        """A lifted limit stays as an infinite one, so that the calls set aside under it are fetched."""
        self.rates = dict.fromkeys(self.rates, math.inf) | dict(event.rates)
        self.next_turn = {
            name: min(turn, self._agenda.now + 1 / self.rates[name]) for name, turn in self.next_turn.items()
        }
