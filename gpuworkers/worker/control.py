"""Celery's remote control, for tasks that its own consumer never sees. It runs on Celery's main thread."""

from collections.abc import Callable
from typing import Any

from celery.platforms import signals
from celery.utils.functional import maybe_list
from celery.worker import state as celery_state
from celery.worker.control import Panel, ok

from ..broker.keys import shared_queue
from ..client.router import queue_named
from .engine import Engine
from .revokes import has_stamp
from .task import Task


def install(engine: Engine) -> None:
    stock_revoke, stock_revoke_by_stamps = Panel.data["revoke"], Panel.data["revoke_by_stamped_headers"]

    def requests(tasks: tuple[Task, ...]) -> list[Any]:
        return [task.delivery.request for task in tasks]

    def end(matches: Callable[[Any], bool], terminate: bool, signal: str | int | None) -> list[str]:
        """Returns the ids of the matching tasks that the worker holds."""
        snapshot = engine.snapshot()
        engine.revoke(matches, signals.signum(signal or "SIGTERM") if terminate else None)
        return [
            str(request.id) for request in requests(snapshot.active + snapshot.waiting) if matches(request)
        ]

    def revoke(panel: Any, task_id: Any, terminate: bool = False, signal: Any = None, **_: Any) -> Any:
        """The engine hears first, since Celery goes on to write each id to a backend that may be slow."""
        ids = {str(each) for each in maybe_list(task_id) or ()}
        celery_state.revoked.update(ids)
        held = end(lambda request: str(request.id) in ids, terminate, signal)
        reply = stock_revoke(panel, list(ids))
        return ok(f"terminate: {', '.join(held) or 'tasks unknown'}") if terminate else reply

    def revoke_by_stamps(
        panel: Any, headers: Any, terminate: bool = False, signal: Any = None, **_: Any
    ) -> Any:
        stamps = dict(each.split("=")[:2] for each in headers) if isinstance(headers, list) else headers
        reply = stock_revoke_by_stamps(panel, stamps)
        held = end(lambda request: has_stamp(request, stamps), terminate, signal)
        return ok(f"headers {stamps} {'revoked' if held else 'were not terminated'}") if terminate else reply

    def active(panel: Any, safe: bool = False, **_: Any) -> list[dict[str, Any]]:
        return [request.info(safe=safe) for request in requests(engine.snapshot().active)]

    def reserved(panel: Any, **_: Any) -> list[dict[str, Any]]:
        return [request.info() for request in requests(engine.snapshot().waiting)]

    def query_task(panel: Any, ids: Any, **_: Any) -> dict[str, Any]:
        snapshot = engine.snapshot()
        return {
            str(request.id): (state, request.info())
            for state, tasks in (("reserved", snapshot.waiting), ("active", snapshot.active))
            for request in requests(tasks)
            if str(request.id) in map(str, maybe_list(ids))
        }

    def active_queues(panel: Any, **_: Any) -> list[dict[str, Any]]:
        own = engine.registration.describe().queue
        names = [own, shared_queue(engine.options.model.name), *engine.options.queues]
        return [dict(queue_named(name).as_dict(recurse=True)) for name in names if name]

    Panel.data.update(
        revoke=revoke,
        terminate=lambda panel, signal, task_id, **_: revoke(panel, task_id, terminate=True, signal=signal),
        revoke_by_stamped_headers=revoke_by_stamps,
        active=active,
        dump_active=active,
        reserved=reserved,
        dump_reserved=reserved,
        query_task=query_task,
        active_queues=active_queues,
    )
