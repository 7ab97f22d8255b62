"""Which files a caller may name: those within the model's `media_roots`, and with no roots none."""

import os
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from .errors import Mismatch
from .limits import JSON_DEPTH

LONGEST_PATH = 4096


class Every(Enum):
    """In a `Pattern`: every item of a list, every value of a dict, or every key of one."""

    ITEM, VALUE, KEY = range(3)


Roots = tuple[Path, ...]
Pattern = tuple[Every | int | str, ...]
"""The way to some places within a value. `(Every.ITEM, "source")` leads to the `source` of each item."""

_NO_TEXT = frozenset({bool, int, float, type(None)})
# A URL, or a path that may lead out of the worker's own folder.
_LOCATION = re.compile(r"\s*+(?:~[\w.-]*+/|\.{0,2}/|[^\s/]*:/)")


def media_roots(model: str, options: Mapping[str, Any]) -> Roots:
    given = options.get("media_roots", ())
    roots = given if isinstance(given, list | tuple) else [given]
    if not all(root and isinstance(root, str | Path) for root in roots):
        raise ConfigError(f"models.{model}.options.media_roots is {given!r}. Write a list of folders.")
    return tuple(Path(root).expanduser().resolve() for root in roots)


def looks_like_location(text: str) -> bool:
    """All of it is read, since `pathlib` shortens a path of any length by dropping each `./`."""
    return "/" in text and (_LOCATION.match(text) is not None or "/../" in text)


def within(text: str, roots: Roots) -> Path | None:
    """The real path, if it is under a root. It need not exist here, since only the worker reads it."""
    if not roots or not text.startswith("/") or len(text) > LONGEST_PATH or "\0" in text:
        return None
    real = Path(os.path.realpath(text))
    return real if any(map(real.is_relative_to, roots)) else None


def as_path(text: str, roots: Roots) -> Path:
    if (path := within(text, roots)) is None:
        remark = ", and no URL" if roots else ", of which it has none"
        raise Mismatch(f"Input should be an absolute path within the model's media_roots{remark}.")
    return path


def with_paths(value: Any, patterns: Iterable[Pattern], roots: Roots) -> Any:
    """`value`, with the real path for each text that a pattern leads to. A key stays text."""
    for pattern in patterns:
        value = _with_path(value, pattern, roots)
    return value


def _with_path(value: Any, pattern: Pattern, roots: Roots) -> Any:
    if not pattern:
        return as_path(value, roots) if type(value) is str else value
    step, places = pattern[0], _places(value, pattern[0])
    if not places:
        return value
    changed = {} if step is Every.KEY else value.copy()
    for place in places:
        try:
            if step is not Every.KEY:
                changed[place] = _with_path(value[place], pattern[1:], roots)
            elif (key := str(as_path(place, roots))) in changed:
                raise Mismatch("another key names the same file. Give it once.")
            else:
                changed[key] = value[place]
        except Mismatch as mismatch:
            mismatch.place = (place, *mismatch.place)
            raise
    return changed


def _places(value: Any, step: Every | int | str) -> Iterable[Any]:
    if type(value) is dict:
        return value if step in (Every.VALUE, Every.KEY) else value.keys() & {step}
    if type(value) is not list:
        return ()
    if step is Every.ITEM:
        return range(len(value))
    return [step] if isinstance(step, int) and -len(value) <= step < len(value) else ()


def check_untyped(value: Any, roots: Roots | None, depth: int = 0) -> Any:
    """A task may well open a text with no annotation, so one that looks like a path or a URL is checked.

    With None for `roots`, only the nesting is.
    """
    kind = type(value)
    if roots is not None and (kind is str or (kind is bytes and b"\0" not in value)):
        text = os.fsdecode(value)
        if looks_like_location(text) and within(text, roots) is None:
            raise Mismatch(
                "it looks like a URL, or a path outside media_roots, and workers open neither. "
                "If it is only data, the task must annotate this parameter, as `str` or `bytes`, "
                "or as `dict[str, ...]` for a key."
            )
    elif kind is list or kind is dict:
        if depth >= JSON_DEPTH:
            raise Mismatch(f"it is nested over {JSON_DEPTH} deep. Flatten it.")
        if kind is dict or not _NO_TEXT.issuperset(map(type, value)):
            check_members(value.items() if kind is dict else enumerate(value), roots, depth + 1)
    return value


def check_members(members: Iterable[tuple[int | str, Any]], roots: Roots | None, depth: int = 0) -> None:
    """`check_untyped` for each key and its value."""
    for place, member in members:
        try:
            if type(place) is str and "/" in place:
                check_untyped(place, roots)
            check_untyped(member, roots, depth)
        except Mismatch as mismatch:
            mismatch.place = (place, *mismatch.place)
            raise
