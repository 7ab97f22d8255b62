"""All that surrounds a `WorkerState`, in memory: Redis, the model process, the reporter and the ledger.

Each part answers its commands in order, but only when it is given a turn, so any of them can be slow.
"""

import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field, replace

from gpuworkers.model import protocol
from gpuworkers.model.protocol import Kind, Outcome
from gpuworkers.scheduling.blame import CRASH_LIMIT, ChordState
from gpuworkers.settings.schema import ModelSettings, Replicas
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
class Process:
    pid: int
    outgrown_by: str | None = None
    needs_measuring: bool = False
    loaded: bool = False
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
        self.batch = batch
        self.messages = {}
        self.queue, self.delayed, self.side, self.in_flight = deque(), [], {}, {}
        self.acknowledged, self.dead, self.results, self.runs = set(), set(), {}, Counter()
        self.revoked, self.claims, self.kills = set(), {}, 0
        self.broker_up = self.store_up = self.has_room = self.limit_on = True
        self.loses_reply = self.next_hook_outgrows = False
        self._state_class = state_class
        self._settings = {"replicas": Replicas(1, 1, 1), **settings}
        self._tags, self._pids = itertools.count(), itertools.count(1)
        self.start_worker()

    def start_worker(self):
        model = ModelSettings(name="net", framework="other", memory=1, overhead=0, **self._settings)
        sizes = {"batched": self.batch, "patient": self.batch, "single": 1, "limited": self.batch}
        sizes |= {"costed": self.batch, "stream": self.batch}
        self.state = self._state_class(Options(model=model, solo=False), sizes, self.now)
        self.held, self.reported, self.process, self.has_slot = {}, set(), None, True
        self.exited = False
        self.exchange = None
        self.inboxes = {part: deque() for part in ("fetcher", "process", "reporter", "keeper")}
        self.reports, self.slot_commands = deque(), deque()
        self.set_limit(self.limit_on)
        self.tell(events.Begin(has_slot=True))

    # What a test does to it.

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
            ):
                self.slot_commands.append(command)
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
        self.tell(event)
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
            refusal=ValueError("unreadable") if kind == "unreadable" else None,
            other_code="code:new" if kind == "new" else None,
            delivery=message,
        )

    # The model process.

    def _exit(self, how, killed=False):
        if self.process is not None and not self.process.dead:
            self.process.dead = True
            self.inboxes["process"].append(events.ProcessExited(how, killed=killed))

    def _run_turn(self):
        process, say = self.process, self.inboxes["process"].append
        if process is None or process.dead:
            return False
        if not process.loaded:
            process.loaded = True
            say(protocol.Loaded(None))
        elif (batch := process.running) is not None:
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
            elif kinds & {"hangs", "deaf"}:
                return False
            elif "breaks" in kinds and len(batch.tasks) > 1:
                say(protocol.Broken("an assert"))
                self._exit("exited with status 1")
            else:
                process.running = None
                process.storing.append(batch)
                say(protocol.Ran(batch.batch, 0.001))
        elif (batch := process.staged) is not None:
            assert process.outgrown_by != "hook", "a task is given to a model that never fitted its slot"
            process.running, process.staged = batch, None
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
            self.claims.setdefault(message.id, self.now + CLAIM_SECONDS)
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
        if (lapses := self.claims.get(task.delivery.id)) is None or self.runs[task.delivery.id] > 1:
            return ChordState.SETTLED
        return ChordState.CLAIMED if self.now < lapses else ChordState.UNCLAIMED

    def _slot_turn(self):
        if (process := self.process) and process.needs_measuring and self._settings.get("enforce"):
            process.needs_measuring = False
            self.inboxes["keeper"].append(events.Measured(process.pid, process.outgrown_by and OVERRUN))
            return True
        if not self.slot_commands or not self.broker_up:
            return False
        say, is_alive = self.inboxes["keeper"].append, self.process is not None and not self.process.dead
        match self.slot_commands.popleft():
            case commands.StartProcess():
                assert self.has_slot and not is_alive, "a process with no slot, or a second one"
                outgrows, self.next_hook_outgrows = self.next_hook_outgrows, False
                is_over = outgrows and self._settings.get("enforce")
                self.process = Process(next(self._pids), outgrown_by="hook" if is_over else None)
                self.inboxes["process"].append(events.ProcessStarted(self.process.pid))
            case commands.ReleaseSlot():
                assert not is_alive, "the slot is given up while its process lives"
                self.has_slot = False
                say(events.SlotReleased())
            case commands.StepDown():
                say(events.StepDownAnswered(allowed=True))
            case commands.RequestSlot():
                self._release_due()
                self._drain_side_queues()
                self.has_slot = self.has_room and bool(self.queue)
                say(events.SlotAnswered(self.has_slot, retry_in=0.1))
        return True
