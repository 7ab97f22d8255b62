"""What a worker says of itself, to the pool through its lease and to probes through its heartbeat file."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ..broker.connection import REDIS_ERRORS
from ..broker.inbox import Inbox
from ..broker.outage import current_outage
from ..broker.records import Holder
from ..broker.registry import RefusedSlot, Registry
from ..broker.totals import Tally
from ..devices.readings import CardReadings
from ..errors import GpuWorkersError, NoRoomError
from ..processes.background import Background
from ..processes.heartbeat import HeartbeatFile
from ..runtime import Runtime
from ..scheduling.accounting import memory_fraction
from ..slots.lease import Lease, Renewal
from .code_versions import CodeVersions
from .error_log import ErrorLog
from .options import Options
from .progress_watch import ProgressWatch
from .slot_keeper import SlotKeeper
from .snapshot import Snapshot, outage_fault
from .transitions import ReplicaState

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 10.0


class Registration:
    """Owns the lease and the heartbeat file, and watches the files of its neighbours on the host.

    It runs on the lease's threads. `describe` is safe on any thread.
    """

    def __init__(
        self,
        runtime: Runtime,
        hostname: str,
        options: Options,
        inbox: Inbox,
        keeper: SlotKeeper,
        versions: CodeVersions,
        snapshot: Callable[[], Snapshot],
        on_renewal: Callable[[Renewal], None],
        stack: Callable[[], str],
    ) -> None:
        self.served = False
        """Whether the worker has finished starting."""
        self.errors = ErrorLog()
        self._runtime = runtime
        self._hostname = hostname
        self._options = options
        self._inbox = inbox
        self._keeper = keeper
        self._versions = versions
        self._snapshot = snapshot
        self._on_renewal = on_renewal
        self._registry = Registry(runtime.connect())
        self._tally = Tally(runtime.connect(), options.model.name, inbox.holder, self.errors.take)
        self._readings = CardReadings(keeper.inventory.cards)
        self._heartbeat = HeartbeatFile()
        self._progress = ProgressWatch(runtime, inbox, stack)
        self._sweeper = Background("sweep", lambda error: logger.error("A sweep failed.", exc_info=error))
        self._swept = time.monotonic()
        self._logged_fault: str | None = None
        self._queue: str | None = None
        seconds = runtime.settings.solo_lease if options.solo else None
        self.lease = Lease(runtime, self._beat, self._after_renewal, seconds, holder=inbox.holder)

    def start(self) -> None:
        self.lease.start()
        self._reap_neighbours()

    def end(self, error: GpuWorkersError | None, *, crashed: bool) -> None:
        if error is not None:
            with suppress(*REDIS_ERRORS):
                note = f"Its last worker, on {socket.gethostname()}, stopped: {error}"
                refused = self._refused_slot() if isinstance(error, NoRoomError) else None
                self._registry.leave_note(self._options.model.name, note, refused)
        self._tally.update(self._snapshot().figures)
        self.errors.log_the_rest(at_once=True)
        self.lease.end(lost=crashed)
        self._heartbeat.stop()

    def _refused_slot(self) -> RefusedSlot | None:
        booking = self._keeper.booking
        if booking.refusal is None:
            return None
        asked = booking.request
        return RefusedSlot(
            memory=asked.memory, overhead=asked.overhead, cards=tuple(asked.cards), count=asked.count
        )

    def describe(self, snapshot: Snapshot | None = None) -> Holder:
        snapshot, keeper = snapshot or self._snapshot(), self._keeper
        model = snapshot.settings
        slot, cards, outage = keeper.slot, self._readings.latest(keeper.booking.cards), current_outage()
        # Calls that wait under a rate limit go back to their queue when the model parks, and so wake it.
        labels = [self._versions.label, *(snapshot.throttled if snapshot.model is ReplicaState.READY else ())]
        return Holder(
            id=self._inbox.holder,
            kind="worker",
            name=self._hostname,
            host=socket.gethostname(),
            pid=os.getpid(),
            cards=cards,
            headroom=self._runtime.settings.headroom,
            memory_limit=model.memory,
            memory_fraction=memory_fraction(model.memory, cards),
            waiting_for=keeper.booking.refusal,
            device_fault=self._readings.fault,
            model=model.name,
            state=snapshot.state,
            framework=model.framework,
            version=snapshot.version,
            pool="solo" if self._options.solo else "process",
            model_pid=snapshot.pid,
            kept=keeper.parking.kept if snapshot.model is ReplicaState.PARKED else None,
            gpu=cards[0].uuid if cards else None,
            queue=keeper.queue if self._inbox.serves_own_queue else None,
            extra_queues=self._inbox.extra_queues,
            threads=slot.threads if slot else None,
            batch=snapshot.batch_size,
            running=sum(
                1 if delivery.is_whole_batch else delivery.items
                for delivery in snapshot.waiting + snapshot.active
            ),
            busy_for=snapshot.busy_for,
            idle_for=snapshot.idle_for or 0.0,
            loaded_for=snapshot.loaded_for,
            load_seconds=snapshot.load_seconds,
            variants=snapshot.variants or keeper.parking.variants,
            min_replicas=model.replicas.min if self._options.parkable else None,
            figures=replace(snapshot.figures, buckets={}),
            fault=snapshot.fault or (outage and outage_fault(outage)) or self._progress.fault,
            load_failure=snapshot.load_failure,
            stopping=snapshot.stopping,
            side_queues=()
            if snapshot.model is ReplicaState.STOPPED
            else tuple(self._inbox.side_queues(labels)),
            signatures=self._versions.signatures,
            slot_size=model.size,
            cards_needed=model.cards,
            allowed_cards=tuple(keeper.booking.request.cards),
            reload=snapshot.reload,
        )

    def _beat(self) -> Holder:
        snapshot = self._snapshot()
        holder, stalled_for = self.describe(snapshot), time.monotonic() - snapshot.time
        self._heartbeat.beat(holder, broker=self.lease.reachable, stalled_for=stalled_for, served=self.served)
        if self._queue not in (None, holder.queue):
            # It has moved. A record with no queue hands on what waits for the card that it has left.
            holder = replace(holder, queue=None)
            self.lease.renew_now()
        self._queue = holder.queue
        return holder

    def _after_renewal(self, renewal: Renewal) -> None:
        self._on_renewal(renewal)
        self._reap_neighbours()
        self._tally.update(self._snapshot().figures)
        self.errors.log_the_rest()
        with suppress(*REDIS_ERRORS):
            self._progress.look(self._snapshot(), renewal.record)
        fault = renewal.record.fault
        if fault != self._logged_fault:
            self._logged_fault = fault
            logger.error(f"This worker takes no work. {fault}" if fault else "This worker takes work again.")
        if time.monotonic() - self._swept >= SWEEP_SECONDS:
            self._swept = time.monotonic()
            self._sweeper.submit_if_idle(self._runtime.payloads.sweep)

    def _reap_neighbours(self) -> None:
        with suppress(OSError, *REDIS_ERRORS):  # Their leases will run out all the same.
            for dead in self._heartbeat.newly_dead():
                if dead.kind == "worker" and self._registry.reap(dead.holder, dead.models[0]):
                    logger.warning("%s (pid %d) has died. Its tasks are handed on.", dead.name, dead.pid)
