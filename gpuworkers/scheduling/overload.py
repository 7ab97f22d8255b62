"""When a caller whom `max_waiting` has refused should try again."""

from collections.abc import Sequence
from statistics import fmean

SOONEST_SECONDS = 0.1
LATEST_SECONDS = 60.0
UNMEASURED_SECONDS = 1.0
UNSTAFFED_SECONDS = 5.0
"""With no worker that takes work, nothing moves before one has loaded."""
ROOM = 0.25
"""The share of the limit that should be free by then, since all who were refused come back together."""


def retry_after(calls: int, limit: int, rates: Sequence[float], workers: int) -> float:
    """`calls` would have been waiting. `rates` are items a second, of a sample of the `workers`."""
    if not rates:
        return UNMEASURED_SECONDS if workers else UNSTAFFED_SECONDS
    seconds = (calls - (1 - ROOM) * limit) / (fmean(rates) * workers)
    return round(min(LATEST_SECONDS, max(SOONEST_SECONDS, seconds)), 1)
