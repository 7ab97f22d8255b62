"""The name of every queue and Redis key. The Lua scripts get theirs from here too.

A holder is any process with a lease: a worker, `up`, or a job. Keys marked * are hashes with a field for
each holder. A holder's `traces` lists those that it is in, so that retiring it leaves nothing behind.

    leases             sorted set   holder -> when its lease runs out, by Redis's clock
    holders          * hash         what each says of itself (`records.Holder`)
    traces:HOLDER      set          see above
    inflight:HOLDER    hash         "SEQUENCE:HOME LIST" -> message, fetched and not yet acknowledged
    bell:HOLDER        list         a message has come since its last fetch (`doorbell.Doorbell`)
    reaped:HOLDER      string       its lease ran out, and its messages were handed on
    asked:HOLDER       string       another model wants its slot
    order:HOLDER       string       what `reload` wants of it (`rollouts.Order`); it lapses with the command
    reload:MODEL       string       the `reload` that is under way (`rollouts.Rollout`), and so its lock
    drains             string       the cards that are out of service (`drains.Drain`)
    slots:CARD       * hash         the ledger (`accounting.Claim`)
    line             * hash         who waits for a slot (`admission.Ticket`)
    displacing:MODEL   string       how many of its workers have just set about making room
    members:MODEL    * hash         its workers
    replicas:MODEL   * hash         those that hold a slot
    routes:MODEL     * hash         those that take work, and their capacity
    holdings:MODEL   * hash         the variants that each holds, or is about to load (`broker/affinity.py`)
    siblings:MODEL     set          its card queues
    queues:MODEL       set          its card and side queues that have held messages, for `max_waiting`
    card_queues        sorted set   [model, card queue, shared queue] -> until when a worker serves it;
                                    also [model, side queue, the queue that it is beside]
    delayed:MODEL      sorted set   "HOME LIST\\nmessage" -> when it is due
    news:MODEL         string       a countdown began or a card queue opened, a moment ago
    tally:LIST         hash         `extra`: its calls beyond one a message; `bulk`: its calls of `imap`
    tenant:LANE:LIST   list         the messages of one tenant and priority, which belong to that list
    turns:LIST         sorted set   each such lane with messages -> its place in turn (lua/queues.lua)
    groups:LANE:LIST   sorted set   that lane's lists, one for each variant -> when its oldest was sent
    purged             list         "TIME:LIST" for each of the next
    purged:TIME:LIST   sorted set   the lanes that a purge left behind, and that are yet to be deleted
    totals:MODEL       hash         counts that outlive workers (`totals.Totals`), such as `refusals`
    traffic:MODEL:STEP string       how much some of those grew in five seconds; it lasts five minutes
    errors:MODEL       string       the kinds of error of the last hour (`totals.ErrorCount`)
    counted:HOLDER     string       the number of its last addition to those, so that a repeat adds nothing
    note:MODEL         string       why its last worker could not start
    refused:MODEL      string       [such a note, the slot that had no room (`registry.RefusedSlot`)]
    dead               hash         id -> dead letter
    payload:ID         string       large values, where no folder is configured
    sends:MAILBOX      string       how often it has sent live calls, by which it knows if Redis has lost any
    replies:MAILBOX    list         the events of those calls (`calls.event.Reply`)
    cancelled:MAILBOX:NUMBER        string: nobody waits for that live call any more
    withdrawn:MODEL    string       such a call may still lie in one of its queues
    waits:MODEL:HOST:PID            string: the models whose answers that model process waits for
    revoked:MODEL      sorted set   id or stamp -> until when it is kept at least (`revokes.Revokes`)
    terminate:SUBJECT  string       the signal with which a revoke ends that call if it is running
    named:MODEL        set          the queues, other than its own, that its calls have been sent to
    parts:ID           stream       the parts of a generator task, which expire with its result
    timings:ID         string       a call's timings, where the result backend has no room for them
    pulse              string       when any lease was last renewed
    swept, swept:all   string       queues abandoned lately, and long ago, were looked at a moment ago
    grace              string       Redis was away: nothing is reaped or admitted
    lock:NAME          string       a short mutual exclusion

A LIST is one of kombu's, which hold a queue's messages, or that of a `fair_queue`. In the private
Redis, every name but those of `SHARED_KINDS` starts with the project's namespace.
"""

from bisect import bisect
from collections.abc import Sequence
from functools import cache
from urllib.parse import quote

from ..calls.call import LOWEST_PRIORITY

