"""No call is lost, run when it must not be, or blamed for what another did."""

import math

from gpuworkers.model import protocol
from gpuworkers.scheduling.batching import MOST_QUICK_CALLS
from gpuworkers.scheduling.blame import CRASH_LIMIT
from gpuworkers.worker import commands, events
from gpuworkers.worker.delivery import DEAD_LETTER_REASONS, Reason
from gpuworkers.worker.transitions import MOST_STORING_BATCHES, DeliveryState, capacity
from tests.simulation.invariants.base import Invariants
from tests.simulation.messages import ALLOWANCES, ASYNC_TASKS, GUILTY, MAX_COST, message_of
from tests.simulation.record import Batch
from tests.simulation.slots import OVERRUN


def bounds(batch):
    """The most messages in each state, for a model whose largest batch is `batch`."""
    leaving = (DeliveryState.REPORTING, DeliveryState.CHORD_WAIT, DeliveryState.RELEASING)
    return {
        DeliveryState.FETCHED: batch if batch > 1 else MOST_QUICK_CALLS,
        DeliveryState.STAGED: batch,
        DeliveryState.RUNNING: batch,
        DeliveryState.STORING: MOST_STORING_BATCHES * batch,
        **dict.fromkeys(leaving, capacity(batch)),
    }


class Calls(Invariants):
    def __init__(self, world):
        super().__init__(world)
        self._ended, self._lapses, self._lapses_sent, self._items_last_run = {}, [], 0, 0
        self._may_time_out = set()
        """The async calls that were cancelled at their limit, or were alone when their process was killed."""
        self._largest = 1 if world.solo else world.batch
        self._bounds = bounds(self._largest)

    def hear(self, event):
        match event:
            case events.LeaseLapsed():
                self._lapses.append(event)
            case events.Exchanged():
                del self._lapses[: self._lapses_sent]
            case protocol.Started(number) if not self.record.batches[number].deliveries[0].is_async:
                self._items_last_run = self.record.batches[number].items
            case protocol.Finished(_, outcomes):
                kind = protocol.OutcomeKind.TIMED_OUT
                self._may_time_out |= {tag for tag, outcome in outcomes.items() if outcome.kind is kind}
            case events.FromReplica(self.world.replica, events.ProcessExited()):
                self._note_a_lone_call()

    def check_command(self, command):
        match command:
            case commands.Exchange():
                self._check_exchange(command)
            case commands.Submit(_, deliveries):
                self._check_batch(Batch(deliveries, self.world.now))
            case commands.StopProcess(self.world.replica, kill=True):
                self._note_a_lone_call()
            case commands.Drop(deliveries):
                assert deliveries, "it drops nothing"
            case commands.CheckChords(deliveries):
                assert all(delivery.in_chord for delivery in deliveries), (
                    "it looks for the chord of a call that has none"
                )
            case commands.Recall(number):
                assert not self.record.batches[number].recalled, "it recalls a batch twice"
            case commands.Interrupt(tags):
                assert tags and self.world.process.dropped >= {*tags}, "it interrupts a call that is wanted"
            case commands.Report(endings):
                assert endings, "it reports nothing"
                for ending in endings:
                    self._check_ending(ending)

    def check(self, event, asked):
        by_state = self.record.after.deliveries
        tags = [delivery.tag for deliveries in by_state.values() for delivery in deliveries]
        assert sorted(tags) == sorted(self.record.held), "a task is in no state, or in two, or has come back"
        for state, most in self._bounds.items():
            calls = len(self.record.calls_in(state))
            assert len(by_state[state]) - calls <= most, f"too many are {state}"
        for name in ASYNC_TASKS:
            assert self.record.free_places(name) >= 0, "a task is past its concurrency"
        most = (MOST_STORING_BATCHES + len(ASYNC_TASKS)) * self._largest
        assert len(self.record.calls_in(DeliveryState.STORING)) <= most, "too many are storing"
        self._check_withdrawals()
        for command in asked:
            if isinstance(command, commands.SignalProcess):
                assert self.record.batches_in(DeliveryState.RUNNING), (
                    "it signals for one async call among others"
                )
            if isinstance(command, commands.Submit):
                placed = [d for d in by_state[DeliveryState.FETCHED] if self.record.free_places(d.name) > 0]
                first = min([*command.deliveries, *placed], key=turn)
                assert command.deliveries[0] is first, "a call has jumped the queue"
                is_alone = first.suspect_limit is None or not by_state[DeliveryState.FETCHED]
                assert is_alone, "a suspect could take other calls down with the worker"

    def _note_a_lone_call(self):
        if len(calls := self.record.calls_in(DeliveryState.RUNNING)) == 1:
            self._may_time_out.add(calls[0].deliveries[0].tag)

    def _check_withdrawals(self):
        """What was revoked or handed on must not start, and must not be stored."""
        process, by_state = self.world.process, self.record.after.deliveries
        for batch in self.record.batches.values():
            if gone := {
                delivery.tag for delivery in batch.deliveries if delivery not in by_state[batch.stage]
            }:
                assert process.dead or gone <= process.dropped, "a call is left with the model process"
                is_started = batch.stage is not DeliveryState.STAGED
                assert process.dead or is_started or batch.recalled, "a call is left staged"

    def _check_exchange(self, exchange):
        record, self._lapses_sent = self.record, len(self._lapses)
        assert record.exchange is None, "two exchanges at once"
        gravest = max(self._lapses, key=lambda lapse: lapse.reaped, default=None)
        assert exchange.lapse == gravest, "Redis is not told what became of the lease"
        assert 0 <= exchange.wanted <= max(0, capacity(self._largest) - len(record.held)), "it asks too much"
        for delivery in exchange.acks:
            assert message_of(delivery).id in self.world.backend.results, "acknowledged before it was stored"
            assert not self._is_kept(delivery), "a dead letter is thrown away"
        for ending in exchange.dead_letters:
            assert self._is_kept(ending.delivery) or ending.reason is Reason.UNSTORED, (
                "a needless dead letter"
            )

    def _is_kept(self, delivery):
        """The sender of an `imap` or of live calls still has the input."""
        reason = self._ended.get(delivery.tag)
        return reason in DEAD_LETTER_REASONS and (not delivery.is_live or reason is Reason.REFUSED)

    def _check_batch(self, batch):
        world, deliveries, others = self.world, batch.deliveries, self.record.batches.values()
        assert not self.record.batches_in(DeliveryState.STAGED), "two batches are staged"
        assert sum(not each.is_concurrent for each in others) < MOST_STORING_BATCHES, "too many are storing"
        assert not others or not any(each.is_suspect for each in (batch, *others)), "a suspect is not alone"
        assert len({delivery.key for delivery in deliveries}) == 1, "unlike calls share a batch"
        limit, costs = (
            min(self._largest, deliveries[0].suspect_limit or math.inf),
            {delivery.cost for delivery in deliveries},
        )
        assert len(deliveries) == 1 or batch.items <= limit, "a batch has too many items"
        assert len(costs) == 1 and batch.items * max(costs) <= MAX_COST, "a batch is too costly, or uneven"
        for delivery in deliveries:
            assert delivery.tag not in self._ended, "it runs after its end"
            assert message_of(delivery).id not in world.revoked, "it runs though it was revoked"
            assert message_of(delivery).kind not in ("unreadable", "new"), "it runs what its code cannot"
            assert world.now >= delivery.available - 0.001, "it runs before its countdown ends"
            assert world.now < min(delivery.deadline, delivery.expires), "it runs too late"

    def _check_ending(self, ending):
        world, delivery, message = self.world, ending.delivery, message_of(ending.delivery)
        assert delivery.tag not in self._ended, "a task has ended twice"
        self._ended[delivery.tag] = ending.reason
        match ending.reason:
            case Reason.RAN:
                assert not delivery.is_live or ending.detail.failed_items, "it reports a good live call"
            case Reason.EXPIRED:
                assert world.now >= delivery.expires, "it has not expired"
            case Reason.LATE:
                assert world.now >= message.sent + ALLOWANCES[message.kind] / 4, "a fresh call was dropped"
            case Reason.TIMED_OUT if delivery.is_async:
                assert delivery.tag in self._may_time_out, "a time limit struck a call that another held up"
            case Reason.TIMED_OUT:
                assert self._items_last_run == 1, "a time limit struck an item that did not run alone"
                assert delivery.hard_limit and not world.solo, "it has no time limit"
            case Reason.CRASHED:
                assert message.kind in GUILTY or world.kills >= CRASH_LIMIT, "an innocent task was blamed"
                if message.kind == "outgrows" and not world.kills:
                    assert ending.detail.how == OVERRUN, "the caller is not told why it was ended"
            case Reason.REVOKED | Reason.TERMINATED:
                assert message.id in world.revoked, "nobody revoked it"


def turn(delivery):
    """The most urgent goes first, and of those the first to be fetched."""
    return delivery.priority, int(delivery.tag)
