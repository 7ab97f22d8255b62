"""Bulk calls: a batch of items a message, and a bounded window of messages out at once."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from ..calls.call import LOWEST_PRIORITY, Call
from ..calls.event import Event, Kind
from .binding import Args, CallOptions, Kwargs, Target, bind
from .gathering import FULL_BYTES
from .live import value_of
from .live_sender import LiveSender
from .waiter import Waiter

PORTIONS_A_WORKER = 4
"""One running, one being read, one being stored and one waiting."""
SPARE_PORTIONS = 2
FILL_SECONDS = 0.05
"""A slow input is sent as it comes, and not held back for a full batch."""
UNBATCHED_PORTION_SECONDS = 0.02
UNBATCHED_PORTION_ITEMS = 256

_BULK = CallOptions(math.inf, LOWEST_PRIORITY)


def imap(window: "Window", *, ordered: bool, return_exceptions: bool) -> Generator[Any, None, None]:
    try:
        while (events := window.next_answered(ordered)) is not None:
            for event in events:
                try:
                    value = value_of(window.target, event)
                except Exception as error:
                    if not return_exceptions:
                        raise
                    value = error
                yield value
    finally:
        window.close()


@dataclass(slots=True, eq=False)
class _Portion:
    """A batch's worth of the input. It is one message, unless its tenants, variants or costs differ."""

    items: list[int | Exception]
    """Each one's number, or why it could not be sent."""
    unanswered: int


class Window:
    """Owns the input and how far ahead it is read, on the thread that iterates."""

    def __init__(
        self,
        sender: LiveSender,
        target: Target,
        rows: Iterator[Args],
        kwargs: Kwargs,
        workers: Callable[[], int],
    ) -> None:
        self.target = target
        self._sender, self._kwargs, self._workers = sender, kwargs, workers
        self._input: Iterator[Args] | None = rows
        self._input_error: Exception | None = None
        self._waiter = Waiter()
        self._portions: list[_Portion] = []
        self._portion_of: dict[int, _Portion] = {}
        self._answers: dict[int, Event] = {}
        self._most_items, self._answers_seen = target.batch, False

    def next_answered(self, ordered: bool) -> list[Event] | None:
        while True:
            arrived = self._waiter.arrived
            self._note([arrived.popleft() for _ in range(len(arrived))])
            for portion in self._portions[:1] if ordered else self._portions:
                if not portion.unanswered:
                    self._portions.remove(portion)
                    return [
                        self._answers.pop(item) if isinstance(item, int) else Event(0, Kind.ERROR, item)
                        for item in portion.items
                    ]
            room = PORTIONS_A_WORKER * max(1, self._workers()) + SPARE_PORTIONS - len(self._portions)
            if self._input is not None and room > 0:
                self._feed()
            elif self._portions:
                self._note([self._waiter.take()])
            elif self._input_error is not None:
                raise self._input_error
            else:
                return None

    def close(self) -> None:
        for number in self._portion_of:
            self._sender.leave(number, self._waiter)

    def _note(self, events: list[Event]) -> None:
        for event in events:
            self._answers[event.number], self._answers_seen = event, True
            self._portion_of.pop(event.number).unanswered -= 1
        self._sender.forget([event.number for event in events], self._waiter)

    def _feed(self) -> None:
        """Read a portion of the input, and send it."""
        bound: list[Call | Exception] = []
        most, size, until = self._portion_items(), 0, time.monotonic() + FILL_SECONDS
        while (row := self._next_row()) is not None:
            try:
                call = bind(self.target, _BULK, row, self._kwargs)
                call.bulk, size = True, size + len(call.rows[0])
                bound.append(call)
            except Exception as error:
                bound.append(error)
            if len(bound) >= most or size >= FULL_BYTES or time.monotonic() >= until:
                break
        calls = [each for each in bound if isinstance(each, Call)]
        numbers = self._sender.add_batch(self.target, calls, self._waiter)
        remaining = iter(numbers)
        portion = _Portion(
            [next(remaining) if isinstance(each, Call) else each for each in bound], len(calls)
        )
        self._portion_of |= dict.fromkeys(numbers, portion)
        self._portions.append(portion)

    def _portion_items(self) -> int:
        """An unbatched task's portions grow until one takes long enough to be worth a message."""
        spec = self.target.spec
        if (
            spec.batch is None
            and not spec.is_async
            and self._answers_seen
            and (seconds := self._sender.seconds_a_call.get(spec.name))
        ):
            fitting = int(UNBATCHED_PORTION_SECONDS / seconds)
            self._most_items = max(1, min(fitting, 2 * self._most_items, UNBATCHED_PORTION_ITEMS))
        self._answers_seen = False
        return self._most_items

    def _next_row(self) -> Args | None:
        assert self._input is not None
        try:
            return next(self._input)
        except StopIteration:
            self._input = None
        except Exception as error:  # As with `map`, what came before it is delivered first.
            self._input, self._input_error = None, error
        return None
