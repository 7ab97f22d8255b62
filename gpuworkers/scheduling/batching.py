"""Which waiting calls run next, and how far ahead a worker reaches."""

from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from math import inf
from typing import Protocol, TypeVar

HOLD_SECONDS = 0.25
"""How long a worker keeps what it has fetched but cannot start. Another worker may be idle."""
AHEAD_SECONDS = 0.2
"""How long before the running batch is expected to end the next one is fetched."""
LAST_FETCH_SECONDS = 0.003
"""How long before the running batch is expected to end the next one is filled up, if it is short."""
LONGEST_HEAD_START_SECONDS = 0.004
QUICK_WORK_SECONDS = 0.02
MOST_QUICK_CALLS = 64
POLL_SECONDS = 0.1
"""An idle worker looks this often for what rings no bell: a sibling's queue, or a countdown's end."""
TOP_UP_SECONDS = 0.05
"""How long a short batch waits for a fetch, when more calls are known to be queued."""
BURST_SECONDS = 0.1
"""A task with a rate limit may start this long's worth of calls in one batch."""
LIKE_COST_RATIO = 2
"""The costliest item of a batch costs at most this many times the cheapest, which is padded to match it."""


class Batchable(Protocol):
    @property
    def key(self) -> Hashable:
        """Equal for calls that may share a batch."""

    @property
    def items(self) -> int:
        """More than one for a message that carries several calls."""

    @property
    def cost(self) -> float:
        """That of its costliest item, or 0 for a task with no `cost`."""


C = TypeVar("C", bound=Batchable)
Budget = Callable[[int, float], bool]
"""Whether so many items, the costliest of which costs so much, are within `max_cost`."""


def next_batch(waiting: Sequence[C], limit: int, budget: Budget | None = None) -> list[C]:
    """The first call, so that none starves, and the next ones that can go with it in `limit` items."""
    first = waiting[0]
    batch, items, cheapest, costliest = [first], first.items, first.cost, first.cost
    for call in islice(waiting, 1, None):
        if items >= limit:
            break
        if call.key != first.key or items + call.items > limit:
            continue
        if budget is not None:
            low, high = min(cheapest, call.cost), max(costliest, call.cost)
            if high > LIKE_COST_RATIO * low or not budget(items + call.items, high):
                continue
            cheapest, costliest = low, high
        batch.append(call)
        items += call.items
    return batch


def has_room(batch: Sequence[Batchable], limit: int, budget: Budget | None = None) -> bool:
    """Whether one more item like these could join them."""
    items = sum(call.items for call in batch)
    return items < limit and (budget is None or budget(items + 1, max(call.cost for call in batch)))


def fetch_size(batch: int, seconds_a_call: float | None) -> int:
    """One batch; or, of unbatched calls so quick that a fetch each would be the cost, a few at once."""
    if batch > 1 or not seconds_a_call:
        return batch
    return max(1, min(MOST_QUICK_CALLS, int(QUICK_WORK_SECONDS / seconds_a_call)))


def head_start(batch_seconds: float) -> float:
    """How long a batch that follows another at once has the GIL to itself.

    A call begins with its own Python, and waits for the card only later. Storing the last batch and
    reading the next cost it nothing while it waits, but their whole length before that.
    """
    return min(LONGEST_HEAD_START_SECONDS, batch_seconds / 4)


def reach_ahead_at(started: float, expected_seconds: float | None) -> float:
    """When to fetch the batch that follows one started at `started`."""
    return started + max(0.0, (expected_seconds or 0.0) - AHEAD_SECONDS)


def top_up_at(started: float, expected_seconds: float) -> float:
    """When to fill up the batch that follows one started at `started`. Never, if that one is too brief."""
    return started + expected_seconds - LAST_FETCH_SECONDS if expected_seconds > LAST_FETCH_SECONDS else inf
