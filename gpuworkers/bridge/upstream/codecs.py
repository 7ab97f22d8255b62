"""kombu's JSON, without the coder that kombu makes for each body. An app may have registered its own."""

from collections.abc import Callable, Container
from typing import Any

import kombu
from kombu import serialization
from kombu.exceptions import EncodeError
from kombu.utils import json

from ...calls.plain_json import read_plain

to_kombus_json: Callable[[Any], str] = json.JSONEncoder().encode


def dumps(value: Any, serializer: str) -> tuple[str, str, Any]:
    """As kombu's: the content type, its encoding, and the body."""
    codec = serialization.registry._encoders.get(serializer)
    if codec is None or codec.encoder is not json.dumps:
        return serialization.dumps(value, serializer)  # type: ignore[no-any-return]
    try:
        return codec.content_type, codec.content_encoding, to_kombus_json(value)
    except Exception as error:
        raise EncodeError(error) from error


def plain_body(body: object, content_type: str, accepted: Container[str] | None) -> Any:
    """`read_plain`, for a body that kombu would accept and read as JSON."""
    is_kombus = serialization.registry._decoders.get(content_type) is json.loads
    is_accepted = accepted is not None and content_type in accepted
    return read_plain(body) if is_kombus and is_accepted and isinstance(body, (str, bytes)) else None


class CeleryMessage(kombu.Message):
    __slots__ = ()

    def _decode(self) -> Any:
        return plain_body(self.body, self.content_type, self.accept) or super()._decode()
