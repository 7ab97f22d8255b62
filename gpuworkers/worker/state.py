"""The worker as a state machine: events in, commands out, and no I/O, clock or thread.

This file moves deliveries, `replica.py` a replica, and `replacement.py` a reload. `transitions.py` has a
table for each, and `lifecycle.py` steers the replica that serves. A handler only records what happened.
`_advance` then works out from the state alone what is due, so no order of events can strand anything.
"""

import math
import signal
from collections.abc import Collection, Iterable
from logging import WARNING
from operator import attrgetter
from typing import Any

from msgspec import structs

from ..errors import GpuWorkersError
from ..model import protocol
from ..model.revision import Revision
from ..scheduling import batching, blame, deadlines
from ..scheduling.affinity import Appetite
from ..scheduling.blame import Cause, ChordState, Verdict
from ..scheduling.durations import Durations
from ..scheduling.figures import Figures
from . import commands, events
from .agenda import Agenda, handlers_of
from .delivery import DEAD_LETTER_REASONS, Delivery, Ending, Reason, Return, ReturnCause, throttled
from .holdings import Batch, Held, Process
from .lifecycle import READY, STALL_SECONDS, STOPPED, Lifecycle
from .options import Options
from .replacement import Replacement
from .replica import EXIT_SECONDS, Goal
from .snapshot import Snapshot, outage_fault
from .transitions import (
    DELIVERY_TRANSITIONS,
    MOST_STORING_BATCHES,
    DeliveryState,
    ReplicaState,
    capacity,
)

FETCHED, STAGED, RUNNING, STORING, REPORTING, CHORD_WAIT, RELEASING, ACKNOWLEDGED, RETURNED, DEAD = (
    DeliveryState
)

ACK_DELAY_SECONDS = 0.02
"""How long an acknowledgement waits for a fetch to travel with."""
RETRY_SECONDS = 0.25
CHORD_POLL_SECONDS = 0.05
INTERRUPTING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
"""A revoke that names one of these raises an exception in the function. Any other is sent as it is."""

_PRIORITY, _ITEMS = attrgetter("priority"), attrgetter("items")


