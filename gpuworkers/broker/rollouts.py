"""The reload of a model that is under way, and its orders. All of it lapses unless the command renews it."""

from collections.abc import Mapping
from dataclasses import dataclass

from redis.exceptions import LockError

from ..errors import BrokerError
from ..scheduling.reloading import ReloadOrder
from .connection import Broker
from .records import dump, load

LAPSE_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Rollout:
    by: str
    """The host and the process of the command."""
    done: int = 0
    total: int = 0
    """Workers."""


class Rollouts:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def current(self, model: str) -> Rollout | None:
        text = self._broker.redis.get(self._broker.keys("reload", model))
        return load(Rollout, text) if text else None

    def has_resigned(self, holder: str) -> bool:
        """Whether it gave its lease up. One whose lease ran out may be alive, and come back."""
        redis, keys = self._broker.redis, self._broker.keys
        pipeline = redis.pipeline().zscore(keys("leases"), holder).exists(keys("reaped", holder))
        return not any(pipeline.execute())


class RolloutLock:
    """The right to give orders to one model's workers."""

    def __init__(self, broker: Broker, model: str) -> None:
        self._redis, self._keys = broker.redis, broker.keys
        self._record = self._keys("reload", model)
        self._lock = self._redis.lock(self._keys("lock", f"reload:{model}"), timeout=LAPSE_SECONDS)
        self._ordered: set[str] = set()

    def acquire(self) -> bool:
        return bool(self._lock.acquire(blocking=False))

    def renew(self, rollout: Rollout, orders: Mapping[str, ReloadOrder]) -> None:
        """`orders` are by holder. Any that was given before and is not among them is withdrawn."""
        try:
            self._lock.reacquire()
        except LockError:
            raise BrokerError(
                f"This reload was paused or cut off from Redis for {LAPSE_SECONDS} s, so the workers have "
                "given it up. Run it again."
            ) from None
        pipeline = self._redis.pipeline().set(self._record, dump(rollout), ex=LAPSE_SECONDS)
        for holder in self._ordered - orders.keys():
            pipeline.delete(self._keys("order", holder))
        for holder, order in orders.items():
            pipeline.set(self._keys("order", holder), dump(order), ex=LAPSE_SECONDS)
        self._ordered |= orders.keys()
        pipeline.execute()
        self._ordered = set(orders)

    def release(self) -> None:
        if self._lock.owned():
            self._redis.delete(self._record, *(self._keys("order", holder) for holder in self._ordered))
            self._lock.release()
