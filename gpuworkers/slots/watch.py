"""Watches one process in its slots: what it holds, and whether it must end for that."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..devices.inventory import Inventory
from ..scheduling.accounting import Card, Claim, other_programs
from ..settings.units import MiB, format_size
from .request import SlotRequest
from .usage import SETTLE_SECONDS, Usage, is_running

logger = logging.getLogger(__name__)

REPORT_STEP_BYTES = 16 * MiB


class MemoryWatch:
    """Made before the process starts. It needs only NVML, so it goes on working while Redis is away."""

    def __init__(
        self, inventory: Inventory, cards: Sequence[Card], before: "MemoryWatch | None" = None
    ) -> None:
        self.in_framework: int | None = None
        """What the framework says that it holds."""
        self.crowding: Mapping[str, str] = {}
        """By card, the name of a neighbour that has asked it to give way."""
        self.must_end = False
        self._inventory, self._cards = inventory, cards
        self._usage = {card.uuid: Usage(inventory.processes(card.uuid)) for card in cards}
        self._loaded: tuple[int, float] | None = None
        self._enforcement_known: bool = before is not None and before._enforcement_known

    @property
    def in_framework_on_each(self) -> int | None:
        """The framework speaks of its first card. Taken for another's, that could hide a program there."""
        return self.in_framework if len(self._cards) == 1 else None

    def loaded(self, pid: int) -> None:
        """From now on `pid` and its descendants are what uses the slots."""
        self._loaded = (pid, time.monotonic())

    def held_by(self, pid: int, card: str) -> int | None:
        usage = self._usage.get(card)
        return usage.by_process(pid, self._inventory.processes(card)) if usage else None

    def overrun(self, request: SlotRequest) -> str | None:
        """If the loaded process must end for being past its slot: how to report that.

        It must with `enforce`, and else once a neighbour has run out of memory for it.
        """
        crowding = self.crowding
        if not (request.enforce or crowding) or self._loaded is None:
            return None
        pid, since = self._loaded
        for card in self._cards:
            held = self.held_by(pid, card.uuid)
            self._enforcement_known |= held is not None
            if held is not None and held > request.size and (request.enforce or card.uuid in crowding):
                self.must_end = True
                why = "by `enforce`" if request.enforce else f"when {crowding[card.uuid]} ran out of memory,"
                return (
                    f"was ended {why} for holding {held // MiB:,} MiB on {card.label}, past its "
                    f"slot of {request.size // MiB:,} MiB (memory {format_size(request.memory)} + "
                    f"overhead {format_size(request.overhead)})"
                )
        listed = all(self._inventory.lists_processes(card.uuid) for card in self._cards)
        if not listed or time.monotonic() - since >= SETTLE_SECONDS:
            self.warn_if_unenforced(request)
        return None

    def warn_if_unenforced(self, request: SlotRequest) -> None:
        """Say once that `enforce` has had no figure to go by. On the CPU there is nothing to enforce."""
        if request.enforce and self._cards and not self._enforcement_known:
            self._enforcement_known = True
            logger.warning(
                "The slot of %s cannot be enforced while NVML has no figures for its process. Either it has "
                "not used the card, or this is WSL2 or a container that needs the host's process ids "
                "(docker run --pid=host).",
                request.name,
            )

    def measured(self, request: SlotRequest, card: Card, claim: Claim, others: Sequence[Claim]) -> Claim:
        """`claim`, brought up to date with this reading of its card."""
        if self._loaded is None or not is_running(self._loaded[0]):
            return claim
        pid, since = self._loaded
        held = self.held_by(pid, card.uuid)
        if held is None:
            if time.monotonic() - since < SETTLE_SECONDS:
                return replace(claim, held=None)
            usage = self._usage[card.uuid]
            held = usage.by_difference(card.used, claim, others, self.in_framework_on_each, request.overhead)
        if claim.held is None or abs(held - claim.held) >= REPORT_STEP_BYTES:
            claim = replace(claim, held=held)
        if held > claim.size:
            if not request.enforce:
                logger.warning(
                    "%s holds %s more than its slot of %s on %s. The slot is raised, and the process "
                    "will be ended if a neighbour runs out of memory for it. Give it more `overhead`.",
                    *(claim.name, format_size(held - claim.size), format_size(claim.size), card.label),
                )
            claim = replace(claim, size=held + REPORT_STEP_BYTES, held=held, booked=request.size)
        theirs = other_programs(card.used, [*others, claim])
        is_news = abs(theirs - claim.others_before) >= REPORT_STEP_BYTES
        return replace(claim, others_before=theirs) if is_news else claim
