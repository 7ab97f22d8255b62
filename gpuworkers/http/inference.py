"""The routes under /v2: the Open Inference Protocol, with binary tensors. Each task is one of its models."""

import asyncio
from collections.abc import Iterable, Sequence
from importlib import metadata

from starlette.responses import Response

from ..broker.records import Holder
from ..broker.registry import Registry
from ..runtime import Runtime
from .errors import HttpError
from .inference_messages import (
    HEADER_LENGTH,
    ONLY_OUTPUT,
    calls_of,
    describe_tensor,
    parse_request,
    response,
)
from .json_values import json_response, json_weight
from .request import Request, parsed
from .schema import Takes
from .served import Catalog, ServedTask
from .versions import Versions

_HEADER_LENGTH = HEADER_LENGTH.lower().encode()


class InferenceRoutes:
    def __init__(self, runtime: Runtime, catalog: Catalog) -> None:
        self._runtime = runtime
        self._catalog = catalog
        self._versions = Versions(runtime)

    async def infer(self, request: Request) -> Response:
        served = await self._named(request)
        asked = request.deadline()
        body = await request.body()
        length = request.headers.get(_HEADER_LENGTH, b"%d" % len(body))
        if not (length.isdigit() and len(length) < 20 and int(length) <= len(body)):
            raise HttpError(400, f"{HEADER_LENGTH} must be the length of the JSON that starts the body.")
        header, binary = body[: int(length)], memoryview(body)[int(length) :]
        request.share.take(await parsed(len(header), json_weight, header))
        message = await parsed(len(header), parse_request, header)
        request.share.take(message.weight(served))
        deadline = served.deadline(message.timeout() or asked)
        calls = await parsed(len(body), calls_of, message, binary, served, request.tenant)
        values = await request.while_connected(served.answer_all(calls, deadline))
        return response(message, served, values)

    async def model(self, request: Request) -> Response:
        served = await self._named(request, to_call=False)
        result = served.result.document
        fields = result.get("properties", {}) if result.get("type") == "object" else {ONLY_OUTPUT: result}
        inputs = [
            describe_tensor(name, served.schemas[name].takes, served.is_batched and name in served.positional)
            for name in served.parameters
            if name in served.positional or name in served.required
        ]
        outputs = [
            describe_tensor(name, Takes(each), served.is_batched) for name, each in fields.items() if each
        ]
        model = {"name": served.name, "versions": await self._versions.running(served)}
        return json_response(model | {"platform": "gpuworkers", "inputs": inputs, "outputs": outputs})

    async def model_ready(self, request: Request) -> Response:
        served = await self._named(request)
        models = await self._workers([served])
        reason = _why_calls_wait(models[0]) if models else None
        return _readiness(models, name=served.name, **({"reason": reason} if reason else {}))

    async def ready(self, request: Request) -> Response:
        return _readiness(await self._workers(self._catalog))

    async def live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def server(self, request: Request) -> Response:
        version = metadata.version("gpuworkers")
        return json_response({"name": "gpuworkers", "version": version, "extensions": ["binary_tensor_data"]})

    async def _named(self, request: Request, *, to_call: bool = True) -> ServedTask:
        served = self._catalog[request.params["name"]]
        if "version" in request.params:
            await self._versions.require(served, request.params["version"], alone=to_call)
        return served

    async def _workers(self, tasks: Iterable[ServedTask]) -> list[list[Holder]]:
        """Those of each of their models."""

        def read() -> list[list[Holder]]:
            registry = Registry(self._runtime.connect())
            return [
                registry.workers(model) for model in {served.spec.model for served in tasks if served.spec}
            ]

        return [] if self._runtime.app.conf.task_always_eager else await asyncio.to_thread(read)


def _readiness(models: Sequence[Sequence[Holder]], **fields: str) -> Response:
    """The protocol says "not ready" with a 4xx. A parked worker counts, since a call would wake it."""
    ready = all(any(each.accepting or each.state == "parked" for each in workers) for workers in models)
    return json_response({**fields, "ready": ready}, 200 if ready else 400)


def _why_calls_wait(workers: Sequence[Holder]) -> str | None:
    """With no detail, since a fault's text is for the operator and may name hosts."""
    if any(each.accepting for each in workers):
        return None
    if not workers:
        return "No worker serves this task's model. Start one with `gpuworkers up`."
    if any(each.fault for each in workers):
        return "Its model's workers have a fault. `gpuworkers status` says what it is."
    if any(each.state == "loading" for each in workers):
        return "Its model is loading."
    if any(each.waiting_for for each in workers):
        return "Its model waits for room on a card."
    return "Its model is parked, or its workers are stopping."
