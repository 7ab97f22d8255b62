"""A Redis client that reaches the broker of the GPU queues the way Celery does."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any

import redis
from kombu.exceptions import OperationalError
from redis import exceptions

from ..errors import BrokerError, ConfigError
from .clock import Clock
from .failover import follow_failovers
from .keys import Keys
from .outage import is_full, through_outage
from .pipeline import Connections, Pipeline
from .urls import check_url

SOCKET_TIMEOUT_SECONDS = 3.0
LOADING_SECONDS = 60.0
REDIS_ERRORS = (exceptions.RedisError, OperationalError, BrokerError)

TRANSPORT_OPTIONS = {
    "socket_timeout": SOCKET_TIMEOUT_SECONDS,
    "socket_connect_timeout": SOCKET_TIMEOUT_SECONDS,
    "retry_on_timeout": False,  # Sending a fetch twice would strand what the first one took.
    "health_check_interval": 0,
    "max_connections": 1000,
}
_SCHEMES = ("redis", "rediss", "sentinel")
_URL_STARTS = ("redis://", "rediss://", "redis+socket://", "sentinel://")


@cache
def lua(name: str) -> str:
    return files(__package__).joinpath("lua", f"{name}.lua").read_text()


def redis_connection(app: Any, url: str | None) -> Any:
    """A kombu connection to the Redis at `url`, or else to the app's own broker, which must be one.

    The app's user, password, TLS and port settings are for its own broker, and do not apply to `url`.
    """
    if url is None:
        connection = app.connection_for_write(transport_options=TRANSPORT_OPTIONS)
        if connection.transport_cls not in _SCHEMES:
            raise ConfigError(
                f"The broker is {connection.transport_cls} ({connection.as_uri()}), but the GPU queues need "
                'Redis 6.2+ or Valkey. Keep it, and add one for them: GpuPool(app, broker="redis://HOST"), '
                "or set GPUWORKERS_BROKER_URL."
            )
        return connection
    if not isinstance(url, str) or not url.startswith(_URL_STARTS):
        raise ConfigError(
            "GpuPool's broker=, or GPUWORKERS_BROKER_URL, is where the GPU queues are. It must be a URL that "
            f"starts with one of {', '.join(_URL_STARTS)}."
        )
    check_url(url)
    options = {**app.conf.broker_transport_options, **TRANSPORT_OPTIONS}
    return follow_failovers(app.amqp.Connection(url, transport_options=options))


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
    return (
        f"Cannot use Redis at {address}: {cause}. Check that it is running, and check CELERY_BROKER_URL, "
        "or GPUWORKERS_BROKER_URL if the GPU queues have a broker of their own."
    )


@contextmanager
def explained(address: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.RedisError, OperationalError) as error:
        raise BrokerError(explanation(error, address)) from error


class Broker:
    """Borrows kombu's connection pool, so TLS, sockets, Sentinel and key prefixes all follow the app."""

    def __init__(self, app: Any, url: str | None = None) -> None:
        self._connection = redis_connection(app, url)
        self.address: str = self._connection.as_uri()
        try:
            with explained(self.address):
                channel = self._open_channel()
        except ValueError as error:
            raise ConfigError(f"The broker URL {self.address} is wrong: {error}.") from None
        self.redis: Any = redis.Redis(connection_pool=channel.pool)
        self.has_sentinel = self._connection.transport_cls == "sentinel"
        self.keys = Keys(channel.global_keyprefix, channel.sep, channel.priority_steps)
        self.clock = Clock(self.now)
        self._connections = Connections(channel.pool, keeps=not self.has_sentinel)
        self._scripts: dict[str, str] = {}

    def _open_channel(self) -> Any:
        """A Redis that is reading its data back is waited for, since a reboot starts it with its workers."""
        deadline = time.monotonic() + LOADING_SECONDS

        def is_loading(error: Exception) -> bool:
            return isinstance(error.__cause__, exceptions.BusyLoadingError) and time.monotonic() < deadline

        return through_outage(
            lambda: self._connection.ensure_connection(max_retries=0).default_channel, passes=is_loading
        )

    def command(self, *words: Any) -> Any:
        """The reply as Redis gives it, for less work than through `redis`."""
        return self._connections.round_trip([words])[0]

    def pipeline(self, *, atomic: bool = False) -> Any:
        """The same for many commands. Only an atomic one is a transaction."""
        return Pipeline(self._connections, atomic=atomic)  # type: ignore[abstract]

    def run(self, script: str, *args: str | bytes | int) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.keys.lua_constants() + lua("queues") + lua("common") + lua(script)
        return self._connections.run(self._scripts[script], (), args)

    def now(self) -> float:
        """Redis's clock, which all hosts share."""
        seconds, microseconds = self.redis.time()
        return float(seconds + microseconds / 1e6)

    def lock(self, name: str) -> Any:
        return self.redis.lock(self.keys("lock", name), timeout=5, sleep=0.02, raise_on_release_error=False)
