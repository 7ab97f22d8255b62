"""One load of a model under one cap. A cap is set once in a process's life, so each needs its own."""

import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any

from ..bridge.model.origin import origin_of
from ..devices.inventory import Inventory
from ..errors import GpuWorkersError
from ..frameworks.pinning import changed, model_environment
from ..model.protocol import Boot
from ..processes.output import LAST_LINES, describe_exit
from ..processes.tether import Tether
from ..runtime import Runtime
from ..slot import Slot
from ..slots.usage import Usage
from .findings import Failure, Point, Workload

SAMPLE_SECONDS = 0.05
_TAIL_BYTES = 8192


class TrialError(GpuWorkersError):
    def __init__(self, failure: Failure, output: str) -> None:
        super().__init__(failure.cause.rstrip("."))
        self.out_of_memory = failure.out_of_memory
        self.output = output


class Gauge:
    """The most that NVML shows for a process on any card: by its id, or else by what the card gained."""

    def __init__(self, inventory: Inventory, gpus: Sequence[str]) -> None:
        self._inventory = inventory
        self._usage = {gpu: Usage(inventory.processes(gpu)) for gpu in gpus}
        self._before = {card.uuid: card.used for card in inventory.cards(gpus)}
        self._by_process = self._by_difference = 0

    @property
    def most(self) -> int | None:
        return self._by_process or self._by_difference or None

    def sample(self, pid: int) -> None:
        for card in self._inventory.cards(list(self._usage)):
            listed = self._usage[card.uuid].by_process(pid, self._inventory.processes(card.uuid))
            self._by_process = max(self._by_process, listed or 0)
            self._by_difference = max(self._by_difference, card.used - self._before[card.uuid])


@dataclass
class Trial:
    process: "subprocess.Popen[bytes]"
    link: Connection
    output: IO[bytes]
    gauge: Gauge
    load_timeout: float
    load_seconds: float = 0.0

    def load(self, boot: Boot) -> None:
        began = time.monotonic()
        self._ask(boot, self.load_timeout)
        self.load_seconds = time.monotonic() - began

    def measure(self, workload: Workload) -> Point:
        """Raises TrialError, after which the process is gone."""
        point: Point = self._ask(workload, self.load_timeout + workload.seconds)
        return point

    def _ask(self, question: Boot | Workload, patience: float) -> Any:
        deadline = time.monotonic() + patience
        with suppress(EOFError, ConnectionError):
            self.link.send(question)
            # The link cannot tell of an exit, since a forked grandchild may keep it open.
            while not self.link.poll(SAMPLE_SECONDS) and self.process.poll() is None:
                self.gauge.sample(self.process.pid)
                if time.monotonic() > deadline:
                    raise self._error(
                        Failure(f"no answer within its `load_timeout`, {self.load_timeout:g} s")
                    )
            if self.link.poll():
                answer = self.link.recv()
                if isinstance(answer, Failure):
                    raise self._error(answer)
                self.gauge.sample(self.process.pid)
                return answer
        raise self._error(Failure(f"its process {describe_exit(self.process.wait())}"))

    def _error(self, failure: Failure) -> TrialError:
        descriptor = self.output.fileno()
        tail = os.pread(descriptor, _TAIL_BYTES, max(0, os.fstat(descriptor).st_size - _TAIL_BYTES))
        return TrialError(failure, "\n".join(tail.decode(errors="replace").splitlines()[-LAST_LINES:]))


@contextmanager
def loaded(runtime: Runtime, inventory: Inventory, slot: Slot) -> Iterator[Trial]:
    """The model in a fresh process, which is gone when the block ends."""
    cards = inventory.cards(slot.gpus)
    # TensorFlow does not say how large its pool is. Without growth, it is the whole cap.
    environment = changed(
        os.environ, {**model_environment(slot, cards), "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    )
    # A cap is proven on every card, and its overhead is measured where the framework reports: on the first.
    gauge, tether = Gauge(inventory, slot.gpus if slot.framework == "other" else slot.gpus[:1]), Tether()
    link, theirs = multiprocessing.Pipe()
    process = None
    with link, tempfile.TemporaryFile() as output:
        try:
            with theirs:
                process = tether.spawn(
                    [sys.executable, "-P", "-u", "-m", "gpuworkers.profiling.bench", str(theirs.fileno())],
                    environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            trial = Trial(process, link, output, gauge, runtime.model(slot.name).load_timeout)
            hostname = f"profile@{socket.gethostname()}"
            trial.load(Boot(origin_of(runtime, slot.name), slot, hostname, logging.WARNING, None))
            yield trial
        finally:
            tether.cut()
            if process is not None:
                process.wait()
