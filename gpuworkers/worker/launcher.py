"""Starts a worker's model in the slot that it was granted."""

import logging
import socket
from collections.abc import Sequence
from typing import Any

from ..broker.inbox import Inbox
from ..broker.keys import card_queue
from ..broker.registry import Registry
from ..devices.cpu import thread_share
from ..devices.inventory import Inventory
from ..model.origin import origin_of
from ..model.protocol import Boot
from ..runtime import Runtime
from ..scheduling.accounting import Card
from ..settings.units import format_size
from ..slot import Slot
from .host import Host, Listener
from .loop import Loop
from .options import Options
from .process import ModelProcess
from .solo import SoloHost

logger = logging.getLogger(__name__)


class Launcher:
    def __init__(
        self, runtime: Runtime, worker: Any, options: Options, loop: Loop, inventory: Inventory, inbox: Inbox
    ) -> None:
        self.slot: Slot | None = None
        self.queue: str | None = None
        """That of the slot's card."""
        self._runtime = runtime
        self._worker = worker
        self._options = options
        self._loop = loop
        self._inventory = inventory
        self._inbox = inbox
        self._origin = origin_of(runtime, options.model.name)

    def launch(self, cards: Sequence[Card], listener: Listener) -> Host:
        """`cards` holds the granted card, or nothing on the CPU."""
        model, worker = self._options.model, self._worker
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
            return SoloHost(self._loop, self._runtime, worker, self.slot, cards, listener)
        boot = Boot(self._origin, self.slot, worker.hostname, worker.loglevel, worker.logfile)
        return ModelProcess(self._loop, boot, cards, listener)

    def vacate(self) -> None:
        self.slot = self.queue = None

    def _workers_here(self) -> int:
        """Those that are loaded now, or those expected, since a thread count cannot be changed later."""
        host, holders = socket.gethostname(), Registry(self._runtime.connect()).holders()
        loaded = sum(each.host == host and each.state not in (None, "parked") for each in holders)
        return max(loaded, self._options.neighbours or self._options.model.replicas.start)

    def _say_where(self, cards: Sequence[Card]) -> None:
        model = self._options.model
        if not cards:
            logger.warning("%s runs on the CPU: %s.", model.name, self._inventory.why_cpu)
            return
        card = cards[0]
        cap = f"{format_size(model.memory)}, {model.memory / card.total:.1%} of {card.name}"
        capped = f"counted as {cap}, but not capped" if model.framework == "other" else f"capped at {cap}"
        logger.warning("%s loads on %s (%s), %s.", model.name, card.label, card.uuid, capped)
