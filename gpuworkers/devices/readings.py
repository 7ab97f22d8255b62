"""Readings of cards for a thread that cannot afford to wait, since a call of NVML can stall for seconds."""

import logging
import time
from collections.abc import Callable, Sequence

from ..errors import DeviceError
from ..processes.background import Background
from ..scheduling.accounting import Card

logger = logging.getLogger(__name__)

STALE_SECONDS = 3.0


class CardReadings:
    """Asks NVML on a thread of its own. The lease's thread takes whatever that thread read last."""

    def __init__(self, read: Callable[[Sequence[str]], Sequence[Card]]) -> None:
        self._read = read
        self._latest: dict[str, Card] = {}
        self._unanswered_since: float | None = None
        self._error = "NVML does not answer. Check `nvidia-smi` and the kernel log."
        self._logged = False
        self._thread = Background(
            "nvml", lambda error: logger.error("Reading a card failed.", exc_info=error)
        )

    def latest(self, cards: Sequence[Card]) -> tuple[Card, ...]:
        """The last reading of each of `cards`. A new one is asked for."""
        self._unanswered_since = self._unanswered_since or time.monotonic()
        self._thread.submit_if_idle(lambda: self._refresh([card.uuid for card in cards]))
        if (fault := self.fault) and not self._logged:
            logger.error(fault)
        self._logged = fault is not None
        return tuple(self._latest.get(card.uuid, card) for card in cards)

    @property
    def fault(self) -> str | None:
        since = self._unanswered_since
        return self._error if since is not None and time.monotonic() - since >= STALE_SECONDS else None

    def close(self) -> None:
        self._thread.close()

    def _refresh(self, uuids: Sequence[str]) -> None:
        try:
            self._latest, self._unanswered_since = {card.uuid: card for card in self._read(uuids)}, None
        except DeviceError as error:
            self._error = str(error)
