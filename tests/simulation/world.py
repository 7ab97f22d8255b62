"""All that surrounds a `WorkerState`, in memory: Redis, the model process, the reporter and the ledger.

Each part answers its commands in order, but only when it is given a turn, so any of them can be slow.
"""

import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field, replace

from gpuworkers.model import protocol
from gpuworkers.model.protocol import Kind, Outcome
from gpuworkers.model.revision import Revision
from gpuworkers.scheduling.blame import CRASH_LIMIT, ChordState
from gpuworkers.scheduling.reloading import ReloadOrder
from gpuworkers.settings.schema import ModelSettings, Replicas, Settings
from gpuworkers.worker import commands, events
from gpuworkers.worker.options import Options
from gpuworkers.worker.state import WorkerState
from gpuworkers.worker.task import Reason, ReturnCause, Task, throttled
from gpuworkers.worker.transitions import ModelState, bounds

TIME_LIMIT = 2.0
RATE = 4.0
CLAIM_SECONDS = 3.0
SIGKILL, SIGTERM = 9, 15
MAX_COST = 10
OVERRUN = "was ended for holding too much"

INNOCENT = ("plain", "single", "timed", "limited", "countdown", "chord", "chunk", "urgent", "patient", "new")
INNOCENT += ("live", "cheap", "costly", "hurried", "stream")
GUILTY = (
    "crashes",
    "hangs",
    "outgrows",
    "breaks",
    "unstorable",
    "requeues",
    "unreadable",
    "expired",
    "late",
    "deaf",
)
_TASK_OF = {"single": "single", "limited": "limited", "patient": "patient", "stream": "stream"}
_TASK_OF |= {"cheap": "costed", "costly": "costed"}
_COSTS = {"cheap": 1, "costly": 5}
_ALLOWANCES = {"hurried": 1.0, "late": 0.0}


@dataclass(frozen=True)
class Message:
    id: int
    kind: str
    sent: float
    items: int = 1
    history: dict = field(default_factory=dict)


@dataclass
class Slot:
    """Its size is 0 once it has been given up."""

    size: int
    card: int = 0


@dataclass
class Process:
    pid: int
    revision: Revision
    slot: Slot
    outgrown_by: str | None = None
    needs_measuring: bool = False
    loaded: bool = False
    started: float = 0.0
    staged: commands.Submit | None = None
    running: commands.Submit | None = None
    storing: deque = field(default_factory=deque)
    dropped: set = field(default_factory=set)
    interrupts: set = field(default_factory=set)
    interrupted: set = field(default_factory=set)
    stopping: bool = False
    dead: bool = False
    waits_for_store: bool = False


