"""Feeds events to the state machine and hands its commands out, on an asyncio loop that never blocks.

The loop has a thread of its own, since the host's stops for as long as Redis is away or a solo task runs.
Whatever may wait runs on yet another thread, and answers with an event.
"""

import asyncio
import gc
import logging
import math
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..broker.drains import drained_cards
from ..broker.inbox import Inbox
from ..broker.records import load
from ..broker.registry import Registry
from ..errors import GpuWorkersError
from ..model.protocol import Drop, Finished, Loaded, Order, RanOut, Reclaimed
from ..model.revision import Revision
from ..processes.background import Background
from ..processes.threads import require_threads
from ..runtime import Runtime
from ..scheduling.reloading import ReloadOrder
from ..slots.lease import Renewal
from . import commands, events
from .code_versions import CodeVersions
from .delivery import Delivery
from .fetcher import Fetcher
from .host import Host
from .options import Options
from .process import ModelProcess, ModelRunner, RunnerEvent
from .registration import Registration
from .replica import FIRST_REPLICA
from .slot_keeper import SlotKeeper
from .snapshot import Snapshot
from .state import WorkerState
from .transitions import ReplicaState

logger = logging.getLogger(__name__)

HOST_POLL_SECONDS = 0.1
REPORT_DELAY_SECONDS = 0.02
"""Reports gather for this long, so that quick tasks do not wake the reporter once each."""
SWITCH_INTERVAL_SECONDS = 0.0005
"""So that the engine does not wait 5 ms for a thread that reads messages."""
YOUNG_OBJECTS = 20_000
"""More than the messages in hand are made of. Python's 700 has it search those for garbage without end."""
SNAPSHOT_SECONDS = 0.2
SOLO_EXIT_SECONDS = 3.0


class _Loop(asyncio.SelectorEventLoop):
    """Not the app's choice of loop, since solo runs the app's code in this process too."""

    def __del__(self) -> None:
        """It is never closed, since other threads may post to it until the process ends.

        asyncio would close it during the exit, and print a traceback if its sockets were collected first.
        """


