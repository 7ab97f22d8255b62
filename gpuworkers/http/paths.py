"""Which files a caller may name: those within the model's `media_roots`, and with no roots none."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError

LONGEST_PATH = 4096

Roots = tuple[Path, ...]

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
