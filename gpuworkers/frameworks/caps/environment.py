"""Keeps the program from changing the variables that its pin and its cap rest on."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from .limits import SlotLimits, warn

PIN = "CUDA_VISIBLE_DEVICES"
_ORDER = "CUDA_DEVICE_ORDER"
_NO_CARD = ("", "-1")

_limits: SlotLimits | None = None
_holder_pid = 0


def set_environment(changes: Mapping[str, str | None]) -> None:
    """None removes a variable."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def narrowed(cards: Sequence[str], wanted: str | None, *, may_hide: bool) -> str | None:
    """The pin that `wanted` means if the slot's `cards` are all that there is. None if it means another."""
    entries = [] if wanted is None else [entry.strip() for entry in wanted.split(",")]
    if entries and entries[0] in _NO_CARD:
        return "" if may_hide or not cards else None
    names = {str(place): card for place, card in enumerate(cards)}
    names.update((card, card) for card in cards)
    if not entries or any(entry not in names for entry in entries):
        return None
    return ",".join(names[entry] for entry in entries)


def _allowed(name: str, wanted: str | None) -> str | None:
    """What the variable becomes when the program asks for `wanted`. None is unset."""
    limits = _limits
    if limits is None or (name != PIN and name not in limits.variables):
        return wanted
    if name == PIN:
        # A fork of a model, such as a data loader, may keep off the card. The model itself may not.
        value = narrowed(limits.cards, wanted, may_hide=limits.job or os.getpid() != _holder_pid)
        if value is not None:
            return value
        value = ",".join(limits.cards)
    else:
        value = limits.variables[name]
    if wanted not in (value, None):
        warn(f"{name}={wanted} is ignored, since it would take this process out of its slot.")
    return value


class _HeldEnviron(type(os.environ)):  # type: ignore[misc]
    def __setitem__(self, name: str, wanted: str) -> None:
        self.encodevalue(wanted)  # Raises the usual TypeError for what is not text.
        self._change(name, wanted)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._change(name, None)

    def clear(self) -> None:
        for name in list(self):  # The inherited method would go on until nothing is left.
            del self[name]

    def _change(self, name: str, wanted: str | None) -> None:
        value = _allowed(name, wanted)
        if value is not None:
            super().__setitem__(name, value)
        elif name in self:
            super().__delitem__(name)


def hold(limits: SlotLimits) -> None:
    global _limits, _holder_pid
    _limits, _holder_pid = limits, os.getpid()
    os.environ.__class__ = _HeldEnviron
    for name in (PIN, *limits.variables):  # A parent process may have changed them.
        os.environ._change(name, os.environ.get(name))  # type: ignore[attr-defined]


def held_pin() -> dict[str, str]:
    """The variables that say which cards this process is on. An index means a card only in one order."""
    if _limits is None:
        return {}
    order = _limits.variables.get(_ORDER)
    return {PIN: ",".join(_limits.cards), **({_ORDER: order} if order else {})}


def release() -> None:
    global _limits
    _limits = None
