"""Looks after the process that a parked model keeps: one that has done its imports, or one that sleeps."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from ..broker.records import Kept
from ..devices.inventory import Inventory
from ..errors import DeviceError
from ..model.revision import Revision
from ..scheduling.accounting import Card
from ..settings.schema import Settings
from ..settings.units import MiB, format_size
from ..slots.booking import POLL_SECONDS, Booking
from ..slots.usage import Usage
from . import events
from .parked_memory import ParkedMemory, default_limit
from .process import ModelProcess

logger = logging.getLogger(__name__)

FIRST_GUESS_BYTES = 128 * MiB
"""What a process is taken to need before it has been measured."""
MEASURE_SECONDS = 10.0
RETRY_SECONDS = 30.0
NVML_SECONDS = 5.0
"""How long NVML gets to show that a sleeping process has left its cards."""
SMALLEST_CONTEXT_BYTES = 64 * MiB


@dataclass
class _Process:
    process: ModelProcess
    revision: Revision
    size: int
    cards: list[str] | None = None
    """Those that it sleeps on, and so must wake on. None if it has only done its imports."""
    measure_at: float = 0.0


class Parking:
    """It runs on the slot keeper's thread. Any thread may read `kept` and `variants`, or call `close`."""

    def __init__(
        self,
        settings: Settings,
        inventory: Inventory,
        booking: Booking,
        loop: asyncio.AbstractEventLoop,
        preload: Callable[[Revision], ModelProcess],
    ) -> None:
        limit = settings.parked_memory
        self._memory = ParkedMemory(default_limit() if limit is None else limit)
        self._inventory, self._booking, self._loop, self._preload = inventory, booking, loop, preload
        self._planned = booking.request.prefer
        self._lock = threading.RLock()
        self._kept: _Process | None = None
        self._wanted: Revision | None = None
        self._sizes: dict[Revision, int] = {}
        """That of the last process that was preloaded."""
        self._warned_of: Revision | None = None
        self._preload_at = 0.0

    @property
    def kept(self) -> Kept | None:
        if (kept := self._kept) is None:
            return None
        if kept.cards is not None:
            return Kept("asleep", kept.process.pid, kept.size)
        return Kept("preloaded" if kept.measure_at else "preloading", kept.process.pid, kept.size)

    @property
    def variants(self) -> tuple[str, ...]:
        """Those of a process that sleeps."""
        return kept.process.sleeps_with if (kept := self._kept) else ()

    def keep(self, revision: Revision | None) -> None:
        """Keep a process of `revision` until the next wake, and none of any other."""
        with self._lock:
            if (kept := self._kept) and (kept.revision is not revision or kept.process.has_exited):
                self._end()
            self._wanted, self._preload_at = revision if self._memory.limit else None, 0.0
            self.upkeep()

    def take(self, revision: Revision, cards: Sequence[Card]) -> ModelProcess | None:
        """The kept process, if it can serve as `revision` on these cards. Otherwise it is ended."""
        with self._lock:
            kept, self._wanted = self._kept, None
            if kept is None or kept.revision is not revision or kept.process.has_exited:
                self._end()
            elif kept.cards not in (None, [card.uuid for card in cards]):
                logger.info(
                    "%s loads afresh, since it has not got the card that it slept on.", revision.model.name
                )
                self._end()
            else:
                self._forget()
                return kept.process
            return None

    def offload(
        self, process: ModelProcess, revision: Revision, answer: Callable[[events.Offloaded], None]
    ) -> None:
        """Put a loaded process to sleep. That may take many seconds, so another thread gives the answer."""
        try:
            leaving = _Leaving(self._inventory, self._booking, process.pid)
        except DeviceError as error:
            answer(events.Offloaded(process.pid, str(error)))
            return
        with self._lock:
            cards, size = [card.uuid for card in self._booking.cards], _resident(process) + leaving.size
            if refusal := _lack_of_ram(leaving.size) or self._memory.claim(size):
                answer(events.Offloaded(process.pid, refusal))
                return
            self._kept = _Process(process, revision, size, cards)
            self._booking.request = replace(self._booking.request, prefer=",".join(cards))

        def wait() -> None:
            answer(events.Offloaded(process.pid, process.dormant.result() or leaving.await_gone()))

        process.offload()
        threading.Thread(target=wait, name="gpuworkers-offload", daemon=True).start()

    def upkeep(self, drained: Collection[str] = ()) -> None:
        with self._lock:
            if self._wanted is None:
                return
            if (kept := self._kept) is not None and (fault := self._fault(kept, drained)):
                self._give_up(kept.revision, fault)
            if self._kept is None and self._wanted is not None and time.monotonic() >= self._preload_at:
                self._start(self._wanted)

    def close(self) -> None:
        with self._lock:
            self._memory.limit = 0  # For good, even if the keeper's thread has yet to call `keep`.
            self.keep(None)

    def _start(self, revision: Revision) -> None:
        if revision.model.preload is None:
            return
        size = self._sizes.get(revision, FIRST_GUESS_BYTES)
        if refusal := _lack_of_ram(size) or self._memory.claim(size):
            self._give_up(revision, refusal)
            return
        try:
            process = self._preload(revision)
        except (DeviceError, OSError, RuntimeError) as error:
            self._give_up(revision, f"It could not be started ({error}).")
            return
        self._kept = _Process(process, revision, size)
        self._loop.call_soon_threadsafe(process.set_aside, self._loop)

    def _fault(self, kept: _Process, drained: Collection[str]) -> str | None:
        """Why it can be kept no longer."""
        process, now = kept.process, time.monotonic()
        is_dormant = process.dormant.done()
        if is_dormant and (error := process.dormant.result()):
            self._wanted = None  # Another would fare no better.
            return error
        if process.has_exited:
            return "Its process has died."
        if any(card in drained for card in kept.cards or ()):
            return "The card that it slept on is drained."
        if now < kept.measure_at:
            return None
        # The driver's copy of the card's memory may not count as the process's own.
        kept.size = max(_resident(process), 0 if kept.cards is None else kept.size)
        kept.measure_at = now + MEASURE_SECONDS if is_dormant else 0.0
        if kept.cards is None:
            self._sizes = {kept.revision: kept.size}
        return self._memory.claim(kept.size)

    def _give_up(self, revision: Revision, why: str) -> None:
        was_asleep = self._kept is not None and self._kept.cards is not None
        if was_asleep or revision is not self._warned_of:
            what = "sleeps no longer" if was_asleep else "keeps no imports while it is parked"
            logger.warning("%s %s, so it will wake more slowly. %s", revision.model.name, what, why)
        self._warned_of = self._warned_of if was_asleep else revision
        self._preload_at = 0.0 if was_asleep else time.monotonic() + RETRY_SECONDS
        self._end()

    def _end(self) -> None:
        if self._kept is not None:
            self._kept.process.end()
        self._forget()

    def _forget(self) -> None:
        self._kept = None
        self._memory.release()
        self._booking.request = replace(self._booking.request, prefer=self._planned)


