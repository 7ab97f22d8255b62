"""Mosec and LitServe. Each is tried at several settings, and competes at its best."""

import importlib.util
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from ..harness.process import Process
from ..harness.redis_server import LOOPBACK, free_port
from ..harness.rig import Rig
from ..harness.waiting import until
from ..workloads.functions import Workload
from ..workloads.items import Answer, Function, Item
from .base import System
from .http_load import HttpClient

BATCHES_IN_FLIGHT = 6
"""For each worker."""
_VARIABLE = "BENCHMARK_SERVER"


@dataclass(frozen=True)
class ServerConfig:
    """What a server's processes are told."""

    port: int
    workload: Workload
    workers: int
    setting: Mapping[str, Any]
    loaded_marker: str

    @classmethod
    def inherited(cls) -> Self:
        values = json.loads(os.environ[_VARIABLE])
        return cls(**values | {"workload": Workload(**values["workload"])})

    def load(self) -> Function:
        """A server takes requests before all its workers have loaded, so each one signs in."""
        function = self.workload.load()
        with Path(self.loaded_marker).open("a") as marker:
            marker.write(".")
        return function


class HttpPeer(System):
    package: ClassVar[str]
    settings: ClassVar[Sequence[Mapping[str, Any]]]

    @classmethod
    def installed(cls) -> bool:
        return importlib.util.find_spec(cls.package) is not None

    def __init__(self, rig: Rig, workload: Workload, workers: int = 1, *, tune: bool = True) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
        self._servers = [
            _Server(rig, self.package, workload, workers, setting)
            for setting in self.settings[: None if tune else 1]
        ]
        self._server = self._servers[0]
        self._connections = BATCHES_IN_FLIGHT * workload.batch * workers

    def await_ready(self) -> None:
        for server in self._servers:
            server.await_ready()
            server.process.signal_family(signal.SIGSTOP)

    def keep_best(self, merit: Callable[[], float]) -> Mapping[str, Any]:
        """Measure at each setting, end all but the best server, and return its setting."""

        def merit_of(server: _Server) -> float:
            self._server = server
            return merit()

        if len(self._servers) > 1:
            *others, self._server = sorted(self._servers, key=merit_of)
            self._servers = [self._server]
            for server in others:
                server.process.end()
        return self._server.config.setting

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A server is frozen between its turns, since one that polls would take CPU from the others."""
        self._server.process.signal_family(signal.SIGCONT)
        with closing(HttpClient(self._server.config.port, self._connections)) as self._client:
            yield
        self._server.process.signal_family(signal.SIGSTOP)

    def stream(self, items: Iterable[Item]) -> Iterator[Answer]:
        return self._client.stream(items)

    def call(self, item: Item) -> Answer:
        (answer,) = self.stream([item])
        return answer


class Mosec(HttpPeer):
    name = "Mosec"
    package = "mosec"
    settings = ({"max_wait_time": 1}, {"max_wait_time": 10})


class LitServe(HttpPeer):
    name = "LitServe"
    package = "litserve"
    settings = (
        {"fast_queue": True, "batch_timeout": 0.001, "api_servers": 1},
        {"fast_queue": True, "batch_timeout": 0.02, "api_servers": min(4, os.cpu_count() or 1)},
        {"fast_queue": False, "batch_timeout": 0.02, "api_servers": min(4, os.cpu_count() or 1)},
    )


class _Server:
    def __init__(
        self, rig: Rig, package: str, workload: Workload, workers: int, setting: Mapping[str, Any]
    ) -> None:
        port = free_port()
        self._marker = rig.folder / f"loaded-{port}"
        self._marker.touch()
        self.config = ServerConfig(port, workload, workers, setting, str(self._marker))
        command = [sys.executable, "-m", f"{__package__}.{package}_server"]
        environment = {_VARIABLE: json.dumps(asdict(self.config)), "TMPDIR": str(rig.folder)}
        self.process: Process = rig.spawn(package, command, environment)

    def await_ready(self) -> None:
        def serving() -> bool:
            self.process.require_alive()
            with socket.socket() as probe:
                listening = probe.connect_ex((LOOPBACK, self.config.port)) == 0
            return listening and len(self._marker.read_text()) >= self.config.workers

        until(serving, "an HTTP server to load", every=0.1)
