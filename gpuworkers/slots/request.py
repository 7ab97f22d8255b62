"""What a holder asks of the ledger."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from ..scheduling.accounting import Account, Claim, no_room
from ..scheduling.admission import Ticket
from ..scheduling.placement import ReplicaSpec
from ..settings.schema import ModelSettings


@dataclass(frozen=True, kw_only=True)
class SlotRequest:
    name: str
    memory: int
    overhead: int
    cards: Sequence[str]
    """The UUIDs that will do. None at all means the CPU."""
    count: int = 1
    """It gets a slot on this many of them, or on none."""
    model: str | None = None
    prefer: str | None = None
    """UUIDs, with commas between them."""
    most_replicas: int | None = None
    """A lapsed slot is not taken back once others have made up this many."""
    enforce: bool = False
    """Whether its holder ends a process that outgrows the slot."""
    expected: Sequence[ReplicaSpec] = ()
    """One of each of the app's other models. If it can, it leaves room for those that are not loaded."""

    @property
    def size(self) -> int:
        return self.memory + self.overhead

    def sized_for(self, other: "SlotRequest | ModelSettings") -> "SlotRequest":
        return replace(self, memory=other.memory, overhead=other.overhead, enforce=other.enforce)

    def ticket(self, holder: str, since: float, headroom: int, *, extra: bool) -> Ticket:
        return Ticket(
            holder=holder,
            name=self.name,
            size=self.size,
            cards=tuple(self.cards),
            since=since,
            count=self.count,
            job=self.model is None,
            prefer=self.prefer,
            extra=extra,
            headroom=headroom,
        )

    def claim(self, holder: str, account: Account) -> Claim:
        """The slot that it is granted on that card."""
        return Claim(
            holder=holder,
            name=self.name,
            size=self.size,
            others_before=account.others,
            pin=account.least_used_pin(),
            job=self.model is None,
        )

    def resized(self, claim: Claim) -> Claim:
        """`claim` at this size. One that was raised to more stays so."""
        if claim.booked is not None and claim.size > self.size:
            return replace(claim, booked=self.size)
        return replace(claim, size=self.size, booked=None)

    def is_shut_out(self, drained: Set[str]) -> bool:
        """Whether too few of its cards are in service."""
        return bool(self.cards) and len(set(self.cards) - drained) < self.count

    @property
    def drained_refusal(self) -> str:
        cause = "Every card that it may use is drained"
        if self.count > 1:
            cause = f"It needs {self.count} cards, and too many of those that it may use are drained"
        return f"{cause}. Put one back with `gpuworkers drain GPU --undo`."

    def refusal(self, accounts: Sequence[Account]) -> str:
        """Why it was granted none of these cards."""
        if sum(account.admits(self.size) for account in accounts) >= self.count:
            return f"{self.name} is behind others in the line for a card. See `gpuworkers status`."
        return no_room(self.name, self.memory, self.overhead, accounts, self.count)
