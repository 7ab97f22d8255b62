"""The state machine's records of what the worker holds: messages, their batches, and model processes."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from ..model.revision import Revision
from ..scheduling.blame import Cause
from .delivery import Delivery, Ending, Return, ReturnCause
from .transitions import DeliveryState
from .variants import HeldVariants


class Held(Struct, eq=False):
    delivery: Delivery
    state: DeliveryState
    fetched: float
    since: float
    release: Return | Ending | None = None
    """How it is to leave: a `Return` to a queue, an `Ending` as a dead letter, None acknowledged."""
    started: float | None = None
    batch_size: int = 0


class Batch(Struct, eq=False):
    number: int
    members: list[Held]
    """As it was staged. One that is revoked or handed on moves to another state without the rest."""
    head: Delivery
    items: int
    since: float
    waits: list[tuple[int, float]] = []
    time_limit_at: float = math.inf
    kill_at: float = math.inf
    terminating: dict[str, int] = {}
    """By tag, the signal for each terminated member that may still be in the function."""
    recalled_as: ReturnCause | None = None
    reached_ahead: bool = False
    topped_up: bool = False
    """These two say which of its fetches for the batch that follows it have been made."""

    def apart(self) -> list["Batch"]:
        """One for each member, numbered on from this one."""
        return [
            Batch(
                *(number, [held], held.delivery, held.delivery.items, self.since, [wait]),
                terminating={tag: n for tag, n in self.terminating.items() if tag == held.delivery.tag},
            )
            for number, (held, wait) in enumerate(zip(self.members, self.waits, strict=True), self.number)
        ]

    def those(self, *states: DeliveryState) -> list[Held]:
        return [held for held in self.members if held.state in states]

    @property
    def calls(self) -> int:
        """What counts against `max_tasks`."""
        return 1 if self.head.is_whole_batch else self.items

    @property
    def exclusive(self) -> bool:
        """Suspects have the process to themselves, so that a crash points at them alone."""
        return self.head.suspect_limit is not None


@dataclass(eq=False)
class Process:
    """What is known of one model process, from when it is asked for until it has exited."""

    revision: Revision
    batch_sizes: dict[str, int]
    allowance: float
    """How many more calls it may be given. A message of `imap` counts as one."""
    version: str | None
    """As the process itself read it, once it has loaded."""
    pid: int | None = None
    loaded_at: float | None = None
    staged: Batch | None = None
    running: Batch | None = None
    concurrent: dict[int, Batch] = field(default_factory=dict)
    """The async calls that have started, each as a batch of its own. They pause while a batch is running."""
    fetches_again_at: float = -math.inf
    """It has handed back calls that it had no place for. Another worker gets until then to take them."""
    storing: dict[int, Batch] = field(default_factory=dict)
    ending: Cause | None = None
    """Why it is about to exit, if that is known."""
    overdue: Batch | None = None
    was_within_slot: bool = False
    """With `enforce`, no task is staged before this is seen, so none is blamed for what the hook took."""
    overrun: str | None = None
    expected_to_exit: bool = False
    killed_at: float = math.inf
    outage: str | None = None
    outage_since: float = math.inf
    variants: HeldVariants = field(default_factory=HeldVariants)

    @classmethod
    def of(cls, revision: Revision, *, solo: bool = False) -> "Process":
        sizes = {name: 1 if solo else size for name, size in revision.batch_sizes.items()}
        most_tasks = None if solo else revision.model.max_tasks
        return cls(revision, sizes, most_tasks or math.inf, revision.model.version)

    @property
    def killed(self) -> bool:
        return self.killed_at < math.inf

    @property
    def is_fit(self) -> bool:
        """It has loaded, and under `enforce` has been seen to fit its slot."""
        return self.loaded_at is not None and (self.was_within_slot or not self.revision.model.enforce)

    @property
    def batches(self) -> list[Batch]:
        return [*self.storing.values(), *self.started, *filter(None, [self.staged])]

    @property
    def started(self) -> list[Batch]:
        """Those that are in a function, oldest first."""
        return [*self.concurrent.values(), *filter(None, [self.running])]

    def started_as(self, number: int) -> Batch | None:
        return self.running if self.running and self.running.number == number else self.concurrent.get(number)

    def free_places(self) -> Mapping[str, int]:
        """By task, how many calls could start now. A plain task always has room for its batch."""
        if not self.concurrent:
            return self.batch_sizes
        taken = Counter([batch.head.name for batch in self.concurrent.values()])
        return {name: size - taken[name] for name, size in self.batch_sizes.items()}
