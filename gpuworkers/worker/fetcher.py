"""Carries out the state machine's exchanges with Redis: one round trip a batch, under load."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import cast

from ..broker.connection import REDIS_ERRORS
from ..broker.doorbell import Doorbell
from ..broker.inbox import Inbox, Requeue
from ..broker.keys import ANNOUNCED_MARK, NEWS_SECONDS
from ..broker.payloads import GRACE_SECONDS
from ..calls.call import Attempts
from ..calls.payload import Reference
from ..runtime import Runtime
from ..scheduling.deadlines import first_shed
from .commands import Exchange
from .delivery import Delivery, Ending, Reason, Return, ReturnCause, throttled
from .events import Event, Exchanged, ExchangeFailed, HandedOn
from .intake import Intake
from .passing_on import PassingOn

FALSE_ALARM_SECONDS = 0.002
"""The pause after a ring for a message that another worker got, so that idle workers do not stampede."""
OTHERS_VARIANTS_SECONDS = 0.005
"""That pause, while the calls that wait are left to the workers that hold their variants."""
GIVE_WAY_SECONDS = 0.0005
"""How long an idle model has this thread's core, to start on what has just been fetched."""
LOOK_SECONDS = 0.15
"""The least time between an idle worker's looks for what rings no bell."""
MOST_NOTES = 20
MOST_LANES = 16


