"""A Redis of the benchmark's own, on loopback, with an append-only file."""

import itertools
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gpuworkers.broker.binary import find_or_install

from .process import Process
from .waiting import until

LOOPBACK = "127.0.0.1"

Fsync = Literal["everysec", "always"]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def connect(url: str) -> Any:
    """A client that tries once more, since a restart or a fault may have closed its connection."""
    return redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), retry_on_error=[redis.ConnectionError])


def drop_connections(client: Any) -> None:
    """Close every connection to that client's server, but for its own and those of replicas."""
    for kind in ("normal", "pubsub"):
        client.client_kill_filter(_type=kind, skipme=True)


class RedisServer:
    def __init__(self, spawn: Callable[[str, Sequence[str]], Process], folder: Path, fsync: Fsync) -> None:
        port = free_port()
        options = {"bind": LOOPBACK, "port": str(port), "save": "", "appendonly": "yes", "appendfsync": fsync}
        options["dir"] = tempfile.mkdtemp(prefix="redis-", dir=folder)
        self._command = [
            find_or_install(),
            *(w for name, value in options.items() for w in (f"--{name}", value)),
        ]
        self._spawn = spawn
        self._address = f"redis://{LOOPBACK}:{port}"
        self._databases = itertools.count()
        self._client = connect(self._address)
        self._start()

    def new_database(self) -> str:
        """The URL of a database that nothing else uses."""
        return f"{self._address}/{next(self._databases)}"

    def crash_and_restart(self, away_seconds: float = 0.0) -> None:
        self.process.kill()
        self.process.end()
        time.sleep(away_seconds)
        self._start()

    def _start(self) -> None:
        self.process = self._spawn("redis", self._command)
        until(self._answers, "Redis to start")

    def _answers(self) -> bool:
        self.process.require_alive()
        try:
            return bool(self._client.ping())
        except redis.ConnectionError:  # Also while it loads its file.
            return False
