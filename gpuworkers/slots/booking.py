"""One holder's slots: asking for them, reporting their use, taking them back and giving them up."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from ..broker.ledger import Ledger, LedgerEntry, LedgerSnapshot
from ..broker.registry import Registry
from ..devices.host_ledger import Holding, HostFile
from ..devices.inventory import Inventory
from ..errors import DeviceError, NoRoomError
from ..runtime import Runtime
from ..scheduling.accounting import Account, Card, Claim, no_room
from ..scheduling.admission import Ticket, admit, awaited, evict
from ..scheduling.excess import shortfall
from ..settings.schema import ModelSettings
from .request import SlotRequest
from .watch import MemoryWatch

POLL_SECONDS = 0.1
RELEASE_LAG_SECONDS = 1.0
"""NVML goes on showing a process's memory for a moment after it has exited."""


class Answer(Enum):
    GRANTED = auto()
    NO_ROOM = auto()
    NOT_NEEDED = auto()
    """The model has enough replicas already."""
    NOT_YET = auto()
    """Redis was away, and those who held slots have first call on them."""


class Booking:
    """One holder's entries in the ledger.

    Any thread may call it. Every method may wait for Redis or NVML, except that `overrun` and `shortfalls`
    need only NVML.
    """

    def __init__(
        self,
        runtime: Runtime,
        inventory: Inventory,
        holder: str,
        request: SlotRequest,
        spare_of: "Booking | None" = None,
    ) -> None:
        self.holder = holder
        self.request = request
        self.cards: list[Card] = []
        self.granted = False
        self.refusal: str | None = None
        """Why it is waiting, with the sums."""
        self.watch = MemoryWatch(inventory, ())
        """Of the process that uses the slots, or of the next one."""
        self._inventory = inventory
        self._settings = runtime.settings
        self._broker = runtime.connect()
        self._ledger = Ledger(self._broker)
        self._host_file: HostFile = spare_of._host_file if spare_of else HostFile(holder)
        self._lock = threading.RLock()
        self._waiting: Ticket | None = None
        self._since: float | None = None
        self._awaited_at: dict[str, float] = {}
        self._neighbours: list[str] = []
        self._claims: dict[str, Claim] = {}

    @property
    def in_line(self) -> bool:
        return self._since is not None

    def require_possible(self) -> None:
        """Refuse at once what no amount of waiting would admit."""
        request = self.request
        accounts = self._accounts(self._ledger.claims(request.cards))
        if accounts and sum(account.capacity >= request.size for account in accounts) < request.count:
            raise NoRoomError(request.refusal(accounts))

    def take_now(self, *, at_most: int | None = None) -> Answer:
        """Ask without joining the line, but wait for room that is only on its way back."""
        deadline = time.monotonic() + RELEASE_LAG_SECONDS
        registry = Registry(self._broker)
        while (answer := self.ask(wait=False, at_most=at_most)) in (Answer.NO_ROOM, Answer.NOT_YET):
            if answer is Answer.NOT_YET or registry.overdue(self._neighbours, self._settings.lease):
                deadline = time.monotonic() + RELEASE_LAG_SECONDS
            elif time.monotonic() > deadline + self._settings.lease / 10:
                break
            time.sleep(POLL_SECONDS)
        return answer

    def ask(
        self, *, wait: bool, at_most: int | None = None, extra: bool = False, displace: bool = True
    ) -> Answer:
        """One try. With `wait` it keeps a place in the line, and with `displace` too asks models to give way.

        With `at_most`, the slot is taken only while the model has fewer replicas than that.
        """
        request = self.request
        self._since = self._since or self._broker.now()
        ticket = request.ticket(self.holder, self._since, self._settings.headroom, extra=extra)
        answer = Answer.NOT_YET
        chosen: list[Account] = []

        def decide(snapshot: LedgerSnapshot) -> LedgerEntry:
            nonlocal answer, chosen
            in_service = tuple(card for card in ticket.cards if card not in snapshot.drained)
            waiting = LedgerEntry(wait=replace(ticket, cards=in_service) if wait else None)
            if at_most is not None and snapshot.replicas >= at_most:
                answer = Answer.NOT_NEEDED
                return LedgerEntry()
            if snapshot.in_grace and (request.cards or at_most is not None):
                answer = Answer.NOT_YET
                return waiting
            accounts = self._accounts(snapshot.claims, snapshot.drained)
            chosen = admit(ticket, accounts, snapshot.line, snapshot.residents, request.expected)
            if chosen or not request.cards:
                answer = Answer.GRANTED
                claims = {each.card.uuid: request.claim(self.holder, each) for each in chosen}
                return LedgerEntry(granted=True, claims=claims)
            answer = Answer.NO_ROOM
            self.refusal = request.refusal(accounts)
            self._neighbours = [claim.holder for account in accounts for claim in account.claims]
            victims = evict(ticket, accounts, snapshot.line, snapshot.residents) if wait and displace else []
            if victims and (
                at_most is None or self._ledger.may_displace(request.name, at_most - snapshot.replicas)
            ):
                self._ledger.ask_to_leave(victims)
            if waiting.wait is None:
                return waiting
            awaits = self._still_awaited(awaited(ticket, accounts, snapshot.residents))
            return LedgerEntry(wait=replace(waiting.wait, awaits=awaits))

        with self._changing():
            entry = self._reserve(request.cards, decide)
            if answer is Answer.GRANTED and not entry.granted:
                return Answer.NOT_YET
            if entry.granted:
                self.cards = [
                    replace(each.card, pin=each.least_used_pin() or each.card.pin) for each in chosen
                ]
                self.granted, self._claims = True, entry.claims
                self._watch_afresh()
            if answer in (Answer.GRANTED, Answer.NOT_NEEDED):
                self._since = self.refusal = None
        return answer

    def emptied(self) -> None:
        """The process is ending or has ended, and another may load into the same slot."""
        with self._lock:
            # A raised slot stays so, since the next process will need as much, unless it was ended for that.
            was_ended = self.request.enforce or self.watch.must_end
            as_booked: dict[str, Any] = {"size": self.request.size, "booked": None} if was_ended else {}
            self._watch_afresh()
            self._claims = {
                card: replace(each, held=None, **as_booked) for card, each in self._claims.items()
            }

    def overrun(self) -> str | None:
        return self.watch.overrun(self.request)

    def shortfalls(self, pid: int) -> dict[str, int]:
        """By card, the booked bytes that `pid` does not hold and that the card cannot supply."""
        found, claims, watch = {}, self._claims, self.watch
        for card in self._inventory.cards(list(claims)):
            held = watch.held_by(pid, card.uuid) or claims[card.uuid].held or watch.in_framework_on_each or 0
            if short := shortfall(card, self.request.size, held):
                found[card.uuid] = short
        return found

    def neighbours(self) -> dict[str, list[Claim]]:
        """The other slots on each of its cards."""
        with self._lock:
            return {
                card: [claim for claim in claims if claim.holder != self.holder]
                for card, claims in self._ledger.claims(self._claims).items()
            }

    def crowded_by(self, holders: Collection[str]) -> None:
        """Ask these holders to give way, or with none stop asking."""
        with self._changing():
            self._claims = {
                card: replace(each, crowded_by=(*holders,)) for card, each in self._claims.items()
            }
            for card, claim in self._claims.items():
                self._ledger.amend(card, claim)

    def readings(self) -> tuple[Card, ...]:
        with suppress(DeviceError):
            return tuple(self._inventory.cards([card.uuid for card in self.cards]))
        return tuple(self.cards)

    def upkeep(self) -> bool:
        """Report use, and take back slots that the ledger has lost. False if they are gone for good."""
        with self._changing():
            ledger = self._ledger.claims(self._claims)
            in_redis = [[each.holder for each in claims if each.user is None] for claims in ledger.values()]
            if any(self.holder not in holders for holders in in_redis):
                return self.retake()
            self.watch.crowding = {
                card: claim.name
                for card, claims in ledger.items()
                for claim in claims
                if self.holder in claim.crowded_by
            }
            for card in self.readings():
                others = [each for each in ledger[card.uuid] if each.holder != self.holder]
                claim = self.watch.measured(self.request, card, self._claims[card.uuid], others)
                self._claims[card.uuid] = claim
                if claim not in ledger[card.uuid]:
                    self._ledger.amend(card.uuid, claim)
            return True

    def retake(self) -> bool:
        """Write the slots again after the lease lapsed, if there is still room for them."""
        if not self.granted:
            return True
        refused = False

        def decide(snapshot: LedgerSnapshot) -> LedgerEntry:
            nonlocal refused
            refused = (
                self.request.most_replicas is not None and snapshot.replicas >= self.request.most_replicas
            )
            for account in self._accounts(snapshot.claims):
                with_mine = replace(account, claims=(*account.claims, self._claims[account.card.uuid]))
                refused |= with_mine.free < 0
            # In the grace period everything is as it was, and nobody new can have taken the room.
            refused &= not snapshot.in_grace
            return LedgerEntry() if refused else LedgerEntry(granted=True, claims=self._claims)

        with self._changing():
            self._reserve(list(self._claims), decide)
        return not refused

    def resize(self, model: ModelSettings) -> str | None:
        """Hold what `model` needs, on the same cards. Returns the refusal if the slot cannot grow."""
        request = self.request.sized_for(model)
        refusal: str | None = None

        def decide(snapshot: LedgerSnapshot) -> LedgerEntry:
            nonlocal refusal
            refusal, accounts = None, self._accounts(snapshot.claims)
            for account in accounts:
                if replace(account, claims=(*account.claims, claims[account.card.uuid])).free < 0:
                    mine = replace(self._claims[account.card.uuid], size=0, name="")
                    beside = replace(account, claims=(*account.claims, mine))
                    refusal = no_room(request.name, request.memory, request.overhead, [beside])
            return LedgerEntry() if refusal else LedgerEntry(claims=claims)

        with self._changing():
            claims = {card: request.resized(claim) for card, claim in self._claims.items()}
            if request.size > self.request.size:
                self._reserve(list(claims), decide)
            else:
                for card, claim in claims.items():
                    self._ledger.amend(card, claim)
            if refusal is None:
                self.request, self._claims = request, claims
            return refusal

    def swap(self, other: "Booking") -> None:
        """Exchange slots with `other`, together with the processes that use them and their sizes."""
        with self._lock, other._lock:
            mine, theirs = self._adopted(other), other._adopted(self)
            self._ledger.swap(
                [(card, other.holder, claim) for card, claim in mine.items()]
                + [(card, self.holder, claim) for card, claim in theirs.items()]
            )
            self._claims, other._claims = mine, theirs
            self._host_file.show({self.holder: Holding(mine), other.holder: Holding(theirs)})
            request = self.request
            self.request, other.request = request.sized_for(other.request), other.request.sized_for(request)
            self.cards, other.cards = other.cards, self.cards
            self.watch, other.watch = other.watch, self.watch

    def step_down(self, minimum: int) -> bool:
        assert self.request.model is not None
        return self._ledger.step_down(self.holder, self.request.model, minimum)

    def release(self) -> None:
        """Give up the slots, or the place in the line. Their processes must have exited."""
        with self._lock:
            self._waiting = None
            self._host_file.show({self.holder: Holding()})  # Other brokers need not wait for this one.
            self._ledger.release(self.holder, self.request.model, {*self.request.cards, *self._claims})
            self.granted, self.cards, self._claims = False, [], {}
            self._since = self.refusal = None
            self._watch_afresh()

    def close(self) -> None:
        """Leave the host's folder for good. Redis's entries go with the lease."""
        self._host_file.end(self.holder)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """However the block ends, the host's folder then shows what is held."""
        with self._lock:
            try:
                yield
            finally:
                self._show({})

    def _show(self, wanted: dict[str, Claim]) -> None:
        self._host_file.show({self.holder: Holding(self._claims | wanted, self._waiting)})

    def _reserve(self, cards: Sequence[str], decide: Callable[[LedgerSnapshot], LedgerEntry]) -> LedgerEntry:
        entry = LedgerEntry()
        try:
            entry = self._ledger.reserve(self.holder, self.request.model, cards, decide, self._show)
        finally:
            self._waiting = entry.wait if cards else None
        return entry

    def _still_awaited(self, cards: Sequence[str]) -> tuple[str, ...]:
        """A card that was just vacated looks full for a moment, in which those who gave way could return."""
        now = time.monotonic()
        self._awaited_at |= dict.fromkeys(cards, now)
        return tuple(card for card, at in self._awaited_at.items() if now - at < RELEASE_LAG_SECONDS)

    def _adopted(self, other: "Booking") -> dict[str, Claim]:
        own: dict[str, Any] = {"holder": self.holder, "job": self.request.model is None}
        return {card: replace(claim, **own) for card, claim in other._claims.items()}

    def _accounts(self, claims: dict[str, tuple[Claim, ...]], drained: Collection[str] = ()) -> list[Account]:
        """Without this holder's own claims, which a reply lost on the way may have left."""
        theirs = {card: tuple(c for c in each if c.holder != self.holder) for card, each in claims.items()}
        return [
            Account(card, theirs[card.uuid], self._settings.headroom, card.uuid in drained)
            for card in self._inventory.cards(list(claims))
        ]

    def _watch_afresh(self) -> None:
        self.watch = MemoryWatch(self._inventory, self.cards, self.watch)
