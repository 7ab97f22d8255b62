"""Task ids, which are random UUIDs like Celery's own."""

import os
from collections import deque

_AT_ONCE = 64
_VARIANT = {digit: "89ab"[place % 4] for place, digit in enumerate("0123456789abcdef")}


class TaskIds:
    """Each request for randomness passes the GIL to another thread and back, so one serves many ids.

    A forked process must have its own.
    """

    def __init__(self) -> None:
        self._spare: deque[str] = deque()

    def new(self) -> str:
        try:
            return self._spare.popleft()
        except IndexError:
            first, *spare = map(_as_uuid, os.urandom(16 * _AT_ONCE).hex(" ", 16).split())
            self._spare.extend(spare)
            return first


def _as_uuid(digits: str) -> str:
    """What `uuid.uuid4` would give as text, without the cost of making a `UUID`."""
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{_VARIANT[digits[16]]}{digits[17:20]}-{digits[20:]}"
