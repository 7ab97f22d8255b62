"""What a process is held to."""

from __future__ import annotations

import functools
import json
import sys
from typing import NamedTuple

VARIABLE = "GPUWORKERS_LIMITS"
"""Carries a job's limits to each Python process that it starts."""


class SlotLimits(NamedTuple):
    cards: list[str]
    """The entries of CUDA_VISIBLE_DEVICES. There are none on the CPU."""
    memory: int
    """The cap on each card, in bytes."""
    fraction: float | None
    """The cap over the total of the largest card."""
    variables: dict[str, str | None]
    """The variables that the cap rests on. None is for one that must stay unset."""
    job: bool
    """A job may choose among its cards, or hide them. A model may not."""

    def dump(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def load(cls, text: str) -> SlotLimits:
        return cls(**json.loads(text))


@functools.lru_cache(maxsize=None)  # noqa: UP033 (Python 3.8 has no functools.cache.)
def warn(text: str) -> None:
    """Each text once, and not through `logging`, which belongs to the program."""
    print(f"gpuworkers: {text}", file=sys.stderr, flush=True)
