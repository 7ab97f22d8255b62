"""Reads the JSON of Celery's messages and results, three of which lie on every task's path."""

from typing import Any

import msgspec

_decode = msgspec.json.Decoder().decode


def read_plain(text: str | bytes) -> Any:
    """What kombu would read, in a fraction of its time, or None where only kombu can tell.

    That is for its own types, for what only Python takes for JSON, such as NaN, and for every error.
    """
    if "__type__" in text if isinstance(text, str) else b"__type__" in text:
        return None
    try:
        return _decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
