"""Embeddings, transcripts and errors, in OpenAI's forms."""

import base64
import html
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from starlette.responses import Response

from ..errors import HttpError
from ..json_values import dumps, json_response
from .requests import OpenAiModel, refusal

TRANSCRIPT_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: HttpError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    code = error.body.get("type", "invalid_api_key" if error.status == 401 else None)
    told = {"message": error.body["error"], "type": kind, "param": error.body.get("argument"), "code": code}
    return {"error": told}


def error_response(error: HttpError) -> Response:
    headers = dict(error.headers or {})
    if error.status in (500, 504):  # The clients would run it twice more, and a task has its own retries.
        headers["X-Should-Retry"] = "false"
    return json_response(error_body(error), 400 if error.status == 422 else error.status, headers)


def embeddings(model: OpenAiModel, values: Sequence[Any], *, as_base64: bool) -> Response:
    data = [
        {"object": "embedding", "index": index, "embedding": _vector(model, value, as_base64)}
        for index, value in enumerate(values)
    ]
    # The protocol requires it here, and only the task could count.
    usage = {"prompt_tokens": 0, "total_tokens": 0}
    return json_response({"object": "list", "data": data, "model": model.name, "usage": usage})


def _vector(model: OpenAiModel, value: Any, as_base64: bool) -> Any:
    with suppress(ValueError):
        vector = np.asarray(value)
        if vector.ndim == 1 and vector.dtype.kind in "biuf":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector
    raise HttpError(500, f"{model.served.name} must return one vector for each text: a flat list of numbers.")


class Transcript:
    """Joins what a task yields or returns. Texts and lists add up, and of any other key the last counts."""

    def __init__(self, model: OpenAiModel) -> None:
        self._model = model
        self._texts: list[str] = []
        self._details: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def add(self, value: Any) -> str:
        """Returns its text."""
        given = value if type(value) is dict else {"text": value}
        if type(text := given.get("text")) is not str:
            raise HttpError(500, f"{self._model.served.name} must give text, or a dict with `text`.")
        self._texts.append(text)
        for key, detail in given.items():
            if type(detail) is list and type(self._details.get(key)) is list:
                self._details[key] += detail
            else:
                self._details[key] = detail
        return text

    def response(self, form: str) -> Response:
        is_tasks_own = "response_format" in self._model.served.parameters
        if form == "verbose_json" and len(self._details) < 2 and not is_tasks_own:
            raise self._lacking(form, "only text")
        if form.endswith("json"):
            return json_response(self._details | {"text": self.text})
        if form == "text" or (is_tasks_own and "segments" not in self._details):
            return Response(self.text, media_type="text/plain")
        try:  # Through JSON, since a time may be a NumPy number.
            segments = msgspec.json.decode(dumps(self._details.get("segments")), type=list[_Segment])
        except msgspec.ValidationError:
            raise self._lacking(form, "no `segments` with `start`, `end` and `text`") from None
        return Response(_subtitles(segments, form), media_type="text/vtt" if form == "vtt" else "text/plain")

    def _lacking(self, form: str, what: str) -> HttpError:
        message = f"{self._model.served.name} gave {what}, so there is no {form}. Ask for json or text."
        return refusal("response_format", message, "unsupported_value")


class _Segment(msgspec.Struct):
    start: float
    end: float
    text: str


def _subtitles(segments: Sequence[_Segment], form: str) -> str:
    def stamp(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text if form == "vtt" else text.replace(".", ",")

    cues = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, each in enumerate(segments, 1):
        text = " ".join(each.text.split())  # An empty line would end the cue.
        if form == "vtt":
            text = html.escape(text, quote=False)
        cues.append(f"{number}\n{stamp(each.start)} --> {stamp(each.end)}\n{text}\n\n")
    return "".join(cues)
