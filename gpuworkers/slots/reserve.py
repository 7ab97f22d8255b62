"""`gpu.reserve`: a slot for the calling process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ..frameworks import ADAPTERS
from ..frameworks.pinning import cuda_has_started, job_environment, pin_this_process, set_environment
from ..runtime import Runtime
from ..slot import Slot
from .job import job_slot

_pinned_to: list[str] = []
"""CUDA reads the pin once, so a process that has used one card can only ever reserve that card again."""


@contextmanager
def reserve(
    runtime: Runtime, name: str, *, memory: int, overhead: int, framework: str, wait: bool
) -> Iterator[Slot]:
    bound = _pinned_to if _pinned_to and cuda_has_started() else []
    with job_slot(runtime, name, memory, overhead, gpus=bound, wait=wait) as job:
        slot = replace(job.slot, framework=framework)
        changes = job_environment(slot, job.booking.cards)
        before = {variable: os.environ.get(variable) for variable in changes}
        if bound:
            set_environment(changes)
        else:
            pin_this_process(slot, changes, "Call gpu.reserve() before anything uses the GPU.")
        try:
            if slot.gpu is not None:
                _pinned_to[:] = [slot.gpu]
                ADAPTERS[framework].cap(slot)
            job.booking.loaded(os.getpid())
            yield slot
        finally:
            if slot.gpu is not None:
                with suppress(Exception):  # A broken context must not hide the error that broke it.
                    ADAPTERS[framework].trim()
            set_environment(before)
