"""Whose turn it is for a slot, and which models give way when there is no room."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .accounting import Account, Claim
from .placement import ReplicaSpec, choose

MIN_STAY_SECONDS = 1.0
BUSY_STAYS = 3
"""A model that still has work keeps its slot for this many minimum stays while another waits."""


@dataclass(frozen=True, kw_only=True)
class Ticket:
    """A request for a slot, and its place in the line."""

    holder: str
    name: str
    size: int
    cards: tuple[str, ...]
    since: float
    count: int = 1
    job: bool = False
    prefer: str | None = None
    """UUIDs, with commas between them."""
    awaits: tuple[str, ...] = ()
    """Its holder's word for where room is coming. Others may see too few of its cards to tell."""
    extra: bool = False
    """For a model that already has the replicas it must have. It displaces only dormant models."""
    headroom: int | None = None
    """Its pool's, which may not be that of the pool that reads it."""
    user: str | None = None
    """Whose it is, if it waits through another broker. It cannot displace this broker's models."""


@dataclass(frozen=True, kw_only=True)
class Resident:
    """A worker that holds a slot and may be parked."""

    loaded_for: float
    load_seconds: float
    idle_for: float
    """Zero while it has work."""
    spare: int
    """How many replicas its model has above `replicas.min`."""
    leaving: bool = False
    """It has been asked to go, or is on its way out."""

    @property
    def stay(self) -> float:
        """Staying at least as long as the load took keeps a card from spending its time on loads."""
        return max(MIN_STAY_SECONDS, self.load_seconds)

    @property
    def may_leave(self) -> bool:
        return self.loaded_for >= (self.stay if self.idle_for else BUSY_STAYS * self.stay)

    @property
    def dormant(self) -> bool:
        """Idle for longer than a pause between two tasks, after which it would be straight back."""
        return self.idle_for >= self.stay


def admit(
    ticket: Ticket,
    accounts: Sequence[Account],
    line: Sequence[Ticket],
    residents: Mapping[str, Resident],
    expected: Sequence[ReplicaSpec] = (),
) -> list[Account]:
    """The cards that `ticket` gets now: `count` of them, or none. It leaves room for `expected` if it can."""
    expected = () if ticket.extra else expected  # An extra replica gives way to them.
    replica = ReplicaSpec(ticket.name, ticket.size, frozenset(ticket.cards), ticket.count)
    preferred = (ticket.prefer or "").split(",")
    return choose(_open_to(ticket, accounts, line, residents), replica, expected, preferred)


def evict(
    ticket: Ticket, accounts: Sequence[Account], line: Sequence[Ticket], residents: Mapping[str, Resident]
) -> list[str]:
    """The workers to park so that `ticket` fits: idle before busy, least recently used first."""
    victims = _eviction(ticket, _open_to(ticket, accounts, line, residents), residents)
    return [claim.holder for claim in victims or ()]


def awaited(ticket: Ticket, accounts: Sequence[Account], residents: Mapping[str, Resident]) -> list[str]:
    """The cards on which models will give way to `ticket` in time, if enough of them can do so together."""
    reachable = _with_room_to_come(ticket, accounts, residents, jobs_end=False)
    after_their_stays = {holder: replace(each, loaded_for=math.inf) for holder, each in residents.items()}
    if _eviction(ticket, reachable, after_their_stays) is None:
        return []
    return [account.card.uuid for account in reachable]


def _open_to(
    ticket: Ticket, accounts: Sequence[Account], line: Sequence[Ticket], residents: Mapping[str, Resident]
) -> list[Account]:
    """The cards in service that no earlier ticket is waiting for."""
    earlier = [other for other in line if other.holder != ticket.holder and _place(other) < _place(ticket)]
    closed = {card for other in earlier for card in _awaited(other, ticket, accounts, residents)}
    closed |= {account.card.uuid for account in accounts if account.drained}
    return [each for each in accounts if each.card.uuid in ticket.cards and each.card.uuid not in closed]


def _place(ticket: Ticket) -> tuple[bool, float, str]:
    return ticket.extra, ticket.since, ticket.holder


