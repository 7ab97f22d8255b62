"""A peer's server at one setting, run by the module `PACKAGE_server` beside this one."""

import resource
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..harness.redis_server import free_port, is_listening
from ..harness.rig import Rig
from ..harness.waiting import until
from ..workloads.functions import Workload
from .server_config import ServerConfig


class Server:
    """It is frozen outside its turns, since one that polls would take CPU from the others."""

    def __init__(
        self, rig: Rig, package: str, workload: Workload, workers: int, setting: Mapping[str, Any]
    ) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
        port = free_port()
        self._marker = rig.folder / f"loaded-{port}"
        self._marker.touch()
        self.config = ServerConfig(port, workload, workers, setting, str(self._marker))
        command = [sys.executable, "-m", f"{__package__}.{package}_server"]
        self.process = rig.spawn(package, command, {**self.config.environment(), "TMPDIR": str(rig.folder)})

    def await_ready(self) -> None:
        def serving() -> bool:
            self.process.require_alive()
            return is_listening(self.config.port) and len(self._marker.read_text()) >= self.config.workers

        until(serving, "a peer to load", every=0.1)
        self.process.signal_family(signal.SIGSTOP)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.process.signal_family(signal.SIGCONT)
        try:
            yield
        finally:
            self.process.signal_family(signal.SIGSTOP)
