"""The routes under /tasks and /results."""

import asyncio
from dataclasses import replace
from typing import Any

from celery import states
from starlette.responses import Response
from starlette.types import ASGIApp

from .arguments import read_call
from .errors import as_http_error
from .events import ENDED, EventStream, position
from .json_values import json_response
from .request import Request
from .results import Results
from .served import Catalog


class CallRoutes:
    def __init__(self, app: Any, catalog: Catalog) -> None:
        self._catalog = catalog
        self._results = Results(app, catalog)

    async def call(self, request: Request) -> ASGIApp:
        served = self._catalog[request.params["name"]]
        deadline = served.deadline(request.deadline())
        call = await read_call(request, served)
        later = b"respond-async" in request.headers.get(b"prefer", b"").lower()
        if not later and b"text/event-stream" not in request.headers.get(b"accept", b""):
            return json_response({"result": await request.while_connected(served.answer(call, deadline))})
        if not later:
            request.share.open_stream()
        submitted = await asyncio.to_thread(self._results.submit, served, call, deadline)
        headers = {"Location": f"{request.prefix}/results/{submitted.id}"}
        if later:
            return json_response({"id": submitted.id}, 202, headers | {"Preference-Applied": "respond-async"})
        request.share.release_bytes()
        return EventStream(request, submitted, revoke_if_left=True, headers=headers)

    async def stream(self, request: Request) -> ASGIApp:
        last_seen = request.header(b"last-event-id")
        if last_seen == ENDED:
            return Response(status_code=204)
        run, after = position(last_seen)
        request.share.open_stream()
        found = await asyncio.to_thread(self._results.find, request.params["id"])
        return EventStream(request, replace(found, value=None), run, after)

    async def result(self, request: Request) -> ASGIApp:
        found = await asyncio.to_thread(self._results.find, request.params["id"])
        answer: dict[str, Any] = {"id": found.id, "state": found.state}
        if found.state == states.SUCCESS:
            answer["result"] = found.value
        elif found.state in states.READY_STATES:
            answer |= as_http_error(found.value, from_task=True).body
        elif overdue := found.overdue():
            raise overdue
        return json_response(answer, headers={"Cache-Control": "no-store"})

    async def revoke(self, request: Request) -> ASGIApp:
        found = await asyncio.to_thread(self._results.revoke, request.params["id"])
        status = 200 if found.state in states.READY_STATES else 202
        return json_response({"id": found.id, "state": found.state}, status)
