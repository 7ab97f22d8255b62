"""A real `WorkerState` with stand-ins for all around it, and the invariants watching.

Each stand-in answers its commands in order, but only when it is given a turn, so any of them can be slow.
"""

import itertools
import math
from collections import Counter
from dataclasses import replace

from gpuworkers.model.revision import Revision
from gpuworkers.scheduling.batching import TOP_UP_SECONDS
from gpuworkers.scheduling.reloading import ReloadOrder
from gpuworkers.settings.schema import ModelSettings, Replicas, Settings
from gpuworkers.worker import commands, events
from gpuworkers.worker.options import Options
from gpuworkers.worker.replica import FIRST_REPLICA
from gpuworkers.worker.state import WorkerState
from gpuworkers.worker.transitions import ReplicaState
from tests.simulation.backend import Backend
from tests.simulation.broker import Broker
from tests.simulation.invariants.accounts import Accounts
from tests.simulation.invariants.calls import Calls
from tests.simulation.invariants.healing import Healing
from tests.simulation.invariants.model import Memory, Parking, Processes, Reloads, Solo
from tests.simulation.invariants.timing import Timing
from tests.simulation.messages import Message, batch_sizes, message_of
from tests.simulation.record import Record
from tests.simulation.slots import Slots

RATE = 4.0
"""Calls a second of the task with a rate limit."""


