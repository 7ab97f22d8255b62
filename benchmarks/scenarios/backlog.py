"""How long each command holds Redis up behind a short backlog and a long one, by Redis's own slow log."""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from celery import Celery

from gpuworkers.bridge.connection import open_broker
from gpuworkers.bridge.dead import DeadLetter, DeadLetters
from gpuworkers.bridge.messages import with_share
from gpuworkers.broker import lengths, outbox
from gpuworkers.broker.census import take_census
from gpuworkers.broker.connection import Broker
from gpuworkers.broker.inbox import Inbox, Requeue
from gpuworkers.broker.keys import SENT_HEADER, shared_queue, side_queue
from gpuworkers.broker.outbox import Message
from gpuworkers.broker.payloads import Payloads
from gpuworkers.broker.records import Holder, dump
from gpuworkers.broker.registry import Registry
from gpuworkers.broker.revokes import Revokes
from gpuworkers.calls.call import MOST_CALLS, Call, tenant_digest, to_frame

from .. import report
from ..harness.rig import Rig
from ..results import RowResult, Series
from ..rows.method import Conditions

MODEL = "net"
SHARED, CARD = shared_queue(MODEL), f"{shared_queue(MODEL)}@card"
SIZES = (20_000, 200_000)
SITUATIONS = ("tasks", "throttled", "tenants", "countdowns", "dead letters and revokes")
BATCH, LEASE_SECONDS, FILLED_AT_ONCE = 32, 3600, 1000

Steps = Iterator[tuple[str, Callable[[], object]]]


