"""Tries what a worker needs of Redis, which an ACL, a cluster or a managed service may refuse."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import BrokerError
from .connection import Broker, explained
from .keys import shared_queue
from .outage import is_forbidden, is_full, is_of_a_cluster
from .wire import Command, Wire

_CHANNELS = "+@pubsub allchannels"
_SCRIPT = "return redis.call('EXISTS', ARGV[1])"
"""Like the real ones, it works out a key that it was not given."""


class Need(NamedTuple):
    what: str
    commands: Sequence[Command]
    """They store nothing, and each has one reply."""
    rules: str
    """Those of an ACL that grant it."""


def needs_of_queues(broker: Broker) -> list[Need]:
    unused = f"doctor-{os.urandom(4).hex()}"
    name, (queue, *_) = broker.keys("nothing", unused), broker.keys.lists(shared_queue(unused))
    patterns = f"~{name.partition('gpuworkers:')[0]}gpuworkers:* ~{queue.removesuffix(unused)}*"
    waits = [("BLMOVE", queue, queue, "RIGHT", "RIGHT", 0.01), ("BLPOP", name, 0.01)]
    return [
        Need("its keys", [("DEL", name, queue), ("EXPIRE", name, 1)], f"{patterns} +@keyspace"),
        Need("scripts", [("EVAL", _SCRIPT, 1, name, queue)], "+@scripting"),
        Need("transactions", [("WATCH", name), ("MULTI",), ("EXISTS", queue), ("EXEC",)], "+@transaction"),
        Need("lists", [("RPOP", queue), ("LPOS", queue, "")], "+@list"),
        Need("blocking reads", waits, "+@blocking"),
        Need("strings", [("SET", name, "", "XX"), ("MGET", name)], "+@string"),
        Need("hashes", [("HDEL", name, ""), ("HRANDFIELD", name)], "+@hash"),
        Need("sets", [("SREM", name, "")], "+@set"),
        Need("sorted sets", [("ZREM", name, ""), ("ZMSCORE", name, "")], "+@sortedset"),
        Need("streams", [("XTRIM", name, "MAXLEN", 0)], "+@stream"),
    ]


def needs_of_monitors(events: str, control: str) -> list[Need]:
    """The channels of Celery's events and remote control. kombu ignores an empty message."""
    return [
        Need("channels, for events", [("PUBLISH", f"{events}/doctor", "")], _CHANNELS),
        Need("PSUBSCRIBE, for remote control", [("PSUBSCRIBE", control)], _CHANNELS),
    ]


def needs_of_results(prefix: str) -> list[Need]:
    """`prefix` is what the key of each result starts with."""
    name, other = (f"{prefix}doctor-{os.urandom(4).hex()}" for _ in range(2))
    return [
        Need("its keys", [("DEL", name, other)], f"~{prefix}* +@keyspace"),
        Need("scripts", [("EVAL", _SCRIPT, 1, name, name)], "+@scripting"),
        Need("channels", [("PUBLISH", name, ""), ("SUBSCRIBE", name)], _CHANNELS),
    ]


def require(pool: Any, address: str, needs: Sequence[Need]) -> None:
    """Raises a BrokerError that names all that is refused, and the remedy."""
    with explained(address):
        refused = list(_refusals(pool, needs))
        for _, error in refused:
            if is_of_a_cluster(error) or is_full(error):
                raise error
    if not refused:
        return
    cause, lacking = refused[0][1], "; ".join(need.what for need, _ in refused)
    rules = " ".join(dict.fromkeys(need.rules for need, _ in refused))
    remedy = f"Add `{rules}` to this user's ACL." if is_forbidden(cause) else "Use a Redis that has that."
    raise BrokerError(f"Redis at {address} refuses {lacking} ({str(cause).strip(' .')}). {remedy}")


def _refusals(pool: Any, needs: Sequence[Need]) -> Iterator[tuple[Need, Exception]]:
    for need in needs:
        connection = pool.get_connection()
        try:
            (wire := Wire(connection)).write(need.commands)
            replies = wire.read(len(need.commands), with_pushes=True)
        finally:
            connection.disconnect()  # It may have subscribed, or be in a transaction.
            pool.release(connection)
        if errors := [reply for reply in replies if isinstance(reply, Exception)]:
            yield need, errors[0]
