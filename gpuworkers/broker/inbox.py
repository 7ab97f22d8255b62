"""Leased delivery: a message is in a queue or in one worker's in-flight record, never only in a process."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .connection import Broker
from .keys import BULK_PRIORITY, shared_queue, side_queue
from .messages import CHUNK_HEADER


@dataclass(frozen=True)
class Requeue:
    tag: str
    delay: float = 0.0
    replacements: Sequence[bytes] = ()
    """What goes back in place of the message. By default it goes back as it came."""


@dataclass(frozen=True)
class Fetch:
    messages: list[tuple[str, bytes]]
    """Each with its delivery tag."""
    disowned: frozenset[str]
    """Acknowledged tags that had been handed on already."""
    next_due: float | None
    """Seconds until a countdown ends."""
    clock: float
    """Redis's time, if there are messages."""
    sides: Mapping[str, str]
    """By tag, the label of the side queue that a message came from."""
    is_full: bool
    """It stopped because it had enough, so more may be queued."""


class Inbox:
    """One worker's in-flight record, and the queues that fill it. Only the thread that fetches changes it."""

    def __init__(self, broker: Broker, holder: str, model: str, extra_queues: Sequence[str] = ()) -> None:
        self._broker = broker
        self.holder = holder
        self.model = model
        self.extra_queues = tuple(extra_queues)
        self._queues = [*extra_queues, shared_queue(model)]
        self._queue_of = {name: queue for queue in self._queues for name in broker.keys.lists(queue)}
        self._shared = broker.keys.lists(shared_queue(model))
        self._bulk = broker.keys.list_for(shared_queue(model), BULK_PRIORITY)
        self._sequence = 0
        self._seen: Sequence[bytes] = ()
        self._held: dict[str, bytes] = {}
        self.serve(None)

    @cached_property
    def _client(self) -> Any:
        return self._broker.dedicated_client()

    def serve(self, card_queue: str | None) -> None:
        """Take from `card_queue` first, within each priority. What it gives goes back to the shared queue."""
        lists = self._broker.keys.lists
        own = lists(card_queue) if card_queue else []
        ordinary = [*map(lists, self._queues)]
        sources = []
        for level, shared in enumerate(self._shared):
            sources += [(own[level], shared)] if own else []
            sources += [(queue[level], queue[level]) for queue in ordinary]
        self._sources = json.dumps(sources)
        self._watched = own[:1] + [name for queue in ordinary for name in queue]

    def watched(self, labels: Iterable[str]) -> list[str]:
        """The lists where new work shows up, with those of some side queues."""
        return self._watched + [self._broker.keys.lists(side)[0] for side in self.side_queues(labels)]

    def side_queues(self, labels: Iterable[str]) -> list[str]:
        return [side_queue(queue, label) for label in labels for queue in self._queues]

    def side_queue_for(self, tag: str, label: str) -> str:
        return side_queue(self._queue_of[home_list(tag)], label)

    def exchange(
        self, acks: Sequence[str], wanted: int, side: Mapping[str, int], *, chunk: bool, steal: bool
    ) -> Fetch:
        """Acknowledge and fetch in one atomic step. `side` is how many may come from each label's queues.

        Both count items. Messages are taken while any are wanted, so the last may hold more than that.
        """
        lists = self._broker.keys.lists
        side_sources = [
            (lists(side_queue(queue, label))[0], lists(queue)[0], most, label)
            for label, most in side.items()
            for queue in self._queues
        ]
        first, self._sequence = self._sequence, self._sequence + wanted
        seen_list, seen_digest = self._seen or (b"", b"")
        size, disowned, due_ms, seen, flat, now_ms, labels, is_full = self._broker.run(
            "exchange",
            *(self.holder, self.model, json.dumps(acks), wanted, first),
            *(self._sources, self._bulk, f'"{CHUNK_HEADER}"', int(chunk)),
            *(self._shared[0], int(steal), seen_list, seen_digest, json.dumps(side_sources)),
            client=self._client,
        )
        self._seen = seen
        for tag in acks:
            self._held.pop(tag, None)
        fetched = [(tag.decode(), raw) for tag, raw in zip(flat[::2], flat[1::2], strict=True)]
        if size > len(self._held) + len(fetched):
            # An earlier fetch ran but its reply was lost, or Redis came back without its last writes.
            self._broker.run("reconcile", self.holder, json.dumps([*self._held, *dict(fetched)]))
        self._held.update(fetched)
        sides = {tag: label.decode() for (tag, _), label in zip(fetched, labels, strict=False)}
        next_due = due_ms / 1000 if due_ms >= 0 else None
        gone = frozenset(tag.decode() for tag in disowned)
        return Fetch(fetched, gone, next_due, now_ms / 1000, sides, bool(is_full))

    def give_back(self, returns: Sequence[Requeue]) -> None:
        """The first of `returns` ends up at the very front."""
        arguments: list[str | bytes | int] = []
        for each in reversed(returns):
            arguments += (
                each.tag,
                round(each.delay * 1000),
                len(each.replacements),
                *each.replacements[::-1],
            )
        self._broker.run("give_back", self.holder, self.model, *arguments)
        for each in returns:
            self._held.pop(each.tag, None)

    def set_aside(self, labels: Mapping[str, str]) -> None:
        """Move each tag's message to the back of the side queue with that label."""
        pairs = [word for tag, label in labels.items() for word in (tag, self.side_queue_for(tag, label))]
        self._broker.run("set_aside", self.holder, self.model, *pairs)
        for tag in labels:
            self._held.pop(tag, None)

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


def home_list(tag: str) -> str:
    """The list that a fetched message goes back to."""
    return tag.partition(":")[2]
