"""How every row measures: warm up, size the work, then take turns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..harness.rig import Rig
from ..results import RowResult
from ..workloads.functions import Workload

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Conditions:
    workload: Workload
    quick: bool = False
    card: str | None = None
    """Its UUID."""
    weights: Path | None = None
    rounds: int = 5

    @property
    def repeats(self) -> int:
        return min(2, self.rounds) if self.quick else self.rounds

    @property
    def caption(self) -> str:
        if self.quick:
            return "Quick run: the figures mean nothing."
        return f"Median and range of {self.repeats} rounds."

    @property
    def seconds(self) -> float:
        """The length that one timed run aims at."""
        return 0.1 if self.quick else 1.5


Row = Callable[[Rig, Conditions], RowResult]
"""Its docstring is its title."""


def sized(
    rate_of: Callable[[int], float], seconds: float, *, step: int, most: float = math.inf
) -> Callable[[], float]:
    """`rate_of` at a count that lasts about `seconds`, in whole `step`s. Finding it is the warm-up."""
    count = step
    rate_of(count)
    while count / (rate := rate_of(count)) < seconds / 8 and 4 * count <= most:
        count *= 4
    return partial(rate_of, step * max(1, round(min(rate * seconds, most) / step)))


def interleave(measures: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Each repeat measures every system once, and begins with a different one."""
    names = list(measures)
    series: dict[str, list[T]] = {name: [] for name in names}
    for repeat in range(repeats):
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            series[name].append(measures[name]())
    return series
