"""Caps RMM, the allocator of cuDF, cuML and the rest of RAPIDS, whichever resource the program chooses.

Each card's resource is kept under a limit on the bytes in use. A pool holds more than is in use, by default
half of the card from the start, so pools are sized within the cap too.
"""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

from .limits import SlotLimits

_ALIGNMENT_BYTES = 256

_cap = _cards = 0


def cap(rmm: Any, limits: SlotLimits) -> None:
    global _cap, _cards
    is_first, _cap = not _cap, limits.memory // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES
    _cards = len(limits.cards)
    if is_first:
        _intercept(rmm)
    _hold_each_card(rmm.mr)


def _hold_each_card(mr: Any) -> None:
    for device in range(_cards):  # None of this starts CUDA.
        mr.set_per_device_resource(device, mr.get_per_device_resource(device))


def _intercept(rmm: Any) -> None:
    mr, reinitialize = rmm.mr, rmm.reinitialize
    set_for_device, set_current = mr.set_per_device_resource, mr.set_current_device_resource
    available = getattr(mr, "available_device_memory", None)  # From 24.08.

    class PoolMemoryResource(mr.PoolMemoryResource):  # type: ignore[name-defined]
        def __new__(
            cls, upstream_mr: Any, initial_pool_size: Any = None, maximum_pool_size: Any = None
        ) -> Any:
            return super().__new__(cls, upstream_mr, *_pool_sizes(initial_pool_size, maximum_pool_size))

    @functools.wraps(reinitialize)
    def reinitialize_within_cap(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(reinitialize).bind(*args, **kwargs).arguments
        sizes = _pool_sizes(given.pop("initial_pool_size", None), given.pop("maximum_pool_size", None))
        reinitialize(**given, initial_pool_size=sizes[0], maximum_pool_size=sizes[1])
        _hold_each_card(mr)

    rmm.reinitialize, mr.PoolMemoryResource = reinitialize_within_cap, PoolMemoryResource
    mr.set_per_device_resource = lambda device, mr: set_for_device(device, _limited(rmm.mr, mr))
    mr.set_current_device_resource = lambda mr: set_current(_limited(rmm.mr, mr))
    if available is not None:  # Libraries size their pools by it.
        mr.available_device_memory = lambda: tuple(min(size, _cap) for size in available())


def _limited(mr: Any, resource: Any) -> Any:
    """One that only adapts a limited resource stays as it is, since its maker may ask for it back."""
    below = resource
    while not (isinstance(below, mr.LimitingResourceAdaptor) and below.get_allocation_limit() <= _cap):
        if not hasattr(below, "get_upstream"):
            return mr.LimitingResourceAdaptor(resource, _cap)
        below = below.get_upstream()
    return resource


def _pool_sizes(initial: int | str | None, maximum: int | str | None) -> tuple[int, int]:
    most = _cap if maximum is None else min(_bytes(maximum), _cap)
    first = most // 2 // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES if initial is None else _bytes(initial)
    return min(first, most), most


def _bytes(size: int | str) -> int:
    """RMM takes text such as "2GiB" too, and does not export its parser."""
    if not isinstance(size, str):
        return int(size)
    found = re.fullmatch(r" *([\d.]+) *(?:([kmgtp])(i?))?b? *", size.lower())
    if found is None:
        raise ValueError(f"Cannot read {size!r} as the size of a pool. Write it like '2GiB'.")
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgtp".index(prefix or " "))
