"""A model's real rate and its callers' latency, from what its workers have counted in the last minutes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .figures import BOUNDS

STEP_SECONDS = 5
KEPT_SECONDS = 300
RATE_SECONDS = 10
LATENCY_SECONDS = 60
"""These two say how far back the present figures look, beside the step that is under way."""

_LATENCY = "latency:"


@dataclass(frozen=True)
class TrafficStep:
    seconds: float
    counts: Mapping[str, float]
    """By how much the model's totals grew in it."""


@dataclass(frozen=True, kw_only=True)
class Traffic:
    items_per_second: float
    failures_per_second: float
    latency_p50: float | None
    latency_p99: float | None
    """These two are None if no call was answered."""


def is_traffic(total: str) -> bool:
    return total in ("items", "failures") or total.startswith(_LATENCY)


def present(steps: Sequence[TrafficStep]) -> Traffic:
    """`steps` end with the one that is under way."""
    return _traffic(steps[-1 - RATE_SECONDS // STEP_SECONDS :], steps[-1 - LATENCY_SECONDS // STEP_SECONDS :])


def history(steps: Sequence[TrafficStep]) -> list[Traffic]:
    """Of each step that is over."""
    return [_traffic([step], [step]) for step in steps[:-1]]


def _traffic(for_rates: Sequence[TrafficStep], for_latency: Sequence[TrafficStep]) -> Traffic:
    def rate(name: str) -> float:
        return sum(step.counts.get(name, 0) for step in for_rates) / sum(step.seconds for step in for_rates)

    latencies: Counter[float] = Counter()
    for step in for_latency:
        for name, count in step.counts.items():
            if name.startswith(_LATENCY):
                latencies[float(name.removeprefix(_LATENCY))] += int(count)
    return Traffic(
        items_per_second=rate("items"),
        failures_per_second=rate("failures"),
        latency_p50=_quantile(latencies, 0.5),
        latency_p99=_quantile(latencies, 0.99),
    )


def _quantile(counts: Counter[float], share: float) -> float | None:
    """The middle of the bucket that it falls in. `counts` are by each bucket's upper bound."""
    bounds, left = BOUNDS["latency"], share * counts.total()
    for upper in sorted(counts):
        if (left := left - counts[upper]) <= 0:
            below = bisect_left(bounds, upper)
            return ((bounds[below - 1] if below else 0.0) + min(upper, bounds[-1])) / 2
    return None
