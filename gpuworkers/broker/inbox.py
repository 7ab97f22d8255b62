"""Leased delivery: a message is in a queue or in one worker's in-flight record, never only in a process."""

import hashlib
import json
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import msgspec

from ..scheduling.affinity import Appetite
from .affinity import Affinity
from .connection import Broker
from .doorbell import ring
from .keys import Keys, fair_queue, is_routed_queue, shared_queue, side_queue
from .pipeline import Ahead

MOST_PASSED_ON = 256
"""From one list in one go, so that a long backlog does not hold up the thread that does it."""


@dataclass(frozen=True)
class Requeue:
    tag: str
    delay: float = 0.0
    replacements: Sequence[bytes] = ()
    """What goes back in place of the message. By default it goes back as it came."""
    announced: bool = False
    """Celery's monitors have been told of it, and are not to be told again."""


class Fetch(msgspec.Struct, frozen=True):
    messages: dict[str, bytes]
    """By delivery tag, in the order of taking."""
    disowned: frozenset[str]
    """Acknowledged tags that had been handed on already."""
    next_due: float | None
    """Seconds until a countdown ends."""
    clock: float
    """Redis's time, if there are messages."""
    is_full: bool
    """It stopped because it had enough, so more may be queued."""
    is_quiet: bool
    """There was nothing to take or to steal, and until `Inbox.has_news` there will be nothing."""
    has_revokes: bool
    met_variants: bool


@dataclass(frozen=True)
class _Served:
    queues: tuple[str, ...]
    """But for the card's."""
    card_queue: str | None
    sources: Sequence[tuple[str, ...]]
    """Their lists and the card's, in the order of taking. Each queue has an order in which it goes first."""
    watched: list[str]


