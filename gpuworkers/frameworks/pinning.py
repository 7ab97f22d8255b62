"""Pins and caps a process to its slot."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..devices.cpu import thread_environment
from ..devices.hiding import cards_are_hidden, reveal_cards
from ..errors import DeviceError
from ..scheduling.accounting import Card, memory_fraction
from ..slot import Slot
from . import ADAPTERS, cuda, numbering
from .base import card_places
from .caps import SlotLimits
from .caps.environment import held_pin, set_environment
from .caps.limits import VARIABLE as LIMITS_VARIABLE
from .caps.torch import with_option

Changes = Mapping[str, str | None]

_STARTUP_FOLDER = Path(__file__).parent / "caps" / "startup"


def slot_on(cards: Sequence[Card], name: str, memory: int, threads: int, framework: str = "other") -> Slot:
    return Slot(
        name=name,
        gpu=cards[0].uuid if cards else None,
        gpus=tuple(card.uuid for card in cards),
        memory_limit=memory,
        memory_fraction=memory_fraction(memory, cards),
        threads=threads,
        framework=framework,
    )


def model_environment(slot: Slot, cards: Sequence[Card]) -> Changes:
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(_pins(cards)),
        numbering.INDICES_VARIABLE: ",".join(_indices(cards)),
        **thread_environment(slot.threads),
        **ADAPTERS[slot.framework].environment(slot),
        LIMITS_VARIABLE: None,  # Those of a job that started the worker.
    }


def job_limits(slot: Slot, cards: Sequence[Card]) -> SlotLimits:
    """The caps of every framework, for a program that may use any."""
    pins, variables = numbering.pin(_pins(cards), _indices(cards))
    for adapter in ADAPTERS.values():
        variables |= adapter.environment(slot)
    return SlotLimits(pins, slot.memory_limit, slot.memory_fraction, variables, job=True)


def job_environment(limits: SlotLimits) -> Changes:
    """Each Python that starts in it holds itself to `limits`. In other programs, only the variables cap."""
    changes = {"CUDA_VISIBLE_DEVICES": ",".join(limits.cards), **limits.variables}
    if not limits.cards:
        return changes
    search_path = os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    return (
        changes | with_option(limits.fraction) | {LIMITS_VARIABLE: limits.dump(), "PYTHONPATH": search_path}
    )


def changed(environment: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**environment, **changes}.items() if value is not None}


def cuda_has_started() -> bool:
    return any(adapter.has_started_cuda() for adapter in ADAPTERS.values()) or cuda.driver_has_started()


def pin_this_process(slot: Slot, changes: Changes, remedy: str) -> None:
    """Pin a process that is already running, which works only until something starts CUDA."""
    too_late = DeviceError(f"CUDA is already initialised in this process, so it cannot be pinned. {remedy}")
    if slot.gpu is not None and cuda_has_started():
        raise too_late
    was_hidden = cards_are_hidden()
    reveal_cards()
    set_environment(changes)
    if slot.gpu is not None and was_hidden and cuda.has_found_no_card():
        raise too_late
    if "torch" in sys.modules and "OMP_NUM_THREADS" in changes:  # It read the variable when it was imported.
        sys.modules["torch"].set_num_threads(slot.threads)


def require_pin() -> None:
    """Raise if the pin did not hold, or was changed by a way that `os.environ` does not guard."""
    for name, held in held_pin().items():
        if (found := cuda.variable_as_cuda_sees_it(name)) != held:
            raise DeviceError(
                f"The app, its hook or a library changed {name} from {held!r} to {found!r}, so the model "
                "may not be on the card that it booked. Remove that, and choose cards with `gpus`."
            )
    if 0 < (seen := cuda.cards_found()) < (booked := len(card_places())):
        raise DeviceError(
            f"CUDA shows this process only {seen} of the {booked} cards that it booked, as it may with MIG "
            "slices. Choose whole cards with `gpus`, or lower `cards`."
        )


def _pins(cards: Sequence[Card]) -> list[str]:
    # Jetson's UUID has no prefix, and CUDA would read its first digits as an index.
    return [
        card.pin or (card.uuid if card.uuid.startswith(("GPU-", "MIG-")) else str(card.index))
        for card in cards
    ]


def _indices(cards: Sequence[Card]) -> list[str]:
    return [str(card.index) for card in cards]
