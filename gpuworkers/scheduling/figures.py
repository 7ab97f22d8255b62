"""What a worker measures of itself: its rate for the router, and what `status` and the metrics show."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

WEIGHT = 0.2
"""Of the newest batch in each moving average."""


def blend(average: float | None, value: float) -> float:
    return value if average is None else average + WEIGHT * (value - average)


@dataclass(kw_only=True)
class Figures:
    """A worker's running totals since it started, and its recent averages."""

    items: int = 0
    failures: int = 0
    missed_deadlines: int = 0
    """Items that it kept from the model, since their deadline had passed."""
    batches: int = 0
    run_seconds: float = 0.0
    wait_seconds: float = 0.0
    """From sending (or a countdown's end) to starting, summed over `items`."""
    loads: int = 0
    restarts: int = 0
    returns: dict[str, int] = field(default_factory=dict)
    """Messages that it fetched and put back, by cause."""
    rate: float | None = None
    """Items a second while the model runs."""
    recent_batch: float | None = None
    recent_wait: float | None = None
    recent_latency: float | None = None

    def add_batch(self, seconds: float, waits: Sequence[tuple[int, float]]) -> None:
        """`waits` has, for each message, its number of items and how long it waited."""
        items, waited = sum(count for count, _ in waits), sum(count * wait for count, wait in waits)
        self.items += items
        self.batches += 1
        self.run_seconds += seconds
        self.wait_seconds += waited
        self.recent_batch = blend(self.recent_batch, items)
        self.recent_wait = blend(self.recent_wait, waited / items)
        self.recent_latency = blend(self.recent_latency, seconds)

    def reading(self, busy_for: float) -> "Figures":
        """A copy. A call that is taking far longer than usual lowers its rate now, and not when it ends."""
        rate = self.recent_batch and self.recent_batch / max(self.recent_latency or 0.0, busy_for, 1e-6)
        return replace(self, returns=dict(self.returns), rate=rate)
