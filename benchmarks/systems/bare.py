"""The function alone in a loop: the ceiling for one worker, and the source of the right answers."""

import functools
import time
from collections.abc import Sequence

from ..harness.rig import Rig
from ..workloads.functions import Workload
from ..workloads.items import Answer, Function, Item
from .base import repeated


class BareLoop:
    name = "bare loop"

    def __init__(self, rig: Rig, workload: Workload) -> None:
        self._workload = workload
        self._process = rig.new_process()
        self._process.apply_async(_answers, (workload, []))  # Loads while the other systems do.

    def answers(self, items: Sequence[Item]) -> list[Answer]:
        return self._process.apply(_answers, (self._workload, items))

    def stream_rate(self, items: Sequence[Item], count: int) -> float:
        return self._process.apply(_rate, (self._workload, items, count))


@functools.cache
def _loaded(workload: Workload) -> Function:
    return workload.load()


def _answers(workload: Workload, items: Sequence[Item]) -> list[Answer]:
    function = _loaded(workload)
    return [answer for item in items for answer in function([item])]


def _rate(workload: Workload, items: Sequence[Item], count: int) -> float:
    function, work = _loaded(workload), list(repeated(items, count))
    started = time.perf_counter()
    for first in range(0, count, workload.batch):
        function(work[first : first + workload.batch])
    return count / (time.perf_counter() - started)
