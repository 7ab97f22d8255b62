"""Makes events of what became of live calls, and sends them to their callers' mailboxes."""

from collections.abc import Sequence
from itertools import repeat

import msgspec

from ..broker.connection import REDIS_ERRORS, explanation
from ..broker.outage import through_outage
from ..broker.replies import MAILBOX_SECONDS, send_replies
from ..calls.envelope import INLINE_BYTES
from ..calls.error_text import texts_of
from ..calls.event import Event, Kind, Reply, error_events
from ..calls.values import Serializer, encode, size_of
from ..errors import BrokerError, PayloadError
from ..runtime import Runtime
from ..settings.units import MiB
from . import protocol
from .work import Item, Work

INLINE_IN_REDIS_BYTES = MiB
"""With no folder for payloads, a smaller reply would gain nothing from a key of its own."""
FULL_BYTES = 32 * MiB

_ANSWERED = protocol.Outcome(protocol.OutcomeKind.SUCCEEDED)


class Answers:
    """What one call's value or error gets wrong, by its type or its size, fails that call alone."""

    def __init__(self, runtime: Runtime, serializer: Serializer) -> None:
        self._runtime, self._payloads, self._serializer = runtime, runtime.payloads, serializer
        self._inline_bytes = INLINE_IN_REDIS_BYTES if self._payloads.folder is None else INLINE_BYTES

    def send(self, work: Work, tags: Sequence[str]) -> dict[str, protocol.Outcome]:
        """In one round trip, beside those for large values."""
        replies: list[tuple[str, Reply]] = []
        outcomes = {}
        seconds = work.seconds / sum(map(len, work.items.values()))
        for tag in tags:
            call = work.order.calls[tag]
            errors: list[Exception] = []
            events = list(map(self._event, call.numbers, work.items[tag], repeat(errors)))
            replies += zip(repeat(call.mailbox), self._replies(events, seconds, errors))
            outcomes[tag] = (
                protocol.Outcome(_ANSWERED.kind, failed_items=len(errors), errors=texts_of(errors))
                if errors
                else _ANSWERED
            )
        through_outage(lambda: send_replies(self._runtime.connect(), replies))
        return outcomes

    def _event(self, number: int, item: Item, errors: list[Exception]) -> Event:
        """Like `_replies`, it adds to `errors` each that it makes an event of."""
        if (error := item.error) is None:
            if item.reader is not None and item.run is not None:
                return Event(number, Kind.VALUE, None, item.run.id, item.run.count)
            try:
                return Event(number, Kind.VALUE, encode(item.value, self._serializer))
            except Exception as unsendable:
                error = unsendable
        errors.append(error)
        return error_events([number], error, self._serializer, is_lost=item.args is None)[0]

    def _replies(self, events: list[Event], seconds: float, errors: list[Exception]) -> list[Reply]:
        size = sum([size_of(event.value) for event in events if event.kind is Kind.VALUE])
        if size <= self._inline_bytes:
            return [Reply(events, seconds)]
        if size <= FULL_BYTES or len(events) == 1:
            try:
                return [self._by_reference(events, seconds)]
            except (PayloadError, BrokerError) as error:
                if len(events) == 1:
                    errors.append(error)
                    return [Reply(error_events([events[0].number], error, self._serializer))]
        middle = len(events) // 2
        return self._replies(events[:middle], seconds, errors) + self._replies(
            events[middle:], seconds, errors
        )

    def _by_reference(self, events: list[Event], seconds: float) -> Reply:
        values = msgspec.msgpack.encode([event.value for event in events])
        payload = self._payloads.for_live_call(values, MAILBOX_SECONDS)
        try:
            through_outage(lambda: self._payloads.store(payload))
        except REDIS_ERRORS as error:
            raise BrokerError(explanation(error, self._runtime.connect().address)) from None
        return Reply(
            [msgspec.structs.replace(event, value=None) for event in events], seconds, payload.reference
        )
