"""The routes under /v1. Each request is made of live calls, so none needs a result backend."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp

from ..arguments import argument_of, by_name, weight_of
from ..errors import HttpError
from ..forms import parse_multipart
from ..json_values import dumps, json_or_text, json_response, json_weight, loads
from ..request import Request, parsed
from ..served import Catalog
from ..streaming import Events, live_stream
from . import answers
from .chat import Completion
from .requests import (
    OpenAiModel,
    calls_of,
    find_model,
    input_of,
    models_of,
    option,
    refusal,
    texts_of,
    weight,
)

Parts = AsyncGenerator[Any, None]
_LIST_FIELDS = ("include", "keywords", "languages", "timestamp_granularities")


class OpenAiRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._started = int(time.time())

    async def models(self, request: Request) -> Response:
        names = models_of(self._catalog, for_tenant=request.tenant is not None)
        return json_response({"object": "list", "data": [*map(self._described, names)]})

    async def model(self, request: Request) -> Response:
        model = find_model(self._catalog, request.params["name"], None, request.tenant)
        return json_response(self._described(model.name))

    async def chat(self, request: Request) -> ASGIApp:
        fields, size = await _read_json(request)
        model = find_model(self._catalog, fields.pop("model", None), "chat", request.tenant)
        streams = option(model, fields, "stream", (False, True))
        if type(options := fields.pop("stream_options", {})) is not dict:
            raise refusal("stream_options", "`stream_options` must be an object.")
        (call,) = await parsed(size, calls_of, model, [input_of(model, fields)], fields, request.tenant)
        completion = Completion(model, call, streams=streams)
        parts = model.served.parts(call, model.served.deadline(request.deadline()))
        if streams:
            chunks = _chunks(parts, completion, with_usage=bool(options.get("include_usage")))
            return await live_stream(request, chunks, _failure)
        await request.while_connected(_collect(parts, completion.add))
        return json_response(completion.whole())

    async def embeddings(self, request: Request) -> Response:
        fields, size = await _read_json(request)
        model = find_model(self._catalog, fields.pop("model", None), "embeddings", request.tenant)
        as_base64 = option(model, fields, "encoding_format", ("float", "base64")) == "base64"
        texts, served = texts_of(input_of(model, fields)), model.served
        request.share.take(further := weight(len(texts), fields))
        calls = await parsed(size + further // 16, calls_of, model, texts, fields, request.tenant)
        values = await request.while_connected(served.answer_all(calls, served.deadline(request.deadline())))
        return await parsed(further, lambda: answers.embeddings(model, values, as_base64=as_base64))

    async def transcriptions(self, request: Request) -> ASGIApp:
        given = await _read_form(request)
        model = find_model(self._catalog, given.pop("model", [None])[-1], "transcriptions", request.tenant)
        fields = {name: _from_form(model, name, values) for name, values in given.items()}
        streams = option(model, fields, "stream", (False, True))
        form = option(model, fields, "response_format", answers.TRANSCRIPT_FORMATS[: 2 if streams else None])
        (call,) = calls_of(model, [input_of(model, fields)], fields, request.tenant)
        transcript = answers.Transcript(model)
        parts = model.served.parts(call, model.served.deadline(request.deadline()))
        if streams:
            return await live_stream(request, _deltas(parts, transcript), _failure)
        await request.while_connected(_collect(parts, transcript.add))
        return transcript.response(form)

    def _described(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "gpuworkers"}


async def _read_json(request: Request) -> tuple[dict[str, Any], int]:
    """The fields and their size. One that is null counts as left out."""
    body = await request.body()
    request.share.take(await parsed(len(body), json_weight, body))
    if type(given := await parsed(len(body), loads, body)) is not dict:
        raise HttpError(400, "The body must be a JSON object.")
    return {name: value for name, value in given.items() if value is not None}, len(body)


async def _read_form(request: Request) -> dict[str, list[str | bytes]]:
    content_type = request.headers.get(b"content-type", b"")
    if not content_type.lower().startswith(b"multipart/form-data"):
        raise HttpError(415, "Send the file in a form, as multipart/form-data.")
    body = await request.body()
    fields = await parsed(len(body), parse_multipart, body, content_type)
    request.share.take(weight_of(fields))
    return by_name([(name.removesuffix("[]"), value) for name, value in fields])


def _from_form(model: OpenAiModel, name: str, values: list[str | bytes]) -> Any:
    if name == "file":
        if [*map(type, values)] != [bytes]:
            raise refusal("file", "`file` must be one file, and not text.")
        return values[0]
    if name in model.served.parameters:
        return argument_of(model.served, name, values)
    if name in _LIST_FIELDS or len(values) > 1:
        return values
    return json_or_text(values[0]) if name in ("stream", "temperature") else values[0]


async def _collect(parts: Parts, add: Callable[[Any], object]) -> None:
    async with aclosing(parts):
        async for part in parts:
            add(part)


async def _chunks(parts: Parts, completion: Completion, *, with_usage: bool) -> Events:
    async with aclosing(parts):
        async for part in parts:
            yield b"".join(map(_event, completion.add(part)))
    yield b"".join(map(_event, completion.last_chunks(with_usage=with_usage))) + b"data: [DONE]\n\n"


async def _deltas(parts: Parts, transcript: answers.Transcript) -> Events:
    async with aclosing(parts):
        async for part in parts:
            yield _event({"type": "transcript.text.delta", "delta": transcript.add(part)})
    yield _event({"type": "transcript.text.done", "text": transcript.text}) + b"data: [DONE]\n\n"


def _event(data: Any) -> bytes:
    return b"data: %b\n\n" % dumps(data)


def _failure(error: HttpError) -> bytes:
    return _event(answers.error_body(error))