class Fetcher:
    """Owns the inbox and the doorbell. It runs on a thread of its own, which may wait on Redis."""

    def __init__(
        self,
        runtime: Runtime,
        inbox: Inbox,
        intake: Intake,
        code_label: str,
        hostname: str,
        post: Callable[[Event], None],
    ) -> None:
        self._payloads = runtime.payloads
        self._doorbell = Doorbell(runtime.connect(), inbox.holder)
        self._inbox = inbox
        self._intake = intake
        self._passing_on = PassingOn(runtime, inbox)
        self._code_label = code_label
        self._hostname = hostname
        self._post = post
        self._countdown_ends: float | None = None
        self._pause = 0.0
        self._quiet_until = self._looked = 0.0
        self._spent: list[Reference] = []

    def exchange(self, command: Exchange) -> None:
        doorbell, turns = self._doorbell, {throttled(name): most for name, most in command.turns.items()}
        try:
            self._release(command)
            doorbell.has_rung, waiting = False, None
            if seconds := command.wait and self._time_to_wait(command.wait):
                if self._may_skip(command) or self._inbox.must_survey(command.appetite):
                    doorbell.wait(self._inbox.watched(turns), seconds)
                else:
                    waiting = doorbell.wait_ahead(self._inbox.watched(turns), seconds)
            if not doorbell.has_rung and self._would_find_nothing(command, [self._code_label, *turns]):
                self._pause = 0.0
                self._post(Exchanged())
                return
            self._quiet_until, self._looked = 0.0, time.monotonic()
            fetch = self._inbox.exchange(
                [delivery.tag for delivery in command.acks],
                command.wanted,
                {self._code_label: command.wanted, **turns},
                whole_batch=command.takes_whole_batch,
                steal=command.steals,
                appetite=command.appetite,
                ahead=waiting,
            )
        except REDIS_ERRORS as error:
            self._doorbell.reset()
            self._quiet_until = 0.0
            self._post(ExchangeFailed(f"{type(error).__name__}: {str(error).rstrip('.')}"))
            return
        now = time.monotonic()
        if command.wanted:
            self._countdown_ends = None if fetch.next_due is None else now + fetch.next_due
            pause = OTHERS_VARIANTS_SECONDS if fetch.met_variants else FALSE_ALARM_SECONDS
            self._pause = pause if doorbell.has_rung and not fetch.messages else 0.0
        if fetch.is_quiet:
            self._quiet_until = self._countdown_ends or math.inf
        offset = now - fetch.clock
        deliveries = self._admitted(fetch.messages, offset, command.batch)
        if self._inbox.extra_queues:
            deliveries = self._passing_on.without_others(deliveries)
        if fetch.has_revokes:
            self._intake.look_up_revokes(deliveries)
        newest = self._newest_behind(deliveries, now) + offset if fetch.is_full else -math.inf
        self._post(Exchanged(deliveries, fetch.is_full, newest=newest))
        if doorbell.has_rung and deliveries:
            time.sleep(GIVE_WAY_SECONDS)
            doorbell.prepare(self._inbox.watched(turns))
        # A message that was handed on still needs its payload, and that of a live call is its sender's.
        calls = (delivery.call for delivery in command.acks if delivery.tag not in fetch.disowned)
        self._spent += [call.payload for call in calls if call and call.payload and not call.mailbox]
        if self._spent:
            with suppress(*REDIS_ERRORS):
                self._payloads.keep(self._spent, GRACE_SECONDS)
                self._spent = []

    def _admitted(self, messages: Mapping[str, bytes], offset: float, batch: int) -> list[Delivery]:
        """It gives up the GIL after each batch's worth. Else a quick model would wait for the whole fetch."""
        deliveries: list[Delivery] = []
        for tag, element in messages.items():
            if deliveries and len(deliveries) % batch == 0:
                time.sleep(0)
            announced = element.endswith(ANNOUNCED_MARK)
            deliveries.append(self._intake.admit(tag, element, offset, announced=announced))
        return deliveries

    def _newest_behind(self, deliveries: Sequence[Delivery], now: float) -> float:
        """It costs a round trip, so Redis is asked only when a call might be shed."""
        tags = [each.tag for each in deliveries if now >= first_shed(each.available, each.deadline)]
        with suppress(*REDIS_ERRORS):
            return self._inbox.newest_behind(tags[:MOST_LANES]) if tags else -math.inf
        return -math.inf

    def _would_find_nothing(self, command: Exchange, labels: Sequence[str]) -> bool:
        """Spares Redis an idle worker's fetches, at the price of one command now and then."""
        if not self._may_skip(command):
            return False
        if (now := time.monotonic()) - self._looked < LOOK_SECONDS:
            return True
        last_look, self._looked = self._looked, now
        return not self._inbox.has_news(labels) and time.monotonic() - last_look < NEWS_SECONDS

    def _may_skip(self, command: Exchange) -> bool:
        """Whether it has nothing to release, and the last fetch found all quiet."""
        releases = command.acks or command.returns or command.dead_letters or command.lapse
        return not releases and bool(command.wait and command.steals) and time.monotonic() < self._quiet_until

    def _time_to_wait(self, seconds: float) -> float:
        if self._pause:
            time.sleep(self._pause)
        if self._countdown_ends is None:
            return seconds
        return max(0.0, min(seconds, self._countdown_ends - time.monotonic()))

    def _release(self, command: Exchange) -> None:
        if command.lapse is not None:
            self._doorbell.reset()
            if command.lapse.reaped:
                self._post(HandedOn(self._inbox.disowned()))
            else:
                self._inbox.restore()
        returns = sorted(command.returns, key=lambda each: int(each.delivery.tag.partition(":")[0]))
        if aside := {each.delivery.tag: each.side_queue for each in returns if each.side_queue}:
            self._inbox.set_aside(aside, {each.delivery.tag for each in returns if _was_announced(each)})
        if requeues := [self._requeue(each) for each in returns if not each.side_queue]:
            self._inbox.give_back(requeues)
            if delays := [time.monotonic() + each.delay for each in requeues if each.delay]:
                self._countdown_ends = min(self._countdown_ends or delays[0], *delays)
        for ending in command.dead_letters:
            self._inbox.dead_letter(
                ending.delivery.tag, *self._intake.dead_letter(ending, self._last_notes(ending))
            )

    def _requeue(self, returned: Return) -> Requeue:
        delivery, announced = returned.delivery, _was_announced(returned)
        if not returned.history or delivery.call is None:
            return Requeue(delivery.tag, returned.delay, announced=announced)
        notes = self._notes(delivery, returned.note)
        attempts = cast(Attempts, {**delivery.call.attempts, **returned.history, "events": notes})
        elements = self._intake.rewritten(delivery, attempts, in_halves=returned.cause is ReturnCause.SUSPECT)
        return Requeue(delivery.tag, returned.delay, elements, announced=announced)

    def _last_notes(self, ending: Ending) -> list[str]:
        is_crash = ending.reason is Reason.CRASHED
        note = f"the model process {ending.detail.how} while this ran alone" if is_crash else None
        return self._notes(ending.delivery, note)

    def _notes(self, delivery: Delivery, note: str | None) -> list[str]:
        added = [f"{time.strftime('%Y-%m-%d %H:%M:%S %z')}: on {self._hostname}, {note}"] if note else []
        earlier = delivery.call.attempts.get("events", []) if delivery.call else []
        return [each.encode(errors="replace").decode() for each in (*earlier, *added)][-MOST_NOTES:]


def _was_announced(returned: Return) -> bool:
    return returned.cause not in (ReturnCause.NOT_DUE, ReturnCause.OTHER_CODE)