FORMAT_VERSION = 1
SENT_HEADER = "gpuworkers_sent"
"""When a Celery task was sent, in seconds since the epoch by Redis's clock."""
FAIR_SUFFIX = "@fair"
NEWS_SECONDS = 0.5
LANES_SURVEYED = 32
"""How far down the turns of a list a worker looks for a variant that it holds."""
ANNOUNCED_MARK = b', "announced": true}'
"""How a message ends once a worker has told Celery's monitors of it, and has then handed it back."""
SHARED_KINDS = (
    *("slots", "line", "drains", "asked", "leases", "holders", "pulse", "grace"),
    *("traces", "reaped", "inflight", "tally", "tenant", "turns", "groups", "purged"),
)
"""What all projects have in common: the ledger, the leases, and all that is touched to retire a holder."""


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


def fair_queue(queue: str) -> str:
    """It has one list, with a token for each message of `queue` that lies in a lane.

    The tokens ring the doorbell, and let Celery's own tools count and purge those messages.
    """
    return queue + FAIR_SUFFIX


def ordinary_queue(queue: str) -> str:
    """Where GPU workers put the ordinary tasks that they find in `queue`. Only ordinary workers serve it."""
    return f"{queue}@ordinary"


def is_routed_queue(queue: str, model: str) -> bool:
    return queue.partition("@")[0] == shared_queue(model)


class Keys:
    def __init__(
        self, prefix: str, separator: str, priority_steps: Sequence[int], namespace: str = ""
    ) -> None:
        """`prefix` is kombu's, and starts with `namespace`."""
        self.namespace = namespace
        self._prefix = prefix
        self._base = f"{prefix}gpuworkers:{FORMAT_VERSION}:"
        self._shared_base = self._base.removeprefix(namespace)
        self._steps = sorted(priority_steps)
        self._suffixes = [f"{separator}{step}" if step else "" for step in self._steps]

    def __call__(self, kind: str, of: str | None = None) -> str:
        base = self._shared_base if kind in SHARED_KINDS else self._base
        return base + (kind if of is None else f"{kind}:{of}")

    def within(self, namespace: str, kind: str, of: str) -> str:
        """A key of any project's own."""
        return namespace + self(kind, of).removeprefix(self.namespace)

    def qualified(self, namespace: str, model: str) -> str:
        """A model's name, made unlike any of this project's if it is another's."""
        return model if namespace == self.namespace else f"{namespace or 'default:'}{model}"

    def lists(self, queue: str) -> list[str]:
        """A queue as kombu lays it out: one list a priority, most urgent first, consumed from the right."""
        return [self._prefix + queue + suffix for suffix in self._suffixes]

    def tokens(self, queue: str) -> str:
        return self._prefix + fair_queue(queue)

    def counted(self, queue: str) -> list[str]:
        """The lists whose lengths add up to a queue's messages."""
        return [*self.lists(queue), self.tokens(queue)]

    def list_for(self, queue: str, priority: int) -> str:
        return self._prefix + queue + self._suffixes[bisect(self._steps, priority) - 1]

    def has_list_for(self, priority: int) -> bool:
        """Whether one of kombu's lists is for this very priority. Any other has lanes (lua/queues.lua)."""
        return priority in self._steps

    def lua_constants(self) -> list[str]:
        shared = " or ".join(f"kind == '{kind}'" for kind in SHARED_KINDS)
        values = {
            "SHARED_BASE": _lua_string(self._shared_base),
            "BASE": _lua_string(self._base),
            "PREFIX": _lua_string(self._prefix),
            "PRIORITY_STEPS": "{" + ", ".join(map(str, self._steps)) + "}",
            "PRIORITY_SUFFIXES": "{" + ", ".join(map(_lua_string, self._suffixes)) + "}",
            "LOWEST_PRIORITY": LOWEST_PRIORITY,
            "LANES_SURVEYED": LANES_SURVEYED,
            "FAIR_SUFFIX": _lua_string(FAIR_SUFFIX),
            "NEWS_MS": round(NEWS_SECONDS * 1000),
            "SENT_MARK": _lua_string(f'"{SENT_HEADER}"'),
            "ANNOUNCED_MARK": _lua_string(ANNOUNCED_MARK.decode()),
        }
        constants = [f"local {name} = {value}" for name, value in values.items()]
        return [*constants, f"local function is_shared(kind) return {shared} end"]


def _lua_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03d}" for byte in text.encode()) + '"'
