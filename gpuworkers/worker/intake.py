"""Turns a fetched message into a `Delivery`. Whatever is wrong with a message ends here, as its refusal."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import ValidationError, structs

from ..calls.call import Attempts, Call, from_frame, is_frame, to_frame
from ..errors import PayloadError, TaskCrashedError
from ..runtime import Runtime
from ..scheduling.blame import LOST_LEASE_LIMIT, LOST_LEASES_BEFORE_ISOLATION
from .code_versions import CodeVersions
from .delivery import Delivery, Ending

TimeLimits = tuple[float | None, float | None]
"""The hard time limit and the soft one."""


class Intake(ABC):
    """Reads frames. The bridge adds Celery's messages, which it reads into the same `Call`.

    It runs on the thread that fetches, since reading a Celery message may run a user's code.
    """

    def __init__(self, runtime: Runtime, model: str, versions: CodeVersions) -> None:
        self._specs = {spec.name: spec for spec in runtime.tasks_of(model)}
        self._versions = versions

    def admit(self, tag: str, element: bytes, clock_offset: float, *, announced: bool) -> Delivery:
        """`clock_offset` turns a time by Redis's clock, which all hosts share, into a monotonic one."""
        try:
            if not is_frame(element):
                return self._admit_message(tag, element, clock_offset, announced=announced)
            call = from_frame(element)
            if elsewhere := self._elsewhere(tag, element, call):
                return elsewhere
            return self._delivery(tag, element, call, clock_offset, self._check_live(call))
        except RecursionError:
            refusal: Exception = PayloadError("The arguments are nested too deeply. Flatten them.")
        except ValidationError as error:
            refusal = ValueError(f"it is malformed: {error}")
        except (Exception, SystemExit) as error:
            refusal = error if isinstance(error, Exception) else RuntimeError(repr(error))
        return Delivery(tag=tag, element=element, refusal=refusal)

    def rewritten(self, delivery: Delivery, attempts: Attempts, *, in_halves: bool) -> list[bytes]:
        """What goes back to the queue in the place of a message. Halves share its payload."""
        assert delivery.call is not None
        if not delivery.call.mailbox:
            return [self._rewritten_message(delivery.element, attempts)]
        call = structs.replace(delivery.call, attempts=attempts)
        return list(map(to_frame, call.halves() if in_halves and call.count > 1 else [call]))

    @abstractmethod
    def look_up_revokes(self, deliveries: Sequence[Delivery]) -> None:
        """Redis has revokes for this model, which `Host.revoked` must know of."""

    @abstractmethod
    def dead_letter(self, ending: Ending, notes: Sequence[str]) -> tuple[str, str]:
        """Keep the message's payload for good, and return the dead letter's id and its text."""

    @abstractmethod
    def _admit_message(
        self, tag: str, element: bytes, clock_offset: float, *, announced: bool
    ) -> Delivery: ...

    @abstractmethod
    def _rewritten_message(self, element: bytes, attempts: Attempts) -> bytes: ...

    @abstractmethod
    def _check_live(self, call: Call) -> TimeLimits:
        """Raises unless the app takes this call."""

    def _elsewhere(self, tag: str, element: bytes, call: Call) -> Delivery | None:
        label = self._versions.elsewhere(tag, call.task, call.arity, call.names)
        return Delivery(tag=tag, element=element, other_code=label) if label else None

    def _delivery(
        self, tag: str, element: bytes, call: Call, offset: float, limits: TimeLimits, **more: Any
    ) -> Delivery:
        spec, attempts, (hard, soft) = self._specs[call.task], call.attempts, limits
        is_isolated = call.lost_leases >= LOST_LEASES_BEFORE_ISOLATION
        suspect_limit = 1 if is_isolated else attempts.get("limit") and max(1, attempts["limit"])
        if call.lost_leases >= LOST_LEASE_LIMIT:
            more["refusal"] = TaskCrashedError(
                f"{call.lost_leases} workers died or were cut off while they held a call of {spec.name}, so "
                "it may be what kills them. Check their logs, and `gpuworkers dead list`."
            )
        return Delivery(
            tag=tag,
            element=element,
            call=call,
            clock_offset=offset,
            name=spec.name,
            key=tag
            if call.is_whole_batch
            else (spec.name, hard, soft, suspect_limit, call.key, call.variant),
            variant=call.variant,
            priority=call.priority,
            items=call.count,
            is_live=bool(call.mailbox),
            is_whole_batch=call.is_whole_batch,
            streams=spec.streams,
            cost=call.cost,
            is_async=spec.is_async,
            budget=None if spec.is_async else spec.cost and spec.within_budget,
            prepares=bool(spec.prepare or spec.cost),
            max_wait=spec.max_wait,
            hard_limit=hard and float(hard),
            soft_limit=soft and float(soft),
            available=min(call.sent + offset, time.monotonic()) if call.mailbox else call.sent + offset,
            deadline=call.deadline + offset,
            suspect_limit=suspect_limit or None,
            crashes=attempts.get("crashes", 0),
            unstored=attempts.get("unstored", 0),
            requeues=attempts.get("requeues", 0),
            chord_reruns=attempts.get("chord_reruns", 0),
            **more,
        )