class Engine:
    """Owns the state machine and the link to the model. Its public methods are for other threads."""

    def __init__(self, runtime: Runtime, host: Host, options: Options) -> None:
        """Finds the cards and the payload folder. What cannot work is refused here."""
        require_threads()
        runtime.payloads.check()
        model, broker = options.model.name, runtime.connect()
        specs = runtime.tasks_of(model)
        self.options = options
        self.error: GpuWorkersError | None = None
        self._host = host
        revision = Revision(options.model, {s.name: runtime.batch_size(s) for s in specs}, runtime.settings)
        self._state = WorkerState(options, revision, time.monotonic())
        self._snapshot = self._state.snapshot(time.monotonic())
        self._loop = _Loop()
        self._loop.set_exception_handler(lambda _, context: self._crash(context.get("exception"), context))
        self._thread = threading.Thread(target=self._run, name="gpuworkers-engine", daemon=True)
        self._handling = threading.RLock()
        self._wake_at = math.inf
        self._runners: dict[int, ModelRunner] = {}
        """By replica, its latest."""
        self._serving = FIRST_REPLICA
        self._reload_order: bytes | None = None
        self._reports: list[commands.ReportStart | commands.Report | commands.CheckChords] = []
        self._crashed = False

        inbox = self.inbox = Inbox(broker, uuid.uuid4().hex, model, options.queues)
        versions = CodeVersions(specs, partial(Registry(broker).workers, model), inbox.side_queue_for)
        self._fetcher = Fetcher(
            runtime, inbox, host.make_intake(versions), versions.label, host.name, self._handle
        )
        self._keeper = SlotKeeper(
            runtime, host, options, inbox, inbox.side_queues([versions.label]), self.post, self._loop
        )
        self.registration = Registration(
            runtime,
            host.name,
            options,
            inbox,
            self._keeper,
            versions,
            self.snapshot,
            self._on_renewal,
            self._stack,
        )
        self._reporter = host.make_reporter(self._card_and_version, self.registration.errors, self.post)
        self._fetching, self._reporting, self._keeping, self._preparing, self._logging = (
            Background(name, self._on_error) for name in ("fetch", "report", "slot", "prepare", "log")
        )
        self._reclaiming = Background("reclaim", self._on_error)

    def reserve(self) -> None:
        self._keeper.reserve()

    def start(self) -> None:
        gc.freeze()  # What the app imported stays for good, so collections need not walk it.
        if not self.options.solo:
            sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
            gc.set_threshold(YOUNG_OBJECTS)
        self._thread.start()

    def begin(self) -> None:
        self.read_rate_limits()
        self.post(events.Begin(has_slot=self._keeper.booking.granted))

    def post(self, event: events.Event) -> None:
        self._loop.call_soon_threadsafe(self._handle, event)

    def read_rate_limits(self) -> None:
        self.post(events.RateLimits(self._host.rate_limits()))

    def revoke(self, matches: Callable[[Delivery], bool], terminate_with: int | None) -> None:
        """Revoke each held delivery that `matches`."""

        def revoke() -> None:
            with self._handling:
                held = self._state.revocable()
                self._handle(events.Revoke([t.tag for t in held if matches(t)], terminate_with))

        self._loop.call_soon_threadsafe(revoke)

    def snapshot(self) -> Snapshot:
        """A fresh one. If the engine is held up, the last one, whose age then shows the stall."""
        if not self._thread.is_alive():
            return replace(self._snapshot, time=time.monotonic())
        if self._handling.acquire(timeout=SNAPSHOT_SECONDS):
            try:
                self._snapshot = self._state.snapshot(time.monotonic())
            finally:
                self._handling.release()
        return self._snapshot

    def join(self) -> None:
        """Wait for the running batch to finish, and for everything else to be handed back."""
        if self._thread.is_alive():
            self.post(events.Shutdown())
            self._thread.join()

    def close(self, error: GpuWorkersError | None) -> None:
        self._snapshot = replace(self._snapshot, model=ReplicaState.STOPPED, leaving=True)
        self._keeper.close()
        self.registration.end(error, crashed=self._crashed)

    def _card_and_version(self) -> tuple[str | None, str | None]:
        slot = self._keeper.slot
        return slot.gpu if slot else None, self._snapshot.version

    def _stack(self) -> str:
        runner = self._runners.get(self._serving)
        return runner.stacks.read(runner.pid) if runner else ""

    def _on_renewal(self, renewal: Renewal) -> None:
        if renewal.standing != "held" or renewal.after_outage:
            self.post(events.LeaseLapsed(reaped=renewal.standing == "reaped"))
        if renewal.asked_to_leave:
            self.post(events.SlotWanted())
        if renewal.order != self._reload_order:
            self._reload_order = renewal.order
            self.post(events.Ordered(load(ReloadOrder, renewal.order) if renewal.order else None))
        self._keeper.drained = drained_cards(renewal.drains)
        if renewal.standing == "held":
            self._keeping.submit_if_idle(self._keeper.upkeep)
        else:
            self._keeping.submit(partial(self._keeper.upkeep, lapsed=True))

    def _on_error(self, error: BaseException) -> None:
        if isinstance(error, GpuWorkersError):
            self.post(events.Shutdown(at_once=True, error=error))
        else:
            self._loop.call_soon_threadsafe(self._crash, error, "")

    def _start_process(self, replica: int, revision: Revision) -> None:
        try:
            runner = self._keeper.start_process(replica, revision)
        except (OSError, RuntimeError) as error:  # The machine may lack the memory for a process or a thread.
            exited = events.ProcessExited(f"could not be started ({error})", killed=True)
            self.post(events.FromReplica(replica, exited))
        else:
            self._loop.call_soon_threadsafe(self._attach, replica, runner)

    def _reclaim(self, replica: int, runner: ModelRunner) -> None:
        self._loop.call_soon_threadsafe(
            runner.reclaimed, Reclaimed(self._keeper.reclaim(replica, runner.pid))
        )

    # The rest runs on the engine's thread, or within `_handle`.

    def _run(self) -> None:
        self._loop.call_soon(self._poll_host)
        self._loop.run_forever()
        self.snapshot()
        self._logging.flush(timeout=1)
        self.error = self._state.error or self.error
        self._host.on_stopped(self.error)
        if self.error is not None and self.options.solo:
            self._force_exit_later(self.error)

    def _handle(self, event: events.Event, *, is_last: bool = True) -> None:
        """The thread that fetches calls this itself, since waking another would delay each call."""
        with self._handling:
            if self._crashed:
                return
            if isinstance(event, events.Exchanged) and (revoked := self._host.revoked(event.deliveries)):
                # Under the lock, so that a revoke finds a task either here or among those that are held.
                event = events.Exchanged(event.deliveries, event.more_queued, revoked, event.newest)
            for command in self._state.handle(event, time.monotonic(), is_last=is_last):
                self._carry_out(command)
            if self._state.wake_at < self._wake_at:
                self._wake_at = self._state.wake_at
                self._call_at(self._wake_at, self._tick, self._wake_at)

    def _call_at(self, moment: float, function: Callable[..., None], *args: object) -> None:
        if threading.get_ident() == self._thread.ident:
            self._loop.call_at(moment, function, *args)
        else:
            self._loop.call_soon_threadsafe(self._loop.call_at, moment, function, *args)

    def _tick(self, moment: float) -> None:
        with self._handling:
            if moment == self._wake_at:
                self._wake_at = math.inf
                self._handle(events.Tick())

    def _carry_out(self, command: commands.Command) -> None:
        runner = self._runners.get(self._serving)
        match command:
            case commands.ReportStart() | commands.Report() | commands.CheckChords():
                if not self._reports:
                    self._call_at(time.monotonic() + REPORT_DELAY_SECONDS, self._send_reports)
                self._reports.append(command)
            case commands.Submit(number, deliveries) if runner:
                runner.submit(_order(number, deliveries))
            case commands.Exchange():
                self._fetching.submit(self._fetcher.exchange, command)
                if command.returns:
                    self._forget([each.delivery for each in command.returns])
            case commands.Recall(number) if runner:
                if runner.recall():
                    self.post(events.Recalled(number))
            case commands.Drop(deliveries) if runner:
                runner.drop(Drop([delivery.tag for delivery in deliveries]))
                self._forget(deliveries)
            case commands.Interrupt(tags, number) if runner:
                runner.drop(Drop([*tags], interrupt_as=number))
            case commands.SignalProcess(number) if runner:
                runner.signal(number)
            case commands.Log(level, text):
                self._logging.submit(logger.log, level, "%s", text)
            case commands.Exit():
                self._loop.call_soon_threadsafe(self._loop.stop)
            case _:
                self._carry_out_for_a_replica(command)

    def _carry_out_for_a_replica(self, command: commands.Command) -> None:
        keeper, submit = self._keeper, self._keeping.submit
        match command:
            case commands.StartProcess(replica, revision):
                submit(self._start_process, replica, revision)
            case commands.StopProcess(replica, kill):
                self._runners[replica].stop(kill=kill)
            case commands.Offload(revision):
                submit(keeper.offload, self._runners[self._serving], revision)
            case commands.Keep(revision):
                submit(keeper.parking.keep, revision)
            case commands.RequestSlot():
                submit(keeper.request, command)
            case commands.StepDown():
                submit(keeper.step_down)
            case commands.ResizeSlot():
                submit(keeper.resize, command)
            case commands.ReleaseSlot(replica):
                if isinstance(runner := self._runners.pop(replica, None), ModelProcess):
                    runner.set_aside(self._loop)
                submit(keeper.release, replica)
            case commands.Publish(replica, state):
                self._publish(replica, state)
            case commands.Prepare():
                self._preparing.submit(keeper.prepare, command)
            case commands.Switch(replica, revision):
                self._serving = replica
                submit(keeper.switch, replica, revision)
                submit(self.registration.lease.renew_now)
                self._finish_starting()
            case commands.PublishProgress():
                self.registration.lease.renew_now()

    def _send_reports(self) -> None:
        with self._handling:
            if self._reports:
                self._reporting.submit(self._reporter.carry_out, self._reports)
                self._reports = []

    def _forget(self, deliveries: Sequence[Delivery]) -> None:
        self._send_reports()  # Word of their start must not come afterwards.
        self._reporting.submit(self._reporter.forget, deliveries)

    def _attach(self, replica: int, runner: ModelRunner) -> None:
        def handle(*reports: RunnerEvent) -> None:
            heard: list[events.Event] = []
            for report in reports:
                if isinstance(report, (Finished, Loaded)):
                    self._keeper.note_use(replica, report.held)
                if isinstance(report, RanOut):
                    self._reclaiming.submit(self._reclaim, replica, runner)
                elif isinstance(report, events.ReplicaEvent):
                    heard.append(events.FromReplica(replica, report))
                else:
                    heard.append(report)
            with self._handling:
                for event in heard:
                    self._handle(event, is_last=event is heard[-1])

        with self._handling:
            self._runners[replica] = runner
            runner.attach(self._loop, handle)
            self._handle(events.FromReplica(replica, events.ProcessStarted(runner.pid)))
        self.registration.lease.renew_now()

    def _publish(self, replica: int, state: ReplicaState) -> None:
        if state is ReplicaState.READY:
            self._keeping.submit(self._keeper.loaded, replica, self._runners[replica].pid)
        elif state is ReplicaState.STOPPING:
            self._keeping.submit(self._keeper.emptied, replica)
        if replica == self._serving and state in (ReplicaState.READY, ReplicaState.PARKED):
            self._finish_starting()
        self.registration.lease.renew_now()

    def _finish_starting(self) -> None:
        if not self.registration.served:
            self.registration.served = True
            self._host.on_ready()

    def _poll_host(self) -> None:
        self._loop.call_later(HOST_POLL_SECONDS, self._poll_host)
        if (shutdown := self._host.poll()) is not None:
            self._handle(shutdown)

    def _crash(self, error: BaseException | None, context: object) -> None:
        """A bug of ours. The state can no longer be trusted, so what is held goes back with the lease."""
        logger.error("The worker failed. %s", context, exc_info=error)
        self._crashed = True
        self.error = GpuWorkersError(f"The worker failed with {error!r}. Please report the traceback above.")
        self._loop.stop()
        for runner in list(self._runners.values()):
            runner.stop(kill=True)

    def _force_exit_later(self, error: GpuWorkersError) -> None:
        """Under --pool=solo, the main thread may be inside a hook or a task that never returns."""

        def force_exit() -> None:
            self.close(error)
            print(f"Error: {error}", file=sys.__stderr__, flush=True)
            os._exit(error.exit_code)

        timer = threading.Timer(SOLO_EXIT_SECONDS, force_exit)
        timer.daemon = True
        timer.start()


def _order(number: int, deliveries: Sequence[Delivery]) -> Order:
    head = deliveries[0]
    calls = {delivery.tag: delivery.call for delivery in deliveries if delivery.call}
    is_suspect = head.suspect_limit is not None
    is_quick = len(calls) == head.items == 1 and not (head.prepares or calls[head.tag].payload)
    limits = (head.soft_limit, head.hard_limit)
    return Order(number, head.name, calls, head.clock_offset, *limits, is_suspect, is_quick)
