"""The Redis of the GPU queues."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from redis import exceptions

from ..errors import BrokerError
from .clock import Clock
from .keys import Keys
from .outage import OUTAGES, is_forbidden, is_full, is_of_a_cluster
from .pipeline import Ahead, Connections, Pipeline
from .scripts import linked, lua

SOCKET_TIMEOUT_SECONDS = 3.0
REDIS_ERRORS = (exceptions.RedisError, *OUTAGES, BrokerError)


def explanation(error: Exception, address: str) -> str:
    """What to do about an error from Redis. `address` must hold no password."""
    if isinstance(error, BrokerError):
        return str(error)
    if is_full(error):
        return (
            f"Redis at {address} is full, so nothing was sent. Let the workers catch up, raise "
            "`maxmemory`, or set `payload_dir` to keep large values out of Redis."
        )
    cause = str(error).rstrip(".")
    if is_of_a_cluster(error):
        return (
            f"Redis at {address} is in cluster mode, which splits the keys ({cause}). Use another. "
            "With a single shard, or behind a proxy, a hash tag will do: set `global_keyprefix` to "
            '"{gpu}" in broker_transport_options and result_backend_transport_options.'
        )
    if is_forbidden(error):
        return f"Redis at {address} refuses this user: {cause}. `gpuworkers doctor` says what to grant."
    return (
        f"Cannot use Redis at {address}: {cause}. Check that it is running, and check CELERY_BROKER_URL, "
        "or GPUWORKERS_BROKER_URL if the GPU queues have a broker of their own."
    )


@contextmanager
def explained(address: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.RedisError, *OUTAGES) as error:
        raise BrokerError(explanation(error, address)) from error


class Broker:
    """`address` is for messages, and holds no password."""

    def __init__(self, pool: Any, address: str, keys: Keys, *, has_sentinel: bool) -> None:
        self.address, self.keys, self.has_sentinel = address, keys, has_sentinel
        self.redis: Any = redis.Redis(connection_pool=pool)
        self.clock = Clock(self.now)
        self._connections = Connections(pool, keeps=not has_sentinel)
        self.round_trip, self.transaction = self._connections.round_trip, self._connections.transaction
        self._scripts: dict[str, str] = {}
        self._script_keys = (keys("nothing"),)
        """Scripts work out their own keys. A cluster needs to be given one, by which it picks the node."""

    def command(self, *words: Any) -> Any:
        """The reply as Redis gives it, for less work than through `redis`."""
        return self.round_trip([words])[0]

    def pipeline(self, *, atomic: bool = False) -> Any:
        """The same for many commands. Only an atomic one is a transaction."""
        return Pipeline(self._connections, atomic=atomic)  # type: ignore[abstract]

    def run(self, script: str, *args: str | bytes | int, ahead: Ahead = None) -> Any:
        if script not in self._scripts:
            self._scripts[script] = linked(lua(script), self.keys.lua_constants())
        return self._connections.run(self._scripts[script], self._script_keys, args, ahead)

    def now(self) -> float:
        """Redis's clock, which all hosts share."""
        seconds, microseconds = self.redis.time()
        return float(seconds + microseconds / 1e6)

    def lock(self, name: str) -> Any:
        return self.redis.lock(self.keys("lock", name), timeout=5, sleep=0.02, raise_on_release_error=False)
