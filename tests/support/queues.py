"""Plays senders and workers against a real Redis, with no processes of theirs."""

import itertools
import json
import time

from gpuworkers.bridge.messages import with_share
from gpuworkers.broker import outbox
from gpuworkers.broker.inbox import Inbox
from gpuworkers.broker.keys import SENT_HEADER
from gpuworkers.broker.outbox import Message
from gpuworkers.broker.records import Holder
from gpuworkers.broker.registry import Registry
from gpuworkers.calls.call import (
    MOST_CALLS,
    Call,
    from_frame,
    is_frame,
    tenant_digest,
    to_frame,
    variant_digest,
)
from gpuworkers.scheduling.figures import Figures

SHARED, CARD = "gpu.net", "gpu.net@card"
LONG_LEASE = 3600


class Pool:
    """Plays the senders and workers of one model."""

    def __init__(self, broker):
        self.broker = broker
        self.redis = broker.redis
        self.registry = Registry(broker)
        self._ids = itertools.count()

    def message(self, tenant=None, items=1, *, queue=SHARED, priority=0, bulk=False, limit=None, **headers):
        variant = variant_digest(headers["variant"]) if "variant" in headers else ""
        headers = {
            "id": str(next(self._ids)),
            "of": tenant,
            "items": items,
            SENT_HEADER: time.time(),
        } | headers
        priority, digest = 9 if bulk else priority, tenant_digest(tenant) if tenant else ""
        if bulk or items > 1:
            rows, sent = [json.dumps(headers).encode()] * items, headers[SENT_HEADER]
            first = int(headers["id"]) * MOST_CALLS
            share = {
                "count": items,
                "tenant": digest,
                "variant": variant,
                "bulk": bulk,
                "is_whole_batch": bulk,
                "priority": priority,
            }
            element = to_frame(
                Call(task="task", mailbox="0" * 32, first=first, sent=sent, rows=rows, **share)
            )
        else:
            element = with_share(json.dumps({"headers": headers}).encode(), digest, priority, variant)
        return Message(element, "net", queue, priority, items, digest, limit, is_bulk=bulk, variant=variant)

    def send(self, *args, **options):
        message = self.message(*args, **options)
        outbox.send(self.broker, None, [message])
        if message.refusal:
            raise message.refusal
        return message

    def withdraw(self, message):
        return outbox.withdraw(self.broker, [message])[0]

    def worker(self, card=CARD, rate=None):
        inbox = Inbox(self.broker, f"worker{next(self._ids)}", "net")
        inbox.serve(card)
        self.renew(inbox, card, rate)
        return inbox

    def renew(self, inbox, card, rate=None):
        place = {"kind": "worker", "name": "w", "host": "h", "pid": 1, "model": "net", "state": "ready"}
        holder = Holder(id=inbox.holder, queue=card, figures=Figures(rate=rate), **place)
        self.registry.renew(holder, LONG_LEASE, LONG_LEASE, 0)

    def sweep(self):
        """As if no worker served any side queue, and the time for a sweep had come."""
        keys = self.broker.keys
        for entry in self.redis.zrange(keys("card_queues"), 0, -1):
            self.redis.zadd(keys("card_queues"), {entry: 0})
        self.redis.delete(keys("swept"), keys("swept", "all"))
        self.registry.renew(Holder(id="up", kind="up", name="up", host="h", pid=1), LONG_LEASE, LONG_LEASE, 0)

    def message_keys(self):
        kinds = (
            b"gpu.net",
            b":tenant:",
            b":turns:",
            b":groups:",
            b":tally:",
            b":inflight:",
            b":delayed:",
            b":purged",
        )
        return [name for name in self.redis.scan_iter() if any(kind in name for kind in kinds)]

    def commands(self):
        return sum(each["calls"] for each in self.redis.info("commandstats").values())


def headers_of(element):
    return json.loads(from_frame(element).rows[0]) if is_frame(element) else json.loads(element)["headers"]


def fetch(inbox, wanted, acks=(), side=None, appetite=None):
    """By tag, the headers of what was fetched."""
    fetched = inbox.exchange(list(acks), wanted, side or {}, whole_batch=True, steal=True, appetite=appetite)
    return {tag: headers_of(raw) for tag, raw in fetched.messages.items()}


def run(inbox, items, batch=8):
    """Fetch and acknowledge that many items, or all there are. Returns their messages' headers in order."""
    done, held = [], {}
    while sum(each["items"] for each in done) < items and (held := fetch(inbox, batch, held)):
        done += held.values()
    fetch(inbox, 0, held)
    return done
