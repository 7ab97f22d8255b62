"""Puts messages on a model's queues. Every call of a GPU task is sent through here."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, TypeVar

from msgspec import Struct, structs

from ..calls.payload import Payload
from ..errors import BrokerError, OverloadedError, PayloadError
from ..scheduling.overload import retry_after
from ..settings.units import MiB
from .connection import REDIS_ERRORS, Broker, explanation
from .keys import is_routed_queue, shared_queue
from .outage import is_full
from .payloads import Payloads
from .wire import Command

T = TypeVar("T")

ROUND_MESSAGES = 64
ROUND_BYTES = 4 * MiB
LARGEST_ENCLOSED_BYTES = 8 * MiB
"""A larger payload goes ahead by itself. If Redis is slow to take it, a retry sends no second message."""


class Message(Struct, eq=False):
    """One element of a queue, a frame or a Celery message, and where it goes."""

    element: bytes
    model: str
    queue: str
    priority: int = 0
    count: int = 1
    tenant: str = ""
    max_waiting: int | None = None
    """It is refused if more calls of the model than this would be waiting."""
    payload: Payload | None = None
    """It is stored before a worker can see the message."""
    is_bulk: bool = False
    variant: str = ""
    refusal: Exception | None = None
    """Why it was not sent, while the others of its round were."""
    room: int = 0
    """How many of its calls would have been within `max_waiting`."""

    @property
    def size(self) -> int:
        return len(self.element) + (self.payload.size if self.payload else 0)


class Counter(Struct, frozen=True):
    """A key that is set with each send, by which a sender can tell whether Redis has lost any."""

    key: str
    value: int
    seconds: int


def in_rounds(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Cut what is to be sent into round trips, none of which holds Redis or a timeout up for long."""
    together: list[T] = []
    total = 0
    for item in items:
        together.append(item)
        total += size(item)
        if len(together) >= ROUND_MESSAGES or total >= ROUND_BYTES:
            yield together
            together, total = [], 0
    if together:
        yield together


def send(
    broker: Broker,
    payloads: Payloads,
    messages: Sequence[Message],
    *,
    withdrawn: Sequence[Message] = (),
    counter: Counter | None = None,
) -> int:
    """In one round trip, which also removes those of `withdrawn` that are not deep in a long queue.

    An error that is not one message's own is raised. It returns the value that `counter` had before.
    """
    stored = None
    for message in messages:
        message.refusal = None
    if any(message.payload is not None for message in messages):
        # In a transaction, or a nearly full Redis might refuse a payload and take its message.
        stored = broker.pipeline(atomic=True) if payloads.folder is None else None
        messages = _with_payloads_stored(broker, payloads, stored, messages)
    if withdrawn or not all(map(_is_plain, repeat(broker), messages)):
        return _send_by_script(broker, payloads, messages, withdrawn, counter, stored)
    commands: list[Command] = [
        ("LPUSH", broker.keys.list_for(m.queue, m.priority), m.element) for m in messages
    ]
    if counter:
        commands.append(("SET", counter.key, counter.value, "EX", counter.seconds, "GET"))
    if not commands:
        return 0
    # All or none, since callers are told that nothing was sent if a full Redis refuses any.
    if stored is not None:
        replies = stored.execute(*commands)
    else:
        replies = broker.transaction(commands) if len(messages) > 1 else broker.round_trip(commands)
    return int(replies[-1] or 0) if counter else 0


def _is_plain(broker: Broker, message: Message) -> bool:
    """Whether there is nothing to count or to check, so that Redis can be spared a script."""
    is_counted = (
        message.count > 1 or message.is_bulk or message.tenant or message.variant or message.max_waiting
    )
    has_list = broker.keys.has_list_for(message.priority)
    return has_list and not is_counted and is_routed_queue(message.queue, message.model)


def _send_by_script(
    broker: Broker,
    payloads: Payloads,
    messages: Sequence[Message],
    withdrawn: Sequence[Message],
    counter: Counter | None,
    stored: Any,
) -> int:
    arguments: list[Any] = [*(structs.astuple(counter) if counter else ("", 0, 0)), len(withdrawn)]
    arguments += [word for message in withdrawn for word in _place(broker, message)]
    for message in messages:
        queue = _queue(message)
        arguments += (message.model, shared_queue(message.model), queue)
        arguments += (
            broker.keys.list_for(queue, message.priority),
            message.max_waiting or 0,
            message.element,
        )
    count, *refusals = broker.run("send", *arguments, ahead=stored and stored.execute)
    for place, *sums in refusals:
        _refuse(messages[place], *sums)
    if unwanted := [each.payload.reference for each in messages if each.refusal and each.payload]:
        with suppress(*REDIS_ERRORS):
            payloads.keep(unwanted, 0)
    return int(count)


def withdraw(broker: Broker, messages: Sequence[Message]) -> list[bool]:
    """For live calls. Returns whether each was taken back, since no worker had it."""
    words = (word for message in messages for word in (message.model, *_place(broker, message)))
    return list(map(bool, broker.run("withdraw", *words)))


def _with_payloads_stored(
    broker: Broker, payloads: Payloads, pipeline: Any, messages: Sequence[Message]
) -> list[Message]:
    """Those that have no `refusal` after that."""
    for message in messages:
        if message.payload is not None:
            _store(broker, payloads, pipeline, message)
    _sync(payloads, [message for message in messages if message.refusal is None])
    return [message for message in messages if message.refusal is None]


def _store(broker: Broker, payloads: Payloads, pipeline: Any, message: Message) -> None:
    assert message.payload is not None
    try:
        if message.payload.size > LARGEST_ENCLOSED_BYTES:
            payloads.store(message.payload)
        else:
            payloads.stage(pipeline, message.payload)
    except PayloadError as error:
        message.refusal = error
    except REDIS_ERRORS as error:
        if not is_full(error):
            raise
        message.refusal = BrokerError(explanation(error, broker.address))
        payloads.keep([message.payload.reference], 0)


def _sync(payloads: Payloads, messages: Sequence[Message]) -> None:
    """Before Redis hears of the messages. If the files fail together, each is tried by itself."""
    try:
        payloads.sync(message.payload for message in messages if message.payload)
    except PayloadError:
        for message in messages:
            try:
                if message.payload and message.payload.is_durable:
                    payloads.store(message.payload)
            except PayloadError as error:
                message.refusal = error


def _place(broker: Broker, message: Message) -> tuple[str, bytes]:
    return broker.keys.list_for(_queue(message), message.priority), message.element


def _queue(message: Message) -> str:
    """Tenants take turns across cards, and workers pick their variants, only in the shared queue."""
    if (message.tenant or message.variant) and is_routed_queue(message.queue, message.model):
        return shared_queue(message.model)
    return message.queue


def _refuse(message: Message, waiting: int, workers: int, capacities: Sequence[bytes]) -> None:
    assert message.max_waiting is not None
    message.room = max(0, message.max_waiting - waiting)
    rates = [rate for _, _, rate, *_ in map(json.loads, capacities) if rate]
    seconds = retry_after(waiting + message.count, message.max_waiting, rates, workers)
    waiting += message.room
    calls = "1 call" if waiting == 1 else f"{waiting:,} calls"
    message.refusal = error = OverloadedError(
        f"Model {message.model!r} has {calls} waiting and its max_waiting is {message.max_waiting:,}, so "
        f"this call was not sent. Try again in {seconds:g} s, add replicas, or raise max_waiting."
    )
    error.retry_after = seconds
