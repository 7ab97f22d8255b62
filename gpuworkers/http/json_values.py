"""JSON in and out. What comes in is only ever plain data: no key of it has a meaning here."""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from starlette.responses import Response

from ..settings.units import KiB
from .errors import HttpError
from .limits import BYTES_A_VALUE, JSON_DEPTH, JSON_VALUES

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_SEPARATORS = bytes(set(range(256)) - set(b",[{"))
_FLAT_BYTES = 256 * KiB
_NOT_FINITE = {None: math.nan, "NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def json_weight(text: bytes) -> int:
    """The bytes to allow for the values that parsing would make, found without making them."""
    if len(text) < _FLAT_BYTES and b"[" not in text and text.find(b"{", 1) < 0:
        return 0
    count = len(text.translate(None, _NOT_SEPARATORS))
    if count > JSON_VALUES:  # Some may be inside strings.
        count = len(_STRING.sub(b"", text, count=2 * JSON_VALUES).translate(None, _NOT_SEPARATORS))
    if count > JSON_VALUES:
        raise HttpError(
            413, f"The JSON has over {JSON_VALUES:,} values. Send large data as a file, or a binary tensor."
        )
    return count * BYTES_A_VALUE


def loads(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise HttpError(422, f"The JSON is nested over {JSON_DEPTH} deep. Flatten it.") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise HttpError(400, f"The body is not valid JSON ({error}).") from None


def loads_with_nan(text: bytes) -> Any:
    """Takes the bare `NaN` and `Infinity` that Triton's client writes, though JSON has neither."""
    try:
        return loads(text)
    except HttpError:
        if b"NaN" in text or b"Infinity" in text:
            with suppress(ValueError, RecursionError):
                return json.loads(text.decode())
        raise


def as_float(member: Any) -> Any:
    """Among floats, `null` is NaN, as this server writes it. The names are those of protobuf's JSON."""
    return _NOT_FINITE.get(member, member) if member is None or type(member) is str else member


def with_integers(value: Any) -> Any:
    """With `2` for each `2.0`, which JSON does not tell apart. Past 2**53 a float may have been rounded."""
    if type(value) is list:
        return [*map(with_integers, value)]
    if type(value) is dict:
        return {key: with_integers(member) for key, member in value.items()}
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


def json_or_text(text: str | bytes) -> Any:
    """Text that is not JSON is left for the schema to refuse, which says what it expects. So is a file."""
    try:
        return loads(text.encode()) if isinstance(text, str) else text
    except HttpError:
        return text


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def dumps(value: Any) -> bytes:
    """Bytes become base64, arrays nested lists, and NaN and the infinities null."""
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise HttpError(500, f"The task's result has no form in JSON: {error}.") from None


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, "application/json")
