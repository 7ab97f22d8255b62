"""The part of the state machine that plans each round trip to Redis: what to release, and what to fetch."""

import math

from ..scheduling import batching, deadlines
from ..scheduling.affinity import Appetite
from ..scheduling.durations import Durations
from . import commands, events
from .agenda import Agenda
from .delivery import Delivery, Ending, Reason, Return, ReturnCause
from .holdings import Batch, Process
from .lifecycle import READY, Lifecycle
from .sizes import Sizes
from .staging import Staging
from .table import ACKNOWLEDGED, DEAD, FETCHED, RELEASING, RETURNED, RUNNING, STAGED, STORING, Table
from .throttle import Throttle

RETRY_SECONDS = 0.25


class Exchanges:
    """At most one exchange is under way."""

    def __init__(
        self,
        model: Lifecycle,
        table: Table,
        sizes: Sizes,
        throttle: Throttle,
        staging: Staging,
        durations: Durations,
        agenda: Agenda,
        *,
        solo: bool,
    ) -> None:
        self.under_way: commands.Exchange | None = None
        self.begins_at = -math.inf
        """When the one under way began, or else when the next may begin."""
        self.error: str | None = None
        """Why the last one failed, if it did."""
        self._model, self._table, self._sizes, self._throttle = model, table, sizes, throttle
        self._staging, self._durations, self._agenda, self._solo = staging, durations, agenda, solo
        self._fetched_at = -math.inf
        self._lapse: events.LeaseLapsed | None = None

    def advance(self) -> None:
        if self.under_way is not None or not self._model.begun or not self._agenda.due(self.begins_at):
            return
        wanted, wait = self._plan_fetch()
        releasing = self._table.by_state[RELEASING].values()
        if not (wanted or self._lapse or self.error or self._agenda.due(self._table.release_at)):
            return
        process = self._model.replica.process
        is_empty_handed = not (self._table.by_state[FETCHED] or self._table.by_state[STAGED])
        self.under_way = commands.Exchange(
            acks=[held.delivery for held in releasing if held.release is None],
            returns=[held.release for held in releasing if isinstance(held.release, Return)],
            dead_letters=[held.release for held in releasing if isinstance(held.release, Ending)],
            wanted=wanted,
            batch=self._sizes.expected_batch(),
            wait=wait,
            turns={
                name: turns
                for name in self._throttle.rates
                if wanted and (turns := self._throttle.spare_turns(name)) > 0
            },
            takes_whole_batch=is_empty_handed,
            steals=is_empty_handed and process is not None and process.running is None,
            appetite=self._appetite(process) if wanted and process else None,
            lapse=self._lapse,
        )
        self._lapse, self.begins_at, self._table.release_at = None, self._agenda.now, math.inf
        self._agenda.ask(self.under_way)

    def _appetite(self, process: Process) -> Appetite | None:
        if not process.variants.is_in_use:
            return None
        fetched = self._table.deliveries(FETCHED)
        in_hand = self._table.deliveries(FETCHED, STAGED, RUNNING, STORING)
        has_next = bool(fetched or process.staged)
        own = process.variants.appetite(
            in_hand, fetched, self._agenda.now, may_load=not (has_next or process.running)
        )
        return own._replace(is_finishing=bool(process.running) and not (has_next or process.concurrent))

    def _plan_fetch(self) -> tuple[int, float]:
        """How many items to fetch now, and how long to wait for the first."""
        process, waiting = self._model.replica.process, self._table.by_state[FETCHED]
        if process is None or not self._has_use_for_more(process):
            return 0, 0.0
        size, items = self._sizes.fetch_size(), self._table.items_fetched
        wanted = min(size - items, self._sizes.capacity() - len(self._table.held))
        if process.concurrent:
            wanted = min(wanted, self._places_to_fill(process))
        if wanted <= 0:
            return 0, 0.0
        if process.staged is not None:
            return (wanted if 2 * items <= size else 0), 0.0
        if (running := process.running) is not None:
            return (wanted if self._reaches_ahead(running) or self._tops_up(running) else 0), 0.0
        if self._table.more_queued:
            return wanted, 0.0
        moments = [
            *self._throttle.next_turn.values(),
            *(h.fetched + h.delivery.max_wait for h in waiting.values()),
        ]
        return wanted, min(
            [batching.POLL_SECONDS, *(at - self._agenda.now for at in moments if at > self._agenda.now)]
        )

    def _has_use_for_more(self, process: Process) -> bool:
        if process.staged is None:
            return self._staging.may_stage(process) and not (
                self._table.by_state[FETCHED] and self._sizes.expected_batch() == 1
            )
        # Behind a batch that has turned out slow, each would be fetched and handed back without end.
        is_slow = (
            process.running is not None and self._agenda.now - process.running.since >= batching.HOLD_SECONDS
        )
        return not is_slow and self._may_prefetch(process.staged)

    def _places_to_fill(self, process: Process) -> int:
        """An async call may wait long for a place, so none is fetched unless some task has one free."""
        if not self._agenda.due(process.fetches_again_at):
            return 0
        places = process.free_places()
        return max(places.values()) - sum(places[each.name] > 0 for each in self._table.deliveries(FETCHED))

    def _reaches_ahead(self, running: Batch) -> bool:
        has_looked, running.reached_ahead = running.reached_ahead, True
        # A fetch brings only one variant, so calls of others may be queued.
        may_be_more = self._table.more_queued or bool(running.head.variant)
        return not has_looked and (
            may_be_more or self._agenda.now >= self._fetched_at + batching.POLL_SECONDS
        )

    def _tops_up(self, running: Batch) -> bool:
        """Near a batch's end, those who were answered as it began have called again."""
        expected = self._durations.usual.get(running.head.name, 0.0)
        if running.topped_up or running.items == 1:
            return False
        running.topped_up = self._agenda.due(batching.top_up_at(running.since, expected))
        return running.topped_up

    def _may_prefetch(self, staged: Batch) -> bool:
        """A quick batch is over before a fetch is, so the next is fetched while it is still staged."""
        is_quick = self._durations.usual.get(staged.head.name, math.inf) < batching.QUICK_WORK_SECONDS
        is_ordinary = not (staged.head.is_whole_batch or staged.exclusive or self._solo)
        return is_quick and is_ordinary and self._table.more_queued and self._model.replica.state is READY

    def _on_exchanged(self, event: events.Exchanged) -> None:
        exchange, self.under_way, self.error = self.under_way, None, None
        assert exchange is not None
        for delivery in exchange.acks:
            self._table.move(self._table.held[delivery.tag], ACKNOWLEDGED)
        for returned in exchange.returns:
            self._table.move(self._table.held[returned.delivery.tag], RETURNED)
        for ending in exchange.dead_letters:
            self._table.move(self._table.held[ending.delivery.tag], DEAD)
        if exchange.wanted:
            self._fetched_at, self._table.more_queued = self._agenda.now, event.more_queued
        for held in self._table.add(event.deliveries):
            delivery = held.delivery
            if delivery.other_code is not None:
                self._table.hand_back([held], ReturnCause.OTHER_CODE, side_queue=delivery.other_code)
            elif delivery.refusal is not None:
                self._table.end([Ending(delivery, Reason.REFUSED)])
            elif delivery.tag in event.revoked:
                self._table.end([Ending(delivery, Reason.REVOKED)])
            elif delivery.expires <= self._agenda.now:
                self._table.end([Ending(delivery, Reason.EXPIRED)])
            elif delivery.deadline < math.inf and self._is_too_late(delivery, event.newest):
                self._table.end([Ending(delivery, Reason.LATE)])
                if (process := self._model.replica.process) and process.running:
                    process.running.reached_ahead = False  # Others take its place in the next batch.
            elif delivery.available - self._agenda.now >= 0.001:
                # It waits in Redis, where it holds up nothing.
                self._table.hand_back(
                    [held], ReturnCause.NOT_DUE, delay=delivery.available - self._agenda.now
                )

    def _is_too_late(self, delivery: Delivery, newest: float) -> bool:
        start, process = max(self._agenda.now, delivery.available), self._model.replica.process
        if start >= delivery.deadline or process is None:
            return start >= delivery.deadline
        least, running, staged = self._durations.at_least, process.running, process.staged
        seconds = least(delivery.name) + (least(staged.head.name) if staged else 0.0)
        if running:
            seconds += max(0.0, running.since + least(running.head.name) - self._agenda.now)
        return deadlines.gives_way(start, delivery.available, delivery.deadline, seconds, newest)

    def _on_exchange_failed(self, event: events.ExchangeFailed) -> None:
        """Another exchange follows even with nothing to release: it returns what a lost reply had fetched."""
        assert self.under_way is not None
        if self.under_way.lapse is not None:
            self._on_lease_lapsed(self.under_way.lapse)
        self.under_way, self.begins_at = None, self._agenda.now + RETRY_SECONDS
        self.error, self._table.more_queued = event.error, True

    def _on_lease_lapsed(self, event: events.LeaseLapsed) -> None:
        if self._lapse is None or event.reaped:
            self._lapse = event