class World:
    def __init__(self, batch=4, state_class=WorkerState, **settings):
        self.now = 0.0
        self.batch, self.seconds_a_batch = batch, 0.0
        self.messages = {}
        self.queue, self.delayed, self.side, self.in_flight = deque(), [], {}, {}
        self.acknowledged, self.dead, self.results, self.runs = set(), set(), {}, Counter()
        self.revoked, self.claims, self.kills = set(), {}, 0
        self.broker_up = self.store_up = self.has_room = self.limit_on = True
        self.loses_reply = self.next_hook_outgrows = False
        self._state_class = state_class
        self._settings = {"replicas": Replicas(1, 1, 1), "load_timeout": 100, **settings}
        self._tags, self._pids = itertools.count(), itertools.count(1)
        self._versions, self.corrupt, self.answered_by = itertools.count(1), {}, {}
        self.room_for_two, self.largest_slot, self.drained, self.order = True, 2, set(), None
        self.start_worker()

    def start_worker(self):
        """Whoever starts one has first put right what was on disk."""
        self.ship()
        self.state = self._state_class(Options(model=self.on_disk.model, solo=False), self.on_disk, self.now)
        self.held, self.reported, self.process, self.spare = {}, set(), None, None
        self.wanted_size, self.was_drained, self.processes = 1, False, []
        self.slot, self.spare_slot = self._book(1), None
        self.exited = False
        self.exchange = None
        self.inboxes = {part: deque() for part in ("fetcher", "process", "spare", "reporter", "keeper")}
        self.reports, self.slot_commands = deque(), deque()
        self.set_limit(self.limit_on)
        self.tell(events.Begin(has_slot=True))

    @property
    def has_slot(self):
        return self.slot.size > 0

    # What a test does to it.

    def ship(self, memory=1, corrupt=None):
        """Put a new version on disk. What may be `corrupt` is its "config", or how its load ends."""
        version = str(next(self._versions))
        table = {"version": version, "options": {"weights": version}}
        model = ModelSettings(
            name="net", framework="other", memory=memory, overhead=0, **table, **self._settings
        )
        sizes = {"batched": self.batch, "patient": self.batch, "single": 1, "limited": self.batch}
        sizes |= {"costed": self.batch, "stream": self.batch}
        self.on_disk, self.corrupt[version] = Revision(model, sizes, Settings(models={"net": table})), corrupt
        return version

    def give_order(self, **how):
        self.order = ReloadOrder(id=str(next(self._tags)), **how)
        self.tell(events.Ordered(self.order))

    def say_switch(self):
        self.order = self.order and replace(self.order, switch=True)
        self.tell(events.Ordered(self.order))

    def withdraw_order(self):
        self.order = None
        self.tell(events.Ordered(None))

    def drain(self, on=True):
        self.drained = self.drained | {self.slot.card} if on else set()
        self._tell_if_drained()

    def kill_spare(self):
        self._exit("was killed by SIGKILL", killed=True, which="spare")

    def send(self, kind):
        items = {"chunk": 3, "live": 1 + len(self.messages) % self.batch}.get(kind, 1)
        message = Message(len(self.messages), kind, self.now, items)
        self.messages[message.id] = message
        self.queue.append(message)
        return message.id

    def set_limit(self, on):
        self.limit_on = on
        self.tell(events.RateLimits({"limited": RATE} if on else {}))

    def revoke(self, message_id, signal=None):
        self.revoked.add(message_id)
        self.tell(
            events.Revoke([tag for tag, task in self.held.items() if task.delivery.id == message_id], signal)
        )

    def kill_process(self):
        self.kills += 1
        self._exit("was killed by SIGKILL", killed=True)

    def lose_lease(self, room_is_taken=False):
        self._hand_back(self.in_flight)
        self.tell(events.LeaseLapsed(reaped=True))
        if room_is_taken and self.has_slot:
            self.inboxes["keeper"].append(events.SlotLost())

    def pass_time(self, seconds):
        end = self.now + seconds
        while self.state.wake_at <= end:
            assert self.state.wake_at > self.now, "it asked to be woken in the past"
            self.now = self.state.wake_at
            self.tell(events.Tick())
        self.now = end

    def turns(self):
        """Each gives one part a turn, and returns whether that did anything."""
        deliveries = [lambda part=part: self._deliver(self.inboxes[part]) for part in self.inboxes]
        return [
            self._redis_turn,
            self._run_turn,
            self._spare_turn,
            self._store_turn,
            self._report_turn,
            self._slot_turn,
            *deliveries,
        ]

    def run_until(self, condition, seconds=600):
        """Let every part work promptly."""
        deadline = self.now + seconds
        for _ in range(30_000):
            if condition():
                return
            if not sum(turn() for turn in self.turns()):
                assert self.now < deadline, f"stuck, with {self._left()}"
                self.pass_time(0.1)
        raise AssertionError(f"stuck in a loop, with {self._left()}")

    def _left(self):
        ended, snapshot = self.acknowledged | self.dead, self.state.snapshot(self.now)
        kinds = Counter(message.kind for message in self.messages.values() if message.id not in ended)
        return f"{kinds} left at {self.now:.1f} s; the model is {snapshot.model}; {snapshot.figures}"

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, seconds + 1)

    def has_ended(self):
        return self.acknowledged | self.dead == self.messages.keys() and not self.held and not self.in_flight

    def has_settled(self):
        """No second slot is left over, and the only one is neither too large nor on a drained card."""
        sizes = (0, self.state.snapshot(self.now).settings.size)
        is_drained = self.has_slot and self.slot.card in self.drained
        return self.spare_slot is None and self.slot.size in sizes and not is_drained

    # The engine.

    def tell(self, event):
        if isinstance(event, events.Exchanged):
            event = self._on_exchanged(event)
        elif isinstance(event, events.HandedOn):
            told = self.state.snapshot(self.now)
            for task in told.waiting + told.active:
                if task.tag in event.tags:
                    del self.held[task.tag]
        for command in self.state.handle(event, self.now):
            self._carry_out(command)
        self.check()
        if self.exited:
            self._hand_back(self.in_flight)
            self.start_worker()

    def check(self):
        by_state = self.state.snapshot(self.now).tasks
        tags = [task.tag for tasks in by_state.values() for task in tasks]
        assert sorted(tags) == sorted(self.held), (
            "a task is in no state, or in two, or has come back from its end"
        )
        for state, most in bounds(self.batch).items():
            assert len(by_state[state]) <= most, f"too many are {state}"
        for each in self.processes:
            assert each.dead or each.slot.size >= each.revision.model.size, "a process has no booked memory"

    def _on_exchanged(self, event):
        done = self.answered
        for task in [*done.acks, *(each.task for each in (*done.returns, *done.dead_letters))]:
            del self.held[task.tag]
        self.held |= {task.tag: task for task in event.tasks}
        revoked = {task.tag for task in event.tasks if task.delivery.id in self.revoked}
        return events.Exchanged(event.tasks, event.more_queued, revoked)

    def _carry_out(self, command):
        process = self.process
        match command:
            case commands.Exchange():
                assert self.exchange is None, "two exchanges at once"
                self.exchange, self.exchange_at = command, self.now + command.wait
                for task in command.acks:
                    assert task.delivery.id in self.results, "acknowledged before it was stored"
            case commands.Submit():
                assert process is None or process.dead or process.staged is None, "two batches are staged"
                assert len({task.key for task in command.tasks}) == 1, "unlike calls share a batch"
                self._check_size(command.tasks)
                assert not self.reported & {task.tag for task in command.tasks}, "it runs after its end"
                if process:
                    process.staged = command
            case commands.Recall(number) if process and process.staged and process.staged.batch == number:
                process.staged = None
                self.inboxes["process"].append(events.Recalled(number))
            case commands.Drop(tasks) if process:
                process.dropped |= {task.tag for task in tasks}
            case commands.Interrupt(tags) if process:
                assert process.dead or process.dropped >= {*tags}, "it interrupts a call that is still wanted"
                process.interrupts |= {*tags}
            case commands.SignalProcess(signal) if signal == SIGKILL:
                self._exit("was killed by SIGKILL", killed=True)
            case commands.StopProcess(kill=True):
                self._exit("was killed by SIGKILL", killed=True)
            case commands.StopProcess() if process:
                process.stopping = True
            case commands.Report(endings):
                for ending in endings:
                    assert ending.task.tag not in self.reported, "a task has ended twice"
                    self.reported.add(ending.task.tag)
                    self._check_blame(ending)
                self.reports.append(command)
            case commands.CheckChords():
                self.reports.append(command)
            case (
                commands.StartProcess()
                | commands.RequestSlot()
                | commands.StepDown()
                | commands.ReleaseSlot()
                | commands.ResizeSlot()
                | commands.Prepare()
                | commands.StartSpare()
                | commands.MeasureSpare()
                | commands.ReleaseSpare()
            ):
                self.slot_commands.append(command)
            case commands.Switch():
                assert self.spare.loaded and self.spare.outgrown_by is None, "it switches to an unfit process"
                is_busy = process and (process.staged or process.running or process.storing)
                assert not is_busy or process.dead, "it switches in the middle of a batch"
                inboxes, self.process, self.spare = self.inboxes, self.spare, process
                inboxes["process"], inboxes["spare"] = inboxes["spare"], inboxes["process"]
                self.slot_commands.append(command)
            case commands.StopSpare(kill=True):
                self.kill_spare()
            case commands.StopSpare():
                self.spare.stopping = True
            case commands.Publish(ModelState.READY) if process:
                process.needs_measuring = True
            case commands.Exit():
                is_gone = process is None or process.dead
                assert is_gone or self.state.snapshot(self.now).fault, "it leaves its model process behind"
                self.exited = True

    def _check_size(self, tasks):
        items, costs = sum(task.items for task in tasks), {task.cost for task in tasks}
        assert len(tasks) == 1 or items <= self.batch, "a batch has too many items"
        assert len(costs) == 1 and items * max(costs) <= MAX_COST, "a batch is past its cost, or uneven"
        assert all(self.now < task.deadline for task in tasks), "it runs after its deadline"

    def _check_blame(self, ending):
        message = ending.task.delivery
        if ending.reason is Reason.LATE:
            assert self.now >= message.sent + _ALLOWANCES[message.kind] / 4, "a fresh call was dropped"
        elif ending.reason is Reason.TIMED_OUT:
            assert self.last_batch_items == 1, "a time limit struck an item that did not run alone"
        elif ending.reason is Reason.CRASHED:
            assert message.kind in GUILTY or self.kills >= CRASH_LIMIT, "an innocent task was blamed"
            if message.kind == "outgrows" and not self.kills:
                assert ending.detail.how == OVERRUN, "the caller is not told why it was ended"
        elif ending.reason in (Reason.REVOKED, Reason.TERMINATED):
            assert message.id in self.revoked

    def _deliver(self, inbox):
        if not inbox:
            return False
        event = inbox.popleft()
        if isinstance(event, events.Exchanged | events.ExchangeFailed):
            self.answered, self.exchange = self.exchange, None
        self.tell(events.FromSpare(event) if inbox is self.inboxes["spare"] else event)
        return True

    # Redis.

    def _redis_turn(self):
        command, replies = self.exchange, self.inboxes["fetcher"]
        if command is None or replies:
            return False
        if not self.broker_up:
            replies.append(events.ExchangeFailed("ConnectionError"))
            return True
        has_work = self.queue and (command.takes_chunk or self.queue[0].kind != "chunk")
        has_work = has_work or any(self.side.get(throttled(name)) for name in command.turns)
        if not has_work and self.now < self.exchange_at:
            return False
        if command.lapse:
            replies.append(events.HandedOn(self.held.keys() - self.in_flight.keys()))
        self._release(command)
        self._hand_back(self.in_flight.keys() - self.held.keys())
        tasks = [self._admit(message) for message in self._take(command)]
        more = sum(task.items for task in tasks) >= command.wanted or any(task.is_bulk for task in tasks)
        replies.append(events.ExchangeFailed("lost") if self.loses_reply else events.Exchanged(tasks, more))
        self.loses_reply = False
        return True

    def _release(self, command):
        for returned in reversed(command.returns):
            if message := self.in_flight.pop(returned.task.tag, None):
                message = replace(message, history=message.history | dict(returned.history))
                if returned.cause is ReturnCause.SUSPECT:
                    message = replace(message, items=1)  # Its other rows are messages like any other.
                if returned.cause is ReturnCause.OTHER_CODE:
                    self.results[message.id] = "SUCCESS"  # On the other worker.
                    self.acknowledged.add(message.id)
                elif returned.side_queue:
                    self.side.setdefault(returned.side_queue, deque()).append(message)
                elif returned.delay:
                    self.delayed.append((self.now + returned.delay, message))
                else:
                    self.queue.appendleft(message)
        for tasks, kept in (
            (command.acks, self.acknowledged),
            ([e.task for e in command.dead_letters], self.dead),
        ):
            kept.update(message.id for task in tasks if (message := self.in_flight.pop(task.tag, None)))

    def _take(self, command):
        self._release_due()
        if not self.limit_on and not command.turns:  # Nobody serves it, so it is drained.
            self._drain_side_queues()
        taken = []
        for name, most in command.turns.items():
            side = self.side.get(throttled(name), ())
            taken += [side.popleft() for _ in range(min(most, len(side), command.wanted))]
        while self.queue and sum(message.items for message in taken) < command.wanted:
            if self.queue[0].kind == "chunk":
                return [self.queue.popleft()] if command.takes_chunk and not taken else taken
            taken.append(self.queue.popleft())
        return taken

    def _drain_side_queues(self):
        for side in self.side.values():
            self.queue.extendleft([side.pop() for _ in range(len(side))])

    def _release_due(self):
        self.queue.extend(message for due, message in self.delayed if due <= self.now)
        self.delayed = [(due, message) for due, message in self.delayed if due > self.now]

    def _hand_back(self, tags):
        self.queue.extendleft([self.in_flight.pop(tag) for tag in sorted(tags, key=int, reverse=True)])

    def _admit(self, message):
        tag, kind, history = str(next(self._tags)), message.kind, message.history
        self.in_flight[tag] = message
        name, limit = (
            _TASK_OF.get(kind, "batched"),
            TIME_LIMIT if kind in ("timed", "hangs", "deaf") else None,
        )
        return Task(
            tag=tag,
            name=name,
            key=tag if kind == "chunk" else (name, limit, history.get("limit")),
            priority=0 if kind == "urgent" else 3,
            items=message.items,
            is_chunk=kind in ("chunk", "live"),
            is_live=kind == "live",
            streams=kind == "stream",
            cost=_COSTS.get(kind, 0),
            budget=(lambda items, cost: items * cost <= MAX_COST) if kind in _COSTS else None,
            deadline=message.sent + _ALLOWANCES.get(kind, math.inf),
            in_chord=kind == "chord",
            max_wait=0.5 if kind == "patient" else 0.0,
            hard_limit=limit,
            available=message.sent + (1.5 if kind == "countdown" else 0.0),
            expires=message.sent if kind == "expired" else math.inf,
            suspect_limit=history.get("limit"),
            crashes=history.get("crashes", 0),
            unstored=history.get("unstored", 0),
            requeues=history.get("requeues", 0),
            chord_reruns=history.get("chord_reruns", 0),
            refusal=ValueError("unreadable") if kind == "unreadable" else None,
            other_code="code:new" if kind == "new" else None,
            delivery=message,
        )

    # The model process.

    def _exit(self, how, killed=False, which="process"):
        if (process := getattr(self, which)) is not None and not process.dead:
            process.dead = True
            self.inboxes[which].append(events.ProcessExited(how, killed=killed))

    def _load(self, which):
        process = getattr(self, which)
        fault = self.corrupt.get(process.revision.model.version)
        if fault == "raises":
            self.inboxes[which].append(protocol.LoadFailed("the checkpoint is corrupt", 1))
        if fault in ("raises", "crashes"):
            self._exit("exited with status 1", which=which)
        elif fault != "hangs":
            process.loaded = True
            self.inboxes[which].append(protocol.Loaded(None))
        return fault != "hangs"

    def _spare_turn(self):
        if (spare := self.spare) is None or spare.dead:
            return False
        if not spare.loaded:
            return self._load("spare")
        if spare.stopping:
            self._exit("exited with status 0", which="spare")
        return spare.stopping

    def _run_turn(self):
        process, say = self.process, self.inboxes["process"].append
        if process is None or process.dead:
            return False
        if not process.loaded:
            return self._load("process")
        if (batch := process.running) is not None:
            kinds = {task.delivery.kind for task in batch.tasks if self._is_in_function(task)}
            if process.interrupts and "deaf" not in kinds:
                say(protocol.Interrupted([*process.interrupts]))
                process.interrupted |= process.interrupts
                process.interrupts = set()
            elif "crashes" in kinds:
                self._exit("was killed by SIGSEGV")
            elif "outgrows" in kinds and self._settings.get("enforce"):  # It goes on until it is ended.
                is_news, process.outgrown_by = process.outgrown_by is None, "task"
                process.needs_measuring |= is_news
                return is_news
            elif kinds & {"hangs", "deaf"} or self.now < process.started + self.seconds_a_batch:
                return False
            elif "breaks" in kinds and len(batch.tasks) > 1:
                say(protocol.Broken("an assert"))
                self._exit("exited with status 1")
            else:
                process.running = None
                process.storing.append(batch)
                say(protocol.Ran(batch.batch, self.seconds_a_batch or 0.001))
        elif (batch := process.staged) is not None:
            assert process.outgrown_by != "hook", "a task is given to a model that never fitted its slot"
            process.running, process.staged, process.started = batch, None, self.now
            self._on_start(batch.tasks)
            say(protocol.Started(batch.batch))
        elif process.stopping and not process.storing:
            self._exit("exited with status 0")
        else:
            return False
        return True

    def _is_in_function(self, task):
        return task.tag not in self.process.interrupted

    def _on_start(self, tasks):
        self.runs.update(task.delivery.id for task in tasks)
        self.answered_by |= {task.delivery.id: self.process.revision.model.version for task in tasks}
        if any(task.hard_limit for task in tasks):
            self.last_batch_items = sum(task.items for task in tasks)
        for task in tasks:
            assert self.now >= task.available - 0.001, "it started before its countdown ended"
            assert task.delivery.kind not in ("expired", "unreadable", "new")

    def _store_turn(self):
        process, say = self.process, self.inboxes["process"].append
        if process is None or process.dead or not process.storing:
            return False
        if process.waits_for_store == self.store_up:
            process.waits_for_store = not self.store_up
            say(protocol.Outage(None if self.store_up else "ConnectionError"))
            return True
        if not self.store_up:
            return False
        batch = process.storing.popleft()
        is_refused = any(task.delivery.kind == "unstorable" for task in batch.tasks)
        outcomes = {task.tag: Outcome(self._store(task, is_refused)) for task in batch.tasks}
        say(protocol.Finished(batch.batch, outcomes, None, None))
        return True

    def _store(self, task, is_refused):
        message = task.delivery
        if task.tag in self.process.dropped:
            return Kind.IGNORED
        if is_refused:
            return Kind.UNSTORED
        if message.kind == "requeues":
            return Kind.REQUEUED
        self.results.setdefault(message.id, "FAILURE" if message.kind == "breaks" else "SUCCESS")
        if message.kind == "chord" and message.id % 2:  # The worker that claimed its body has died.
            lapses = self.claims.setdefault(message.id, self.now + CLAIM_SECONDS)
            if lapses is not None and self.now >= lapses:
                self.claims[message.id] = None  # This run has sent the body.
        return Kind.SUCCEEDED

    # The reporter and the slot keeper.

    def _report_turn(self):
        if not self.reports or not self.store_up:
            return False
        command, say = self.reports.popleft(), self.inboxes["reporter"].append
        if isinstance(command, commands.CheckChords):
            say(events.ChordsChecked({task.tag: self._chord_state(task) for task in command.tasks}))
            return True
        requeued, unstored = set(), set()
        for ending in command.endings:
            message = ending.task.delivery
            if ending.reason is not Reason.RAN:
                if message.kind == "unstorable":
                    unstored.add(ending.task.tag)
                else:
                    self.results.setdefault(message.id, str(ending.reason))
            elif ending.detail.kind is Kind.REQUEUED:
                requeued.add(ending.task.tag)
        say(events.Reported([ending.task.tag for ending in command.endings], requeued, unstored))
        return True

    def _chord_state(self, task):
        if (lapses := self.claims.get(task.delivery.id)) is None:
            return ChordState.SETTLED
        return ChordState.CLAIMED if self.now < lapses else ChordState.ABANDONED

    def _slot_turn(self):
        if (process := self.process) and process.needs_measuring and self._settings.get("enforce"):
            process.needs_measuring = False
            self.inboxes["keeper"].append(events.Measured(process.pid, process.outgrown_by and OVERRUN))
            return True
        if not self.slot_commands or not self.broker_up:
            return False
        say = self.inboxes["keeper"].append
        match self.slot_commands.popleft():
            case commands.StartProcess(revision):
                assert not self.process or self.process.dead, "a second process in one slot"
                self.process = self._start(revision, self.slot, "process")
            case commands.ReleaseSlot():
                self.slot.size = 0
                self._tell_if_drained()
                say(events.SlotReleased())
            case commands.StepDown():
                say(events.StepDownAnswered(allowed=True))
            case commands.RequestSlot():
                self._release_due()
                self._drain_side_queues()
                if self.has_room and self.queue:
                    self.slot = self._book(self.wanted_size)
                say(events.SlotAnswered(self.has_slot, retry_in=0.1))
            case commands.ResizeSlot(model, answered):
                is_refused = self.has_slot and self.slot.size < model.size > self.largest_slot
                if not is_refused:
                    self.wanted_size = model.size
                    self.slot.size = model.size if self.has_slot else 0
                if answered:
                    say(events.SlotResized("no room" if is_refused else None))
            case commands.Prepare(revision, load, moving):
                say(self._prepare(revision or self.on_disk, load, moving))
            case commands.StartSpare(revision):
                self.spare = self._start(revision, self.spare_slot, "spare")
            case commands.MeasureSpare(pid):
                say(events.FromSpare(events.Measured(pid, self.spare.outgrown_by and OVERRUN)))
            case commands.Switch(revision):
                self.slot, self.spare_slot, self.wanted_size = self.spare_slot, self.slot, revision.model.size
                self._tell_if_drained()
            case commands.ReleaseSpare():
                self.spare_slot.size, self.spare_slot = 0, None
                say(events.SpareReleased())
        self.check()
        return True

    def _book(self, size):
        return Slot(size, card=min(set(range(len(self.drained) + 1)) - self.drained))

    def _prepare(self, revision, load, moving):
        assert self.spare_slot is None, "a third slot"
        if self.corrupt.get(revision.model.version) == "config" or (moving and not self.room_for_two):
            return events.PrepareFailed("it cannot be prepared")
        if load and self.room_for_two:
            self.spare_slot = self._book(revision.model.size)
        return events.Prepared(revision, has_spare=self.spare_slot is not None)

    def _start(self, revision, slot, inbox):
        outgrows, self.next_hook_outgrows = self.next_hook_outgrows, False
        is_over = outgrows and self._settings.get("enforce")
        process = Process(next(self._pids), revision, slot, "hook" if is_over else None)
        self.processes = [*(each for each in self.processes if not each.dead), process]
        self.inboxes[inbox].append(events.ProcessStarted(process.pid))
        return process

    def _tell_if_drained(self):
        if (is_drained := self.has_slot and self.slot.card in self.drained) != self.was_drained:
            self.was_drained = is_drained
            self.inboxes["keeper"].append(events.Drained(is_drained))
