"""What a row found."""

from dataclasses import dataclass, field

Series = dict[str, list[float]]
"""By label, one figure a round."""


@dataclass(frozen=True)
class RowResult:
    unit: str = ""
    series: Series = field(default_factory=dict)
    """What was measured of each system, in `unit`."""
    figures: Series = field(default_factory=dict)
    """Ratios, and figures whose label gives their unit."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    table: str | None = None
    """Markdown to show, in place of one line a figure."""


def paired_ratios(ours: list[float], theirs: list[float]) -> list[float]:
    """Pairs the figures of each round, so that a drift of the machine cancels out."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def ratios(series: Series, ours: str, *peers: str) -> Series:
    """`ours` over each of the peers, but for those that were skipped."""
    return {f"{ours} / {peer}": paired_ratios(series[ours], series[peer]) for peer in peers if peer in series}