class Inbox:
    """One worker's in-flight record, and the queues that fill it.

    Only the thread that fetches changes the record. Any thread may change which queues are served.
    """

    def __init__(self, broker: Broker, holder: str, model: str, extra_queues: Sequence[str] = ()) -> None:
        self._broker = broker
        self.holder = holder
        self.model = model
        self.extra_queues = tuple(extra_queues)
        self.serves_own_queue = True
        """Whether it takes from the model's shared queue, and so from its card's and its siblings'."""
        self._card_queue: str | None = None
        self._changing = threading.Lock()
        self._queue_of: dict[str, str] = {}
        self._shared = broker.keys.lists(shared_queue(model))
        self._sequence = self._turn = 0
        self._seen: Sequence[bytes] = ()
        self._siblings: Sequence[bytes] = ()
        self._held: dict[str, bytes] = {}
        self._affinity, self._met_variants = Affinity(broker, holder, model), False
        self._lay_out()

    @property
    def queues(self) -> list[str]:
        """All that it takes from, as Celery's monitors should list them."""
        served = self._served
        return [*filter(None, [served.card_queue]), *served.queues]

    @property
    def pooled_queues(self) -> tuple[str, ...]:
        """Those that it takes from whichever card it is on."""
        return self._served.queues

    def serve(self, card_queue: str | None) -> None:
        """Take from `card_queue` first, within each priority. What it gives goes back to the shared queue."""
        with self._changing:
            self._card_queue = card_queue
            self._lay_out()

    def add_queue(self, name: str) -> bool:
        """Take from this queue too. False if it does already."""
        if is_routed_queue(name, self.model) and not self._is_own(name):
            raise ValueError(f"{name} is part of {shared_queue(self.model)}. Add that queue in its place.")
        if name.endswith(fair_queue("")):
            raise ValueError(f"{name} is part of {name.rpartition('@')[0]}. Add that queue in its place.")
        return self._switch(name, on=True)

    def cancel_queue(self, name: str) -> bool:
        """Take no more from this queue. False if it does not as it is."""
        was_served = self._switch(name, on=False)
        ring(self._broker, self.holder)  # A fetch that is waiting in Redis would still take from it.
        return was_served

    def _is_own(self, name: str) -> bool:
        return name in (shared_queue(self.model), self._card_queue)

    def _switch(self, name: str, *, on: bool) -> bool:
        with self._changing:
            before = (self.serves_own_queue, self.extra_queues)
            if self._is_own(name):
                self.serves_own_queue = on
            elif not on:
                self.extra_queues = tuple(queue for queue in self.extra_queues if queue != name)
            elif name not in self.extra_queues:
                self.extra_queues += (name,)
            self._lay_out()
            return before != (self.serves_own_queue, self.extra_queues)

    def _lay_out(self) -> None:
        keys = self._broker.keys
        queues = (*self.extra_queues, *([shared_queue(self.model)] if self.serves_own_queue else []))
        card_queue = self._card_queue if self.serves_own_queue else None
        own = keys.lists(card_queue) if card_queue else []
        ordinary = [*map(keys.lists, queues)]
        orders = [[own, *ordinary[turn:], *ordinary[:turn]] for turn in range(len(queues) or 1)]
        sources = [tuple(chain(*zip(*filter(None, order), strict=True))) for order in orders]
        watched = [*own[:1], *(name for queue in ordinary for name in queue), *map(keys.tokens, queues)]
        # A queue that was cancelled stays here, since messages of it may still be held.
        self._queue_of |= {name: queue for queue in queues for name in keys.lists(queue)}
        self._served = _Served(queues, card_queue, sources, watched)

    def watched(self, labels: Iterable[str]) -> list[str]:
        """The lists where new work shows up, with those of some side queues."""
        keys = self._broker.keys
        sides = [
            name for side in self.side_queues(labels) for name in (keys.lists(side)[0], keys.tokens(side))
        ]
        return self._served.watched + sides

    def has_news(self, labels: Iterable[str]) -> bool:
        """Whether a fetch could find anything, after one that was quiet. It is one command.

        Word of a new countdown or sibling lasts for only `NEWS_SECONDS`, so ask more often than that.
        """
        keys, card_queue = self._broker.keys, self._served.card_queue
        signs = [keys("news", self.model), keys("purged"), *([keys.tokens(card_queue)] if card_queue else [])]
        signs += [name for sibling in self._siblings for name in keys.lists(sibling.decode())]
        return bool(self._broker.command("EXISTS", *signs, *self.watched(labels)))

    def side_queues(self, labels: Iterable[str]) -> list[str]:
        return [side_queue(queue, label) for label in labels for queue in self._served.queues]

    def queue_of(self, tag: str) -> str:
        return self._queue_of[home_list(tag)]

    def side_queue_for(self, tag: str, label: str) -> str:
        return side_queue(self.queue_of(tag), label)

    def must_survey(self, appetite: Appetite | None) -> bool:
        """Whether `exchange` looks at the waiting variants first, and so cannot be sent ahead of a wait."""
        return bool(appetite or self._met_variants)

    def exchange(
        self,
        acks: Sequence[str],
        wanted: int,
        side: Mapping[str, int],
        *,
        whole_batch: bool,
        steal: bool,
        appetite: Appetite | None = None,
        ahead: Ahead = None,
    ) -> Fetch:
        """Acknowledge and fetch in one atomic step. `side` is how many may come from each label's queues.

        Both count items. Messages are taken while any are wanted, so the last may hold more than that.
        Of the calls that name a variant, it takes those of one, which is chosen by the worker's `appetite`.
        """
        served = self._served
        order = served.sources[self._turn % len(served.sources)]
        sources, variant = _sources(self._broker.keys, served.queues, order, *side.items()), ""
        if wanted and self.must_survey(appetite):
            chosen = self._affinity.choose(appetite or Appetite(), sources)
            variant, wanted = chosen or "", 0 if chosen is None else wanted
        first, self._sequence = self._sequence, self._sequence + wanted
        steals = steal and shared_queue(self.model) in served.queues
        seen_list, seen_digest = self._seen or (b"", b"")
        size, disowned, due_ms, seen, flat, now_ms, is_full, siblings, revokes, met = self._broker.run(
            "exchange",
            *(self.holder, self.model, msgspec.json.encode(acks), wanted, first),
            *(int(whole_batch), self._shared[0], int(steals), seen_list, seen_digest),
            int(bool(served.card_queue)),
            variant,
            *sources,
            ahead=ahead,
        )
        self._seen, self._met_variants = seen, bool(met) or (self._met_variants and not wanted)
        self._turn += bool(flat)
        self._siblings = siblings or ()
        for tag in acks:
            self._held.pop(tag, None)
        fetched = dict(zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True))
        if size > len(self._held) + len(fetched):
            # An earlier fetch ran but its reply was lost, or Redis came back without its last writes.
            self._broker.run("reconcile", self.holder, json.dumps([*self._held, *fetched]))
        self._held.update(fetched)
        next_due = due_ms / 1000 if due_ms >= 0 else None
        gone = frozenset(map(bytes.decode, disowned))
        is_quiet = siblings is not None
        return Fetch(
            fetched, gone, next_due, now_ms / 1000, bool(is_full), is_quiet, bool(revokes), bool(met)
        )

    def newest_behind(self, tags: Sequence[str]) -> float:
        """When, by Redis's clock, the last message was sent that waits in a lane that these came from."""
        return float(self._broker.run("newest", self.holder, *tags)) / 1000

    def give_back(self, returns: Sequence[Requeue]) -> None:
        """The first of `returns` ends up at the very front."""
        arguments: list[str | bytes | int] = []
        for each in reversed(returns):
            arguments += (
                each.tag,
                round(each.delay * 1000),
                int(each.announced),
                len(each.replacements),
                *each.replacements[::-1],
            )
        self._broker.run("give_back", self.holder, self.model, *arguments)
        for each in returns:
            self._held.pop(each.tag, None)

    def set_aside(self, labels: Mapping[str, str], announced: Container[str] = ()) -> None:
        """Move each tag's message to the back of the side queue with that label."""
        arguments: list[str | int] = []
        for tag, label in labels.items():
            arguments += (tag, self.side_queue_for(tag, label), int(tag in announced))
        self._broker.run("set_aside", self.holder, self.model, *arguments)
        for tag in labels:
            self._held.pop(tag, None)

    def pass_on(self, queues: Mapping[str, str]) -> None:
        """Move each tag's message to the back of that queue, at the priority that it has."""
        lists = self._broker.keys.lists
        arguments: list[str] = []
        for tag, queue in queues.items():
            arguments += (tag, lists(queue)[lists(self.queue_of(tag)).index(home_list(tag))])
            del self._held[tag]  # If the script fails, the next exchange hands the message back.
        self._broker.run("pass_on", self.holder, *arguments)

    def pass_on_oldest(self, queue: str, destination: Callable[[str, bytes], str | None]) -> bool:
        """Move a queue's oldest messages for as long as they have a destination. True if one has none.

        They go straight from list to list, so any thread may do it.
        """
        broker, keys = self._broker, self._broker.keys
        if not broker.command("EXISTS", keys.tokens(queue), *keys.lists(queue)):
            return False
        stays = bool(broker.command("EXISTS", keys.tokens(queue)))
        for level, name in enumerate(keys.lists(queue)):
            message = broker.command("LINDEX", name, -1)
            for _ in range(MOST_PASSED_ON):
                if message is None or (other := destination(queue, message)) is None:
                    stays |= message is not None
                    break
                digest = hashlib.sha1(message, usedforsecurity=False).hexdigest()
                message = broker.run("pass_on_oldest", name, digest, keys.lists(other)[level])
        return stays

    def dead_letter(self, tag: str, letter_id: str, letter: str) -> None:
        self._broker.run("dead_letter", self.holder, tag, letter_id, letter)
        self._held.pop(tag, None)

    def restore(self) -> None:
        """Write the in-flight record again, after Redis has lost it."""
        if self._held:
            self._broker.run("restore", self.holder, *(word for pair in self._held.items() for word in pair))

    def disowned(self) -> set[str]:
        """Forget, and return, the tags that are no longer in this worker's record."""
        kept = self._broker.redis.hkeys(self._broker.keys("inflight", self.holder))
        gone = self._held.keys() - {tag.decode() for tag in kept}
        for tag in gone:
            del self._held[tag]
        return gone


@lru_cache(maxsize=256)
def _sources(
    keys: Keys, queues: Sequence[str], lists: Sequence[str], *side: tuple[str, int]
) -> Sequence[bytes]:
    """The last arguments of exchange.lua. Side queues go first."""
    aside = [(keys.lists(side_queue(queue, label))[0], most) for label, most in side for queue in queues]
    names = [*(name for name, _ in aside), *lists]
    words = (len(aside), *(most for _, most in aside), *names, *(keys("turns", name) for name in names))
    return [str(word).encode() for word in words]


def home_list(tag: str) -> str:
    """The list that a fetched message goes back to."""
    return tag.partition(":")[2]
