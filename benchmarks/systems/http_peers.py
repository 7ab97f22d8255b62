"""Mosec and LitServe. Each is tried at several settings, and competes at its best."""

import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, ClassVar

from ..harness.rig import Rig
from ..workloads.functions import Workload
from ..workloads.items import Answer, Item
from .base import System
from .http_load import HttpClient
from .server import Server

BATCHES_IN_FLIGHT = 6
"""For each worker."""


class HttpPeer(System):
    package: ClassVar[str]
    settings: ClassVar[Sequence[Mapping[str, Any]]]

    @classmethod
    def installed(cls) -> bool:
        return importlib.util.find_spec(cls.package) is not None

    def __init__(self, rig: Rig, workload: Workload, workers: int = 1, *, tune: bool = True) -> None:
        self._servers = [
            Server(rig, self.package, workload, workers, setting)
            for setting in self.settings[: None if tune else 1]
        ]
        self._server = self._servers[0]
        self._connections = BATCHES_IN_FLIGHT * workload.batch * workers

    def await_ready(self) -> None:
        for server in self._servers:
            server.await_ready()

    def keep_best(self, merit: Callable[[], float]) -> Mapping[str, Any]:
        """Measure at each setting, end all but the best server, and return its setting."""

        def merit_of(server: Server) -> float:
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
        port = self._server.config.port
        with self._server.turn(), closing(HttpClient(port, self._connections)) as self._client:
            yield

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
