"""Who is alive, what they can take, and how much is waiting."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..scheduling.routing import Capacity
from .connection import Broker
from .keys import shared_queue
from .records import Holder, dump, load

ROUTES_SAMPLED = 16
NOTE_SECONDS = 86400

Standing = Literal["held", "reaped", "missing"]
"""How a renewal found the lease. It is missing the first time, and after Redis has lost its data."""


@dataclass(frozen=True)
class Notices:
    """What others have left for a holder to read."""

    asked_to_leave: bool
    order: bytes | None
    drains: bytes | None


@dataclass(frozen=True)
class Renewed:
    standing: Standing
    notices: Notices
    is_unsettled: bool
    """Another's lease is about to run out, or a queue was just abandoned. The next renewal sees to it."""


@dataclass(frozen=True)
class RoutingSnapshot:
    workers: list[Capacity]
    shared_waiting: int
    members: int
    """The model's workers, parked and loading ones too."""
    note: str


@dataclass(frozen=True)
class Backlog:
    queues: dict[str, int]
    """Calls waiting, by queue. The shared one is first."""
    delayed: int
    due: int
    """Those of `delayed` whose time has come."""
    oldest: float | None = None
    """Seconds that the oldest call has waited. Of many tenants, only those next in turn are looked at."""

    @property
    def waiting(self) -> int:
        return sum(self.queues.values()) + self.due


@dataclass(frozen=True, kw_only=True)
class RefusedSlot:
    """What a worker asked for, which another host's settings for its model may not say."""

    memory: int
    overhead: int
    cards: tuple[str, ...]
    """The UUIDs of those that it could have used."""
    count: int = 1


@dataclass(frozen=True)
class Note:
    text: str
    age: float
    refused: RefusedSlot | None = None


class Registry:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._redis = broker.redis
        self._keys = broker.keys

    def renew(self, holder: Holder, lease: float, pool_lease: float, grace: float) -> Renewed:
        """`grace` applies if Redis turns out to be empty."""
        capacity = [holder.queue, holder.batch, holder.figures.rate, holder.running]
        standing, is_unsettled, asked, order, drains = self._broker.run(
            "renew",
            holder.id,
            *(round(seconds * 1000) for seconds in (lease, pool_lease, grace)),
            dump(holder),
            holder.model or "",
            holder.queue or "",
            shared_queue(holder.model or ""),
            json.dumps(capacity) if holder.accepting and holder.queue else "",
            *holder.side_queues,
        )
        return Renewed(standing.decode(), Notices(bool(asked), order, drains), bool(is_unsettled))

    def notices(self, holder: str) -> Notices | None:
        """In one command, with no renewal. None if Redis has lost its data."""
        keys = self._keys
        pulse, asked, order, drains = self._redis.mget(
            keys("pulse"), keys("asked", holder), keys("order", holder), keys("drains")
        )
        return Notices(bool(asked), order, drains) if pulse else None

    def resign(self, holder: str, *, lost: bool = False) -> None:
        self._broker.run("resign", holder, int(lost))

    def reap(self, holder: str, model: str) -> bool:
        """Hand on the work of a holder that is known to be dead. False if it has no lease here."""
        return bool(self._broker.run("reap", holder, model, shared_queue(model)))

    def holders(self, ids: Sequence[str] | None = None) -> list[Holder]:
        """Every holder whose lease is good, or those of `ids`."""
        now_ms = self._broker.now() * 1000
        if ids is None:
            ids = self._redis.zrangebyscore(self._keys("leases"), now_ms, "+inf")
        elif ids:
            expiries = self._redis.zmscore(self._keys("leases"), ids)
            ids = [each for each, expiry in zip(ids, expiries, strict=True) if expiry and expiry > now_ms]
        records = self._redis.hmget(self._keys("holders"), ids) if ids else []
        return sorted((load(Holder, record) for record in records if record), key=lambda holder: holder.name)

    def workers(self, model: str) -> list[Holder]:
        return self.holders(self._redis.hkeys(self._keys("members", model)))

    def overdue(self, holders: Sequence[str], lease: float) -> bool:
        """Whether any of `holders` has missed renewals, so that its slots may soon be free."""
        expiries = self._redis.zmscore(self._keys("leases"), holders) if holders else []
        soon_ms = (self._broker.now() + 0.7 * lease) * 1000
        return any(expiry and expiry < soon_ms for expiry in expiries)

    def snapshot(self, model: str) -> RoutingSnapshot:
        shared = self._keys.lists(shared_queue(model))[0]
        members, waiting, note, routes = self._broker.run("routes", model, shared, ROUTES_SAMPLED)
        workers = []
        for entry, length in zip(routes[::2], routes[1::2], strict=True):
            queue, batch, rate, running = json.loads(entry)[:4]
            workers.append(Capacity(queue, batch, rate, running, length))
        return RoutingSnapshot(workers, waiting, members, note.decode())

    def backlog(self, model: str, extra_queues: Sequence[str] = ()) -> Backlog:
        shared = shared_queue(model)
        now_ms, delayed, due, first_due_ms, counts, times = self._broker.run(
            "backlog", model, shared, *extra_queues
        )
        calls = {
            queue.decode(): count for queue, count in sorted(zip(counts[::2], counts[1::2], strict=True))
        }
        since = [_waiting_since(sent / 1000, eta) for sent, eta in zip(times[::2], times[1::2], strict=True)]
        since += [first_due_ms / 1000] if due else []
        oldest = max(0.0, now_ms / 1000 - min(since)) if since else None
        return Backlog({shared: 0} | calls, delayed, due, oldest)

    def scheduled(self, model: str, limit: int) -> list[tuple[float, bytes]]:
        """The messages whose countdowns end first, each with that time by Redis's clock."""
        entries = self._redis.zrange(self._keys("delayed", model), 0, limit - 1, withscores=True)
        return [(due_ms / 1000, entry.partition(b"\n")[2]) for entry, due_ms in entries]

    def find_waiting(self, model: str, text: str, most: int, extra_queues: Sequence[str]) -> list[bytes]:
        """Those of the foremost messages in the model's queues that contain `text`."""
        return list(self._broker.run("find_waiting", model, most, text, shared_queue(model), *extra_queues))

    def note(self, model: str) -> Note | None:
        """Why the model's last worker could not start, unless one has started since."""
        key, refused_key = self._keys("note", model), self._keys("refused", model)
        text, seconds_left, record = self._redis.pipeline().get(key).ttl(key).get(refused_key).execute()
        if not text:
            return None
        # The record may have outlived the note that it came with.
        its_note, refused = load(tuple[str, RefusedSlot], record) if record else (None, None)
        return Note(
            text.decode(), NOTE_SECONDS - seconds_left, refused if its_note == text.decode() else None
        )

    def leave_note(self, model: str, text: str | None, refused: RefusedSlot | None = None) -> None:
        if text is None:
            self._redis.delete(self._keys("note", model))
            return
        if refused:
            self._redis.set(self._keys("refused", model), dump((text, refused)), ex=NOTE_SECONDS)
        self._redis.set(self._keys("note", model), text.encode(errors="replace"), ex=NOTE_SECONDS)


def _waiting_since(sent: float, eta: bytes) -> float:
    with suppress(ValueError, OverflowError):
        return max(sent, datetime.fromisoformat(eta.decode()).timestamp())
    return sent
