"""What Redis knows of a task and Flower's events do not say, in the form that its pages take."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from celery import states
from celery.events.state import Task

from ...bridge.dead import DeadLetters
from ...bridge.messages import Stored
from ...bridge.sending.revoking import id_subjects, stamp_subjects
from ...broker.connection import Broker
from ...broker.registry import Registry
from ...broker.revokes import Revokes
from ...runtime import Runtime
from ...settings.schema import ModelSettings

MOST_SEARCHED = 1000
"""Of each model's countdowns, and of its queued calls, the foremost first. Of Flower's list, the newest."""
_UNSTARTED = (states.PENDING, states.RECEIVED, states.RETRY)


def stored_task(runtime: Runtime, task_id: str) -> Any:
    """A dead letter, a countdown or a queued call, or else None."""
    with runtime.connected() as broker:
        if letter := DeadLetters(broker, runtime.payloads).get(task_id):
            story = "\n".join([*letter.history, letter.reason]).encode(errors="backslashreplace").decode()
            cause = f"A dead letter. See `gpuworkers dead show {task_id}`."
            ending = {"state": states.FAILURE, "failed": letter.time, "exception": cause, "traceback": story}
            return Task(task_id, name=letter.task, **_arguments(letter.stored), **ending)
        for model in runtime.models:
            for raw, eta in _waiting(broker, runtime.model(model), task_id):
                stored = Stored.parse_or_none(raw)
                if stored and (names := stored.names()).get("id") == task_id:
                    headers = stored.fields["headers"]
                    stamps = headers["stamps"] if isinstance(headers.get("stamps"), dict) else {}
                    is_revoked = Revokes(broker).find(model, id_subjects(task_id) + stamp_subjects(stamps))
                    # Flower offers to revoke only what is RECEIVED.
                    waiting = {"state": states.REVOKED if is_revoked else states.RECEIVED}
                    waiting["eta"] = eta or headers.get("eta")
                    return Task(task_id, name=names.get("task"), **_arguments(stored), **waiting)
    return None


async def mark_revoked(runtime: Runtime, heard: Any, tasks: Iterable[Any]) -> None:
    """A task that is back in Redis sends no event of its revoke until a worker fetches it again.

    `heard` is Flower's state, which has these tasks. That event is still to come, so none is counted here.
    """
    ours = (task for task in tasks if task.state in _UNSTARTED and task.name in runtime.tasks)
    if waiting := list(islice(ours, MOST_SEARCHED)):
        for task in await asyncio.to_thread(_revoked, runtime, waiting):
            if task.state in _UNSTARTED and task.uuid in heard.tasks:
                task.state = states.REVOKED
                heard.search_engine.upsert(task)


def _revoked(runtime: Runtime, tasks: Sequence[Any]) -> list[Any]:
    by_model: dict[str, dict[str, Any]] = defaultdict(dict)
    for task in tasks:
        by_model[runtime.tasks[task.name].model].update(dict.fromkeys(id_subjects(task.uuid), task))
    with runtime.connected() as broker:
        return [its[each] for model, its in by_model.items() for each in Revokes(broker).find(model, [*its])]


def _waiting(broker: Broker, model: ModelSettings, task_id: str) -> Iterator[tuple[bytes, str | None]]:
    """A countdown stays in its queue until a worker has seen it."""
    registry = Registry(broker)
    for due, raw in registry.scheduled(model.name, MOST_SEARCHED):
        if task_id.encode() in raw:
            yield raw, datetime.fromtimestamp(due, UTC).isoformat()
    for raw in registry.find_waiting(model.name, task_id, MOST_SEARCHED, model.queues):
        yield raw, None


def _arguments(stored: Stored | None) -> dict[str, str]:
    headers = stored.fields["headers"] if stored else {}
    return {name: str(headers.get(f"{name}repr") or "") for name in ("args", "kwargs")}
