"""Caps PyTorch as it starts CUDA, and keeps the program from raising the cap."""

from __future__ import annotations

import os
import re
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from .environment import set_environment
from .limits import SlotLimits, warn

OPTION = "per_process_memory_fraction"
OPTION_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""The first hides the second when both are set."""
_FIRST_RELEASE_WITH_OPTION = (2, 10)


def with_option(fraction: float | None) -> dict[str, str | None]:
    """The allocator's variables with `fraction` as their one memory fraction, or with none."""
    options = {
        name: [each for each in os.environ.get(name, "").split(",") if each and OPTION not in each]
        for name in OPTION_VARIABLES
    }
    if fraction is not None:
        older, newer = OPTION_VARIABLES
        options[older if options[older] else newer].append(f"{OPTION}:{fraction:.6f}")
    return {name: ",".join(each) or None for name, each in options.items()}


class Cap:
    def __init__(self, limits: SlotLimits) -> None:
        self._limits = limits
        self._by_option = False

    def before_import(self, spec: ModuleSpec) -> None:
        """A job's several cards are capped by the option where it is known, and older releases stop at it.

        A call would start a context on each card, in a process that may only ever use one. A model uses
        them all, and calls give it the whole cap on a smaller card too.
        """
        has_several = self._limits.job and len(self._limits.cards) > 1
        self._by_option = has_several and _release(spec) >= _FIRST_RELEASE_WITH_OPTION
        set_environment(with_option(self._limits.fraction if self._by_option else None))

    def after_import(self, torch: Any) -> None:
        cuda = torch.cuda
        set_fraction = getattr(cuda.set_per_process_memory_fraction, "uncapped", None)
        set_fraction = set_fraction or cuda.set_per_process_memory_fraction

        def most(device: Any) -> float:
            return min(1.0, self._limits.memory / int(cuda.get_device_properties(device).total_memory))

        def set_within_cap(fraction: float, device: Any = None) -> None:
            cap = most(cuda.current_device() if device is None else device)
            if fraction > cap:
                warn(f"PyTorch was asked for {fraction:.1%} of a card, and gets the cap of {cap:.1%}.")
            set_fraction(min(fraction, cap), device)

        def cap_each_card() -> None:
            in_effect = next(filter(None, map(os.environ.get, OPTION_VARIABLES)), "")
            if self._by_option and OPTION in in_effect:
                return
            chosen = cuda.current_device()
            for device in range(cuda.device_count()):
                set_fraction(most(device), device)
            cuda.set_device(chosen)  # Setting a card's fraction may make it the current one.

        set_within_cap.uncapped = set_fraction  # type: ignore[attr-defined]
        cuda.set_per_process_memory_fraction = cuda.memory.set_per_process_memory_fraction = set_within_cap
        cuda._lazy_call(cap_each_card)


def _release(spec: ModuleSpec) -> tuple[int, ...]:
    from importlib import metadata

    for found in metadata.distributions(name="torch", path=[str(Path(spec.origin or "").parent.parent)]):
        return tuple(map(int, re.findall(r"\d+", found.version)[:2]))
    return ()
