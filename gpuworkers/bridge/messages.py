"""Celery's messages as kombu stores them in Redis, and the few things that gpuworkers adds.

Additions that a sender makes are headers. What happened to a delivery is kept beside kombu's own keys,
where a retry, which is a new message, does not inherit it.
"""

import base64
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any
from uuid import UUID

import msgspec
from kombu.utils import json

from ..calls.call import Attempts, flags_of
from ..calls.envelope import read_json
from .upstream.codecs import CeleryMessage

PAYLOAD_HEADER = "gpuworkers_payload"
"""`[id, where]` of the payload that the message owns."""
DEADLINE_HEADER = "gpuworkers_deadline"
"""When its answer is of no more use, in seconds since the epoch by Redis's clock."""
COST_HEADER = "gpuworkers_cost"
MAILBOX_HEADER = "gpuworkers_mailbox"
"""The id of a mailbox that is likely to wait for its result, which is then announced there too."""
FORM_HEADER = "gpuworkers_form"
"""The form in which its caller can read results, where the rest of the message does not say. See forms.py."""
TIMINGS_FIELD = "gpuworkers_timings"
"""Not a header: a worker sets it on the request, as the fields of `Timings`, before it stores an ending."""

PayloadHeader = tuple[
    Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")],
    Annotated[str, msgspec.Meta(pattern="^[^\\0\\ud800-\\udbff]+$")],  # Text that could be a path.
]


def with_share(message: bytes, tenant: str, priority: int, variant: str = "") -> bytes:
    """With the tenant, priority and variant in front, where Redis's scripts find them without parsing."""
    if not (tenant or priority or variant):
        return message
    last = b', "%b"' % variant.encode() if variant else b""
    return b'{"share": [1, "%b", %d%b], %b' % (tenant.encode(), flags_of(priority), last, message[1:])


@dataclass(slots=True)
class Stored:
    """A Celery message in a queue, parsed."""

    fields: dict[str, Any]

    @classmethod
    def parse(cls, element: bytes) -> "Stored":
        fields = read_json(element)
        if not isinstance(fields, dict) or not isinstance(fields.get("headers"), dict):
            raise ValueError("it is not a Celery message")
        return cls(fields)

    @classmethod
    def parse_or_none(cls, element: bytes) -> "Stored | None":
        try:
            return cls.parse(element)
        except Exception:  # The decoder of one of kombu's types may raise anything.
            return None

    @property
    def lost_leases(self) -> int:
        return int(self.fields.get("lost_leases", 0))

    @property
    def attempts(self) -> Attempts:
        return msgspec.convert(self.fields["history"], Attempts) if "history" in self.fields else Attempts()

    def dump(self, *, without: Collection[str] = (), **changes: Any) -> bytes:
        """It loses `keys.ANNOUNCED_MARK`, which counts only at the very end."""
        kept = {name: value for name, value in self.fields.items() if name not in ("announced", *without)}
        return str(json.dumps(kept | changes)).encode()

    def names(self) -> dict[str, Any]:
        """Its `id` and `task` as text, as far as they can be told. Protocol 1 has the id as a property."""
        headers, properties = self.fields["headers"], self.fields.get("properties")
        task_id = headers.get("id") or (isinstance(properties, dict) and properties.get("correlation_id"))
        found = {"id": task_id, "task": headers.get("task")}
        return {
            name: str(value).encode(errors="backslashreplace").decode()
            for name, value in found.items()
            if value and type(value) in (str, int, UUID)
        }

    def message(self, accept: Collection[str] | None) -> CeleryMessage:
        fields, properties = self.fields, self.fields["properties"]
        delivery_info = properties.get("delivery_info") or {}
        if self.lost_leases or "events" in fields.get("history", ()):
            delivery_info = delivery_info | {"redelivered": True}
        body = fields["body"]
        return CeleryMessage(
            base64.b64decode(body) if properties.get("body_encoding") == "base64" else body,
            content_type=fields.get("content-type"),
            content_encoding=fields.get("content-encoding"),
            headers=fields["headers"],
            properties=properties,
            delivery_info=delivery_info,
            accept=accept,
        )
