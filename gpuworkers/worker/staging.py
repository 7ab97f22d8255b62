"""The part of the state machine that cuts the next batch, and hands back what cannot start soon."""

import math
from collections.abc import Collection
from operator import attrgetter

from ..scheduling import batching
from . import commands, events
from .agenda import Agenda
from .delivery import Delivery, Ending, Reason, ReturnCause
from .holdings import Batch, Held, Process
from .lifecycle import READY, STALL_SECONDS, Lifecycle
from .running import Running
from .sizes import Sizes
from .table import FETCHED, STAGED, Table
from .transitions import MOST_STORING_BATCHES

_PRIORITY, _ITEMS = attrgetter("priority"), attrgetter("items")


class Staging:
    def __init__(
        self, model: Lifecycle, table: Table, sizes: Sizes, running: Running, agenda: Agenda, *, solo: bool
    ) -> None:
        self._model, self._table, self._sizes, self._running = model, table, sizes, running
        self._agenda, self._solo = agenda, solo
        self._next_batch_number = 1

    def may_stage(self, process: Process) -> bool:
        running, storing = process.running, process.storing
        if self._model.replica.state is not READY or process.staged or process.ending or process.outage:
            return False
        if not process.is_fit:
            return False
        if process.allowance <= 0 or not self._agenda.due(self._running.paused_until):
            return False
        if storing and self._agenda.now - next(iter(storing.values())).since >= STALL_SECONDS:
            return False
        if (storing or process.concurrent) and self._must_wait_for_others(process):
            return False
        if running is None:
            return True
        reach_ahead_at = batching.reach_ahead_at(
            running.since, self._running.durations.usual.get(running.head.name)
        )
        return not self._solo and not running.exclusive and self._agenda.due(reach_ahead_at)

    def _must_wait_for_others(self, process: Process) -> bool:
        """For a suspect to end, or for results to be stored. So many async calls count as one batch."""
        calls = sum([self._running.is_concurrent(batch.head) for batch in process.storing.values()])
        batches = len(process.storing) - calls + (calls and calls // self._sizes.largest_batch())
        if batches + bool(process.running) >= MOST_STORING_BATCHES:
            return True
        return any(batch.exclusive for batch in (*process.storing.values(), *process.concurrent.values()))

    def stage(self, process: Process) -> None:
        if not self._table.by_state[FETCHED] or not self.may_stage(process):
            return
        deliveries, places, now = self._table.deliveries(FETCHED), process.free_places(), self._agenda.now
        if stale := [each for each in deliveries if each.expires <= now or each.deadline <= now]:
            self._table.end(
                [Ending(each, Reason.EXPIRED if each.expires <= now else Reason.LATE) for each in stale]
            )
            deliveries = self._table.deliveries(FETCHED)
        deliveries.sort(key=_PRIORITY)
        if process.concurrent:
            deliveries = [delivery for delivery in deliveries if places[delivery.name] > 0]
        if not deliveries or (deliveries[0].suspect_limit is not None and process.batches):
            return
        head = deliveries[0]
        limit = int(min(places[head.name], head.suspect_limit or math.inf, process.allowance))
        chosen = batching.next_batch(deliveries, limit, head.budget)
        # A short batch is left open for as long as the model is busy anyway.
        patience = max(head.max_wait, batching.TOP_UP_SECONDS if self._table.more_queued else 0.0)
        open_until = math.inf if process.running else self._table.held[head.tag].fetched + patience
        if now < open_until and self._is_short(chosen, limit):
            self._agenda.due(open_until)
            return
        members = [self._table.held[delivery.tag] for delivery in chosen]
        for held in members:
            self._table.move(held, STAGED)
        items = sum(map(_ITEMS, chosen))
        batch = process.staged = Batch(self._next_batch_number, members, head, items, self._agenda.now)
        self._next_batch_number += len(members) if head.is_async else 1
        process.allowance -= batch.calls
        self._agenda.ask(commands.Submit(batch.number, chosen))
        if batch.exclusive:  # If it takes the whole worker down, it must not take these along.
            self._table.hand_back(self._table.by_state[FETCHED].values(), ReturnCause.BYSTANDER)
        self.return_what_cannot_start(process)

    def _is_short(self, chosen: list[Delivery], limit: int) -> bool:
        """Whether a later fetch could add to this batch."""
        head = chosen[0]
        if head.is_whole_batch or head.is_async or head.suspect_limit is not None:
            return False
        return (
            batching.has_room(chosen, limit, head.budget)
            and self._table.items_fetched < self._sizes.fetch_size()
        )

    def return_what_cannot_start(self, process: Process) -> None:
        waiting, staged = self._table.by_state[FETCHED].values(), process.staged
        held_up = self._is_overdue(waiting) and self._held_up(process, waiting)
        if held_up and self._is_overdue(held_up):
            self._table.hand_back(held_up, ReturnCause.BUSY)
            if min(process.free_places().values()) <= 0:
                process.fetches_again_at = self._agenda.now + batching.HOLD_SECONDS
        if staged is not None and staged.recalled_as is None:
            # Time spent waiting for a fuller batch, with the model idle, is not held against a batch.
            held_since = staged.members[0].fetched if process.running else staged.since
            if self._agenda.due(held_since + batching.HOLD_SECONDS):
                self._model.replica.recall(ReturnCause.BUSY)

    def _is_overdue(self, waiting: Collection[Held]) -> bool:
        return bool(waiting) and self._agenda.due(next(iter(waiting)).fetched + batching.HOLD_SECONDS)

    def _held_up(self, process: Process, waiting: Collection[Held]) -> Collection[Held]:
        """All but those that only wait for a fuller batch, which async calls do not keep from starting."""
        if process.running or not self.may_stage(process):
            return waiting
        if any(not self._running.is_concurrent(batch.head) for batch in process.storing.values()):
            return waiting
        if process.batches and any(held.delivery.suspect_limit is not None for held in waiting):
            return waiting
        places = process.free_places()
        return [held for held in waiting if places[held.delivery.name] <= 0]

    def _on_recalled(self, event: events.Recalled) -> None:
        if (
            self._model.replica.process
            and (staged := self._model.replica.process.staged)
            and staged.number == event.batch
        ):
            self._model.replica.process.staged = None
            self._model.replica.process.allowance += staged.calls
            self._table.hand_back(staged.those(STAGED), staged.recalled_as or ReturnCause.BUSY)
