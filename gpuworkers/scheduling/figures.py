"""What a worker measures of itself: its rate for the router, and what `status` and the metrics show."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

WEIGHT = 0.2
"""Of the newest batch in each moving average."""

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
BOUNDS: dict[str, Sequence[float]] = {"wait": _SECONDS, "run": _SECONDS, "size": _SIZES}
"""By histogram, the largest value of each bucket. One more bucket takes whatever is above them all."""
_SUMS = {"wait": "wait_seconds", "run": "run_seconds", "size": "items"}

Histogram = tuple[dict[float, float], float]
"""The count in each bucket, by its bound and in order; and the sum of all the values."""


def _bucket_names(histogram: str) -> list[str]:
    """They are stored under these names, which still mean the same if a release adds a bound."""
    return [f"{histogram}:{bound}" for bound in (*BOUNDS[histogram], "inf")]


def histograms_in(totals: Mapping[str, float]) -> dict[str, Histogram]:
    """From the sum of some workers' `Figures.totals`."""
    found = {}
    for histogram, total in _SUMS.items():
        names = {*_bucket_names(histogram), *(name for name in totals if name.startswith(f"{histogram}:"))}
        counts = sorted((float(name.partition(":")[2]), totals.get(name, 0)) for name in names)
        found[histogram] = (dict(counts), totals.get(total, 0))
    return found


def _empty_buckets() -> dict[str, list[int]]:
    return {histogram: [0] * (len(bounds) + 1) for histogram, bounds in BOUNDS.items()}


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
    buckets: dict[str, list[int]] = field(default_factory=_empty_buckets)
    """By histogram, the count in each bucket. They go to the model's totals, and not into the record."""
    rate: float | None = None
    """Items a second while the model runs."""
    recent_batch: float | None = None
    recent_wait: float | None = None
    recent_latency: float | None = None

    def add_batch(self, seconds: float, waits: Sequence[tuple[int, float]]) -> None:
        """`waits` has, for each message, its number of items and how long it waited."""
        items, waited, by_wait = 0, 0.0, self.buckets["wait"]
        for count, wait in waits:
            items += count
            waited += count * wait
            by_wait[bisect_left(_SECONDS, wait)] += count
        self.buckets["run"][bisect_left(_SECONDS, seconds)] += 1
        self.buckets["size"][bisect_left(_SIZES, items)] += 1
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
        buckets = {histogram: list(counts) for histogram, counts in self.buckets.items()}
        return replace(self, returns=dict(self.returns), buckets=buckets, rate=rate)

    def totals(self) -> dict[str, float]:
        """All that only grows, and that is added up over a model's workers, past and present."""
        plain = ("items", "failures", "missed_deadlines", "run_seconds", "wait_seconds")
        return {name: getattr(self, name) for name in plain} | {
            name: count
            for histogram, counts in self.buckets.items()
            for name, count in zip(_bucket_names(histogram), counts, strict=True)
        }
