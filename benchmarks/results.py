"""What a row found, and how it stands against its targets."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

Series = dict[str, list[float]]
"""For each system, one figure a repeat."""
Relation = Literal["at least", "above", "at most"]


@dataclass(frozen=True)
class Check:
    label: str
    values: list[float]
    """One a repeat. There are none if a peer was skipped."""
    relation: Relation | None = None
    """None for a figure that is only reported."""
    target: float = 0

    @property
    def verdict(self) -> Literal["met", "missed", "skipped", "measured"]:
        if not self.values:
            return "skipped"
        if self.relation is None:
            return "measured"
        median = statistics.median(self.values)
        met = {
            "at least": median >= self.target,
            "above": median > self.target,
            "at most": median <= self.target,
        }
        return "met" if met[self.relation] else "missed"


@dataclass(frozen=True)
class RowResult:
    unit: str = ""
    series: Series = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None


def ratio(
    series: Series, ours: str, theirs: str, relation: Relation | None = None, target: float = 0
) -> Check:
    """Pairs the figures of each repeat, so that a drift of the machine cancels out."""
    pairs = zip(series[ours], series[theirs], strict=True) if theirs in series else ()
    return Check(f"{ours} / {theirs}", [a / b for a, b in pairs], relation, target)
