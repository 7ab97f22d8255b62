"""What the Redis server says of itself, and whether tasks are safe in it."""

from dataclasses import dataclass

from redis.exceptions import ResponseError

from ..errors import BrokerError
from .connection import Broker

OLDEST_VERSION = (6, 2)


@dataclass(frozen=True)
class Server:
    """Each field is None where the server does not let this user ask."""

    version: str | None = None
    uptime: int | None = None
    append_only: bool | None = None
    eviction_policy: str | None = None
    memory_limit: int | None = None
    replicas: int | None = None
    needs_a_replica: bool | None = None
    """Whether it refuses writes while no replica follows it: `min-replicas-to-write`."""

    def require_recent(self) -> None:
        if self.version and tuple(map(int, self.version.split(".")[:2])) < OLDEST_VERSION:
            raise BrokerError(f"The broker is Redis {self.version}. Upgrade it to Redis 6.2+ or Valkey.")

    @property
    def eviction_warning(self) -> str | None:
        if self.eviction_policy in (None, "noeviction"):
            return None
        return (
            f"Redis has maxmemory-policy {self.eviction_policy}, so it may drop tasks, payloads or results "
            "when it fills up. Set maxmemory-policy to noeviction."
        )


def describe_server(broker: Broker) -> Server:
    try:
        info = broker.redis.info()
    except ResponseError:
        return Server()
    return Server(
        version=str(info["redis_version"]) if "redis_version" in info else None,
        uptime=info.get("uptime_in_seconds"),
        append_only=bool(info["aof_enabled"]) if "aof_enabled" in info else None,
        eviction_policy=info.get("maxmemory_policy"),
        memory_limit=info.get("maxmemory"),
        replicas=info.get("connected_slaves"),
        needs_a_replica="min_slaves_good_slaves" in info,
    )
