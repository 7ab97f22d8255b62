"""The routes under /tasks and /results."""

import asyncio
from typing import Any
from urllib.parse import quote

from celery import states
from starlette.types import ASGIApp

from .arguments import read_call
from .errors import HttpError, as_http_error
from .json_values import json_response
from .request import Request
from .results import Results, Submitted
from .served import Catalog


class CallRoutes:
    def __init__(self, app: Any, catalog: Catalog) -> None:
        self._catalog = catalog
        self._results = Results(app, catalog)

    async def call(self, request: Request) -> ASGIApp:
        served = self._catalog[request.params["name"]]
        deadline = served.deadline(request.deadline())
        call = await read_call(request, served)
        if b"respond-async" in request.headers.get(b"prefer", b"").lower():
            submitted = await asyncio.to_thread(self._results.submit, served, call, deadline)
            headers = {"Location": _location(request, submitted), "Preference-Applied": "respond-async"}
            return json_response({"id": submitted.id}, 202, headers)
        return json_response({"result": await request.while_connected(served.answer(call, deadline))})

    async def result(self, request: Request) -> ASGIApp:
        found = await asyncio.to_thread(self._results.find, request.params["id"])
        answer: dict[str, Any] = {"id": found.id, "state": found.state}
        if found.state == states.SUCCESS:
            answer["result"] = found.value
        elif found.state in states.READY_STATES:
            answer |= as_http_error(found.value).body
        elif (left := found.seconds_left()) is not None and left <= 0:
            raise HttpError(504, "The call's deadline has passed with no answer.", kind="DeadlineError")
        return json_response(answer, headers={"Cache-Control": "no-store"})

    async def revoke(self, request: Request) -> ASGIApp:
        found = await asyncio.to_thread(self._results.revoke, request.params["id"])
        status = 200 if found.state in states.READY_STATES else 202
        return json_response({"id": found.id, "state": found.state}, status)


def _location(request: Request, submitted: Submitted) -> str:
    return f"{quote(request.scope.get('root_path', ''))}/results/{submitted.id}"
