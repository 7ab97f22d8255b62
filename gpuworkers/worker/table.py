"""The state machine's table of the deliveries that the worker holds, and their moves from state to state."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import structs

from ..model import protocol
from ..scheduling.figures import Figures
from . import commands
from .agenda import Agenda
from .delivery import DEAD_LETTER_REASONS, Delivery, Ending, Reason, Return, ReturnCause
from .holdings import Held, Process
from .transitions import DELIVERY_TRANSITIONS, DeliveryState

FETCHED, STAGED, RUNNING, STORING, REPORTING, CHORD_WAIT, RELEASING, ACKNOWLEDGED, RETURNED, DEAD = (
    DeliveryState
)

ACK_DELAY_SECONDS = 0.02
"""How long an acknowledgement waits for a fetch to travel with."""


class Table:
    """The other parts read `held` and `by_state`. Only `add` and `move` write them."""

    def __init__(self, agenda: Agenda, figures: Figures) -> None:
        self.held: dict[str, Held] = {}
        self.by_state: dict[DeliveryState, dict[str, Held]] = {
            s: {} for s in DeliveryState if DELIVERY_TRANSITIONS[s]
        }
        """An index of `held`, oldest first."""
        self.items_fetched = 0
        """How many items wait for a batch."""
        self.release_at = math.inf
        """When an exchange is due for what is releasing, if no fetch has taken it along by then."""
        self.more_queued = True
        """Whether the queues may hold more than the last fetch took."""
        self.names_fetched: set[str] = set()
        """The tasks of the last fetch that brought any."""
        self._agenda, self._figures = agenda, figures

    def deliveries(self, *states: DeliveryState) -> list[Delivery]:
        return [held.delivery for state in states for held in self.by_state[state].values()]

    def those(self, tags: Iterable[str], *states: DeliveryState) -> list[Held]:
        return [held for tag in tags if (held := self.held.get(tag)) and held.state in states]

    def is_idle(self, process: Process | None) -> bool:
        return not self.by_state[FETCHED] and not (process and process.batches)

    def storing_since(self, process: Process | None) -> float:
        oldest = (next(iter(self.by_state[state].values()), None) for state in (STORING, REPORTING))
        batches = process.storing.values() if process else ()
        return min([math.inf, *(each.since for each in (*oldest, *batches) if each)])

    def add(self, deliveries: Sequence[Delivery]) -> list[Held]:
        """Take in what a fetch has brought."""
        now, added = self._agenda.now, []
        for delivery in deliveries:
            held = self.held[delivery.tag] = self.by_state[FETCHED][delivery.tag] = Held(
                delivery, FETCHED, now, now
            )
            self.items_fetched += delivery.items
            added.append(held)
        self.names_fetched = {delivery.name for delivery in deliveries} or self.names_fetched
        return added

    def move(self, held: Held, state: DeliveryState) -> None:
        assert state in DELIVERY_TRANSITIONS[held.state], f"a delivery cannot go from {held.state} to {state}"
        tag = held.delivery.tag
        del self.by_state[held.state][tag]
        if held.state is FETCHED:
            self.items_fetched -= held.delivery.items
        held.state, held.since = state, self._agenda.now
        if state is RELEASING:
            self.release_at = min(
                self.release_at, self._agenda.now + (0 if held.release else ACK_DELAY_SECONDS)
            )
        if state in self.by_state:
            self.by_state[state][tag] = held
        else:
            del self.held[tag]

    def hand_back(self, deliveries: Iterable[Held], cause: ReturnCause, **how: Any) -> None:
        for held in list(deliveries):
            held.release = Return(held.delivery, cause, **how)
            self.count_return(cause)
            self.move(held, RELEASING)

    def count_return(self, cause: ReturnCause) -> None:
        self._figures.returns[cause] = self._figures.returns.get(cause, 0) + 1

    def end(self, endings: list[Ending]) -> None:
        reported = []
        for ending in endings:
            held = self.held[ending.delivery.tag]
            if ending.reason is not Reason.RAN or ending.detail.kind is protocol.OutcomeKind.REJECTED:
                ending = self._timed(ending, held)
            # The sender of a live call still has the input of one that failed.
            is_kept = not ending.delivery.is_live or ending.reason is Reason.REFUSED
            held.release = ending if ending.reason in DEAD_LETTER_REASONS and is_kept else None
            self._figures.failures += (failed := ending.failed_items)
            if ending.is_an_answer:
                self._figures.add_answer(
                    ending.delivery.items, max(0.0, self._agenda.now - ending.delivery.available)
                )
            if ending.reason is Reason.LATE:
                self._figures.missed_deadlines += ending.delivery.items
            if ending.delivery.is_live and ending.reason is Reason.RAN and not failed:
                self.move(held, RELEASING)  # Its callers have their values, and Celery never hears of it.
            else:
                self.move(held, REPORTING)
                reported.append(ending)
        if reported:
            self._agenda.ask(commands.Report(reported))

    def _timed(self, ending: Ending, held: Held) -> Ending:
        started = self._agenda.now if held.started is None else held.started
        waited = max(0.0, started - held.delivery.available)
        return structs.replace(
            ending, waited=waited, ran=self._agenda.now - started, batch_size=held.batch_size
        )