class World:
    """It does the engine's job, and starts another worker whenever one exits."""

    def __init__(
        self,
        batch=4,
        *,
        solo=False,
        under_up=False,
        memory=1,
        begins=True,
        variant_room=0,
        **settings,
    ):
        self.now = self.last_started = self.seconds_a_batch = 0.0
        self.batch, self.solo, self.limit_on, self.order = batch, solo, True, None
        self.under_up, self.variant_room = under_up, variant_room
        self.messages, self.revoked, self.corrupt = {}, set(), {}
        self.runs, self.answered_by, self.kills = Counter(), {}, 0
        self.broker, self.backend, self.slots = Broker(self), Backend(self), Slots(self)
        self.trace = []
        """Every event, with its time and the commands that it led to."""
        self.progress = []
        """Of reloads, as it was published."""
        self._memory = memory
        self._settings = {"replicas": Replicas(1, 1, 1), "load_timeout": 100, **settings}
        self._versions, self._orders = itertools.count(1), itertools.count(1)
        self._start_worker(begins)

    @classmethod
    def serving(cls, *arguments, **settings):
        world = cls(*arguments, **settings)
        world.run_until(lambda: world.state.model is ReplicaState.READY)
        return world

    def snapshot(self):
        return self.state.snapshot(self.now)

    def asked(self, kind):
        return [command for *_, asked in self.trace for command in asked if isinstance(command, kind)]

    # What a test does to it.

    def send(self, kind, **fields):
        items = {"imap": 3, "live": 1 + len(self.messages) % self.batch}.get(kind, 1)
        message = Message(len(self.messages), kind, self.now, items, is_live=kind == "live")
        message = replace(message, **fields)
        self.messages[message.id] = message
        self.broker.queue.append(message)
        return message.id

    def send_all(self, *kinds):
        return [self.send(kind) for kind in kinds]

    def fetch(self, *kinds, more_queued=None):
        """Send these, and have Redis answer the fetch that is under way. No other part has a turn."""
        self.send_all(*kinds)
        self.broker.answer()
        reply = self.broker.outbox.pop()
        if more_queued is not None:
            reply = events.Exchanged(
                reply.deliveries, more_queued, newest=self.now if more_queued else -math.inf
            )
        self.tell(reply)

    def start(self, *kinds):
        """Have these run as one batch, with the fetch for the next one under way."""
        self.fetch(*kinds, more_queued=True)
        self.pass_time(0 if self.process.staged else TOP_UP_SECONDS)
        self.step_process()

    def step_process(self):
        """It starts its staged batch, ends its running one or exits, and the worker hears of that."""
        self.process.turn()
        self._deliver(self.process)

    def revoke(self, message_id, signal=None):
        self.revoked.add(message_id)
        tags = [delivery.tag for delivery in self.state.revocable() if message_of(delivery).id == message_id]
        self.tell(events.Revoke(tags, signal))

    def set_limit(self, on):
        self.limit_on = on
        self.tell(events.RateLimits({"limited": RATE} if on else {}))

    def ship(self, memory=1, corrupt=None, **settings):
        """Put a new version on disk. What may be `corrupt` is its "config", or how its load ends."""
        version = str(next(self._versions))
        table = {"version": version, "options": {"weights": version}}
        model = ModelSettings(
            name="net", framework="other", memory=memory, overhead=0, **table, **self._settings | settings
        )
        self.on_disk = Revision(model, batch_sizes(self.batch), Settings(models={"net": table}))
        self.corrupt[version] = corrupt

    def give_order(self, **how):
        self.order = ReloadOrder(id=str(next(self._orders)), **how)
        self.tell(events.Ordered(self.order))

    def say_switch(self):
        self.order = self.order and replace(self.order, switch=True)
        self.tell(events.Ordered(self.order))

    def withdraw_order(self):
        self.order = None
        self.tell(events.Ordered(None))

    def kill_process(self):
        self.kills += 1
        if self.process:
            self.process.kill()

    def kill_spare(self):
        if self.spare:
            self.spare.kill()

    def lose_lease(self, room_is_taken=False):
        self.broker.reap()
        self.tell(events.LeaseLapsed(reaped=True))
        if room_is_taken:
            self.slots.give_away(self.slots.own)

    # Time and turns.

    def pass_time(self, seconds):
        """Only the worker's timers run meanwhile."""
        end = self.now + seconds
        while self.state.wake_at <= end:
            assert self.state.wake_at > self.now, "it asked to be woken in the past"
            self.now = self.state.wake_at
            self.tell(events.Tick())
        self.now = end

    def turns(self):
        """Each gives one part a turn, and returns whether that did anything."""
        return [
            self.broker.turn,
            lambda: self.process and self.process.turn(),
            lambda: self.spare and self.spare.turn(),
            lambda: self.process and self.process.store_turn(),
            self.backend.turn,
            self.slots.turn,
            lambda: self._deliver(self.broker),
            lambda: self._deliver(self.process),
            lambda: self._deliver(self.spare),
            lambda: self._deliver(self.backend),
            lambda: self._deliver(self.slots),
        ]

    def run_until(self, condition, seconds=600):
        """Let every part work promptly. While none has anything to do, time passes, in growing steps."""
        start, turns = self.now, self.turns()
        for _ in range(3000):
            if condition():
                return
            if not any([turn() for turn in turns]):  # noqa: C419 (each is to have its turn)
                assert self.now < start + seconds, f"stuck, with {self._left()}"
                step = max(0.1, (self.now - max(start, self.last_started) - 2) / 4)
                self.pass_time(min(step, self.state.wake_at - self.now, start + seconds - self.now))
        raise AssertionError(f"stuck in a loop, with {self._left()}")

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, seconds)

    def has_ended(self):
        is_held = self.record.held or self.broker.in_flight
        return not is_held and self.broker.acknowledged | self.broker.dead == self.messages.keys()

    def has_settled(self):
        """No second slot is left over, and the only one is not lost, too large or on a drained card."""
        slots = self.slots
        is_right = slots.own.size in (0, self.snapshot().settings.size)
        return slots.spare is None and is_right and not (slots.own.lost or slots.is_drained)

    def _left(self):
        ended, snapshot = self.broker.acknowledged | self.broker.dead, self.snapshot()
        kinds = Counter(message.kind for message in self.messages.values() if message.id not in ended)
        return f"{kinds} left at {self.now:.1f} s; the model is {snapshot.model}; {snapshot.figures}"

    # The engine.

    def tell(self, event, **how):
        if isinstance(event, events.Exchanged):
            revoked = {
                delivery.tag for delivery in event.deliveries if message_of(delivery).id in self.revoked
            }
            event = events.Exchanged(event.deliveries, event.more_queued, revoked, event.newest)
        for invariants in self._invariants:
            invariants.hear(event)
        self.record.hear(event)
        asked = self.state.handle(event, self.now, **how)
        self.trace.append((self.now, event, asked))
        for command in asked:
            for invariants in self._invariants:
                invariants.check_command(command)
            self.record.note(command)
            self._carry_out(command)
        self.record.after = self.snapshot()
        for invariants in self._invariants if how.get("is_last", True) else ():
            invariants.check(event, asked)
        if commands.Exit() in asked:
            self.broker.disconnect()
            self.backend.disconnect()
            self._start_worker()

    def tell_of(self, replica, event, **how):
        is_bare = not isinstance(event, events.ReplicaEvent)
        self.tell(event if is_bare else events.FromReplica(replica, event), **how)

    def process_of(self, replica):
        """Its latest, if it has had one."""
        return next((each for each in (self.process, self.spare) if each and each.replica == replica), None)

    def _start_worker(self, begins=True):
        """Whoever starts one has first put right what was on disk."""
        self.ship(self._memory)
        briefing = {"standby": not self.solo, "neighbours": 1} if self.under_up else {}
        options = Options(model=self.on_disk.model, solo=self.solo, **briefing)
        self.state = WorkerState(options, self.on_disk, self.now)
        self.replica = FIRST_REPLICA
        """The number of the one that serves."""
        self.process = self.spare = None
        self.record = Record(self)
        kinds = [Calls, Memory, Processes, Parking, Healing, Reloads, Timing, Accounts]
        kinds += [Solo] if self.solo else []
        self._invariants = [kind(self) for kind in kinds]
        self.slots.connect(self._memory)
        self.set_limit(self.limit_on)
        if begins:
            self.tell(events.Begin(has_slot=True))

    def _deliver(self, part):
        if part is None or not part.outbox:
            return False
        event = part.outbox.popleft()
        if part in (self.process, self.spare):
            self.tell_of(part.replica, event)
        else:
            self.tell(event)
        return True

    def deliver_together(self):
        """A turn in which the worker hears all of the process's reports at once. Its exit is not a report."""
        if (process := self.process) is None:
            return False
        reports = [each for each in process.outbox if not isinstance(each, events.ProcessExited)]
        for left in reversed(range(len(reports))):
            self.tell_of(process.replica, process.outbox.popleft(), is_last=not left)
        return bool(reports)

    def _carry_out(self, command):
        match command:
            case commands.Exchange():
                self.broker.accept(command)
            case commands.Report() | commands.CheckChords():
                self.backend.accept(command)
            case commands.Submit() | commands.Recall() | commands.Drop() | commands.Interrupt():
                self.process.accept(command)
            case commands.SignalProcess():
                self.process.accept(command)
            case commands.StopProcess(replica, kill):
                self.process_of(replica).stop(kill=kill)
            case commands.Switch(replica):
                self.replica, self.process, self.spare = replica, self.spare, self.process
                self.slots.accept(command)
            case commands.Publish(replica, ReplicaState.READY):
                self.slots.measure(self.process_of(replica))
            case commands.PublishProgress() if (progress := self.snapshot().reload) not in self.progress[-1:]:
                self.progress.append(progress)
            case commands.Publish() | commands.PublishProgress() | commands.ReportStart():
                pass
            case commands.Log() | commands.Exit():
                pass
            case _:
                self.slots.accept(command)
