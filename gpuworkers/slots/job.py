"""A slot for a program that is not a worker."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..broker.connection import REDIS_ERRORS, explained
from ..broker.records import Holder
from ..devices.cpu import thread_share
from ..devices.inventory import Inventory
from ..devices.readings import CardReadings
from ..errors import NoRoomError
from ..frameworks.pinning import slot_on
from ..runtime import Runtime
from ..settings.schema import ModelSettings
from ..slot import Slot
from .booking import POLL_SECONDS, Answer, Booking
from .lease import Lease, Renewal
from .request import SlotRequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobSlot:
    slot: Slot
    booking: Booking


@contextmanager
def job_slot(
    runtime: Runtime,
    name: str,
    memory: int,
    overhead: int,
    *,
    count: int = 1,
    gpus: Sequence[str] = (),
    wait: bool = True,
    enforce: bool = False,
    model: ModelSettings | None = None,
    on_overrun: Callable[[str], None] | None = None,
) -> Iterator[JobSlot]:
    """Hold a slot on each of `count` cards for the length of the block.

    `on_overrun` is told once, on another thread, if the job must end. Without it, poll `Booking.overrun`.
    `model` is the one that the job will load, if any.
    """
    inventory = Inventory(runtime.settings, [model] if model else ())
    request = SlotRequest(
        name=name,
        memory=memory,
        overhead=overhead,
        cards=inventory.select(gpus),
        count=count,
        enforce=enforce,
    )
    readings, warned = CardReadings(inventory.cards), False

    def describe() -> Holder:
        return Holder(
            kind="job",
            name=name,
            host=socket.gethostname(),
            pid=os.getpid(),
            cards=readings.latest(booking.cards),
            device_fault=readings.fault,
            headroom=runtime.settings.headroom,
            memory_limit=memory,
            waiting_for=booking.refusal,
        )

    def on_renewal(renewal: Renewal) -> None:
        nonlocal warned, on_overrun
        with suppress(*REDIS_ERRORS):
            # Hours of training are not ended for this. Its use still counts, as another program's.
            if not booking.upkeep() and not warned:
                logger.warning("%s lost its slot while cut off from Redis, and runs on without one.", name)
                warned = True
        if on_overrun is not None and (overrun := booking.overrun()):
            tell, on_overrun = on_overrun, None
            tell(f"{name} {overrun}")

    lease = Lease(runtime, describe, on_renewal)
    booking = Booking(runtime, inventory, lease.id, request)
    lease.start()
    try:
        with explained(runtime.connect().address):
            _take(booking, wait)
        if inventory.why_cpu:
            logger.warning("%s runs on the CPU: %s.", name, inventory.why_cpu)
        yield JobSlot(slot_on(booking.cards, name, memory, thread_share(1)), booking)
    finally:
        booking.close()
        lease.end()
        readings.close()


def _take(booking: Booking, wait: bool) -> None:
    booking.require_possible()
    if not wait:
        if booking.take_now() is not Answer.GRANTED:
            raise NoRoomError(booking.refusal)
        return
    told = False
    while True:
        with suppress(*REDIS_ERRORS):
            if booking.ask(wait=True) is Answer.GRANTED:
                return
        if booking.refusal and not told:
            logger.warning("Waiting for room. %s", booking.refusal)
            told = True
        time.sleep(POLL_SECONDS)
