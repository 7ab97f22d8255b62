"""The name of every queue and Redis key. The Lua scripts get theirs from here too.

A holder is any process with a lease: a worker, `up`, or a job. Keys marked * are hashes with a field for
each holder. A holder's `traces` lists those that it is in, so that retiring it leaves nothing behind.

    leases             sorted set   holder -> when its lease runs out, by Redis's clock
    holders          * hash         what each says of itself (`records.Holder`)
    traces:HOLDER      set          see above
    inflight:HOLDER    hash         "SEQUENCE:HOME LIST" -> message, fetched and not yet acknowledged
    reaped:HOLDER      string       its lease ran out, and its messages were handed on
    asked:HOLDER       string       another model wants its slot
    slots:CARD       * hash         the ledger (`accounting.Claim`)
    line             * hash         who waits for a slot (`admission.Ticket`)
    displacing:MODEL   string       how many of its workers have just set about making room
    members:MODEL    * hash         its workers
    replicas:MODEL   * hash         those that hold a slot
    routes:MODEL     * hash         those that take work, and their capacity
    siblings:MODEL     set          its card queues
    card_queues        sorted set   [model, card queue, shared queue] -> until when a worker serves it;
                                    also [model, side queue, the queue that it is beside]
    delayed:MODEL      sorted set   "HOME LIST\\nmessage" -> when it is due
    note:MODEL         string       why its last worker could not start
    dead               hash         id -> dead letter
    payload:ID         string       large values, where no folder is configured
    stream:ID          string       an `imap` is open, and how many messages it has sent; its sender renews it
    replies:ID         list         its results, which expire with it
    parts:ID           stream       the parts of a generator task, which expire with its result
    pulse              string       when any lease was last renewed
    swept, swept:all   string       expired leases, and long-abandoned queues, were looked at a moment ago
    grace              string       Redis was away: nothing is reaped or admitted
    lock:NAME          string       a short mutual exclusion
"""

from bisect import bisect
from collections.abc import Sequence
from functools import cache
from urllib.parse import quote

FORMAT_VERSION = 1
BULK_PRIORITY = 9
"""The lowest, since Celery on Redis serves priority 0 first."""


def shared_queue(model: str) -> str:
    return f"gpu.{model}"


def card_queue(model: str, card: str) -> str:
    return f"gpu.{model}@{card}"


@cache
def side_queue(queue: str, label: str) -> str:
    """Where messages of `queue` wait for a rate limit, or for a worker whose code can run them.

    Once no worker serves it, its messages go back to the front of `queue`, as those of a card's queue do.
    """
    return f"{queue}@{quote(label, safe=':')}"


def is_routed_queue(queue: str, model: str) -> bool:
    return queue.partition("@")[0] == shared_queue(model)


class Keys:
    def __init__(self, prefix: str, separator: str, priority_steps: Sequence[int]) -> None:
        self._prefix = prefix
        self._base = f"{prefix}gpuworkers:{FORMAT_VERSION}:"
        self._steps = sorted(priority_steps)
        self._suffixes = [f"{separator}{step}" if step else "" for step in self._steps]

    def __call__(self, kind: str, of: str | None = None) -> str:
        return self._base + (kind if of is None else f"{kind}:{of}")

    def lists(self, queue: str) -> list[str]:
        """A queue as kombu lays it out: one list a priority, most urgent first, consumed from the right."""
        return [self._prefix + queue + suffix for suffix in self._suffixes]

    def list_for(self, queue: str, priority: int) -> str:
        return self.lists(queue)[bisect(self._steps, priority) - 1]

    def lua_constants(self) -> str:
        suffixes = ", ".join(map(_lua_string, self._suffixes))
        return (
            f"local BASE, PREFIX = {_lua_string(self._base)}, {_lua_string(self._prefix)}\n"
            f"local PRIORITY_SUFFIXES = {{{suffixes}}}\n"
        )


def _lua_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03d}" for byte in text.encode()) + '"'
