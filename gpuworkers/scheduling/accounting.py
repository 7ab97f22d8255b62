"""Who holds what on a card, and how much is left to hand out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..settings.units import format_size


@dataclass(frozen=True, kw_only=True)
class Card:
    """One reading of a GPU or a MIG slice."""

    uuid: str
    index: int
    """As nvidia-smi numbers it. The slices of one GPU share its index."""
    name: str
    total: int
    """Usable bytes: CUDA's total, without the driver's reserve. Fractions are of this."""
    used: int = 0
    utilisation: int | None = None
    pin: str | None = None
    """What CUDA_VISIBLE_DEVICES must say, where the card has no UUID that CUDA knows."""

    @property
    def label(self) -> str:
        return f"GPU {self.index}" + (f" slice {self.uuid[:12]}" if self.uuid.startswith("MIG-") else "")


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One slot in the ledger."""

    holder: str
    name: str
    size: int
    held: int | None = None
    """What its processes really hold, or None while a load is settling."""
    others_before: int = 0
    """What other programs held when that load began, or else at its last report."""
    job: bool = False
    """Taken by `run` or `reserve`, and not by a worker."""


def other_programs(used: int, claims: Sequence[Claim]) -> int:
    """The bytes that programs outside the ledger hold, by this reading of the card.

    A settling slot may account for anything from none to all of its size, and NVML may be late to show
    it. So the reading from before that load stands, unless even the whole slot cannot explain `used`.
    """
    explained = sum(claim.size if claim.held is None else claim.held for claim in claims)
    return max(0, used - explained, *(claim.others_before for claim in claims if claim.held is None))


def unexplained_use(used: int, mine: Claim, others: Sequence[Claim]) -> int:
    """What a load added to the card, for where NVML's process list does not say. It errs low."""
    theirs = sum(claim.size if claim.held is None else claim.held for claim in others)
    return max(0, min(mine.size, used - mine.others_before - theirs))


@dataclass(frozen=True)
class Account:
    """A card together with its slots."""

    card: Card
    claims: tuple[Claim, ...] = ()
    headroom: int = 0

    @cached_property
    def others(self) -> int:
        """A process that has just died still has its report, which would hide as much of another program."""
        return max(
            [other_programs(self.card.used, self.claims), *(claim.others_before for claim in self.claims)]
        )

    @cached_property
    def reserved(self) -> int:
        return sum(claim.size for claim in self.claims)

    @property
    def capacity(self) -> int:
        """What an empty card could hand out."""
        return self.card.total - self.headroom

    @property
    def free(self) -> int:
        return self.capacity - self.others - self.reserved

    def replicas(self, name: str) -> int:
        return sum(claim.name == name for claim in self.claims)

    def sums(self) -> str:
        taken = [(claim.name, claim.size) for claim in self.claims]
        taken += [("other programs", self.others), ("headroom", self.headroom)]
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in taken if size)
        left = f"{format_size(max(0, self.free))} left of {format_size(self.card.total)}"
        return f"{self.card.label} has {left}" + (f" ({parts})" if parts else "")


def no_room(name: str, memory: int, overhead: int, accounts: Sequence[Account], count: int = 1) -> str:
    """Why a slot was refused, with the sums."""
    size = memory + overhead
    need = (
        f"{name} needs {format_size(size)} (memory {format_size(memory)} + overhead {format_size(overhead)})"
    )
    if count > 1:
        need += f" on each of {count} cards"
    if sum(account.capacity >= size for account in accounts) < count:
        need, remedy = (
            f"{need} and can never fit here",
            "Lower `memory`, or use a host with larger or more cards.",
        )
    else:
        remedy = "Lower `memory` or free a card."
    return f"{need}; {'; '.join(account.sums() for account in accounts)}. {remedy}"
