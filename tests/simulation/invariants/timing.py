"""No call waits for longer than it must, and Redis is asked no more often than it need be."""

import math

from gpuworkers.model import protocol
from gpuworkers.scheduling.batching import HOLD_SECONDS, POLL_SECONDS, TOP_UP_SECONDS
from gpuworkers.worker import commands, events
from gpuworkers.worker.exchanges import RETRY_SECONDS
from gpuworkers.worker.table import ACK_DELAY_SECONDS
from gpuworkers.worker.transitions import DeliveryState, ReplicaState
from tests.simulation.invariants.base import Invariants
from tests.simulation.invariants.calls import turn


class Timing(Invariants):
    def __init__(self, world):
        super().__init__(world)
        self._releasing_since, self._measured, self._unfit = math.inf, set(), set()

    def hear(self, event):
        match event:
            case events.FromReplica(_, events.Measured(pid, None)):
                self._measured.add(pid)
            case events.FromReplica(_, events.ProcessStarted(pid)):  # One that slept is measured again.
                self._measured.discard(pid)
            case events.FromReplica(_, protocol.Broken()):
                self._unfit.add(self.world.process)

    def check_command(self, command):
        if isinstance(command, commands.Exchange):
            assert self.world.now >= self.record.failed_at + RETRY_SECONDS, "it retries with no pause"
            assert 0 <= command.wait <= (POLL_SECONDS if command.wanted else 0), "it waits too long in Redis"
            has_errand = command.wanted or command.lapse or self.record.failed_at > -math.inf
            assert has_errand or command.acks or command.returns or command.dead_letters, "an empty exchange"
            self._releasing_since = math.inf

    def check(self, event, asked):
        if commands.Exit() in asked:
            return
        record, takes_work = self.record, self._takes_work()
        self._check_waiting(takes_work)
        self._check_releasing(takes_work)
        for command in asked:
            if isinstance(command, commands.Exchange):
                self._check_fetch(command, takes_work)
            elif isinstance(command, commands.Submit):
                assert takes_work or record.after.model is not ReplicaState.READY, "it stages what cannot run"
        for batch in record.batches_in(DeliveryState.STAGED):
            if not batch.recalled:
                self.must_act_by(batch.since + HOLD_SECONDS, "it keeps a batch that does not start")
        for batch in record.batches_in(DeliveryState.RUNNING):
            limit = batch.deliveries[0].hard_limit
            if limit and not self.world.solo and self.world.process not in record.killed:
                self.must_act_by(batch.timed_since + limit, "a time limit does not strike")
        if not record.batches_in(DeliveryState.RUNNING) and self.world.process not in record.killed:
            for call in record.calls_in(DeliveryState.RUNNING):
                limit_at = max(
                    call.timed_since + (call.deliveries[0].hard_limit or math.inf), record.resumed_at
                )
                self.must_act_by(
                    limit_at + record.after.settings.cancel_grace, "a time limit does not strike"
                )

    def _only_has_async_calls(self):
        """And so is as free to start another call as an idle model is."""
        batches = self.record.batches.values()
        return all(b.is_concurrent and b.stage is DeliveryState.RUNNING and not b.is_suspect for b in batches)

    def _takes_work(self):
        process, after = self.world.process, self.record.after
        if after.model is not ReplicaState.READY or process in self._unfit:
            return False
        return process.pid in self._measured or not after.settings.enforce

    def _check_waiting(self, takes_work):
        record = self.record
        if not (waiting := record.after.deliveries[DeliveryState.FETCHED]):
            return
        assert record.after.model is ReplicaState.READY, "it keeps calls with no model to run them"
        placed = [delivery for delivery in waiting if record.free_places(delivery.name) > 0]
        has_suspect = any(delivery.suspect_limit for delivery in waiting)
        if not takes_work or record.batches_in(DeliveryState.RUNNING) or (record.batches and has_suspect):
            placed = []
        if record.batches_in(DeliveryState.STAGED) or record.batches_in(DeliveryState.STORING):
            placed = []
        if held_up := [delivery for delivery in waiting if delivery not in placed]:
            self.must_act_by(record.fetched_at[held_up[0].tag] + HOLD_SECONDS, "it keeps what cannot start")
        if placed and self._only_has_async_calls() and not record.after.fault:
            head = min(placed, key=turn)
            assert not head.is_async, "a place is left free while a call waits for it"
            patience = 0 if head.is_whole_batch or head.suspect_limit else max(head.max_wait, TOP_UP_SECONDS)
            self.must_act_by(record.fetched_at[head.tag] + patience, "the model idles while a call waits")

    def _check_releasing(self, takes_work):
        record, now, exchange = self.record, self.world.now, self.record.exchange
        sent = len(exchange.acks) + len(exchange.returns) + len(exchange.dead_letters) if exchange else 0
        if len(record.after.deliveries[DeliveryState.RELEASING]) > sent:
            self._releasing_since = min(self._releasing_since, now)
        if exchange is not None:
            return
        if record.failed_at > -math.inf:
            self.must_act_by(record.failed_at + RETRY_SECONDS, "it does not try Redis again")
            return
        self.must_act_by(self._releasing_since + ACK_DELAY_SECONDS, "it keeps what has ended")
        has_no_other = len(record.held) == len(record.after.deliveries[DeliveryState.RUNNING])
        is_idle = takes_work and has_no_other and self._only_has_async_calls() and not record.after.fault
        if is_idle:
            places = [record.free_places(name) for name in self.world.process.revision.batch_sizes]
            assert not all(places), "it has nothing to do, and does not fetch"
            if any(places):
                self.must_act_by(now + HOLD_SECONDS, "it does not fetch for a task that has a place")

    def _check_fetch(self, exchange, takes_work):
        after, running = self.record.after, self.record.batches_in(DeliveryState.RUNNING)
        assert takes_work or not exchange.wanted, "it fetches what it cannot run"
        assert not (exchange.wait and running), "it waits in Redis while a batch runs"
        assert exchange.takes_whole_batch == (not after.waiting), (
            "a whole batch is for a worker with no call waiting"
        )
        if exchange.wanted:
            assert exchange.steals == (not after.waiting and not running), "only an idle worker steals"
        assert all(exchange.wanted and turns > 0 for turns in exchange.turns.values()), "it has no such turn"
        assert bool(exchange.appetite) == bool(exchange.wanted and self.world.variant_room), "an odd appetite"
        if appetite := exchange.appetite:
            has_next = after.waiting or self.record.batches_in(DeliveryState.STAGED)
            is_free = not (has_next or running or appetite.loading)
            assert appetite.may_load == is_free, "only a worker with no work in hand may load a variant"
            is_finishing = running and not (has_next or self.record.calls_in(DeliveryState.RUNNING))
            assert appetite.is_finishing == bool(is_finishing), "it is wrong about being on its last batch"