class Backlog:
    """Plays one model's senders, its worker and its operator, in a database that it empties."""

    def __init__(self, broker: Broker) -> None:
        broker.redis.flushdb()
        self._broker, self._registry, self._payloads = (
            broker,
            Registry(broker),
            Payloads(None, lambda: broker),
        )
        self._inbox, self._numbers = Inbox(broker, "worker", MODEL), itertools.count(1)
        self._held: list[str] = []
        self._inbox.serve(CARD)
        self._renew()

    def steps(self, situation: str, size: int) -> Steps:
        """Each is to be run before the next is asked for. What lies between them only sets the scene."""
        scenes = (self._tasks, self._throttled, self._tenants, self._countdowns, self._dead_and_revoked)
        return scenes[SITUATIONS.index(situation)](size)

    def _tasks(self, size: int) -> Steps:
        self._fill(size // 2, self._task)
        self._send(deep := self._live_call())
        self._fill(size // 2, self._task)
        self._send(last := self._live_call())
        yield "withdraw the last call", partial(outbox.withdraw, self._broker, [last])
        yield "withdraw from the middle", partial(outbox.withdraw, self._broker, [deep])
        yield "send again", partial(outbox.send, self._broker, self._payloads, [deep], withdrawn=[deep])
        yield from self._everyday()

    def _throttled(self, size: int) -> Steps:
        side = side_queue(SHARED, "slow")
        self._send(self._task())
        self._fetch()
        self._inbox.set_aside(dict.fromkeys(self._held, "slow"))
        for priority in (0, 4):
            self._fill(size // 2, partial(self._task, queue=side, priority=priority))
        yield "fetch in turn", partial(self._fetch, {"slow": BATCH})
        yield "status", partial(self._registry.backlog, MODEL)
        self._broker.redis.zadd(
            name := self._broker.keys("card_queues"), dict.fromkeys(self._broker.redis.zrange(name, 0, -1), 0)
        )
        for attempt in ("first", "next"):
            self._broker.redis.delete(self._broker.keys("swept"), self._broker.keys("swept", "all"))
            yield f"{attempt} sweep after a restart", self._renew

    def _tenants(self, size: int) -> Steps:
        self._fill(size, lambda: self._task(tenant=tenant_digest(str(next(self._numbers)))))
        yield "send for a tenant", partial(self._send, self._task(tenant=tenant_digest("new")))
        yield from self._everyday()
        yield "send after the purge", partial(self._send, self._task(tenant=tenant_digest("new")))

    def _countdowns(self, size: int) -> Steps:
        home, delayed = self._broker.keys.lists(SHARED)[0].encode(), self._broker.keys("delayed", MODEL)
        for some in _in_parts(size):
            self._broker.redis.zadd(delayed, {home + b"\n" + self._task().element: 1 for _ in some})
        yield "list countdowns", partial(self._registry.scheduled, MODEL, limit=100)
        yield from self._everyday()

    def _dead_and_revoked(self, size: int) -> Steps:
        redis, keys = self._broker.redis, self._broker.keys
        about = {"model": MODEL, "worker": "w", "reason": "why", "home": keys.lists(SHARED)[0]}
        letter = partial(DeadLetter, message=self._task().element.decode(), **about)  # type: ignore[arg-type]
        for some in _in_parts(size):
            redis.hset(keys("dead"), mapping={number: dump(letter(id=str(number))) for number in some})
            redis.zadd(keys("revoked", MODEL), dict.fromkeys(some, 1))
        letters, revokes = DeadLetters(self._broker, self._payloads), Revokes(self._broker)
        yield "prune revokes", partial(revokes.prune, MODEL)
        yield "look up revokes", partial(revokes.find, MODEL, [str(number) for number in range(BATCH)])
        yield "a page of dead letters", partial(redis.hscan, keys("dead"))
        yield "retry a dead letter", partial(letters.retry, letter(id="0"), backend=None)
        yield "purge a dead letter", partial(letters.purge, letter(id="1"))
        self._fetch()
        yield "add a dead letter", partial(self._inbox.dead_letter, self._held[0], "0", dump(letter()))

    def _everyday(self) -> Steps:
        broker, inbox, registry = self._broker, self._inbox, self._registry
        yield "send", partial(self._send, self._task())
        yield "send with `max_waiting`", partial(self._send, self._task(max_waiting=10**9))
        yield "send with priority 1", partial(self._send, self._task(priority=1))
        yield "fetch", self._fetch
        yield "acknowledge and fetch", self._fetch
        yield "find the newest call", partial(inbox.newest_behind, self._held)
        yield "look for a task's id", partial(registry.find_waiting, MODEL, "absent", 1000, ())
        yield "give back", partial(inbox.give_back, [Requeue(tag) for tag in self._held])
        self._fetch()
        yield "set aside", partial(inbox.set_aside, dict.fromkeys(self._held, "slow"))
        yield "renew", self._renew
        yield "route", partial(registry.snapshot, MODEL)
        yield "census", partial(take_census, broker, MODEL, [SHARED])
        yield "status", partial(registry.backlog, MODEL)
        yield "revoke", partial(Revokes(broker).add, [MODEL], ["id"], None)
        self._fetch()
        yield "reap a worker", partial(registry.reap, inbox.holder, MODEL)
        self._renew()
        yield "purge", partial(lengths.purge, broker.redis.connection_pool, broker.keys, SHARED)
        yield "fetch after the purge", self._fetch

    def _task(
        self, queue: str = SHARED, priority: int = 0, tenant: str = "", max_waiting: int | None = None
    ) -> Message:
        """About as large as one of Celery's."""
        fields = {"body": "x" * 800, "headers": {"id": next(self._numbers), SENT_HEADER: time.time()}}
        element = with_share(json.dumps(fields).encode(), tenant, priority)
        # A side queue has one list, whatever the priority.
        return Message(element, MODEL, queue, priority if queue == SHARED else 1, 1, tenant, max_waiting)

    def _live_call(self) -> Message:
        first = next(self._numbers) * MOST_CALLS
        call = Call(task="task", mailbox="0" * 32, first=first, sent=time.time(), rows=[b""])
        return Message(to_frame(call), MODEL, SHARED)

    def _fill(self, count: int, message: Callable[[], Message]) -> None:
        for some in _in_parts(count):
            self._send(*(message() for _ in some))

    def _send(self, *messages: Message) -> None:
        outbox.send(self._broker, self._payloads, messages)

    def _fetch(self, side: dict[str, int] | None = None) -> None:
        fetched = self._inbox.exchange(self._held, BATCH, side or {}, whole_batch=True, steal=True)
        self._held = list(fetched.messages)

    def _renew(self) -> None:
        holder = Holder(
            id="worker", kind="worker", name="w", host="h", pid=1, model=MODEL, state="ready", queue=CARD
        )
        self._registry.renew(holder, LEASE_SECONDS, LEASE_SECONDS, 0)


def _in_parts(count: int) -> Iterator[range]:
    return (range(start, min(start + FILLED_AT_ONCE, count)) for start in range(0, count, FILLED_AT_ONCE))


def _longest_command(broker: Broker, step: Callable[[], object]) -> float:
    """In microseconds. The log is on only meanwhile, since it slows Redis."""
    broker.redis.slowlog_reset()
    broker.redis.config_set("slowlog-log-slower-than", 0)
    step()
    broker.redis.config_set("slowlog-log-slower-than", -1)
    entries = broker.command("SLOWLOG", "GET", 10**6)
    return float(max(microseconds for _, _, microseconds, words, *_ in entries if words[0] != b"CONFIG"))


def backlog(rig: Rig, conditions: Conditions) -> RowResult:
    """The longest that one command holds Redis up, behind a short backlog and a long one"""
    sizes = (100, 200) if conditions.quick else SIZES
    broker = open_broker(Celery(broker=rig.redis.new_database(), set_as_current=False))
    broker.redis.config_set("slowlog-max-len", 10**6)
    broker.redis.config_set("appendonly", "no")  # Rewriting that file would take a core.
    figures: Series = {}
    for situation in SITUATIONS:
        for _, step in Backlog(broker).steps(situation, 10):  # Redis learns the scripts.
            step()
        for size, _round in itertools.product(sizes, range(1 if conditions.quick else conditions.rounds)):
            for name, step in Backlog(broker).steps(situation, size):
                figures.setdefault(f"{situation}: {name}: {size}", []).append(_longest_command(broker, step))
    lines = [
        [*label.split(": "), *(f"{report.figure(median(figures[f'{label}: {size}']))} µs" for size in sizes)]
        for label in dict.fromkeys(label.rpartition(": ")[0] for label in figures)
    ]
    header = ["Waiting", "Step", *(f"{size:,} calls" for size in sizes)]
    return RowResult(figures=figures, table=report.table(header, lines))
