"""Puts a GPU worker's parts together, and turns them on a thread of their own."""

import gc
import logging
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from celery.worker import state as celery_state

from ..broker.connection import REDIS_ERRORS, explained
from ..broker.inbox import Inbox
from ..broker.outage import RETRY_SECONDS
from ..broker.records import Holder
from ..broker.registry import Registry
from ..devices.inventory import Inventory
from ..errors import GpuWorkersError, NoRoomError
from ..processes.heartbeat import HeartbeatFile
from ..runtime import Runtime
from ..slots.booking import Answer, Booking, SlotRequest
from ..slots.lease import Lease
from .events import Events
from .fetcher import Fetcher
from .intake import Intake
from .launcher import Launcher
from .loop import Loop
from .options import Options
from .pipeline import Pipeline
from .recovery import Recovery
from .residency import Phase, Residency
from .settlement import Settlement
from .waking import Waker

logger = logging.getLogger(__name__)

SOLO_EXIT_SECONDS = 3.0


class Engine:
    def __init__(self, runtime: Runtime, worker: Any, options: Options) -> None:
        """Finds the cards, registers and reserves. What cannot work is refused here."""
        model = options.model
        self.options = options
        self.loop = Loop()
        self.consuming = threading.Event()
        """Set once Celery has synchronised its revoked tasks with the other workers."""
        self._runtime = runtime
        self._worker = worker
        self._broker = runtime.connect()
        self._registry = Registry(self._broker)
        self._announced = self._crashed = False
        self._redis_again_at = 0.0
        self._heartbeat = HeartbeatFile()
        self._thread = threading.Thread(target=self._run, name="gpuworkers-engine", daemon=True)

        runtime.payloads.check()
        inventory = Inventory(runtime.settings)
        cards = inventory.select([options.gpu] if options.gpu else model.gpus)
        lease_seconds = runtime.settings.solo_lease if options.solo else None
        self._lease = Lease(
            runtime, self._beat, lambda renewal: self._recovery.on_renewal(renewal), lease_seconds
        )
        request = SlotRequest(
            name=model.name,
            model=model.name,
            memory=model.memory,
            overhead=model.overhead,
            cards=cards,
            prefer=options.planned,
            most_replicas=model.replicas.max if options.standby else None,
        )
        self._booking = Booking(runtime, inventory, self._lease.id, request)
        inbox = Inbox(self._broker, self._lease.id, model.name, options.queues)
        self._events = Events(runtime.app, worker.hostname, self.loop, self._events_wanted)
        self.settlement = Settlement(runtime, inbox, self.loop, model.name, worker.hostname)
        intake = Intake(runtime, model.name, worker, self.settlement, self._events)
        self._fetcher = Fetcher(runtime, inbox, self.loop, intake, self.settlement)
        self.pipeline = Pipeline(
            runtime, model.name, self.loop, self._fetcher, self.settlement, solo=options.solo
        )
        waker = Waker(self._broker, self._booking, model, options.queues, standby=options.standby)
        self._launcher = Launcher(runtime, worker, options, self.loop, inventory, inbox)
        self.residency = Residency(
            options,
            worker.hostname,
            self.loop,
            self._booking,
            self.pipeline,
            waker,
            self._launcher,
            self._lease.announce,
        )
        self._recovery = Recovery(
            runtime,
            self.loop,
            self._booking,
            inbox,
            self._fetcher,
            self.settlement,
            self.pipeline,
            self.residency,
        )

    def register(self) -> None:
        self._lease.start()

    def reserve(self) -> None:
        options, booking = self.options, self._booking
        with explained(self._broker.address):
            booking.require_possible()
            if options.standby:
                if options.planned:
                    booking.take_now(at_most=options.model.replicas.start)
            elif self.residency.parkable:
                while booking.ask(wait=False) is Answer.NOT_YET:
                    time.sleep(RETRY_SECONDS)
            elif booking.take_now() is not Answer.GRANTED:
                raise NoRoomError(booking.refusal)
            self._registry.leave_note(options.model.name, None)
        booking.refusal = None
        self.residency.begin()

    def start(self) -> None:
        gc.freeze()  # What the app imported stays for good, so collections need not walk it.
        self._thread.start()

    def join(self) -> None:
        """Wait for the running batch to finish, and for everything else to be handed back."""
        while self._thread.is_alive():
            self.loop.post(partial(self.residency.leave, Phase.DONE))
            self._thread.join(1)

    def close(self, error: GpuWorkersError | None) -> None:
        self.residency.phase = Phase.DONE
        if error is not None:
            with suppress(*REDIS_ERRORS):
                note = f"Its last worker, on {socket.gethostname()}, stopped: {error}"
                self._registry.leave_note(self.options.model.name, note)
        self._lease.end(lost=self._crashed)
        self._heartbeat.stop()

    def describe(self) -> Holder:
        """Safe to call from any thread."""
        now, model, pipeline, residency = time.monotonic(), self.options.model, self.pipeline, self.residency
        slot, host, running = self._launcher.slot, residency.host, pipeline.running
        cards = self._booking.readings()
        busy_for = now - running.started if running else 0.0
        return Holder(
            kind="worker",
            name=self._worker.hostname,
            host=socket.gethostname(),
            pid=os.getpid(),
            cards=cards,
            headroom=self._runtime.settings.headroom,
            memory_limit=model.memory,
            memory_fraction=model.memory / cards[0].total if cards else None,
            waiting_for=self._booking.refusal,
            model=model.name,
            state=residency.state,
            framework=model.framework,
            pool="solo" if self.options.solo else "process",
            model_pid=host.pid if host else None,
            gpu=cards[0].uuid if cards else None,
            queue=self._launcher.queue,
            threads=slot.threads if slot else None,
            batch=pipeline.batch_size,
            running=len(self.settlement.jobs),
            busy_for=busy_for,
            idle_for=now - pipeline.idle_since if pipeline.empty else 0.0,
            loaded_for=now - residency.loaded_at if residency.phase is Phase.READY else 0.0,
            load_seconds=residency.load_seconds,
            min_replicas=model.replicas.min if residency.parkable else None,
            figures=pipeline.meter.figures(busy_for),
        )

    def _run(self) -> None:
        residency = self.residency
        try:
            while residency.phase is not Phase.DONE:
                self.loop.wait()
                self._turn()
        except Exception as error:
            if not isinstance(error, GpuWorkersError):
                logger.exception("The worker failed.")
                self._crashed = True
                error = GpuWorkersError(
                    f"The worker failed with {error!r}. Please report the traceback above."
                )
            residency.error = residency.error or error
            if residency.host is not None:
                residency.host.kill()
        with suppress(Exception):  # Whatever is left unsettled goes back with the lease.
            self.settlement.step()
            self._fetcher.acknowledge(now=True)
            self.settlement.step()
            self._events.flush()
        if residency.error is not None:
            self._stop_celery(residency.error)

    def _turn(self) -> None:
        # Celery's signal handlers set these to an exit status, which may be 0.
        if celery_state.should_terminate is not None:
            self.residency.leave(Phase.DONE, at_once=True)
        elif celery_state.should_stop is not None:
            self.residency.leave(Phase.DONE)
        self.pipeline.enforce()
        self.residency.enforce()
        if not self.consuming.is_set() or not self.loop.due(self._redis_again_at):
            return
        try:
            self._events.step()
            self.settlement.step()
            self.residency.step()
            self.pipeline.feed()
            self.settlement.step()
            self._fetcher.acknowledge()
        except REDIS_ERRORS as error:
            logger.debug("Redis: %s", error)
            self._fetcher.reset()
            self._redis_again_at = time.monotonic() + RETRY_SECONDS
        if not self._announced and self.residency.phase in (Phase.READY, Phase.PARKED):
            self._announced = True
            self._worker.hub.call_soon(self._worker.announce_ready)

    def _stop_celery(self, error: GpuWorkersError) -> None:
        celery_state.should_stop = error.exit_code
        self._worker.hub.call_soon(lambda: None)
        if self.options.solo:  # The main thread may be inside a hook or a task that never returns.

            def give_up() -> None:
                self.close(error)
                print(f"Error: {error}", file=sys.__stderr__, flush=True)
                os._exit(error.exit_code)

            last_resort = threading.Timer(SOLO_EXIT_SECONDS, give_up)
            last_resort.daemon = True
            last_resort.start()

    def _events_wanted(self) -> bool:
        """Follows Celery's dispatcher, which Flower switches on from afar."""
        dispatcher = self._worker.consumer.event_dispatcher
        if dispatcher is None:
            return self._events.enabled
        return bool(dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups))

    def _beat(self) -> Holder:
        holder = self.describe()
        stalled_for = time.monotonic() - self.loop.turned if self._thread.is_alive() else 0.0
        self._heartbeat.beat(
            holder, broker=self._lease.reachable, stalled_for=stalled_for, served=self._announced
        )
        return holder
