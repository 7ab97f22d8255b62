"""The ways to make a live call. Each server starts once, and serves every row."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..harness.process import Process
from ..harness.redis_server import free_port, is_listening
from ..harness.rig import Rig, await_idle
from ..harness.versions import REPOSITORY
from ..harness.waiting import BenchmarkError, until
from ..rows.method import Conditions
from ..systems import triton
from ..systems.http_peers import LitServe, Mosec
from ..systems.pool import write_config
from ..systems.server import Server
from .callers import Job, Measurement
from .clients import BLOCKING_CLIENTS, NAME

MOST_THREADS = 64
OURS = {"ainfer": "`ainfer`", "infer": "`infer`", "acall": "`acall`", "delay": "`delay().get()`"}
PEERS = {"mosec": "Mosec", "triton": "Triton", "litserve": "LitServe"}
LABELS = OURS | {"serve": "`gpuworkers serve`"} | PEERS
_SETTINGS: dict[str, Sequence[Mapping[str, Any]]] = {
    "mosec": Mosec.settings,
    "triton": ({"max_queue_delay_microseconds": 0}, {"max_queue_delay_microseconds": 5000}),
    "litserve": LitServe.settings,
}


class Callers:
    """A process that runs jobs, and is idle between them. It starts again after one that failed."""

    def __init__(self, rig: Rig, environment: Mapping[str, str] = {}, python: Path | None = None) -> None:
        self._rig = rig
        self._command = [str(python or sys.executable), "-m", f"{__package__}.callers"]
        self._environment = os.environ | rig.environment | dict(environment)
        self._process = self._start()

    def run(self, job: Job) -> Measurement:
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
        if not (line := self._process.stdout.readline()):
            self._process = self._start()
            raise BenchmarkError(f"The callers of {job.way} failed. Their error is above.")
        return Measurement(**json.loads(line))

    def _start(self) -> "subprocess.Popen[bytes]":
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            self._command, cwd=REPOSITORY, env=self._environment, stdin=pipe, stdout=pipe, bufsize=0
        )
        self._rig.cleanup.enter_context(process)
        self._rig.cleanup.callback(process.kill)
        return process


@dataclass(frozen=True)
class Way:
    """A client, and the server that it calls, at one setting."""

    name: str
    callers: Callers
    processes: Sequence[Process]
    """All those whose CPU time counts, beside the callers'."""
    port: int = 0
    setting: str = ""
    turn: Callable[[], AbstractContextManager[None]] = nullcontext

    def count(self, callers: int) -> int:
        return min(callers, MOST_THREADS) if self.name in BLOCKING_CLIENTS else callers

    def measure(self, samples: Path, callers: int, seconds: float) -> Measurement:
        job = Job(
            way=self.name,
            port=self.port,
            callers=self.count(callers),
            seconds=seconds,
            samples=str(samples),
            pids=[pid for process in self.processes for pid in process.pids()],
        )
        with self.turn():
            return self.callers.run(job)


def start_ways(rig: Rig, conditions: Conditions, names: Sequence[str]) -> tuple[list[Way], list[str]]:
    """Those that can run here, a peer once for each of its settings, and why the others cannot."""
    ways, notes = [], []
    for name in (name for name in names if name in PEERS):
        if obstacle := _provide(name):
            notes.append(f"{PEERS[name]} is skipped: {obstacle}")
        else:
            ways += _start_peer(rig, conditions, name)
    if ours := [name for name in names if name not in PEERS]:
        ways += _start_pool(rig, conditions, ours)
    return ways, notes


def _provide(peer: str) -> str | None:
    """Returns why it cannot run here, if it cannot."""
    if peer == "triton":
        return triton.install()
    return None if (Mosec if peer == "mosec" else LitServe).installed() else "it is not installed."


def _start_peer(rig: Rig, conditions: Conditions, name: str) -> list[Way]:
    callers = Callers(rig, python=triton.PYTHON if name == "triton" else None)
    settings = _SETTINGS[name][: 1 if conditions.quick else None]
    servers = [Server(rig, name, conditions.workload, 1, setting) for setting in settings]
    ways = []
    for server in servers:
        port = server.config.port
        if name == "triton":
            rig.cleanup.callback(triton.remove_shared_memory, port)
        setting = ", ".join(f"`{key}={value}`" for key, value in server.config.setting.items())
        ways.append(Way(name, callers, [server.process], port, setting, server.turn))
    for server in servers:
        server.await_ready()
    return ways


def _start_pool(rig: Rig, conditions: Conditions, names: Sequence[str]) -> list[Way]:
    recipe = rig.recipe(f"{__package__}.app:build", workload=asdict(conditions.workload))
    write_config(recipe)
    worker = rig.worker(recipe, "--model", NAME, "--task-events")
    pool, callers = [rig.redis.process, worker], Callers(rig, recipe.environment())
    ways = [Way(name, callers, pool) for name in names if name in OURS]
    if "serve" in names:
        port = free_port()
        front = rig.command(recipe, "serve", "--port", str(port))

        def is_serving() -> bool:
            front.require_alive()
            return is_listening(port)

        until(is_serving, "gpuworkers serve to start", every=0.1)
        ways.append(Way("serve", Callers(rig), [*pool, front], port))
    await_idle(recipe, NAME, [worker])
    return ways
