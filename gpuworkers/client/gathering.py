"""Joins live calls that are made together into as few `Call`s as may be, and numbers them. It does no I/O."""

import itertools
from collections.abc import Hashable

from msgspec import Struct

from ..broker.outbox import Message
from ..calls.call import MOST_CALLS, Call
from ..calls.parent import Parent
from ..settings.units import MiB
from .binding import Target

FULL_BYTES = 32 * MiB
"""A `Call` takes no row that would bring it past this, so only a row that is alone can meet a limit."""


_blocks = itertools.count(1)


class Pending(Struct, eq=False):
    """A `Call` as its sender keeps it, until each of its rows has been answered or given up."""

    block: int
    call: Call
    target: Target
    size: int
    unanswered: set[int]
    messages: list[Message] = []
    """Those that Redis may have for it."""
    is_accepted: bool = False
    was_lost: bool = False
    """It has been sent again once, because a payload was missing."""
    late: int = 0
    """How many of its callers have given up at their deadline."""
    parents: dict[int, Parent] | None = None
    """By number, the call of an async task that awaits each row."""

    def wanted(self) -> list[Call]:
        """Its unanswered rows. One whose caller has been refused or has given up must not be sent again."""
        call = self.call
        if len(self.unanswered) == call.count:
            return [call]
        runs = itertools.groupby(range(call.count), lambda row: call.first + row in self.unanswered)
        return [call.part(rows[0], rows[-1] + 1) for is_wanted, run in runs if is_wanted and (rows := [*run])]


def block_of(number: int) -> int:
    """Each `Call` has a block of numbers to itself."""
    return number // MOST_CALLS


class Gatherer:
    """One thread at a time uses it."""

    def __init__(self) -> None:
        self.gathered: list[Pending] = []
        self._filling: dict[Hashable, Pending] = {}

    def add(self, target: Target, call: Call, most_rows: int) -> tuple[Pending, int]:
        """Takes over a call of one row. Returns what it is now part of, and its number."""
        terms, size = call.terms(), len(call.rows[0])
        pending = self._filling.get(terms)
        if pending is not None and _has_room(pending, call, size, most_rows):
            joined = pending.call
            number = joined.first + joined.count
            joined.rows += call.rows
            joined.count += 1
            joined.sent, joined.cost = call.sent, max(joined.cost, call.cost)
            pending.size += size
            pending.unanswered.add(number)
            return pending, number
        block = next(_blocks)
        number = call.first = block * MOST_CALLS
        pending = self._filling[terms] = Pending(block, call, target, size + len(call.keywords), {number})
        self.gathered.append(pending)
        return pending, number


def _has_room(pending: Pending, call: Call, size: int, most_rows: int) -> bool:
    joined = pending.call
    if joined.count >= min(most_rows, MOST_CALLS) or pending.size + size > FULL_BYTES:
        return False
    return not call.cost or pending.target.spec.within_budget(joined.count + 1, max(joined.cost, call.cost))
