"""How each result backend counts the parts of a chord, and what keeps a part that ran twice at one count.

Counted twice, it would start the body before the last part has ended, or never start it.
"""

from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from celery.backends.redis import RedisBackend

from ...broker.scripts import lua
from .versions import BEFORE_5_7

ADDITION_SECONDS = 86400
"""How long an outage may last between an addition whose reply was lost and its repeat."""


def read_chord(backend: Any, group: str) -> tuple[bytes | str | None, int | None]:
    """On Redis: who is to send the body, or "done"; and how many parts have yet to end, if that is known."""
    keys = [backend.get_key_for_group(group, suffix) for suffix in (".j", ".c", ".s", ".t")]
    count = "ZCARD" if backend._chord_zset else "LLEN"
    ended, claim, size, added = backend.client.eval(lua("read_chord"), len(keys), *keys, count)
    return claim, None if size is None else int(size) + int(added or 0) - ended


def is_djangos(backend: Any) -> bool:
    return hasattr(backend, "TaskModel")


def count_parts_once(backend: Any) -> None:
    """Celery 5.7 counts an ending once on Redis, and the database backend polls and does not count."""
    if isinstance(backend, RedisBackend):
        _add_parts_once(backend)
    if is_djangos(backend):
        _recount_in_django(backend)
    elif BEFORE_5_7 and isinstance(backend, RedisBackend) and backend._chord_zset:
        _repeat_first_entry(backend)


def _add_parts_once(backend: Any) -> None:
    """Celery's INCR is sent again if its reply is lost, and the chord would then wait for a part too many."""

    def add_to_chord(group: str, _result: Any) -> None:
        added, mark = (backend.get_key_for_group(group, end) for end in (".t", f".t.{uuid4().hex}"))
        backend.client.eval(lua("add_to_chord"), 2, added, mark, ADDITION_SECONDS)

    backend.add_to_chord = add_to_chord


@dataclass(frozen=True)
class _Entry:
    stored: bytes


def _repeat_first_entry(backend: Any) -> None:
    """The parts are a sorted set of encoded results, so a second run must add the very same bytes."""
    count, encode_result, encode = backend.on_chord_part_return, backend.encode_result, backend.encode

    def on_chord_part_return(request: Any, state: str, result: Any, **options: Any) -> Any:
        if request.group and (place := request.group_index) is not None:
            parts = backend.get_key_for_group(request.group, ".j")
            for stored in backend.client.zrangebyscore(parts, place, place):
                if backend.decode(stored)[1] == request.id:
                    result = _Entry(stored)
        return count(request, state, result, **options)

    def is_entry(data: Any) -> bool:
        return isinstance(data, list) and bool(data) and isinstance(data[-1], _Entry)

    backend.on_chord_part_return = on_chord_part_return
    backend.encode_result = lambda value, state: (
        value if isinstance(value, _Entry) else encode_result(value, state)
    )
    backend.encode = lambda data: data[-1].stored if is_entry(data) else encode(data)


def _recount_in_django(backend: Any) -> None:
    """Its counter goes down by one for each run, so it is set from the results before a second run."""
    count = backend.on_chord_part_return

    def on_chord_part_return(request: Any, *args: Any, **options: Any) -> Any:
        from django_celery_results.models import ChordCounter

        if (getattr(request, "delivery_info", None) or {}).get("redelivered"):
            counters = ChordCounter.objects.filter(group_id=request.group)
            # Only if no other part has been counted meanwhile. Otherwise it looks again.
            while counter := counters.first():
                unfinished = sum(not part.ready() for part in counter.group_result(app=backend.app))
                if counters.filter(count=counter.count).update(count=unfinished + 1):
                    break
        return count(request, *args, **options)

    backend.on_chord_part_return = on_chord_part_return
