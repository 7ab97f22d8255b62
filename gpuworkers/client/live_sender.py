"""Sends one process's live calls, and sees to it that each is answered.

Whatever a worker's death leaves unanswered, the other workers take over. What Redis itself may have lost is
sent again from here. All that is stored expires within minutes unless it is renewed, so a killed sender
leaves nothing.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import repeat, starmap
from operator import attrgetter

import msgspec

from ..broker.connection import REDIS_ERRORS, explained, explanation
from ..broker.outage import RETRY_SECONDS, is_passing, through_outage
from ..broker.outbox import Message, in_rounds
from ..broker.payloads import GRACE_SECONDS
from ..broker.replies import MAILBOX_SECONDS, Replies
from ..broker.totals import Totals
from ..calls.call import Call, to_frame
from ..calls.envelope import INLINE_BYTES
from ..calls.event import Event, Kind, Reply
from ..calls.parent import parent, running_parents
from ..calls.payload import Reference
from ..errors import BrokerError, DeadlineError, GpuWorkersError, OverloadedError, PayloadError
from ..runtime import Runtime
from .binding import Target
from .deadlock_watch import DeadlockWatch
from .gathering import Gatherer, Pending, block_of
from .mailbox import Mailbox
from .router import Router
from .sending_thread import SendingThread
from .waiter import Waiter

logger = logging.getLogger(__name__)

RECEIVE_SECONDS = 1.0
RENEWAL_SECONDS = MAILBOX_SECONDS / 4

_BLOCK, _IS_ACCEPTED = attrgetter("block"), attrgetter("is_accepted")

Retrying = Callable[[Callable[[], None]], None]
"""Runs a send as often as it is worth trying, and raises BrokerError if Redis stays away."""


class LiveSender:
    """Callers add calls from any thread. One thread sends what has gathered, and another receives.

    An error that arises in this process is delivered as an `Event` whose value is the exception itself.
    """

    def __init__(self, runtime: Runtime, mailbox: Mailbox, router: Router, retrying: Retrying) -> None:
        self.seconds_a_call: dict[str, float] = {}
        """By task, how long the function has lately taken for one row."""
        self._sending = SendingThread("send", self._send_gathered)
        self._runtime, self._payloads = runtime, runtime.payloads
        self._mailbox, self._router, self._retrying = mailbox, router, retrying
        self._gatherer = Gatherer()
        self._gathering, self._writing = threading.RLock(), threading.RLock()
        self.is_gathering_here = self._gathering._is_owned  # type: ignore[attr-defined]
        self.is_writing_here = self._writing._is_owned  # type: ignore[attr-defined]
        """Whether this thread is in the middle of a send. If it is, its next call must go to the `spare`."""
        self._pending: dict[int, Pending] = {}
        self._abandoned: deque[Pending] = deque()
        self._lost: set[Pending] = set()
        self._interrupted = False
        self._spent: deque[Reference] = deque()
        self._listens_until = -math.inf
        """For the answers to calls that were given up too late, whose payloads would else be left behind."""
        self._left_over: dict[int, list[Reference]] = {}
        self._renewed = time.monotonic()
        self._has_sent = Waiter()
        self._deadlocks = DeadlockWatch(runtime)
        threading.Thread(target=self._receive_for_ever, name="gpuworkers-receive", daemon=True).start()

    @cached_property
    def _replies(self) -> Replies:
        return Replies(self._runtime.connect(), self._payloads, self._mailbox.id)

    @cached_property
    def spare(self) -> "LiveSender":
        """For a signal handler that has interrupted a send, which cannot go on until the handler returns."""
        return LiveSender(self._runtime, Mailbox(), self._router, self._retrying)

    # What callers do.

    def add(self, target: Target, call: Call, waiter: Waiter, *, on_loop: bool) -> int:
        """Returns the call's number. The calls of one turn of an event loop are sent together."""
        with self._gathering:
            # A lone caller is quicker to send for itself, but could not then keep to a deadline.
            is_lone = not (on_loop or self._pending) and call.timeout == math.inf
            gatherer = Gatherer() if is_lone else self._gatherer
            is_apart = call.streams or target.spec.is_async
            most_rows = 1 if is_apart else min(target.batch, target.max_waiting or target.batch)
            [number] = self._gather(gatherer, target, [call], waiter, most_rows)
            if on_loop and (caller := parent()) is not None:
                pending = self._pending[block_of(number)]
                pending.parents = {**(pending.parents or {}), number: caller}
        if on_loop:
            self._sending.wake_after_turn()
        elif is_lone:
            self._send_here(gatherer, [number], waiter, self._retrying)
        else:
            self._sending.wake()
        return number

    def add_batch(self, target: Target, calls: Sequence[Call], waiter: Waiter) -> list[int]:
        """Send items of an `imap` on this thread, through any outage, and return their numbers."""
        gatherer = Gatherer()
        numbers = self._gather(gatherer, target, calls, waiter, 1 if target.spec.is_async else len(calls))
        # Only what tenants, variants or costs have split is worth filling up from other messages.
        is_whole = len(gatherer.gathered) == 1 or not target.spec.is_measured
        for pending in gatherer.gathered:
            pending.call.is_whole_batch = is_whole and not target.spec.is_async
        self._send_here(gatherer, numbers, waiter, self._through_outage)
        return numbers

    def forget(self, numbers: Iterable[int], waiter: Waiter) -> None:
        """`leave`, for many calls that have been answered."""
        self._mailbox.remove(waiter, *numbers)

    def leave(self, number: int, waiter: Waiter, *, is_late: bool = False) -> None:
        """Stop waiting. Once none of the rows of its `Call` is wanted, that is taken back."""
        self._mailbox.remove(waiter, number)
        pending = self._pending.get(block_of(number))
        if pending is not None and number in pending.unanswered:
            pending.unanswered.discard(number)
            pending.late += is_late
            if not pending.unanswered:
                self._abandoned.append(pending)
                self._sending.wake()

    def flush(self, timeout: float) -> None:
        """Before the process exits: wait until the calls that were given up have been taken back."""
        self._sending.flush(timeout)

    def _gather(
        self, gatherer: Gatherer, target: Target, calls: Sequence[Call], waiter: Waiter, most_rows: int
    ) -> list[int]:
        numbers, now = [], time.time()
        for call in calls:
            call.mailbox, call.sent = self._mailbox.id, now
            pending, number = gatherer.add(target, call, most_rows)
            self._pending[pending.block] = pending
            numbers.append(number)
        self._mailbox.add(waiter, *numbers)
        return numbers

    def _send_here(self, gatherer: Gatherer, numbers: list[int], waiter: Waiter, retrying: Retrying) -> None:
        """A caller never receives too: its signal or its timeout could cut off the reply of another."""
        try:
            self._send_or_fail(gatherer.gathered, retrying, GpuWorkersError)
        except BaseException:  # Such as Ctrl-C, or whatever a signal handler raises.
            for number in numbers:
                self.leave(number, waiter)
            raise

    def _wake_receiver(self) -> None:
        if self._pending or self._spent or self._left_over:
            self._has_sent.wake()

    def _through_outage(self, send: Callable[[], None]) -> None:
        with explained(self._runtime.connect().address):
            through_outage(send, passes=is_passing)

    # Sending.

    def _send_gathered(self) -> None:
        with self._gathering:
            gatherer, self._gatherer = self._gatherer, Gatherer()
        self._send_or_fail(gatherer.gathered, self._retrying, Exception)
        if self._abandoned:
            with suppress(*REDIS_ERRORS):
                self._withdraw([self._abandoned.popleft() for _ in range(len(self._abandoned))])

    def _send_or_fail(self, gathered: Sequence[Pending], retrying: Retrying, caught: type[Exception]) -> None:
        for together in in_rounds(gathered, lambda pending: pending.size):
            try:
                retrying(lambda together=together: self._send(together))  # type: ignore[misc]
            except caught as error:
                self._fail(together, error)
            self._wake_receiver()

    def _send(self, together: Sequence[Pending]) -> None:
        """What was sent before is withdrawn in the same step, so after an error, call it again."""
        with self._writing:
            parts: list[tuple[Pending, Call]] = []
            stale: list[Message] = []
            for pending in together:
                parts += zip(repeat(pending), pending.wanted())
                stale += pending.messages if pending.unanswered else ()
            is_first = not stale and self._pending.keys() <= set(map(_BLOCK, together))
            while parts:
                messages = list(starmap(self._message, parts))
                self._interrupted &= not is_first  # Any later break may take this call's answer with it.
                self._replies.send(messages, stale, is_first=is_first)
                stale, refused, is_first = [], [], False
                for (pending, call), message in zip(parts, messages, strict=True):
                    if message.refusal is not None:
                        pending.messages.remove(message)
                        refused += [(pending, part) for part in self._worth_trying(pending, call, message)]
                parts = refused
            for pending in together:
                pending.is_accepted = True

    def _message(self, pending: Pending, call: Call) -> Message:
        size = pending.size if call is pending.call else len(call.keywords) + sum(map(len, call.rows))
        queue, payload = self._router.queue_for(call.task, call.queue), None
        call = msgspec.structs.replace(
            call, queue=queue, sent=call.sent + self._runtime.connect().clock.offset()
        )
        if size > INLINE_BYTES:
            body = msgspec.msgpack.encode((call.keywords, call.rows))
            payload = self._payloads.for_live_call(body, MAILBOX_SECONDS)
            call.payload, call.keywords, call.rows = payload.reference, b"", []
        limit = None if call.bulk or pending.is_accepted else pending.target.max_waiting
        where, share = (pending.target.spec.model, queue, call.priority), (call.count, call.tenant)
        message = Message(to_frame(call), *where, *share, limit, payload, call.bulk, call.variant)
        pending.messages.append(message)
        return message

    def _worth_trying(self, pending: Pending, call: Call, message: Message) -> list[Call]:
        """A limit is each call's own, so of a `Call` that was refused whole, the rows that fit go again."""
        assert message.refusal is not None
        if call.count > 1 and not isinstance(message.refusal, OverloadedError):
            return call.halves()
        self._deliver(pending, [Event(n, Kind.ERROR, message.refusal) for n in call.numbers[message.room :]])
        return [call.part(0, message.room)] if message.room else []

    def _withdraw(self, abandoned: Sequence[Pending]) -> None:
        with self._gathering:  # One that has not been sent may gain another row.
            abandoned = [pending for pending in abandoned if not pending.unanswered]
            for pending in abandoned:
                self._pending.pop(pending.block, None)
        with self._writing:
            sent = [(pending, message) for pending in abandoned for message in pending.messages]
            for together in in_rounds(sent, lambda _: 0):
                removed = self._replies.withdraw([message for _, message in together])
                for (pending, message), is_removed in zip(together, removed, strict=True):
                    self._clear_up(pending, message, is_removed=is_removed)
        self._wake_receiver()

    def _clear_up(self, pending: Pending, message: Message, *, is_removed: bool) -> None:
        self._payloads.keep(_payloads_of([message]), 0 if is_removed else GRACE_SECONDS)
        if is_removed and pending.late:
            Totals(self._runtime.connect()).count(message.model, "missed_deadlines", pending.late)
            pending.late = 0
        elif not is_removed:
            self._listens_until = time.monotonic() + GRACE_SECONDS
            self._left_over[pending.block] = _payloads_of(pending.messages)
            if pending.call.streams or pending.target.spec.is_async:
                self._replies.cancel(pending.call.first)

    # Receiving.

    def _receive_for_ever(self) -> None:
        while self._has_sent.take():
            while self._has_work():
                self._receive_or_fail()

    def _has_work(self) -> bool:
        if self._left_over and time.monotonic() >= self._listens_until:
            self._left_over.clear()
        return bool(self._spent or self._left_over or self._is_expecting())

    def _is_expecting(self) -> bool:
        return any(map(_IS_ACCEPTED, self._pending.copy().values()))

    def _receive_or_fail(self) -> None:
        """An outage is waited out. Any other error is that of every call that is out."""
        try:
            self._receive()
            return
        except REDIS_ERRORS as error:
            address = self._runtime.connect().address
            if not self._interrupted and self._pending:
                logger.warning("Redis at %s is away (%s). Calls wait for it.", address, error)
            self._interrupted = True  # A reply may have gone with the connection.
            if not is_passing(error):
                self._fail(self._accepted(), BrokerError(explanation(error, address)))
        except Exception as error:
            self._fail(self._accepted(), error)
        time.sleep(RETRY_SECONDS)

    def _receive(self) -> None:
        if self._interrupted or not self._replies.seems_intact or self._lost:
            self._send_again()
        spent = [self._spent.popleft() for _ in range(len(self._spent))]
        if not (self._pending or self._left_over):
            self._payloads.keep(spent, 0)
            return
        replies = self._replies.receive(RECEIVE_SECONDS, spent, many=len(self._pending) > 1)
        for reply in replies:
            self._accept(reply)
        if not replies and self._pending:
            with self._writing:
                self._replies.verify()
            if self._runtime.in_worker and self._runtime.loaded:
                self._end_deadlocks()
        if time.monotonic() - self._renewed >= RENEWAL_SECONDS:
            self._renewed = time.monotonic()
            if accepted := self._accepted():
                self._replies.renew(_payloads_of(message for each in accepted for message in each.messages))

    def _end_deadlocks(self) -> None:
        accepted = sorted(self._accepted(), key=lambda pending: -pending.call.sent)
        takes_turns = all(each.parents for each in accepted)
        if takes_turns and not _all_calls_wait(accepted):
            accepted = []
        since = {each.target.spec.model: each.call.sent for each in accepted}
        deadline = max((each.call.deadline for each in accepted), default=math.inf)
        if found := self._deadlocks.look(since, deadline, takes_turns=takes_turns):
            model, why = found
            for pending in accepted:
                if pending.target.spec.model == model:
                    self._fail(
                        [pending],
                        (DeadlineError if pending.call.timeout < math.inf else GpuWorkersError)(why),
                    )

    def _send_again(self) -> None:
        everything, lost = self._interrupted or not self._replies.seems_intact, self._lost
        with self._writing:  # A call may be answered before the thread that sent it has marked it accepted.
            again = [pending for pending in self._accepted() if everything or pending in lost]
        for together in in_rounds(again, lambda pending: pending.size):
            self._send(together)
        self._lost = set()
        if everything:
            self._interrupted = False
            self._replies.seems_intact = True

    def _accept(self, reply: Reply) -> None:
        events, block = reply.events, block_of(reply.events[0].number)
        self._spent += [reply.payload] if reply.payload else []
        if (pending := self._pending.get(block)) is None:
            self._spent += self._left_over.pop(block, [])
            return
        if reply.payload:
            try:
                values = msgspec.msgpack.decode(self._payloads.read(*reply.payload))
                for event, value in zip(events, values, strict=True):
                    event.value = value
            except (PayloadError, ValueError) as error:
                events = [Event(event.number, Kind.LOST, error) for event in events]
        if reply.seconds:
            self.seconds_a_call[pending.call.task] = reply.seconds
        if events[0].kind is Kind.LOST and not pending.was_lost:
            pending.was_lost = True  # Redis may have lost it, or it expired in an outage. One more try tells.
            self._lost.add(pending)
        else:
            self._deliver(pending, events)

    def _accepted(self) -> list[Pending]:
        return list(filter(_IS_ACCEPTED, self._pending.copy().values()))

    def _deliver(self, pending: Pending, events: Sequence[Event]) -> None:
        """After a crash, a row may be answered twice. Only the first answer counts."""
        unanswered = pending.unanswered
        wanted = []
        for event in events:
            if event.number in unanswered:
                wanted.append((event.number, event))
                if event.kind is not Kind.PART:
                    unanswered.discard(event.number)
        if wanted and not unanswered and self._pending.pop(pending.block, None) is not None:
            self._spent += _payloads_of(pending.messages)
        self._mailbox.deliver(wanted)

    def _fail(self, failed: Sequence[Pending], error: Exception) -> None:
        for pending in failed:
            self._deliver(pending, [Event(number, Kind.ERROR, error) for number in pending.call.numbers])
        self._abandoned.extend(failed)
        self._sending.wake()


def _all_calls_wait(accepted: Sequence[Pending]) -> bool:
    """Whether the process has nothing to do but await these. If it has, a place may yet come free."""
    waiting = {(each.parents or {}).get(number) for each in accepted for number in each.unanswered.copy()}
    return all(caller in waiting and caller.loop.is_running() for caller in running_parents.copy())


def _payloads_of(messages: Iterable[Message]) -> list[Reference]:
    return [message.payload.reference for message in messages if message.payload]
