"""From measurements to a recommendation. Nothing here runs a model."""

import math
from collections.abc import Callable, Mapping

from ..settings.units import MiB

WORTHWHILE_GAIN = 1.05
NEAR_BEST = 0.9
PRECISION = 1.1
"""The search ends when a cap that works is within this factor of one that does not."""
MARGIN = 1.1
LEAST_CAP_BYTES = 32 * MiB


def batch_sizes(most: int) -> list[int]:
    return [*(2**power for power in range((most - 1).bit_length())), most]


def has_levelled_off(rates: Mapping[int, float]) -> bool:
    """Whether the last two sizes brought nothing. One is too few, since padding makes steps."""
    measured = [rates[size] for size in sorted(rates)]
    return len(measured) > 2 and max(measured[-2:]) < WORTHWHILE_GAIN * max(measured[:-2])


def best_batch(rates: Mapping[int, float]) -> int:
    """The last tenth of the rate would cost twice the memory and twice the latency."""
    return min(size for size, rate in rates.items() if rate >= NEAR_BEST * max(rates.values()))


def with_margin(size: int) -> int:
    """A tenth more, rounded up by at most a thirty-second to a figure that reads well."""
    roomy = math.ceil(size * MARGIN)
    step = max(MiB, 1 << max(0, roomy.bit_length() - 6))
    return -(-roomy // step) * step


def smallest_cap(works: Callable[[int], bool], guess: int, ceiling: int) -> int:
    """Nearly the least cap that `works`, given that `ceiling` does. Each try costs a load.

    A framework's own peak is only a guess: it leaves out fragmentation, and it includes scratch space that
    was taken because it was there. So the search strides away from the guess, and then bisects.
    """
    fails, enough = int(LEAST_CAP_BYTES / PRECISION), ceiling
    cap, stride = float(guess), PRECISION
    while enough > fails * PRECISION + MiB:
        if not fails < cap < enough:
            cap = math.sqrt(fails * enough)
        tried = round(cap / MiB) * MiB
        if not fails < tried < enough:
            tried = (fails // MiB + 1) * MiB
        if works(tried):
            enough, cap = tried, tried / stride
        else:
            fails, cap = tried, tried * stride
        stride = min(stride**2, 4.0)
    return enough
