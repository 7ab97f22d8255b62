"""`gpu.reserve`: a slot for the calling process."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ..frameworks import ADAPTERS, caps
from ..frameworks.caps.environment import set_environment
from ..frameworks.pinning import cuda_has_started, job_environment, job_limits, pin_this_process
from ..runtime import Runtime
from ..settings.schema import default_overhead
from ..slot import Slot
from .job import job_slot

logger = logging.getLogger(__name__)

_pinned_to: list[str] = []
"""CUDA reads the pin once, so a process that has used one card can only ever reserve that card again."""


@contextmanager
def reserve(
    runtime: Runtime, name: str, *, memory: int, framework: str, wait: bool, overhead: int | None = None
) -> Iterator[Slot]:
    overhead = default_overhead(framework) if overhead is None else overhead
    bound = _pinned_to if _pinned_to and cuda_has_started() else []
    with job_slot(runtime, name, memory, overhead, gpus=bound, wait=wait, on_overrun=_give_way) as job:
        slot = replace(job.slot, framework=framework)
        limits = job_limits(slot, job.booking.cards)
        changes = job_environment(limits)
        before = {variable: os.environ.get(variable) for variable in changes}
        if bound:
            set_environment(changes)
        else:
            pin_this_process(slot, changes, "Call gpu.reserve() before anything uses the GPU.")
        try:
            caps.hold(limits)
            if slot.gpu is not None:
                _pinned_to[:] = [slot.gpu]
                ADAPTERS[framework].start(slot)
            job.booking.watch.loaded(os.getpid())
            yield slot
        finally:
            if slot.gpu is not None:
                with suppress(Exception):  # A broken context must not hide the error that broke it.
                    ADAPTERS[framework].trim()
            caps.release()
            set_environment(before)


def _give_way(message: str) -> None:
    """By SIGTERM, so that a program which handles it can save its work."""
    logger.error("%s. Reserve more `memory` or `overhead`.", message)
    os.kill(os.getpid(), signal.SIGTERM)
