"""The workers that faults strike. Any that dies is replaced."""

import signal
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ..harness.process import Process


@dataclass(frozen=True)
class Victim:
    worker: Process
    model_process: psutil.Process


class SupervisedWorkers:
    def __init__(self, start_worker: Callable[[], Process], size: int) -> None:
        self._start_worker = start_worker
        self._workers = [start_worker() for _ in range(size)]
        self._seen_pids: set[int] = set()
        self._have_worked: set[Process] = set()
        self.exits_at_work = 0
        """Workers that had run a task, and then exited with no fault to kill them."""
        self.exits_at_start = 0
        """Those that exited before their first task, as one may that starts while Redis is away."""

    def add_worker(self) -> None:
        self._workers.append(self._start_worker())

    def supervise(self, working: set[int]) -> None:
        """`working` holds the processes that have just started a task."""
        if new := working - self._seen_pids:
            self._seen_pids |= new
            self._have_worked.update(victim.worker for victim in self.victims(new))
        for worker in [worker for worker in self._workers if not worker.alive]:
            if worker in self._have_worked:
                self.exits_at_work += 1
            else:
                self.exits_at_start += 1
            self._replace(worker)

    def victims(self, working: Collection[int]) -> list[Victim]:
        """The workers whose model process is among `working`, and is not paused."""
        found = []
        for worker in self._workers:
            for member in worker.family():
                with suppress(psutil.NoSuchProcess):
                    if member.pid in working and member.status() != psutil.STATUS_STOPPED:
                        found.append(Victim(worker, member))
        return found

    def kill_worker(self, victim: Victim) -> None:
        victim.worker.kill()
        self._replace(victim.worker)

    def kill_model_process(self, victim: Victim) -> None:
        with suppress(psutil.NoSuchProcess):
            victim.model_process.kill()

    def pause(self, victim: Victim, seconds: float) -> None:
        victim.worker.signal_family(signal.SIGSTOP)
        resume = threading.Timer(seconds, victim.worker.signal_family, [signal.SIGCONT])
        resume.daemon = True
        resume.start()

    def _replace(self, worker: Process) -> None:
        worker.end()
        self._workers[self._workers.index(worker)] = self._start_worker()
