"""What Celery asks of a producer as it sends a task, and how a result learns of its ending."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from celery import states


class NoConnection:
    """All that `send_task` asks of a producer's connection."""

    recoverable_connection_errors = ()

    def _reraise_as_library_errors(self) -> AbstractContextManager[None]:
        return nullcontext()


def event_dispatcher(app: Any) -> Any:
    """The one that publishes `task-sent`."""
    return app.amqp._event_dispatcher


def tell_result(result: Any, meta: dict[str, Any], *, quietly: bool = False) -> None:
    """Give an `AsyncResult` what its backend has stored. It keeps that only if it is a final state.

    `quietly` leaves a promise that has no callbacks for `fulfil`. A fulfilled promise and its result are a
    cycle, which keeps the value in memory until the next garbage collection.
    """
    promise = result.on_ready
    if not quietly or promise._svpending is not None or promise._lvpending:
        result._maybe_set_cache(meta)
    elif meta["status"] in states.READY_STATES:
        result._set_cache(meta)


def fulfil(result: Any) -> None:
    """For a result that has ended."""
    if not result.on_ready.ready:
        result.on_ready(result)


def own_options(task: Any) -> dict[str, Any]:
    """Those of `apply_async` that a task has as attributes. Each is there, if only as None."""
    options: dict[str, Any] = task._get_exec_options()
    return options
