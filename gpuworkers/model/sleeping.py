"""Lets a loaded model leave its card, and come back with no hook being run."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from ..frameworks import checkpoint
from ..slot import Slot
from .loading import adapter_for
from .protocol import Dormant, Loaded, Offload, Stuck

logger = logging.getLogger(__name__)


def sleeping_when_told(
    messages: Iterator[Any], report: Callable[..., None], slot: Slot, loaded: Callable[[], Loaded]
) -> Iterator[Any]:
    """The worker's other messages. After an `Offload`, the thread that reads them sleeps until the wake."""
    for message in messages:
        if not isinstance(message, Offload):
            yield message
            continue
        held = loaded().variants  # Before the offload, since `loaded` asks the framework for its figures.
        try:
            _offload(slot)
        except Exception as error:
            report(Dormant(str(error)))
            continue
        report(Dormant(variants=held.names if held else ()))
        next(each for each in messages if isinstance(each, bytes))  # A `Boot`, with the same cards as before.
        try:
            _restore(slot)
        except Exception as error:
            logger.warning("%s cannot wake from its sleep, and loads afresh. %s", slot.name, error)
            report(Stuck())
            os._exit(1)
        report(loaded())


def _offload(slot: Slot) -> None:
    if slot.gpu is not None:
        # A finaliser that called CUDA meanwhile would block with the GIL, which the wake needs.
        gc.collect()
        adapter_for(slot).trim()  # The driver copies all that is allocated, in use or not.
        checkpoint.offload()


def _restore(slot: Slot) -> None:
    if slot.gpu is not None:
        checkpoint.restore()
        adapter_for(slot).probe()