class WorkerState:
    """Owns the state of every delivery that the worker holds, and the two parts that look after its model.

    Only the engine's thread uses it. It cannot end a handler or a backend call that hangs: it stops
    fetching, and reports a fault.
    """

    def __init__(self, options: Options, revision: Revision, now: float) -> None:
        self._solo, self._exited, self._now = options.solo, False, now
        self._agenda, self._figures = Agenda(now), Figures()
        self._model = Lifecycle(options, revision, self._agenda, self, self._figures)
        self._replacement = Replacement(self._model, self._agenda, solo=options.solo)

        self._held: dict[str, Held] = {}
        self._in: dict[DeliveryState, dict[str, Held]] = {
            s: {} for s in DeliveryState if DELIVERY_TRANSITIONS[s]
        }
        """An index of `_held` by state, oldest first. Only `_on_exchanged` and `_move` write either."""
        self._next_batch_number = 1
        self._durations = Durations()
        self._rates: dict[str, float] = {}
        self._next_turn: dict[str, float] = {}
        self._unstored_in_a_row, self._unstored_error, self._paused_until = 0, "", -math.inf
        self._check_chords_at = -math.inf

        self._exchange: commands.Exchange | None = None
        """The one that is under way."""
        self._exchange_at = self._fetched_at = -math.inf
        """When the exchange under way began, or the next may begin; and when it last fetched."""
        self._release_at = math.inf
        """When an exchange is due for what is releasing, if no fetch has taken it along by then."""
        self._more_queued = True
        self._names_fetched: set[str] = set()
        """The tasks of the last fetch that brought any."""
        self._lapse: events.LeaseLapsed | None = None
        self._broker_error: str | None = None
        self._handlers = handlers_of(self, self._model, self._replacement)

    def handle(self, event: events.Event, now: float) -> list[commands.Command]:
        self._now = now
        self._agenda.begin(now)
        if not self._exited:
            if not isinstance(event, events.Tick):
                self._handlers[type(event)](event)
            self._advance()
        return self._agenda.commands

    @property
    def model(self) -> ReplicaState:
        return self._model.state

    @property
    def error(self) -> GpuWorkersError | None:
        return self._model.error

    @property
    def wake_at(self) -> float:
        """When to send a `Tick`, if no other event has come by then."""
        return self._agenda.wake_at

    def deliveries(self, *states: DeliveryState) -> list[Delivery]:
        return [held.delivery for state in states for held in self._in[state].values()]

    def revocable(self) -> list[Delivery]:
        """A generator that was revoked may go on until its next yield, so `terminate` can still reach it."""
        started = self._model.process.started if self._model.process else ()
        return self.deliveries(FETCHED, STAGED) + [held.delivery for each in started for held in each.members]

    def snapshot(self, now: float) -> Snapshot:
        process = self._model.process
        busy_for = now - started[0].since if process and (started := process.started) else 0.0
        return Snapshot(
            time=now,
            model=self._model.state,
            leaving=self._model.replica.goal is not Goal.SERVE,
            stopping=self._model.replica.goal is Goal.EXIT,
            pid=process.pid if process else None,
            settings=self._model.replica.settings,
            version=process.version if process else self._model.replica.settings.version,
            reload=self._replacement.progress,
            deliveries={state: tuple(self.deliveries(state)) for state in self._in},
            batch_size=self._largest_batch(),
            busy_for=busy_for,
            idle_for=now - self._model.idle_since if self.is_idle() else None,
            loaded_for=now - self._model.replica.since if self._model.state is READY else 0.0,
            load_seconds=self._model.replica.load_seconds,
            variants=process.variants.contents.names if process else (),
            figures=self._figures.reading(0.0 if process and process.concurrent else busy_for),
            throttled=tuple(map(throttled, self._rates)),
            fault=self._fault(now),
            load_failure=failed.message if (failed := self._model.failed_load) else None,
        )

    def _advance(self) -> None:
        if (process := self._model.process) is not None:
            self._enforce_time_limits(process)
            self._return_what_cannot_start(process)
            self._throttle()
            self._stage(process)
        self._replacement.advance()
        self._model.advance()
        if self._model.state is not READY:
            self._return(self._in[FETCHED].values(), ReturnCause.DRAINING)
        self._check_chords()
        self._start_exchange()
        if self._model.state is STOPPED:
            self._exit_when_released()

    def _on_from_replica(self, event: events.FromReplica) -> None:
        for replica in (self._model.replica, self._replacement.spare):
            if replica is not None and replica.number == event.replica:
                replica.handle(event.event)

    # Moves: the only place where a delivery changes state.

    def _move(self, held: Held, state: DeliveryState) -> None:
        assert state in DELIVERY_TRANSITIONS[held.state], f"a delivery cannot go from {held.state} to {state}"
        tag = held.delivery.tag
        del self._in[held.state][tag]
        held.state, held.since = state, self._now
        if state is RELEASING:
            self._release_at = min(self._release_at, self._now + (0 if held.release else ACK_DELAY_SECONDS))
        if state in self._in:
            self._in[state][tag] = held
        else:
            del self._held[tag]

    def _return(self, deliveries: Iterable[Held], cause: ReturnCause, **how: Any) -> None:
        for held in list(deliveries):
            held.release = Return(held.delivery, cause, **how)
            self._count_return(cause)
            self._move(held, RELEASING)

    def _count_return(self, cause: ReturnCause) -> None:
        self._figures.returns[cause] = self._figures.returns.get(cause, 0) + 1

    def _end(self, endings: list[Ending]) -> None:
        reported = []
        for ending in endings:
            held = self._held[ending.delivery.tag]
            if ending.reason is not Reason.RAN or ending.detail.kind is protocol.OutcomeKind.REJECTED:
                ending = self._timed(ending, held)
            # The sender of a live call still has the input of one that failed.
            is_kept = not ending.delivery.is_live or ending.reason is Reason.REFUSED
            held.release = ending if ending.reason in DEAD_LETTER_REASONS and is_kept else None
            self._figures.failures += (failed := ending.failed_items)
            if ending.is_an_answer:
                self._figures.add_answer(
                    ending.delivery.items, max(0.0, self._now - ending.delivery.available)
                )
            if ending.reason is Reason.LATE:
                self._figures.missed_deadlines += ending.delivery.items
            if ending.delivery.is_live and ending.reason is Reason.RAN and not failed:
                self._move(held, RELEASING)  # Its callers have their values, and Celery never hears of it.
            else:
                self._move(held, REPORTING)
                reported.append(ending)
        if reported:
            self._agenda.ask(commands.Report(reported))

    def _timed(self, ending: Ending, held: Held) -> Ending:
        started = self._now if held.started is None else held.started
        waited = max(0.0, started - held.delivery.available)
        return structs.replace(ending, waited=waited, ran=self._now - started, batch_size=held.batch_size)

    # Fetching and releasing.

    def _start_exchange(self) -> None:
        if self._exchange is not None or not self._model.begun or not self._agenda.due(self._exchange_at):
            return
        wanted, wait = self._plan_fetch()
        releasing = self._in[RELEASING].values()
        if not (wanted or self._lapse or self._broker_error or self._agenda.due(self._release_at)):
            return
        process, is_empty_handed = self._model.process, not (self._in[FETCHED] or self._in[STAGED])
        self._exchange = commands.Exchange(
            acks=[held.delivery for held in releasing if held.release is None],
            returns=[held.release for held in releasing if isinstance(held.release, Return)],
            dead_letters=[held.release for held in releasing if isinstance(held.release, Ending)],
            wanted=wanted,
            wait=wait,
            turns={name: turns for name in self._rates if wanted and (turns := self._spare_turns(name)) > 0},
            takes_whole_batch=is_empty_handed,
            steals=is_empty_handed and process is not None and process.running is None,
            appetite=self._appetite(process) if wanted and process else None,
            lapse=self._lapse,
        )
        self._lapse, self._exchange_at, self._release_at = None, self._now, math.inf
        self._agenda.ask(self._exchange)

    def _appetite(self, process: Process) -> Appetite | None:
        if not process.variants.is_in_use:
            return None
        fetched, in_hand = self.deliveries(FETCHED), self.deliveries(FETCHED, STAGED, RUNNING, STORING)
        has_next = bool(fetched or process.staged)
        own = process.variants.appetite(
            in_hand, fetched, self._now, may_load=not (has_next or process.running)
        )
        return own._replace(is_finishing=bool(process.running) and not (has_next or process.concurrent))

    def _plan_fetch(self) -> tuple[int, float]:
        """How many items to fetch now, and how long to wait for the first."""
        process, waiting = self._model.process, self._in[FETCHED]
        if process is None or not self._has_use_for_more(process):
            return 0, 0.0
        size, items = self._fetch_size(), self._items_fetched()
        wanted = min(size - items, self._capacity() - len(self._held))
        if process.concurrent:
            wanted = min(wanted, self._places_to_fill(process))
        if wanted <= 0:
            return 0, 0.0
        if process.staged is not None:
            return (wanted if 2 * items <= size else 0), 0.0
        if (running := process.running) is not None:
            return (wanted if self._reaches_ahead(running) or self._tops_up(running) else 0), 0.0
        if self._more_queued:
            return wanted, 0.0
        moments = [*self._next_turn.values(), *(h.fetched + h.delivery.max_wait for h in waiting.values())]
        return wanted, min([batching.POLL_SECONDS, *(at - self._now for at in moments if at > self._now)])

    def _has_use_for_more(self, process: Process) -> bool:
        if process.staged is None:
            return self._may_stage(process) and not (self._in[FETCHED] and self._expected_batch() == 1)
        # Behind a batch that has turned out slow, each would be fetched and handed back without end.
        is_slow = process.running is not None and self._now - process.running.since >= batching.HOLD_SECONDS
        return not is_slow and self._may_prefetch(process.staged)

    def _places_to_fill(self, process: Process) -> int:
        """An async call may wait long for a place, so none is fetched unless some task has one free."""
        if not self._agenda.due(process.fetches_again_at):
            return 0
        places = process.free_places()
        return max(places.values()) - sum(places[each.name] > 0 for each in self.deliveries(FETCHED))

    def _reaches_ahead(self, running: Batch) -> bool:
        has_looked, running.reached_ahead = running.reached_ahead, True
        may_be_more = self._more_queued or bool(running.head.variant)  # A fetch brings only one variant.
        return not has_looked and (may_be_more or self._now >= self._fetched_at + batching.POLL_SECONDS)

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
        return is_quick and is_ordinary and self._more_queued and self._model.state is READY

    def _on_exchanged(self, event: events.Exchanged) -> None:
        exchange, self._exchange, self._broker_error = self._exchange, None, None
        assert exchange is not None
        for delivery in exchange.acks:
            self._move(self._held[delivery.tag], ACKNOWLEDGED)
        for returned in exchange.returns:
            self._move(self._held[returned.delivery.tag], RETURNED)
        for ending in exchange.dead_letters:
            self._move(self._held[ending.delivery.tag], DEAD)
        if exchange.wanted:
            self._fetched_at, self._more_queued = self._now, event.more_queued
        self._names_fetched = {delivery.name for delivery in event.deliveries} or self._names_fetched
        for delivery in event.deliveries:
            held = self._held[delivery.tag] = self._in[FETCHED][delivery.tag] = Held(
                delivery, FETCHED, self._now, self._now
            )
            if delivery.other_code is not None:
                self._return([held], ReturnCause.OTHER_CODE, side_queue=delivery.other_code)
            elif delivery.refusal is not None:
                self._end([Ending(delivery, Reason.REFUSED)])
            elif delivery.tag in event.revoked:
                self._end([Ending(delivery, Reason.REVOKED)])
            elif delivery.expires <= self._now:
                self._end([Ending(delivery, Reason.EXPIRED)])
            elif delivery.deadline < math.inf and self._is_too_late(delivery, event.newest):
                self._end([Ending(delivery, Reason.LATE)])
                if (process := self._model.process) and process.running:
                    process.running.reached_ahead = False  # Others take its place in the next batch.
            elif delivery.available - self._now >= 0.001:  # It waits in Redis, where it holds up nothing.
                self._return([held], ReturnCause.NOT_DUE, delay=delivery.available - self._now)

    def _is_too_late(self, delivery: Delivery, newest: float) -> bool:
        start, process = max(self._now, delivery.available), self._model.process
        if start >= delivery.deadline or process is None:
            return start >= delivery.deadline
        least, running, staged = self._durations.at_least, process.running, process.staged
        seconds = least(delivery.name) + (least(staged.head.name) if staged else 0.0)
        if running:
            seconds += max(0.0, running.since + least(running.head.name) - self._now)
        return deadlines.gives_way(start, delivery.available, delivery.deadline, seconds, newest)

    def _on_exchange_failed(self, event: events.ExchangeFailed) -> None:
        """Another exchange follows even with nothing to release: it returns what a lost reply had fetched."""
        assert self._exchange is not None
        if self._exchange.lapse is not None:
            self._on_lease_lapsed(self._exchange.lapse)
        self._exchange, self._exchange_at = None, self._now + RETRY_SECONDS
        self._broker_error, self._more_queued = event.error, True

    def _on_lease_lapsed(self, event: events.LeaseLapsed) -> None:
        if self._lapse is None or event.reaped:
            self._lapse = event

    def _on_handed_on(self, event: events.HandedOn) -> None:
        gone = self._those(event.tags, FETCHED, STAGED, RUNNING, STORING)
        self._agenda.log(
            WARNING, f"This worker's lease ran out. It drops {len(gone)} tasks that were handed on."
        )
        self._withdraw(gone)
        for held in gone:
            self._count_return(ReturnCause.LEASE_LOST)
            self._move(held, RETURNED)

    def _those(self, tags: Iterable[str], *states: DeliveryState) -> list[Held]:
        return [held for tag in tags if (held := self._held.get(tag)) and held.state in states]

    # Batches.

    def _largest_batch(self) -> int:
        if (process := self._model.process) is not None:
            return max(process.batch_sizes.values(), default=1)
        return 1 if self._solo else self._model.replica.revision.largest_batch

    def _capacity(self) -> int:
        return capacity(1 if self._solo else self._model.replica.current.largest_batch)

    def _expected_batch(self) -> int:
        """The largest batch of the tasks last fetched. More slow unbatched calls would be handed back."""
        sizes = process.batch_sizes if (process := self._model.process) else {}
        names = self._names_fetched & sizes.keys()
        return max(map(sizes.__getitem__, names)) if names else self._largest_batch()

    def _fetch_size(self) -> int:
        size = 1 if self._solo else batching.fetch_size(self._expected_batch(), self._figures.recent_latency)
        return size if (largest := self._largest_batch()) == 1 else min(size, largest)

    def _items_fetched(self) -> int:
        return sum(held.delivery.items for held in self._in[FETCHED].values())

    def is_idle(self) -> bool:
        return not self._in[FETCHED] and not (self._model.process and self._model.process.batches)

    def _may_stage(self, process: Process) -> bool:
        running, storing = process.running, process.storing
        if self._model.state is not READY or process.staged or process.ending or process.outage:
            return False
        if not process.is_fit:
            return False
        if process.allowance <= 0 or not self._agenda.due(self._paused_until):
            return False
        if storing and self._now - next(iter(storing.values())).since >= STALL_SECONDS:
            return False
        if (storing or process.concurrent) and self._must_wait_for_others(process):
            return False
        if running is None:
            return True
        reach_ahead_at = batching.reach_ahead_at(running.since, self._durations.usual.get(running.head.name))
        return not self._solo and not running.exclusive and self._agenda.due(reach_ahead_at)

    def _must_wait_for_others(self, process: Process) -> bool:
        """For a suspect to end, or for results to be stored. So many async calls count as one batch."""
        calls = sum([self._is_concurrent(batch.head) for batch in process.storing.values()])
        batches = len(process.storing) - calls + (calls and calls // self._largest_batch())
        if batches + bool(process.running) >= MOST_STORING_BATCHES:
            return True
        return any(batch.exclusive for batch in (*process.storing.values(), *process.concurrent.values()))

    def _is_concurrent(self, delivery: Delivery) -> bool:
        return delivery.is_async and not self._solo

    def _stage(self, process: Process) -> None:
        if not self._in[FETCHED] or not self._may_stage(process):
            return
        deliveries, places, now = self.deliveries(FETCHED), process.free_places(), self._now
        if stale := [each for each in deliveries if each.expires <= now or each.deadline <= now]:
            self._end(
                [Ending(each, Reason.EXPIRED if each.expires <= now else Reason.LATE) for each in stale]
            )
            deliveries = self.deliveries(FETCHED)
        deliveries.sort(key=_PRIORITY)
        if process.concurrent:
            deliveries = [delivery for delivery in deliveries if places[delivery.name] > 0]
        if not deliveries or (deliveries[0].suspect_limit is not None and process.batches):
            return
        head = deliveries[0]
        limit = int(min(places[head.name], head.suspect_limit or math.inf, process.allowance))
        chosen = batching.next_batch(deliveries, limit, head.budget)
        # A short batch is left open for as long as the model is busy anyway.
        patience = max(head.max_wait, batching.TOP_UP_SECONDS if self._more_queued else 0.0)
        open_until = math.inf if process.running else self._held[head.tag].fetched + patience
        if now < open_until and self._is_short(chosen, limit):
            self._agenda.due(open_until)
            return
        members = [self._held[delivery.tag] for delivery in chosen]
        for held in members:
            self._move(held, STAGED)
        items = sum(map(_ITEMS, chosen))
        batch = process.staged = Batch(self._next_batch_number, members, head, items, self._now)
        self._next_batch_number += len(members) if head.is_async else 1
        process.allowance -= batch.calls
        self._agenda.ask(commands.Submit(batch.number, chosen))
        if batch.exclusive:  # If it takes the whole worker down, it must not take these along.
            self._return(self._in[FETCHED].values(), ReturnCause.BYSTANDER)
        self._return_what_cannot_start(process)

    def _is_short(self, chosen: list[Delivery], limit: int) -> bool:
        """Whether a later fetch could add to this batch."""
        head = chosen[0]
        if head.is_whole_batch or head.is_async or head.suspect_limit is not None:
            return False
        return batching.has_room(chosen, limit, head.budget) and self._items_fetched() < self._fetch_size()

    def _return_what_cannot_start(self, process: Process) -> None:
        waiting, staged = self._in[FETCHED].values(), process.staged
        held_up = self._is_overdue(waiting) and self._held_up(process, waiting)
        if held_up and self._is_overdue(held_up):
            self._return(held_up, ReturnCause.BUSY)
            if min(process.free_places().values()) <= 0:
                process.fetches_again_at = self._now + batching.HOLD_SECONDS
        if staged is not None and staged.recalled_as is None:
            # Time spent waiting for a fuller batch, with the model idle, is not held against a batch.
            held_since = staged.members[0].fetched if process.running else staged.since
            if self._agenda.due(held_since + batching.HOLD_SECONDS):
                self._model.replica.recall(ReturnCause.BUSY)

    def _is_overdue(self, waiting: Collection[Held]) -> bool:
        return bool(waiting) and self._agenda.due(next(iter(waiting)).fetched + batching.HOLD_SECONDS)

    def _held_up(self, process: Process, waiting: Collection[Held]) -> Collection[Held]:
        """All but those that only wait for a fuller batch, which async calls do not keep from starting."""
        if process.running or not self._may_stage(process):
            return waiting
        if any(not self._is_concurrent(batch.head) for batch in process.storing.values()):
            return waiting
        if process.batches and any(held.delivery.suspect_limit is not None for held in waiting):
            return waiting
        places = process.free_places()
        return [held for held in waiting if places[held.delivery.name] <= 0]

    def resume(self) -> None:
        self._more_queued = True

    def _on_recalled(self, event: events.Recalled) -> None:
        if self._model.process and (staged := self._model.process.staged) and staged.number == event.batch:
            self._model.process.staged = None
            self._model.process.allowance += staged.calls
            self._return(staged.those(STAGED), staged.recalled_as or ReturnCause.BUSY)

    def _on_started(self, event: protocol.Started) -> None:
        """With a hard limit this comes before each call of the function, and the limit starts anew."""
        process = self._model.process
        assert process is not None and process.pid is not None
        if (batch := process.staged) is not None and batch.number == event.order:
            process.staged, batch.since = None, self._now
            members = batch.those(STAGED)
            batch.waits = [
                (h.delivery.items, max(0.0, self._now - h.delivery.available)) for h in batch.members
            ]
            for held in members:
                held.started = self._now
                held.batch_size = held.delivery.items if batch.head.is_async else batch.items
                self._move(held, RUNNING)
            if batch.head.name in self._rates:
                self._next_turn[batch.head.name] = self._now + batch.items / self._rates[batch.head.name]
            if started := [held.delivery for held in members if not held.delivery.is_live]:
                self._agenda.ask(commands.ReportStart(started, process.pid, self._now))
            if self._is_concurrent(batch.head):
                process.concurrent |= {each.number: each for each in batch.apart()}
                begun = [process.concurrent[batch.number + place] for place in range(len(batch.members))]
            else:
                process.running, begun = batch, [batch]
            for each in begun:
                self._terminate(each)
                self._start_clock(each, timed=event.timed)
        elif (batch := process.started_as(event.order)) is not None:
            self._start_clock(batch, timed=event.timed)

    def _start_clock(self, batch: Batch, *, timed: bool) -> None:
        if (limit := batch.head.hard_limit) and not self._solo:
            if batch.head.is_async:  # Its process cancels it at the limit, and is killed only if that fails.
                limit += self._model.replica.settings.cancel_grace
            batch.time_limit_at = self._now + limit if timed else math.inf

    def _on_ran(self, event: protocol.Ran) -> None:
        process = self._model.process
        assert process is not None
        if (batch := process.started_as(event.order)) is not None:
            if batch is process.running:
                process.running, beside = None, 0
                self._resume_concurrent(process)
            else:
                del process.concurrent[batch.number]
                beside, process.fetches_again_at = len(process.concurrent), -math.inf
            process.storing[batch.number], batch.since = batch, self._now
            self._figures.add_batch(event.seconds, batch.waits, beside)
            self._durations.add(batch.head.name, event.seconds)
            for held in batch.those(RUNNING):
                self._move(held, STORING)

    def _resume_concurrent(self, process: Process) -> None:
        """While a batch had the thread, no async call could end, so each now gets the time to."""
        for batch in process.concurrent.values():
            grace_ends = self._now + self._model.replica.settings.cancel_grace
            batch.time_limit_at = max(batch.time_limit_at, grace_ends)
            batch.kill_at = max(batch.kill_at, grace_ends)

    def _on_variants_changed(self, event: protocol.VariantsChanged) -> None:
        assert self._model.process is not None
        self._model.process.variants.update(event.contents, self._now, self._figures)

    def _on_finished(self, event: protocol.Finished) -> None:
        process = self._model.process
        assert process is not None
        batch = process.storing.pop(event.order)
        self._model.note_a_finished_batch()
        self._figures.missed_deadlines += event.late_items
        process.variants.note_use(batch.head.variant, self._now)
        if event.batch_limit is not None and not self._solo:
            process.batch_sizes[batch.head.name] = event.batch_limit
        endings, refusal = [], None
        for held in batch.those(STORING):
            delivery, outcome = held.delivery, event.outcomes[held.delivery.tag]
            if outcome.kind is protocol.OutcomeKind.TIMED_OUT:
                endings.append(Ending(delivery, Reason.TIMED_OUT))
                continue
            if outcome.kind is not protocol.OutcomeKind.UNSTORED:
                is_spent = (
                    outcome.kind is protocol.OutcomeKind.REQUEUED and delivery.requeues >= blame.REQUEUE_LIMIT
                )
                endings.append(
                    Ending(delivery, Reason.REQUEUED_TOO_OFTEN if is_spent else Reason.RAN, outcome)
                )
                continue
            refusal, runs = outcome.text, delivery.unstored + 1
            if runs >= blame.UNSTORED_LIMIT:
                endings.append(Ending(delivery, Reason.UNSTORED, outcome))
            else:  # Alone, since one result that is refused takes those that share its round trip along.
                history = {"unstored": runs, "limit": 1}
                note = f"its result was refused: {refusal}"
                self._return(
                    [held], ReturnCause.UNSTORED, delay=blame.backoff(runs), history=history, note=note
                )
        self._end(endings)
        self._unstored_in_a_row = 0 if refusal is None else self._unstored_in_a_row + 1
        if refusal is not None:  # If every result is refused, the queue must not pour into dead letters.
            self._unstored_error, self._paused_until = (
                refusal,
                self._now + blame.backoff(self._unstored_in_a_row),
            )

    # Rate limits.

    def _on_rate_limits(self, event: events.RateLimits) -> None:
        """A lifted limit stays as an infinite one, so that the calls set aside under it are fetched."""
        self._rates = dict.fromkeys(self._rates, math.inf) | dict(event.rates)
        self._next_turn = {
            name: min(turn, self._now + 1 / self._rates[name]) for name, turn in self._next_turn.items()
        }

    def _spare_turns(self, name: str) -> int:
        """How many more calls of a task with a rate limit may start now. Below zero, it holds too many."""
        turns = max(1, int(min(self._rates[name] * batching.BURST_SECONDS, self._capacity())))
        is_taken = any(delivery.name == name for delivery in self.deliveries(STAGED))
        if self._rates[name] < math.inf and (is_taken or self._now < self._next_turn.get(name, -math.inf)):
            turns = 0
        return turns - sum(delivery.name == name for delivery in self.deliveries(FETCHED))

    def _throttle(self) -> None:
        for name in self._rates:
            if (spare := self._spare_turns(name)) < 0:
                calls = [held for held in self._in[FETCHED].values() if held.delivery.name == name]
                self._return(calls[spare:], ReturnCause.RATE_LIMIT, side_queue=throttled(name))

    # Revokes and time limits.

    def _on_revoke(self, event: events.Revoke) -> None:
        """Without `terminate`, a call that has started is left to finish. A generator stops at a yield."""
        number, process = event.terminate_with, self._model.process
        unstarted = self._those(event.tags, FETCHED, STAGED)
        running = [held for held in self._those(event.tags, RUNNING) if number or held.delivery.streams]
        self._withdraw(unstarted + running)
        reason = Reason.TERMINATED if number else Reason.REVOKED
        endings = [Ending(held.delivery, Reason.REVOKED) for held in unstarted]
        self._end(endings + [Ending(held.delivery, reason, number) for held in running])
        if process is not None and number:
            # One that is staged may have started by now, and one that has ended may still be in the function.
            for batch in filter(None, (*process.started, process.staged)):
                if tags := [held.delivery.tag for held in batch.members if held.delivery.tag in event.tags]:
                    batch.terminating |= dict.fromkeys(tags, number)
                    if batch is not process.staged:
                        self._terminate(batch)

    def _withdraw(self, deliveries: list[Held]) -> None:
        """Keep the model process from starting these, and from storing anything for them."""
        if submitted := [held.delivery for held in deliveries if held.state is not FETCHED]:
            self._agenda.ask(commands.Drop(submitted))
        if any(held.state is STAGED for held in deliveries):
            self._model.replica.recall(ReturnCause.BYSTANDER)

    def _terminate(self, batch: Batch) -> None:
        """Interrupt the function, and replace the process only if that does not get the calls out of it."""
        if not batch.terminating or self._solo:
            return
        if batch.head.streams and batch.those(RUNNING):  # Its batch-mates' streams would have to restart.
            batch.terminating.clear()
            return
        batch.kill_at = min(batch.kill_at, self._now + self._model.replica.settings.cancel_grace)
        if batch.head.is_async:  # It was cancelled when it was dropped.
            return
        number = [*batch.terminating.values()][-1]
        if number in INTERRUPTING_SIGNALS or batch.items > 1:
            self._agenda.ask(commands.Interrupt([*batch.terminating], number))
        else:
            self._agenda.ask(commands.SignalProcess(number))

    def _on_interrupted(self, event: protocol.Interrupted) -> None:
        if self._model.process and (batch := self._model.process.running):
            batch.terminating = {tag: n for tag, n in batch.terminating.items() if tag not in event.tags}
            if not batch.terminating:
                batch.kill_at = math.inf

    def _enforce_time_limits(self, process: Process) -> None:
        running = process.running
        if running is None and process.concurrent:
            running = min(process.concurrent.values(), key=lambda each: min(each.time_limit_at, each.kill_at))
        if running and not process.killed and self._agenda.due(min(running.time_limit_at, running.kill_at)):
            if self._now >= running.time_limit_at and process.ending is None:
                process.ending, process.overdue = Cause.TIME_LIMIT, running
            elif process.ending is None:
                name, grace = running.head.name, self._model.replica.settings.cancel_grace
                message = f"A cancelled call of {name} did not stop within {grace:g} s (`cancel_grace`)."
                self._agenda.log(WARNING, f"{message} Replacing its process.")
            self._model.replica.kill()

    # After the result.

    def _on_reported(self, event: events.Reported) -> None:
        for held in self._those(event.tags, REPORTING):
            delivery = held.delivery
            if delivery.tag in event.unstored:
                held.release = held.release or Ending(delivery, Reason.UNSTORED)
            if (
                delivery.tag in event.requeued
                and held.release is None
                and delivery.requeues < blame.REQUEUE_LIMIT
            ):
                delay = blame.requeue_delay(delivery.requeues + 1)
                self._return(
                    [held], ReturnCause.REQUEUED, delay=delay, history={"requeues": delivery.requeues + 1}
                )
            else:
                self._move(held, CHORD_WAIT if delivery.in_chord else RELEASING)

    def _check_chords(self) -> None:
        if self._in[CHORD_WAIT] and self._agenda.due(self._check_chords_at):
            self._check_chords_at = math.inf
            self._agenda.ask(commands.CheckChords(self.deliveries(CHORD_WAIT)))

    def _on_chords_checked(self, event: events.ChordsChecked) -> None:
        """Hold a chord's part until nobody has an unfinished claim to send the chord's body.

        Celery's claim outlasts a lease. If its maker dies, the redelivered part finds the claim and does
        nothing, and acknowledging it then would lose the chord. Once the claim lapses, the part runs again.
        """
        self._check_chords_at = -math.inf
        for held in self._those(event.states, CHORD_WAIT):
            chord, reruns = event.states[held.delivery.tag], held.delivery.chord_reruns
            if chord is ChordState.CLAIMED:
                self._check_chords_at = self._now + CHORD_POLL_SECONDS
            elif chord is ChordState.ABANDONED and reruns < blame.CHORD_RERUN_LIMIT:
                self._return([held], ReturnCause.BYSTANDER, history={"chord_reruns": reruns + 1})
            else:
                self._move(held, RELEASING)

    def _fault(self, now: float) -> str | None:
        """Why no work is getting done, if that is no fault of the work."""
        process = self._model.process
        if process and process.outage:
            return outage_fault(process.outage)
        if failed := self._model.failed_load:
            return f"{failed.message} It keeps trying, and `gpuworkers reload` tries at once."
        if self._broker_error is not None:
            return f"It cannot use its queues ({self._broker_error}). Mend the broker."
        if now < self._paused_until:
            return f"The result backend refuses its results ({self._unstored_error}). Mend the backend."
        if process and now >= process.killed_at + EXIT_SECONDS:
            return "Its model process was killed, and does not exit. Check `nvidia-smi` and the kernel log."
        if self._exchange is not None and now - self._exchange_at >= STALL_SECONDS:
            return f"A fetch has taken {STALL_SECONDS:.0f} s. Look for a `task_received` receiver that hangs."
        if now - self.storing_since() >= STALL_SECONDS:
            return (
                f"A result has waited {STALL_SECONDS:.0f} s to be stored. "
                "Look for a handler, a signal receiver or a result backend that hangs."
            )
        return None

    def storing_since(self) -> float:
        oldest = (next(iter(self._in[state].values()), None) for state in (STORING, REPORTING))
        batches = self._model.process.storing.values() if self._model.process else ()
        return min([math.inf, *(each.since for each in (*oldest, *batches) if each)])

    # When a process ends, or the worker does.

    def _exit_when_released(self) -> None:
        is_released = not self._held and self._exchange is None and not self._replacement.has_process
        if (
            is_released
            or self._broker_error is not None
            or self._agenda.due(self._model.replica.since + EXIT_SECONDS)
        ):
            self._exited = True
            self._agenda.ask(commands.Exit())

    def judge(self, process: Process, exited: events.ProcessExited) -> Cause:
        """Deal with all that a process held when it ended, and above all with what may have ended it."""
        started = process.started
        was_revoked = any(batch.terminating for batch in started)
        cause = process.ending or (Cause.ORDERED if was_revoked else Cause.CRASH)
        cause = Cause.ORDERED if self._model.stops_at_once else cause
        if cause is Cause.CRASH:
            # Behind a running batch, a staged one can do harm only through its `prepare` step.
            is_harmless = process.running and process.staged and not process.staged.head.prepares
            implicated = process.batches[:-1] if is_harmless else process.batches
        elif cause is Cause.TIME_LIMIT and process.overdue in started:
            # An async call that could not be cancelled may have been kept from its turn by any other.
            is_batch = process.overdue is process.running
            implicated = started[-1:] if is_batch else [*process.concurrent.values()]
        else:
            implicated = started if cause is Cause.BROKEN_CONTEXT else []
        items = sum(batch.items for batch in implicated)
        how = {Cause.TIME_LIMIT: "passed its time limit", Cause.BROKEN_CONTEXT: "broke its CUDA context"}
        company = "while this ran alone" if items == 1 else f"with {items} items in it"
        note = f"the model process {how.get(cause, exited.how)} {company}"
        for batch in process.batches:
            for held in batch.those(STAGED, RUNNING, STORING):
                delivery, history = held.delivery, {"limit": (items + 1) // 2}
                verdict = (
                    blame.judge(cause, items, delivery.crashes) if batch in implicated else Verdict.RETURN
                )
                if verdict is Verdict.RETURN:
                    self._return([held], ReturnCause.BYSTANDER)
                elif verdict is Verdict.FAIL:
                    reason = Reason.TIMED_OUT if cause is Cause.TIME_LIMIT else Reason.CRASHED
                    self._end([Ending(delivery, reason, exited)])
                else:
                    history |= {"crashes": delivery.crashes + 1} if verdict is Verdict.STRIKE else {}
                    self._return([held], ReturnCause.SUSPECT, history=history, note=note)
        return cause
