"""An order as the model process holds it: its calls opened, a row at a time."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Struct, structs

from ..declarations import TaskSpec
from ..errors import DeadlineError
from ..variants.contents import Contents
from .parts import Run
from .protocol import Order


class Item(Struct, eq=False):
    """One caller's arguments, and then their value or their error."""

    items: ClassVar[int] = 1

    tag: str = ""
    """That of its delivery."""
    args: Sequence[Any] | None = None
    """As they were passed, or None if they could not be opened."""
    kwargs: Mapping[str, Any] = {}
    key: Hashable = ""
    """Items share a call of the function only where this is equal."""
    task_id: str | None = None
    """None for a live call."""
    reader: tuple[str, int] | None = None
    """The mailbox and the number to which a live stream's parts go."""
    deadline: float = math.inf
    sent: tuple[Any, ...] = ()
    """A value for each positional parameter. The function is never given these."""
    keywords: Mapping[str, Any] = {}
    variant: str = ""
    cost: float = 0.0
    row: tuple[Any, ...] = ()
    """A copy of `sent` for the next attempt, after `prepare`."""
    value: Any = None
    error: Exception | None = None
    is_late: bool = False
    run: Run | None = None
    started: float | None = None
    ran: float = 0.0
    batch_size: int = 0
    """These four are of its last attempt."""
    loading: float = 0.0
    evictions: int = 0
    """These two are what the variants of its batch cost."""

    def miss_deadline(self, task: str) -> None:
        self.is_late = True
        self.error = DeadlineError(
            f"The deadline of this call of {task} passed before it could run. "
            "Add replicas, or give it a longer `deadline`."
        )

    def note_loads(self, before: Contents, after: Contents) -> None:
        self.loading += after.loading - before.loading
        self.evictions += after.evictions - before.evictions


class Work(Struct, eq=False):
    order: Order
    spec: TaskSpec
    task: Any
    """The app's own object for the task, which a bound function is given."""
    items: dict[str, list[Item]] = {}
    """By delivery tag."""
    requests: dict[str, dict[str, Any]] = {}
    """By delivery tag, Celery's request for each call that is not live."""
    is_surrounded: bool = False
    """The function runs inside Celery's tracer or the task's class. Otherwise calls are traced afterwards."""
    preparing: list[Callable[[], object]] = []
    """Each returns once some of the rows are made."""
    reclaims: int = 0
    """How often it has run again after a neighbour gave way."""
    is_taken_back: bool = False
    has_timed_out: bool = False
    """It is an async call, and was cancelled at its hard limit."""
    seconds: float = 0.0
    variants: Contents | None = None
    """As they were when it started."""

    def apart(self) -> list["Work"]:
        """One for each of its calls. Their orders are numbered on from its own."""
        return [
            Work(
                structs.replace(self.order, number=number, calls={tag: call}),
                self.spec,
                self.task,
                {tag: self.items[tag]},
                {tag: self.requests[tag]} if tag in self.requests else {},
            )
            for number, (tag, call) in enumerate(self.order.calls.items(), self.order.number)
        ]

    @property
    def runnable(self) -> list[Item]:
        return [item for items in self.items.values() for item in items if item.error is None]

    @property
    def first_id(self) -> str:
        tag, call = next(iter(self.order.calls.items()))
        return self.requests[tag]["id"] if tag in self.requests else f"{call.mailbox}-{call.first}"

    def await_rows(self) -> None:
        """On the model's thread."""
        while self.preparing:
            self.preparing.pop()()
