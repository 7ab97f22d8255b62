"""Messages that a broken or foreign sender might put on a queue. Each must run or be kept."""

import base64
import json
import uuid
import zlib
from collections.abc import Callable
from typing import Any

from .apps import TASK
from .workflows import SEED_VALUE


def malformed_messages(prefix: str, queue: str) -> dict[str, bytes]:
    """One of each form, by a key that its text holds, so that it can be found among the dead letters."""

    def message(key: str, body: Any = None, embed: Any = None, **headers: Any) -> bytes:
        text = json.dumps(body or [[SEED_VALUE, key], {}, embed or {}])
        fields = {
            "body": base64.b64encode(text.encode()).decode(),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": {"task": TASK, "id": key, "argsrepr": key, **headers},
            "properties": {
                "body_encoding": "base64",
                "delivery_info": {"exchange": "", "routing_key": queue},
                "delivery_tag": key,
                "priority": 0,
            },
        }
        return json.dumps(fields).encode()

    def as_uuid(key: str) -> dict[str, Any]:
        """How kombu writes a UUID that was not turned into a string."""
        return {"__type__": "uuid", "__value__": {"hex": uuid.uuid5(uuid.NAMESPACE_OID, key).hex}}

    forms: dict[str, Callable[[str], bytes]] = {
        "not-json": lambda key: b"\xff" + key.encode(),
        "not-an-object": lambda key: json.dumps([key]).encode(),
        "cut-short": lambda key: message(key)[:-20],
        "body-not-a-list": lambda key: message(key, body="text"),
        "uuid-as-id": lambda key: message(key, id=as_uuid(key)),
        "number-as-id": lambda key: message(key, id=zlib.crc32(key.encode())),
        "eta-not-a-time": lambda key: message(key, eta="soon"),
        "limit-not-a-number": lambda key: message(key, timelimit=["long", None]),
        "chord-with-no-group": lambda key: message(key, embed={"chord": {"task": TASK, "options": {}}}),
    }
    return {f"{prefix}-{name}": form(f"{prefix}-{name}") for name, form in forms.items()}
