"""The callers' process. It reads one `Job` a line, and answers each with a `Measurement`.

It imports nothing that is installed, so that Triton's environment can run it too.
"""

import asyncio
import faulthandler
import itertools
import json
import os
import pickle
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from ..harness.cpu import CpuMeter
from ..harness.waiting import PATIENCE_SECONDS, BenchmarkError
from ..workloads.functions import Workload
from .clients import ASYNC_CLIENTS, BLOCKING_CLIENTS, AsyncCall, Call


@dataclass(frozen=True, kw_only=True)
class Job:
    way: str
    port: int
    callers: int
    seconds: float
    samples: str
    """A pickle of the workload, its items and their right answers."""
    pids: Sequence[int]
    """The server's processes."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    rate: float
    median_ms: float
    p99_ms: float
    cpu_microseconds: float
    """For each call, of the callers and the server together."""


class _Answered(NamedTuple):
    at: float
    seconds: float
    sample: int
    answer: bytes


class Run:
    """Callers who each make one call after another, and a thread that marks out a window of steady state."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._workload: Workload
        self._workload, self._items, self._expected = pickle.loads(Path(job.samples).read_bytes())
        self._numbers = itertools.count()
        self._answered: list[_Answered] = []
        self._over = threading.Event()

    def measure(self) -> Measurement:
        job = self._job
        with ThreadPoolExecutor(1 + job.callers) as threads:
            window = threads.submit(self._mark_window)
            try:
                if call := BLOCKING_CLIENTS.get(job.way):
                    list(threads.map(self._call_blocking, [call] * job.callers))
                else:
                    asyncio.run(self._call_together())
            finally:
                self._over.set()
        for each in self._answered:
            if not self._workload.agree(each.answer, self._expected[each.sample]):
                raise BenchmarkError(f"{job.way} gave an answer that is not the function's own.")
        start, end, cpu = window.result()
        waits = sorted(1000 * each.seconds for each in self._answered if start < each.at <= end)
        return Measurement(
            rate=len(waits) / (end - start),
            median_ms=statistics.median(waits),
            p99_ms=waits[int(0.99 * len(waits))],
            cpu_microseconds=1e6 * cpu / len(waits),
        )

    def _mark_window(self) -> tuple[float, float, float]:
        """Its start, its end, and the CPU time spent in it."""
        pids = [os.getpid(), *self._job.pids]
        self._let_run(self._job.seconds / 5)
        start, cpu = time.perf_counter(), CpuMeter(pids)
        self._let_run(self._job.seconds)
        window = start, time.perf_counter(), cpu.seconds()
        self._over.set()
        return window

    def _let_run(self, seconds: float) -> None:
        """For that long, and until there has been more than an answer for each caller."""
        enough = len(self._answered) + self._job.callers + 1
        self._over.wait(seconds)
        while len(self._answered) < enough and not self._over.wait(0.01):
            pass

    def _samples(self) -> Iterator[int]:
        while not self._over.is_set():
            yield next(self._numbers) % len(self._items)

    def _record(self, started: float, sample: int, answer: bytes) -> None:
        now = time.perf_counter()
        self._answered.append(_Answered(now, now - started, sample, answer))

    def _call_blocking(self, call: Call) -> None:
        try:
            for sample in self._samples():
                self._record(time.perf_counter(), sample, call(self._items[sample]))
        finally:
            self._over.set()

    async def _call_together(self) -> None:
        async def caller(call: AsyncCall) -> None:
            for sample in self._samples():
                self._record(time.perf_counter(), sample, await call(self._items[sample]))

        async with ASYNC_CLIENTS[self._job.way](self._job.port) as call:
            await asyncio.gather(*(caller(call) for _ in range(self._job.callers)))


if __name__ == "__main__":
    # Until it has freed a large block, glibc maps new pages for each of asyncio's reads. Some clients free
    # one as they are imported, and the rest would spend a quarter of their time on that.
    bytearray(2**20)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        print(json.dumps(asdict(Run(Job(**json.loads(line))).measure())), flush=True)
        faulthandler.cancel_dump_traceback_later()