def _awaited(
    earlier: Ticket, later: Ticket, accounts: Sequence[Account], residents: Mapping[str, Resident]
) -> list[str]:
    """A ticket keeps its place only on cards where waiting will bring it room, and only if those are enough.

    Jobs wait for jobs, which end some day. A model does not wait behind that: it may be hours.
    """
    if earlier.job and later.job:
        cards = [each.card.uuid for each in _with_room_to_come(earlier, accounts, residents, jobs_end=True)]
        unseen = set(earlier.cards) - {account.card.uuid for account in accounts}
        cards = cards if len(cards) + len(unseen) >= earlier.count else []
    else:
        cards = awaited(earlier, accounts, residents)
    # No lease vouches here for the word of another broker's holder, which may have been stopped long ago.
    return [*cards, *earlier.awaits] if earlier.user is None else cards


def _with_room_to_come(
    ticket: Ticket, accounts: Sequence[Account], residents: Mapping[str, Resident], *, jobs_end: bool
) -> list[Account]:
    def room_to_come(account: Account) -> int:
        return account.free + sum(
            account.taken_by(claim.size)
            for claim in account.claims
            if (jobs_end and claim.job) or _could_give_way(claim, ticket, residents)
        )

    own = [each for each in accounts if each.card.uuid in ticket.cards and not each.drained]
    if ticket.headroom is not None:
        own = [replace(each, headroom=ticket.headroom) for each in own]
    return [each for each in own if room_to_come(each) >= ticket.size]


def _could_give_way(claim: Claim, ticket: Ticket, residents: Mapping[str, Resident]) -> bool:
    resident = residents.get(claim.holder)
    if resident is not None and resident.leaving:
        return True
    if resident is None or resident.spare <= 0 or claim.name == ticket.name or ticket.user is not None:
        return False
    return resident.dormant or not ticket.extra


def _eviction(
    ticket: Ticket, accounts: Sequence[Account], residents: Mapping[str, Resident]
) -> list[Claim] | None:
    """Who must go for room on `count` cards, or None if nobody's going would do.

    Who goes from one card bears on who may go from the next, so each card is tried as the first.
    """

    def extend(chosen: list[Claim], choices: Sequence[Account], done: list[Account]) -> list[Claim] | None:
        if len(done) == ticket.count:
            return chosen
        plans = [
            (victims, account)
            for account in choices
            if account not in done and (victims := _victims(ticket, account, residents, chosen)) is not None
        ]
        if not plans:
            return None
        victims, account = min(plans, key=lambda plan: _harm(plan[0], residents))
        return extend(chosen + victims, accounts, [*done, account])

    plans = [plan for first in accounts if (plan := extend([], [first], [])) is not None]
    return min(plans, key=lambda plan: _harm(plan, residents), default=None)


def _victims(
    ticket: Ticket, account: Account, residents: Mapping[str, Resident], chosen: Sequence[Claim]
) -> list[Claim] | None:
    """`chosen` go already, from other cards. One of them that has a slot here too frees it as well."""
    movable = [claim for claim in account.claims if _could_give_way(claim, ticket, residents)]
    asked = {claim.holder for claim in chosen}
    going = [claim for claim in movable if residents[claim.holder].leaving or claim.holder in asked]
    candidates = [claim for claim in movable if claim not in going and residents[claim.holder].may_leave]
    candidates.sort(key=lambda claim: _loss(residents[claim.holder]))
    taken = Counter(claim.name for claim in chosen)
    victims: list[Claim] = []
    short = ticket.size - account.free - sum(account.taken_by(claim.size) for claim in going)
    for claim in candidates:
        if short > 0 and taken[claim.name] < residents[claim.holder].spare:
            victims.append(claim)
            taken[claim.name] += 1
            short -= account.taken_by(claim.size)
    if short > 0:
        return None
    for claim in victims[::-1]:  # A large late pick can make a small early one needless.
        if short + account.taken_by(claim.size) <= 0:
            victims.remove(claim)
            short += account.taken_by(claim.size)
    return victims


def _loss(resident: Resident) -> tuple[float, int, float]:
    """Least for the longest idle. Among the busy, for one of many replicas, and then the longest loaded."""
    return -resident.idle_for, -resident.spare, -resident.loaded_for


def _harm(victims: Sequence[Claim], residents: Mapping[str, Resident]) -> list[tuple[float, int, float]]:
    """Plans compare by their dearest victim first. One with none, where room is on its way, is the best."""
    return sorted((_loss(residents[claim.holder]) for claim in victims), reverse=True)
