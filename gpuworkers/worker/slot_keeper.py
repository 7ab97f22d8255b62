"""Takes, keeps and gives up the worker's slot, and starts the model in it. All of that may wait on NVML."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..broker.connection import REDIS_ERRORS, explained
from ..broker.inbox import Inbox
from ..broker.keys import card_queue
from ..broker.outage import RETRY_SECONDS, through_outage
from ..broker.registry import Registry
from ..devices.cpu import thread_share
from ..devices.inventory import Inventory
from ..errors import DeviceError, NoRoomError
from ..model.origin import origin_of
from ..model.protocol import Boot
from ..runtime import Runtime
from ..scheduling.accounting import Card
from ..settings.units import format_size
from ..slot import Slot
from ..slots.booking import Answer, Booking, SlotRequest
from ..slots.waking import Waker
from .events import Event, Measured, SlotAnswered, SlotLost, SlotReleased, StepDownAnswered
from .options import Options
from .process import ModelProcess, ModelRunner
from .solo import SoloRunner

logger = logging.getLogger(__name__)


class SlotKeeper:
    """Owns the worker's booking. It runs on a thread of its own, and other threads only read its fields."""

    def __init__(
        self,
        runtime: Runtime,
        worker: Any,
        options: Options,
        inbox: Inbox,
        side_queues: Sequence[str],
        post: Callable[[Event], None],
    ) -> None:
        model = options.model
        self.inventory = Inventory(runtime.settings)
        request = SlotRequest(
            name=model.name,
            model=model.name,
            memory=model.memory,
            overhead=model.overhead,
            cards=self.inventory.select([options.gpu] if options.gpu else model.gpus),
            prefer=options.planned,
            most_replicas=model.replicas.max if options.standby else None,
            enforce=model.enforce,
        )
        self.booking = Booking(runtime, self.inventory, inbox.holder, request)
        self.slot: Slot | None = None
        self.queue: str | None = None
        """The queue of the slot's card."""
        self._pid: int | None = None
        self._runtime = runtime
        self._broker = runtime.connect()
        self._worker = worker
        self._options = options
        self._inbox = inbox
        self._post = post
        self._origin = origin_of(runtime, model.name)
        queues = [*options.queues, *side_queues]
        self._waker = Waker(self._broker, self.booking, model, queues, standby=options.standby)

    def reserve(self) -> None:
        """The first try for a slot, before the engine runs. A worker that cannot wait for room is refused."""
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
                raise NoRoomError(booking.refusal)
            Registry(self._broker).leave_note(options.model.name, None)
        booking.refusal = None

    def request(self) -> None:
        try:
            self._post(SlotAnswered(self._waker.try_to_wake(), self._waker.look_at - time.monotonic()))
        except (DeviceError, *REDIS_ERRORS) as error:
            if isinstance(error, DeviceError):
                self.booking.refusal = str(error)
            self._post(SlotAnswered(False, RETRY_SECONDS))

    def step_down(self) -> None:
        try:
            self._post(StepDownAnswered(self.booking.step_down(self._options.model.replicas.min)))
        except REDIS_ERRORS:
            self._post(StepDownAnswered(False))

    def release(self) -> None:
        through_outage(self.booking.release, passes=lambda error: isinstance(error, REDIS_ERRORS))
        self.slot = self.queue = None
        self._post(SlotReleased())

    def loaded(self, pid: int) -> None:
        self._pid = pid
        self.booking.loaded(pid)
        self._measure()

    def upkeep(self, *, lapsed: bool = False) -> None:
        """Report the slot's use, and write the slot again if the ledger has lost it or the lease `lapsed`."""
        self._measure()
        with suppress(DeviceError, *REDIS_ERRORS):  # The readings and the lease report those.
            if not (self.booking.retake() if lapsed else self.booking.upkeep()):
                self._post(SlotLost())

    def launch(self) -> ModelRunner:
        model, worker, cards = self._options.model, self._worker, self.booking.cards
        self.slot = Slot(
            name=model.name,
            gpu=cards[0].uuid if cards else None,
            memory_limit=model.memory,
            memory_fraction=model.memory / cards[0].total if cards else None,
            threads=model.threads or thread_share(self._workers_here()),
            framework=model.framework,
        )
        self.queue = card_queue(model.name, self.slot.gpu or f"cpu-{socket.gethostname()}")
        self._inbox.serve(self.queue)
        self._say_where(cards)
        if self._options.solo:
            return SoloRunner(self._runtime, worker, self.slot, cards)
        return ModelProcess(
            Boot(self._origin, self.slot, worker.hostname, worker.loglevel, worker.logfile), cards
        )

    def _measure(self) -> None:
        if self.booking.request.enforce and self._pid is not None:
            self._post(Measured(self._pid, self.booking.overrun()))

    def _workers_here(self) -> int:
        """Those that are loaded now, or those expected, since a thread count cannot be changed later."""
        host, loaded = socket.gethostname(), 0
        with suppress(*REDIS_ERRORS):
            holders = Registry(self._broker).holders()
            loaded = sum(each.host == host and each.state not in (None, "parked") for each in holders)
        return max(loaded, self._options.neighbours or self._options.model.replicas.start)

    def _say_where(self, cards: Sequence[Card]) -> None:
        model = self._options.model
        if not cards:
            logger.warning("%s runs on the CPU: %s.", model.name, self.inventory.why_cpu)
            return
        card = cards[0]
        cap = f"{format_size(model.memory)}, {model.memory / card.total:.1%} of {card.name}"
        capped = f"counted as {cap}, but not capped" if model.framework == "other" else f"capped at {cap}"
        logger.warning("%s loads on %s (%s), %s.", model.name, card.label, card.uuid, capped)
