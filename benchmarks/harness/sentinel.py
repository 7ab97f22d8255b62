"""A master, its replicas and their Sentinels: real servers on loopback, and ways to make them fail over."""

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import redis

from gpuworkers.broker.binary import find_or_install

from .process import Process
from .redis_server import LOOPBACK, connect, free_port
from .waiting import until

MASTER_NAME = "main"
SAFE_SETTINGS = {"appendonly": "yes", "min-replicas-to-write": "1"}
"""What `gpuworkers doctor` asks of a Redis behind Sentinel."""
DOWN_AFTER_MILLISECONDS = 2000
FAILOVER_TIMEOUT_MILLISECONDS = 5000

Spawn = Callable[[str, Sequence[str]], Process]


class _Node:
    """One server, with a folder and a configuration file that it rewrites as its role changes."""

    def __init__(self, spawn: Spawn, folder: Path, lines: Sequence[str], *flags: str) -> None:
        self.port = free_port()
        self.client = connect(f"redis://{LOOPBACK}:{self.port}?protocol=2")
        folder /= f"redis-{self.port}"
        folder.mkdir(parents=True)
        config = folder / "redis.conf"
        config.write_text("\n".join([f"bind {LOOPBACK}", f"port {self.port}", f'dir "{folder}"', *lines, ""]))
        self._spawn = partial(spawn, folder.name, [find_or_install(), str(config), *flags])
        self.start()

    def start(self) -> None:
        self.process = self._spawn()
        until(self._answers, "Redis to start")

    def _answers(self) -> bool:
        self.process.require_alive()
        try:
            return bool(self.client.ping())
        except redis.ConnectionError:  # Also while it loads its file.
            return False


class SentinelGroup:
    """Give Celery `url` as broker and backend, and `transport_options` for both.

    Each fault returns once the Sentinels name a new master. Call `settle` before the next one.
    """

    def __init__(
        self,
        spawn: Spawn,
        folder: Path,
        *,
        replicas: int = 2,
        sentinels: int = 3,
        settings: Mapping[str, str] = SAFE_SETTINGS,
    ) -> None:
        lines = ['save ""', "repl-diskless-sync-delay 0", *(f"{k} {v}" for k, v in settings.items())]
        first = _Node(spawn, folder, lines)
        following = [*lines, f"replicaof {LOOPBACK} {first.port}"]
        self._servers = [first, *(_Node(spawn, folder, following) for _ in range(replicas))]
        until(lambda: self._is_followed(first), "the replicas to copy their master")
        watching = [
            f"sentinel monitor {MASTER_NAME} {LOOPBACK} {first.port} {sentinels // 2 + 1}",
            f"sentinel down-after-milliseconds {MASTER_NAME} {DOWN_AFTER_MILLISECONDS}",
            f"sentinel failover-timeout {MASTER_NAME} {FAILOVER_TIMEOUT_MILLISECONDS}",
        ]
        self._sentinels = [_Node(spawn, folder, watching, "--sentinel") for _ in range(sentinels)]
        self.url = ";".join(f"sentinel://{LOOPBACK}:{each.port}/0" for each in self._sentinels)
        self.transport_options = {"master_name": MASTER_NAME}
        self.settle()

    @property
    def master(self) -> Any:
        """A client of the server that the Sentinels now call the master."""
        return self._master().client

    def fail_over(self) -> None:
        """`SENTINEL FAILOVER`, as an operator sends it. The old master lives on, and is not told at once."""
        old = self._master()
        until(self._begin_failover, "a Sentinel to begin the failover")
        self._await_successor(old)

    def kill_master(self, hang_seconds: float = 0.0) -> None:
        """It answers nothing for `hang_seconds`, and then dies. It stays dead until `settle`."""
        old = self._master()
        old.process.signal_family(signal.SIGSTOP)
        time.sleep(hang_seconds)
        old.process.kill()
        old.process.end()
        self._await_successor(old)

    def settle(self) -> None:
        """Start what was killed, and wait until the Sentinels see every server follow one master."""
        for server in self._servers:
            if not server.process.alive:
                server.start()
        until(
            lambda: self._is_followed(self._master()) and all(map(self._knows_all, self._sentinels)),
            "the Sentinels to settle",
            every=0.1,
        )

    def end(self) -> None:
        for node in [*self._sentinels, *self._servers]:
            node.process.end()

    def _master(self) -> _Node:
        port = self._sentinels[0].client.sentinel_master(MASTER_NAME)["port"]
        return next(server for server in self._servers if server.port == port)

    def _begin_failover(self) -> bool:
        try:
            self._sentinels[0].client.execute_command("SENTINEL", "FAILOVER", MASTER_NAME)
        except redis.ResponseError:  # One is in progress, or no replica is known to be good yet.
            return False
        return True

    def _await_successor(self, old: _Node) -> None:
        until(lambda: self._master() is not old, "the Sentinels to name a new master", every=0.1)

    def _is_followed(self, master: _Node) -> bool:
        entries = master.client.info("replication").values()
        online = [entry for entry in entries if isinstance(entry, dict) and entry.get("state") == "online"]
        return len(online) == len(self._servers) - 1

    def _knows_all(self, sentinel: _Node) -> bool:
        master = sentinel.client.sentinel_master(MASTER_NAME)
        replicas = sentinel.client.sentinel_slaves(MASTER_NAME)
        sound = [each for each in replicas if (each["flags"], each["master-link-status"]) == ("slave", "ok")]
        return (master["flags"], master["num-other-sentinels"], len(sound)) == (
            "master",
            len(self._sentinels) - 1,
            len(self._servers) - 1,
        )
