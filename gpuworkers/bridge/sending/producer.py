"""Takes the place of kombu's producer for GPU tasks, whose Redis need not be the app's own broker."""

import base64
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from kombu import compression as compressors
from kombu.exceptions import OperationalError
from kombu.utils.encoding import str_to_bytes

from ...broker.outbox import Message
from ...calls.payload import Payload
from ...runtime import Runtime
from ..messages import with_share
from ..upstream.codecs import dumps, to_kombus_json
from ..upstream.sending import NoConnection, event_dispatcher

held_messages: ContextVar[list[Message] | None] = ContextVar("held_messages", default=None)
"""Where messages collect, in place of being sent, for whoever set it to send together."""
sending_to_gpu: ContextVar[bool] = ContextVar("sending_to_gpu", default=False)

_DELIVERY_MODES = {"transient": 1, "persistent": 2}
_NOT_PROPERTIES = frozenset({"exchange", "declare", "timeout", "confirm_timeout", "mandatory", "immediate"})


def _as_kombu_does(fields: dict[str, Any]) -> bytes:
    return to_kombus_json(fields).encode()


@dataclass(slots=True)
class OutboxProducer:
    """Publishes one task, in the form that kombu's Redis transport would have given it."""

    runtime: Runtime
    model: str
    payload: Payload | None
    tenant: str
    variant: str
    max_waiting: int | None
    encode: Callable[[dict[str, Any]], bytes] = _as_kombu_does

    connection = NoConnection()

    def publish(
        self,
        body: Any,
        *,
        routing_key: str,
        serializer: str,
        compression: str | None,
        retry: bool,
        retry_policy: Mapping[str, Any],
        headers: dict[str, Any],
        delivery_mode: int | str,
        priority: Any = None,
        expiration: float | None = None,
        **properties: Any,
    ) -> None:
        for unused in _NOT_PROPERTIES.intersection(properties):
            del properties[unused]
        content_type, content_encoding, data = dumps(body, serializer)
        if compression:
            data, headers["compression"] = compressors.compress(data, compression)
        if expiration is not None:
            properties["expiration"] = str(int(expiration * 1000))
        properties |= {
            "delivery_mode": _DELIVERY_MODES.get(str(delivery_mode), delivery_mode),
            "delivery_info": {"exchange": "", "routing_key": routing_key},
            "priority": priority or 0,
            "body_encoding": "base64",
            "delivery_tag": f"{properties.get('correlation_id')}-{time.time_ns()}",
        }
        fields = {
            "body": base64.b64encode(str_to_bytes(data)).decode(),
            "content-encoding": content_encoding,
            "content-type": content_type,
            "headers": headers,
            "properties": properties,
        }
        priorities = self.runtime.sender.priorities
        rank = priorities.of_option(priority) if priority else priorities.default
        try:
            encoded = self.encode(fields)
        except (TypeError, UnicodeError):  # msgspec takes no subclass of float or str, and no lone surrogate.
            encoded = _as_kombu_does(fields)
        element = with_share(encoded, self.tenant, rank, self.variant)
        where = (self.model, routing_key, rank)
        message = Message(
            element, *where, 1, self.tenant, self.max_waiting, self.payload, variant=self.variant
        )
        if (held := held_messages.get()) is not None:
            held.append(message)
            return
        self.runtime.sender.publisher().publish(message, retry_policy if retry else None)
        if message.refusal is not None:
            raise message.refusal

    def revive(self, _connection: object) -> None:
        """Celery calls it between tries. The pool behind `Runtime.connect` reconnects by itself."""

    @property
    def channel(self) -> Any:
        """The `rpc://` result backend declares its reply queue here, on the app's own broker."""
        with self.runtime.app.producer_or_acquire() as producer:
            return producer.channel


class SentEvents:
    """Publishes `task-sent` on the app's own broker, where its monitors listen."""

    def __init__(self, app: Any, producer: Any = None) -> None:
        """`producer` is the caller's own, if it gave one."""
        self._app, self._producer = app, producer

    def publish(self, kind: str, fields: dict[str, Any], _producer: object, **options: Any) -> None:
        """The task has been sent by now, so an event that the broker does not take is let go."""
        with suppress(OperationalError), self._app.producer_or_acquire(self._producer) as producer:
            connection = producer.connection
            with suppress(*connection.connection_errors, *connection.channel_errors):
                event_dispatcher(self._app).publish(kind, fields, producer, **options)
