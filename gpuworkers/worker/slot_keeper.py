"""Takes, keeps and gives up the replicas' slots, and starts their processes. All of that may wait on NVML."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from ..broker.connection import REDIS_ERRORS, explained
from ..broker.drains import Drains
from ..broker.inbox import Inbox
from ..broker.keys import card_queue
from ..broker.outage import RETRY_SECONDS, through_outage
from ..broker.registry import Registry
from ..devices.cpu import thread_share
from ..devices.inventory import Inventory
from ..errors import DeviceError, GpuWorkersError, NoRoomError
from ..frameworks.pinning import slot_on
from ..model.revision import Revision
from ..runtime import Runtime
from ..scheduling.accounting import Card
from ..scheduling.placement import ReplicaSpec
from ..settings.schema import ModelSettings
from ..settings.units import format_size
from ..slot import Slot
from ..slots.booking import Answer, Booking
from ..slots.reclaiming import Reclaimer
from ..slots.request import SlotRequest
from ..slots.waking import Waker
from . import commands, events
from .host import Host
from .options import Options
from .parking import Parking
from .passing_on import PassingOn
from .process import ModelProcess, ModelRunner
from .replica import FIRST_REPLICA
from .spare_slot import SpareSlot, find_spare_slot

T = TypeVar("T")
logger = logging.getLogger(__name__)

DRAINED_POLL_SECONDS = 0.5


class SlotKeeper:
    """Owns each replica's booking. It runs on a thread of its own, and other threads read its fields.

    Only `prepare` and `reclaim` run on yet others, since they may wait for many seconds.
    """

    def __init__(
        self,
        runtime: Runtime,
        host: Host,
        options: Options,
        inbox: Inbox,
        side_queues: Sequence[str],
        post: Callable[[events.Event], None],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        model = options.model
        self.inventory = Inventory(runtime.settings, [model])
        request = SlotRequest(
            name=model.name,
            model=model.name,
            memory=model.memory,
            overhead=model.overhead,
            cards=self.inventory.allowed(model, options.gpu.split(",") if options.gpu else ()),
            count=model.cards,
            prefer=options.planned,
            most_replicas=model.replicas.max if options.standby else None,
            enforce=model.enforce,
            # One that may park gives way when its room is needed.
            expected=_other_models(runtime, self.inventory, model) if model.replicas.min else (),
        )
        self.booking = Booking(runtime, self.inventory, inbox.holder, request)
        """Under the worker's own lease, and always that of the replica that serves."""
        self.parking = Parking(runtime.settings, self.inventory, self.booking, loop, self._preload)
        self.slot: Slot | None = None
        self.queue: str | None = None
        """The queue of the slot's card."""
        self.drained: frozenset[str] = frozenset()
        """The cards that are out of service. The lease's last renewal sets this."""
        self._was_drained = self._is_lost = False
        self._warns_of_cpu = model.cards > 0 and not options.supervised  # `up` says so once for all.
        self._serving = FIRST_REPLICA
        self._bookings = {FIRST_REPLICA: self.booking}
        self._loaded_pids: dict[int, int] = {}
        self._spare: SpareSlot | None = None
        self._reclaimer = Reclaimer()
        self._runtime = runtime
        self._broker = runtime.connect()
        self._host = host
        self._options = options
        self._inbox = inbox
        self._passing_on = PassingOn(runtime, inbox)
        self._post = post
        self._side_queues = side_queues
        self._waker = Waker(self._broker, self.booking, model, standby=options.standby)

    def reserve(self) -> None:
        """The first try for a slot, before the engine runs. A worker that cannot wait for room is refused.

        Any worker waits for a card that is drained, so that what starts it need not know of drains.
        One of `up` waits for any room, since only one that is in the line can have others give way.
        """
        options, booking = self._options, self.booking
        with explained(self._broker.address):
            booking.require_possible()
            if options.standby:
                if options.planned:
                    booking.take_now(at_most=options.model.replicas.start)
            elif options.parkable:
                while booking.ask(wait=False) is Answer.NOT_YET:
                    time.sleep(RETRY_SECONDS)
            elif booking.take_now() is not Answer.GRANTED:
                drained = Drains(self._broker).cards()
                if drained.isdisjoint(booking.request.cards) and not options.supervised:
                    raise NoRoomError(booking.refusal)
            Registry(self._broker).leave_note(options.model.name, None)
        booking.refusal = None

    def request(self, command: commands.RequestSlot) -> None:
        try:
            refusal = self.booking.request.drained_refusal
            if self.booking.request.is_shut_out(self.drained):
                if self.booking.in_line:
                    self.booking.release()
                self.booking.refusal = refusal
                self._post(events.SlotAnswered(False, DRAINED_POLL_SECONDS, needed=False))
                return
            if self.booking.refusal == refusal:
                self.booking.refusal = None
            waker, queues = self._waker, [*self._passing_on.queues_to_wake_for(), *self._side_queues]
            granted = waker.try_to_wake(queues, retrying=command.retrying, patient=command.patient)
            self._post(events.SlotAnswered(granted, waker.look_at - time.monotonic(), waker.is_needed))
        except (DeviceError, *REDIS_ERRORS) as error:
            if isinstance(error, DeviceError):
                self.booking.refusal = str(error)
            self._post(events.SlotAnswered(False, RETRY_SECONDS))

    def step_down(self) -> None:
        try:
            self._post(events.StepDownAnswered(self.booking.step_down(self._options.model.replicas.min)))
        except REDIS_ERRORS:
            self._post(events.StepDownAnswered(False))

    def prepare(self, command: commands.Prepare) -> None:
        try:
            revision, needs_restart = (command.revision, ()) if command.revision else self._host.read_app()
            self._spare = _through_outage(
                lambda: find_spare_slot(self._runtime, self.inventory, self.booking, revision.model, command)
            )
        except (GpuWorkersError, OSError) as error:
            self._post(events.PrepareFailed(str(error)))
            return
        if self._spare is not None:
            self._bookings[command.spare] = self._spare.booking
        self._post(events.Prepared(revision, command.spare if self._spare else None, needs_restart))

    def switch(self, replica: int, revision: Revision) -> None:
        """Each replica keeps its slot, but the two slots change leases."""
        spare = self._bookings[replica]
        _through_outage(lambda: self.booking.swap(spare))
        self._bookings |= {replica: self.booking, self._serving: spare}
        self._serving = replica
        self._occupy(revision)
        if self._is_lost:  # The ledger had stopped counting this worker, and may have no place for it now.
            self.upkeep(lapsed=True)

    def release(self, replica: int) -> None:
        if replica == self._serving:
            _through_outage(self.booking.release)
            self.slot = self.queue = None
            self._tell_if_drained()
        else:
            del self._bookings[replica]
            self._end_spare()
        self._post(events.FromReplica(replica, events.SlotReleased()))

    def close(self) -> None:
        self.parking.close()
        self.booking.close()
        self._end_spare()

    def _end_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.end()

    def loaded(self, replica: int, pid: int) -> None:
        self._loaded_pids[replica] = pid
        self._bookings[replica].watch.loaded(pid)
        self._measure(replica)

    def emptied(self, replica: int) -> None:
        self._loaded_pids.pop(replica, None)
        self._bookings[replica].emptied()

    def note_use(self, replica: int, in_framework: int | None) -> None:
        """What the framework says that it holds. Any thread may call this."""
        self._bookings[replica].watch.in_framework = in_framework

    def reclaim(self, replica: int, pid: int) -> bool:
        """Its process has run out of memory. Whether a neighbour was in its slot, and has given way."""
        booking = self._bookings.get(replica)
        return booking is not None and self._reclaimer.reclaim(booking, pid)

    def upkeep(self, *, lapsed: bool = False) -> None:
        """Report each slot's use, and write it again if the ledger has lost it or the lease `lapsed`."""
        self._tell_if_drained()
        self.parking.upkeep(self.drained)
        for replica, booking in self._bookings.copy().items():
            self._measure(replica)
            with suppress(DeviceError, *REDIS_ERRORS):  # The readings and the lease report those.
                is_kept = booking.retake() if lapsed and booking is self.booking else booking.upkeep()
                if booking is self.booking:
                    self._is_lost = not is_kept
                if not is_kept:
                    self._post(events.FromReplica(replica, events.SlotLost()))

    def resize(self, command: commands.ResizeSlot) -> None:
        try:
            refusal = _through_outage(lambda: self.booking.resize(command.model))
        except DeviceError as error:
            refusal = str(error)
        if command.answered:
            self._post(events.SlotResized(refusal))

    def start_process(self, replica: int, revision: Revision) -> ModelRunner:
        if replica == self._serving:
            self._occupy(revision)
        cards = self._bookings[replica].cards
        self._say_where(revision.model, cards)
        kept = self.parking.take(revision, cards) if replica == self._serving else None
        return self._host.start_runner(revision, self._slot_for(revision.model, cards), cards, kept)

    def offload(self, process: ModelProcess, revision: Revision) -> None:
        replica = self._serving
        self.parking.offload(process, revision, lambda event: self._post(events.FromReplica(replica, event)))
        self.emptied(replica)

    def _preload(self, revision: Revision) -> ModelProcess:
        request = self.booking.request
        cards = self.inventory.cards(request.cards[: request.count])
        return self._host.preload(revision, self._slot_for(revision.model, cards), cards)

    def _occupy(self, revision: Revision) -> None:
        """Serve the queue of the card that the slot is on now, or of the first of several."""
        self.slot = self._slot_for(revision.model, self.booking.cards)
        self.queue = card_queue(revision.model.name, self.slot.gpu or f"cpu-{socket.gethostname()}")
        self._inbox.serve(self.queue)
        self._tell_if_drained()

    def _slot_for(self, model: ModelSettings, cards: Sequence[Card]) -> Slot:
        threads = model.threads or thread_share(self._workers_here())
        return slot_on(cards, model.name, model.memory, threads, model.framework)

    def _measure(self, replica: int) -> None:
        booking, pid = self._bookings[replica], self._loaded_pids.get(replica)
        if pid is not None and ((overrun := booking.overrun()) or booking.request.enforce):
            measured = events.Measured(pid, overrun, crowding=not booking.request.enforce)
            self._post(events.FromReplica(replica, measured))

    def _tell_if_drained(self) -> None:
        is_drained = any(card.uuid in self.drained for card in self.booking.cards)
        if is_drained != self._was_drained:
            self._was_drained = is_drained
            self._post(events.Drained(is_drained))

    def _workers_here(self) -> int:
        """Those that are loaded now, or those expected, since a thread count cannot be changed later."""
        host, loaded = socket.gethostname(), 0
        with suppress(*REDIS_ERRORS):
            holders = Registry(self._broker).holders()
            loaded = sum(each.host == host and each.state not in (None, "parked") for each in holders)
        return max(loaded, self._options.neighbours or self._options.model.replicas.start)

    def _say_where(self, model: ModelSettings, cards: Sequence[Card]) -> None:
        if not cards:
            level = logging.WARNING if self._warns_of_cpu else logging.INFO
            logger.log(level, "%s runs on the CPU: %s.", model.name, self.inventory.why_cpu)
            self._warns_of_cpu = False
            return
        for card in cards:
            cap = f"{format_size(model.memory)}, {model.memory / card.total:.1%} of {card.name}"
            capped = f"counted as {cap}, but not capped" if model.framework == "other" else f"capped at {cap}"
            logger.info("%s loads on %s (%s), %s.", model.name, card.label, card.uuid, capped)


def _other_models(runtime: Runtime, inventory: Inventory, own: ModelSettings) -> list[ReplicaSpec]:
    replicas = []
    for name in sorted(runtime.models.keys() - {own.name}):
        with suppress(GpuWorkersError):  # Its cards may not be here, and its own worker reports that.
            if (model := runtime.model(name)).replicas.max and model.cards:
                replicas.append(ReplicaSpec.of(model, inventory.allowed(model)))
    return replicas


def _through_outage(step: Callable[[], T]) -> T:
    return through_outage(step, passes=lambda error: isinstance(error, REDIS_ERRORS))