class _Leaving:
    """What a process holds on its cards before it is offloaded, so that NVML can show when that has gone."""

    def __init__(self, inventory: Inventory, booking: Booking, pid: int) -> None:
        self._inventory, self._pid = inventory, pid
        self._cards = [card.uuid for card in booking.cards]
        self._listed, self._used = self._held(), self._in_use()
        self._in_framework = booking.watch.in_framework or 0
        self.size = self._listed or booking.request.size * len(self._cards)
        """The most that there is to move."""

    def await_gone(self) -> str | None:
        """Returns what is wrong, if NVML does not show that in time."""
        deadline = time.monotonic() + NVML_SECONDS
        try:
            while not self._is_gone():
                if time.monotonic() >= deadline:
                    return "NVML still shows its memory. A process that it started may be using the card."
                time.sleep(POLL_SECONDS)
        except DeviceError as error:
            return str(error)
        return None

    def _is_gone(self) -> bool:
        """In a container, NVML may list other ids than ours, and only the card's total can tell."""
        if self._listed or not self._cards:
            return not self._held()
        return self._used - self._in_use() >= max(self._in_framework, SMALLEST_CONTEXT_BYTES)

    def _held(self) -> int:
        listed = (self._inventory.processes(card) for card in self._cards)
        return sum(Usage(()).by_process(self._pid, each) or 0 for each in listed)

    def _in_use(self) -> int:
        return sum(card.used for card in self._inventory.cards(self._cards))


def _resident(process: ModelProcess) -> int:
    """The bytes of it and of all that it has started."""
    size = 0
    with suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        for each in (parent, *parent.children(recursive=True)):
            size += each.memory_info().rss
    return size


def _lack_of_ram(size: int) -> str | None:
    if size <= (available := psutil.virtual_memory().available):
        return None
    return f"It needs {format_size(size)} more of the host's RAM, and only {format_size(available)} is free."
