"""Sizes and durations, as people type them."""

import math
import re

from ..errors import ConfigError

KiB, MiB, GiB = 2**10, 2**20, 2**30

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z%]*)")
_BYTES = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        (("ms",), 0.001),
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hour", "hours"), 3600),
        (("d", "day", "days"), 86400),
    )
    for name in names
}


def _split(value: object) -> tuple[float, str]:
    if isinstance(value, float) and 0 <= value < math.inf:  # Its text may have an exponent.
        return value, ""
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    return (float(match[1]), match[2]) if match else (math.nan, "?")


def parse_size(value: object) -> int:
    """Bytes in "2GiB", "2048M" (both binary) or "2 GB" (decimal)."""
    number, unit = _split(value)
    if unit in _BYTES:
        return round(number * _BYTES[unit])
    if number == 0:
        return 0
    if unit == "%" or (unit == "" and number < 1):
        raise ConfigError(
            f"{value!r} is a fraction, which means something else on every card. "
            'Give a size such as "2GiB": the fraction is worked out from each card\'s total.'
        )
    if unit == "":
        raise ConfigError(f'{value!r} has no unit, so it could be bytes, MiB or GiB. Write it like "2GiB".')
    raise ConfigError(
        f'{value!r} is not a size. Write it like "2GiB" or "1.5G" '
        "(K, M, G, KiB, MiB and GiB are binary; KB, MB and GB are decimal)."
    )


def parse_duration(value: object) -> float:
    """Seconds in 90, "90s", "5m" or "1.5h"."""
    number, unit = _split(value)
    if unit not in _SECONDS:
        raise ConfigError(f'{value!r} is not a duration. Give seconds, or write it like "30s", "5m" or "1h".')
    return number * _SECONDS[unit]


def format_size(size: float) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if abs(size) >= unit:
            return f"{round(size / unit, 2):g} {name}"
    return f"{size:g} B"
