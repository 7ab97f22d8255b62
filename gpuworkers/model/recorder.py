"""Records what became of each call: through Celery's own tracer, or as a reply to an `imap`."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from traceback import format_exc, format_exception_only
from typing import Any

from celery import states
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, TaskPredicate
from kombu.utils import json
from kombu.utils.encoding import safe_repr

from ..broker.messages import Chunk
from ..broker.outage import through_outage
from ..broker.results import ResultWriter
from ..broker.streams import STREAM_SECONDS, Reply, describe_error, send_reply
from ..client.body import Body, traced_call
from ..errors import PayloadError
from ..runtime import Runtime
from ..values.envelope import Packer, brief
from .caller import Item
from .protocol import Kind, Outcome

logger = logging.getLogger(__name__)

_KINDS = {states.RETRY: Kind.RETRIED, states.IGNORED: Kind.IGNORED}


class Recorder:
    """Stores outcomes. The thread that stores uses it for batches, and the main thread for single calls."""

    def __init__(self, runtime: Runtime, hostname: str) -> None:
        self._runtime = runtime
        self._hostname = hostname
        self._tracers: dict[str, Callable[..., Any]] = {}
        self._model_seconds = 0.0
        trace.saferepr = _result_text  # Celery formats every result, and NumPy takes 1 ms for a vector.

    def together(self, task: Any) -> AbstractContextManager[None]:
        return ResultWriter.of(task.backend).together()

    def mark_started(self, task: Any, requests: Sequence[dict[str, Any]], pid: int) -> None:
        """For `track_started`. The tracer does the same, but sees a batch only after it has run."""
        where = {"pid": pid, "hostname": self._hostname}
        with suppress(Exception), self.together(task):  # A refusal is reported when the result meets it.
            for request in requests:
                if not request.get("ignore_result"):
                    task.backend.store_result(request["id"], where, states.STARTED, request=Context(request))

    def trace(self, task: Any, request: dict[str, Any], body: Body) -> Outcome:
        """Let Celery do all that it does around a task: states, signals, retries, links and chords."""
        writer = ResultWriter.of(task.backend)
        if task.name not in self._tracers:
            clock = time.monotonic if self._runtime.tasks[task.name].batch is None else self._batch_clock
            self._tracers[task.name] = trace.build_tracer(
                task.name, task, hostname=self._hostname, app=self._runtime.app, monotonic=clock
            )
        writer.watch(request["id"])
        token = traced_call.set((request["id"], body))
        try:
            value, info, runtime, text = self._tracers[task.name](
                request["id"], request["args"], request["kwargs"], request
            )
        except Reject as rejection:
            return Outcome(Kind.REQUEUED if rejection.requeue else Kind.REJECTED, safe_repr(rejection))
        except Exception as error:  # From a handler, an errback or the backend. The function has had its run.
            logger.exception("Finishing %s[%s] raised %s.", task.name, request["id"], described(error))
            context = Context(request)
            wanted = task.store_errors_even_if_ignored or not trace.get_actual_ignore_result(task, context)
            if wanted and not writer.ensure_ended(context, RuntimeError(described(error))):
                return Outcome(Kind.UNSTORED, described(error))
            return Outcome(Kind.FAILED, described(error), format_exc(), failed_items=1)
        finally:
            traced_call.reset(token)
        if info is None:
            return Outcome(Kind.SUCCEEDED, text or "", runtime=runtime or 0.0)
        raised, traceback = info.retval, str(getattr(value, "traceback", ""))
        if info.state == states.REJECTED:
            return Outcome(
                Kind.REQUEUED if raised.requeue else Kind.REJECTED, safe_repr(raised.reason), traceback
            )
        if info.state == states.RETRY:
            raised = raised.exc
        kind = _KINDS.get(info.state, Kind.FAILED)
        return Outcome(kind, safe_repr(raised), traceback, failed_items=int(kind is Kind.FAILED))

    def replay(self, task: Any, request: dict[str, Any], item: Item, seconds: float) -> Outcome:
        """Trace a call whose batch has run already."""

        def body(*_: Any) -> Any:
            self._model_seconds += seconds
            return self.value_of(task, request, item)

        return self.trace(task, request, body)

    def value_of(self, task: Any, request: dict[str, Any], item: Item) -> Any:
        if item.error is None:
            return item.value
        if isinstance(item.error, PayloadError):
            # A late duplicate finds its payload gone. That is no failure of a task that has succeeded.
            with suppress(NotImplementedError, AttributeError):
                if task.backend.get_state(request["id"]) == states.SUCCESS:
                    raise Ignore
        raise _with_text(item.error)

    def reply(self, chunk: Chunk, items: Sequence[Item], seconds: float) -> Outcome:
        try:
            return self._reply(chunk, items, seconds)
        except Exception as error:
            # Some value cannot be sent. If none is to blame, they all share the error.
            blamed = [item for item in items if item.error is None and _cannot_be_sent(item)]
            for item in [] if blamed else items:
                item.error = error
            return self._reply(chunk, items, seconds)

    def _reply(self, chunk: Chunk, items: Sequence[Item], seconds: float) -> Outcome:
        runtime = self._runtime
        packer = runtime.payloads.packer()
        values = [packer.pack(item.value) if item.error is None else None for item in items]
        errors = {
            str(i): describe_error(_with_text(item.error))
            for i, item in enumerate(items)
            if item.error is not None
        }
        payload = through_outage(lambda: runtime.payloads.store(packer, STREAM_SECONDS))
        reply = Reply(chunk["first"], values, errors, seconds, payload)
        through_outage(lambda: send_reply(runtime.connect(), runtime.payloads, chunk["stream"], reply))
        text = f"<{len(items)} items, {len(errors)} failed>"
        return Outcome(Kind.SUCCEEDED, text, runtime=seconds, failed_items=len(errors))

    def _batch_clock(self) -> float:
        """Jumps by the batch's time within each traced body, so that Celery logs the true runtime."""
        return time.monotonic() + self._model_seconds


def _with_text(error: Exception) -> Exception:
    """Only an exception's `args` reach the caller, and TensorFlow's errors keep their text elsewhere."""
    with suppress(Exception):  # An exception's own `__str__` may raise.
        if not error.args and not isinstance(error, TaskPredicate) and (text := str(error)):
            error.args = (text,)
    return error


def described(error: Exception) -> str:
    """Not its `repr`, which for redis-py's errors leaves the message out."""
    return "".join(format_exception_only(error)).strip()


def _result_text(value: Any, limit: int) -> str:
    with suppress(Exception):  # A `__repr__` that raises must not turn a stored success into a failure.
        return brief(value, limit)
    return f"<{type(value).__name__}>"


def _cannot_be_sent(item: Item) -> bool:
    try:
        json.dumps(Packer(None).pack(item.value))
    except Exception as error:
        item.error = error
    return item.error is not None
