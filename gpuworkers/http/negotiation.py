"""Reads `Accept` and `Prefer`, as RFC 9110 and RFC 7240 define them."""

import re
from functools import lru_cache

_QUOTED = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)


def _members(header: bytes) -> list[list[bytes]]:
    """Each member of a list, as its name and its parameters. No quoted text matters here."""
    members = _QUOTED.sub(b'""', header).lower().split(b",")
    return [[piece.strip() for piece in member.split(b";")] for member in members]


def prefers_async(prefer: bytes) -> bool:
    return any(name.partition(b"=")[0].rstrip() == b"respond-async" for name, *_ in _members(prefer))


@lru_cache(maxsize=64)
def wants_events(accept: bytes) -> bool:
    """Whether it ranks a stream above JSON. In a tie, only a caller that names streams gets one."""
    weights = {name: _weight(parameters) for name, *parameters in _members(accept)}

    def weight_of(*ranges: bytes) -> float:
        return next((weights[each] for each in (*ranges, b"*/*") if each in weights), 0.0)

    events = weight_of(b"text/event-stream", b"text/*")
    json = weight_of(b"application/json", b"application/*")
    return events > json or (0 < events == json and b"text/event-stream" in weights)


def _weight(parameters: list[bytes]) -> float:
    try:
        return next((float(each[2:]) for each in parameters if each.startswith(b"q=")), 1.0)
    except ValueError:
        return 1.0
