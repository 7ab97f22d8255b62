"""A mailbox's side in Redis: the list on which the events of its live calls come back."""

from collections.abc import Sequence

import msgspec

from ..calls.event import Reply, decode_reply, encode_reply
from ..calls.payload import Reference
from . import outbox
from .connection import REDIS_ERRORS, Broker
from .outage import is_full
from .outbox import Message
from .payloads import Payloads
from .wire import Command

MAILBOX_SECONDS = 120
"""How long a mailbox's keys and payloads outlive a sender that has stopped renewing them."""
REPLIES_AT_ONCE = 64


class Replies:
    """The sender's end. One thread may receive while another sends or verifies."""

    def __init__(self, broker: Broker, payloads: Payloads, mailbox: str) -> None:
        self.seems_intact = True
        """It turns false when a send or a reply has been lost. Redis and the sender both count the sends."""
        self._broker, self._payloads, self._mailbox = broker, payloads, mailbox
        self._counter, self._list = broker.keys("sends", mailbox), broker.keys("replies", mailbox)
        self._sends = 0

    def send(self, messages: Sequence[Message], withdrawn: Sequence[Message], *, is_first: bool) -> None:
        """With `is_first` no other call is out, so none can be lost, though the count may have expired."""
        counter = outbox.Counter(self._counter, self._sends + 1, MAILBOX_SECONDS)
        counted = outbox.send(self._broker, self._payloads, messages, withdrawn=withdrawn, counter=counter)
        self.seems_intact = is_first or (self.seems_intact and counted == self._sends)
        self._sends += 1

    def verify(self) -> None:
        """Ask whether Redis still knows of every send."""
        self.seems_intact &= int(self._broker.command("GET", self._counter) or 0) == self._sends

    def receive(self, timeout: float, spent: Sequence[Reference], *, many: bool) -> list[Reply]:
        """Remove the payloads in `spent`, and wait for one reply or `many`, in one round trip."""
        if many or spent:
            pipeline = self._broker.pipeline()
            self._payloads.stage_keep(pipeline, spent, 0)
            *_, first, rest = (
                pipeline.blpop([self._list], timeout).lpop(self._list, REPLIES_AT_ONCE).execute()
            )
        else:
            first, rest = self._broker.command("BLPOP", self._list, timeout), None
        replies = []
        for element in (*(first or ())[1:], *(rest or ())):
            try:
                if (reply := decode_reply(element)).events:
                    replies.append(reply)
            except msgspec.DecodeError:  # It names no call, so all are sent again.
                self.seems_intact = False
        return replies

    def withdraw(self, messages: Sequence[Message]) -> list[bool]:
        return outbox.withdraw(self._broker, messages)

    def cancel(self, number: int) -> None:
        """Have a generator that is running stop at its next part."""
        self._broker.command(
            "SET", _cancelled(self._broker, self._mailbox, number), 1, "EX", 30 * MAILBOX_SECONDS
        )

    def renew(self, payloads: Sequence[Reference]) -> None:
        self._broker.command("EXPIRE", self._counter, MAILBOX_SECONDS)
        self._payloads.keep(payloads, MAILBOX_SECONDS)


def send_replies(broker: Broker, replies: Sequence[tuple[str, Reply]]) -> None:
    """Each goes with the id of its mailbox. Its payload, if it has one, must have been stored."""
    pushes: list[Command] = []
    expiries = {}
    for mailbox, reply in replies:
        pushes.append(("RPUSH", name := broker.keys("replies", mailbox), encode_reply(reply)))
        expiries[name] = ("EXPIRE", name, MAILBOX_SECONDS)
    send = broker.transaction if len(pushes) > 1 else broker.round_trip
    try:  # All or none, since after a refusal all are pushed again.
        send([*pushes, *expiries.values()])
    except REDIS_ERRORS as error:
        if not is_full(error):
            raise
        broker.run("reply", MAILBOX_SECONDS, *(word for _, *pair in pushes for word in pair))


def are_cancelled(broker: Broker, streams: Sequence[tuple[str, int]]) -> list[bool]:
    """For each mailbox and number, whether the caller has stopped reading that stream."""
    return list(map(bool, broker.command("MGET", *(_cancelled(broker, *each) for each in streams))))


def _cancelled(broker: Broker, mailbox: str, number: int) -> str:
    return broker.keys("cancelled", f"{mailbox}:{number}")
