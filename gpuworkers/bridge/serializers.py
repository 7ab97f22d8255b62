"""The app's own serializers and `accept_content`, and what each can carry."""

from collections.abc import Iterable
from typing import Any

from kombu import serialization
from kombu.exceptions import EncodeError

from ..broker.payloads import Payloads
from ..calls.envelope import Packer
from ..calls.plain import plain
from ..errors import ConfigError
from .upstream.codecs import dumps, plain_body

SIGNED = "auth"
"""The serializer that Celery's `setup_security` installs."""
SIGNED_TYPE = "application/data"


class KombuSerializer:
    def __init__(self, name: str, accepted: Iterable[str]) -> None:
        self.name = name
        self.content_type: str = serialization.registry.name_to_type.get(name, name)
        self.accepted: set[str] = serialization.prepare_accept_content(accepted)

    def dumps(self, packed: Any) -> str | bytes:
        text: str | bytes = dumps(packed, self.name)[2]
        return text

    def loads(self, content_type: str, text: str | bytes) -> Any:
        if (value := plain_body(text, content_type, self.accepted)) is not None:
            return value
        encoding = "utf-8" if isinstance(text, str) else "binary"
        return serialization.loads(text, content_type, encoding, accept=self.accepted)


def for_arguments(app: Any, name: str | None = None) -> KombuSerializer:
    return KombuSerializer(name or app.conf.task_serializer, app.conf.accept_content)


def for_results(app: Any) -> KombuSerializer:
    """A backend reads the type that it writes, so that is accepted even if the settings leave it out."""
    conf = app.conf
    return KombuSerializer(
        conf.result_serializer, [conf.result_serializer, *(conf.result_accept_content or ())]
    )


def packer_for(payloads: Payloads, serializer: str, *, native: bool = False) -> Packer:
    """A signature covers only what is in the message, so under one no value goes by reference."""
    return Packer(None, native=native) if serializer == SIGNED else payloads.packer(native=native)


def for_stock_reader(value: Any, serializer: str) -> Any:
    """`value` itself if the serializer can write it, and else its plain form, which it may still refuse."""
    try:
        serialization.dumps(value, serializer)  # It may be pickle, or the app may have taught it these types.
    except EncodeError:
        return plain(value)
    return value


def require_unsigned(serializer: str, way: str) -> None:
    if serializer == SIGNED:
        raise ConfigError(
            f"The app signs its messages, and {way} cannot be signed. Use delay(...).get() or acall."
        )
