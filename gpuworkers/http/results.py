"""Calls that outlive their request. A caller reaches only those that came in through a server like this.

Such a call's id is `http-TASK-RANDOM`, where TASK is a digest of the task's name. No other task has an id
of that form, and any server of the same app can check one, so servers share nothing but Redis. The id of
a tenant's call ends in a digest of the tenant's name, and a tenant reaches no other id.
"""

import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend

from ..bridge.results.backend import unopened_meta
from ..errors import DeadlineError
from .errors import HttpError
from .served import CallArgs, Catalog, ServedTask

_ID = re.compile(r"http-([0-9a-f]{16})-[0-9a-f]{32}(-[0-9a-f]{32})?")
_ACCEPTED = "gpuworkers_accepted"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Submitted:
    result: Any
    """Its `GpuResult`."""
    served: ServedTask
    state: str = states.PENDING
    value: Any = None
    """Its result or its exception, once it has ended, if that was asked for."""
    deadline: float | None = None
    """In seconds since the epoch. It is known until a worker stores a state."""

    @property
    def id(self) -> str:
        return str(self.result.id)

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.time()

    def overdue(self) -> DeadlineError | None:
        """With no worker, nobody stores the error."""
        if self.deadline is None or time.time() < self.deadline:
            return None
        return DeadlineError(f"This call of {self.served.name} had no answer by its deadline.")


class Results:
    """Its methods block on the result backend. Any thread may use it."""

    def __init__(self, app: Any, catalog: Catalog) -> None:
        self._app = app
        self._tasks = {_digest(served.name): served for served in catalog}

    def submit(
        self, served: ServedTask, call: CallArgs, seconds: float | None, tenant: str | None
    ) -> Submitted:
        if self._app.conf.task_always_eager:
            return Submitted(served.send(call, seconds), served)
        backend = self._backend()
        task_id = f"http-{_digest(served.name)}-{secrets.token_hex(16)}{_suffix(tenant)}"
        deadline = None if seconds is None else time.time() + seconds
        # Celery calls every unknown id PENDING. This tells a waiting call from one that never was.
        backend.store_result(task_id, {_ACCEPTED: _FORMAT_VERSION, "deadline": deadline}, states.PENDING)
        try:
            result = served.send(call, seconds, task_id)
        except Exception as error:
            with suppress(Exception):
                backend.forget(task_id)
            raise served.explain(call, error) from None
        return Submitted(result, served, deadline=deadline)

    def find(self, task_id: str, tenant: str | None, *, with_value: bool = False) -> Submitted:
        match = _ID.fullmatch(task_id)
        if (
            match
            and (tenant is None or match[2] == _suffix(tenant))
            and (served := self._tasks.get(match[1]))
        ):
            backend = self._backend()
            meta = (
                backend.get_task_meta(task_id, cache=False) if with_value else unopened_meta(backend, task_id)
            )
            state, value = meta["status"], meta["result"]
            result = served.task.AsyncResult(task_id)
            if state != states.PENDING:
                return Submitted(result, served, state, value if with_value else None)
            if isinstance(value, dict) and _ACCEPTED in value:
                return Submitted(result, served, state, deadline=value.get("deadline"))
        raise HttpError(404, "No call has this id. It was not sent over HTTP, or its result has expired.")

    def revoke(self, task_id: str, tenant: str | None) -> Submitted:
        found = self.find(task_id, tenant)
        if found.state not in states.READY_STATES:
            self._app.control.revoke(task_id)
        return found

    def _backend(self) -> Any:
        if isinstance(backend := self._app.backend, DisabledBackend):
            raise HttpError(501, "The app keeps no results, so a call cannot outlive its request.")
        return backend


def _suffix(tenant: str | None) -> str:
    return "" if tenant is None else f"-{sha256(tenant.encode()).hexdigest()[:32]}"


def _digest(name: str) -> str:
    return sha256(name.encode()).hexdigest()[:16]
