"""Gets tasks' messages to Redis: many in a round trip, and as often as Celery's publish retry policy says."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kombu.exceptions import OperationalError
from kombu.utils.functional import retry_over_time

from ...broker import outbox
from ...broker.connection import REDIS_ERRORS, explanation
from ...broker.outage import OUTAGES
from ...broker.outbox import ROUND_BYTES, Message, in_rounds
from ...broker.payloads import GRACE_SECONDS
from ...client.live import own_copy
from ...client.sending_thread import SendingThread
from ...client.waiter import Waiter, hand_over
from ...errors import BrokerError
from ...processes.per_process import PerProcess
from ...runtime import Runtime

T = TypeVar("T")
RetryPolicy = Mapping[str, Any] | None
"""One of Celery's, or None to try once."""


class SendError(BrokerError, OperationalError):
    """Also what stock Celery raises, which callers may already catch."""


def retry_policy(app: Any) -> RetryPolicy:
    conf = app.conf
    return conf.task_publish_retry_policy if conf.task_publish_retry else None


def with_retries(runtime: Runtime, send: Callable[[], T], policy: RetryPolicy) -> T:
    """Raises `SendError`."""
    try:
        try:
            return send()
        except Exception as error:
            if policy is None:
                raise
            return _retry(send, error, policy)
    except BrokerError as error:
        raise SendError(str(error)) from error
    except REDIS_ERRORS as error:
        raise SendError(explanation(error, runtime.connect().address)) from error


def _retry(send: Callable[[], T], first: Exception, policy: Mapping[str, Any]) -> T:
    """kombu's loop takes time to set up, so it begins only after the `first` failure, and counts that too."""
    untold = [first]

    def attempt() -> T:
        if untold:
            raise untold.pop()
        return send()

    sent: T = retry_over_time(
        attempt,
        (*OUTAGES, BrokerError, *(policy.get("retry_errors") or ())),
        max_retries=policy.get("max_retries"),
        interval_start=policy.get("interval_start", 1),
        interval_step=policy.get("interval_step", 1),
        interval_max=policy.get("interval_max", 1),
    )
    return sent


def publish(runtime: Runtime, messages: Sequence[Message], policy: RetryPolicy) -> None:
    payloads = runtime.payloads
    maybe_sent: Sequence[Message] = ()

    def send() -> None:
        """If only the reply was lost, a message is queued or running, and it is too late to refuse it."""
        nonlocal maybe_sent
        broker = runtime.connect()
        withdrawn, maybe_sent = maybe_sent, messages
        for message in withdrawn:
            message.max_waiting = None
        outbox.send(broker, payloads, messages, withdrawn=withdrawn)

    try:
        with_retries(runtime, send, policy)
    except Exception:
        with suppress(*REDIS_ERRORS):
            payloads.keep([each.payload.reference for each in messages if each.payload], GRACE_SECONDS)
        raise


@dataclass(slots=True)
class Unsent:
    """The messages of a caller that waits while another thread sends them."""

    messages: list[Message]
    waiter: Waiter = field(default_factory=Waiter)
    """Is given `result` once they are sent, or else the reason why one was not."""
    result: Any = None

    def size(self) -> int:
        return sum(message.size for message in self.messages)

    def outcome(self) -> Any:
        return next((each.refusal for each in self.messages if each.refusal is not None), self.result)


class Publisher:
    """Sends one process's tasks. Those that come while another is being sent share the next round trip."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._policy = runtime, retry_policy(runtime.app)
        self._is_sending = threading.Lock()
        self._waiting: deque[Unsent] = deque()
        self._thread = PerProcess(lambda: SendingThread("publish", self._send_waiting))

    def publish(self, message: Message, policy: RetryPolicy) -> None:
        """Returns once it is sent, or has its `refusal`."""
        if policy != self._policy or (message.payload and message.payload.size >= ROUND_BYTES):
            publish(self._runtime, [message], policy)
        elif not self._waiting and self._is_sending.acquire(blocking=False):
            try:
                publish(self._runtime, [message], policy)
            finally:
                self._is_sending.release()
        else:
            self._waiting.append(unsent := Unsent([message]))
            self._thread().wake()
            unsent.waiter.take()

    def send_in_rounds(self, callers: Iterable[Unsent]) -> None:
        """Each caller hears as soon as its own round is done, and has its own copy of a shared error."""
        for together in in_rounds(callers, Unsent.size):
            messages = [message for unsent in together for message in unsent.messages]
            # Whoever has the lock may be waiting for this very send, from within a signal handler.
            has_lock = self._is_sending.acquire(blocking=False)
            try:
                publish(self._runtime, messages, retry_policy(self._runtime.app))
            except Exception as error:
                for message in messages:
                    message.refusal = own_copy(error)
            if has_lock:
                self._is_sending.release()
            hand_over([(unsent.waiter, unsent.outcome()) for unsent in together])

    def _send_waiting(self) -> None:
        self.send_in_rounds([self._waiting.popleft() for _ in range(len(self._waiting))])
