"""Which files a worker agrees to read."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

# One slash is enough, because pathlib folds "https://host" into "https:/host".
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=:/)(/?)[^/]*@")
_NAME_LIMIT_CHARACTERS = 1024


class MediaError(ValueError):
    """An input cannot be read. The message names it, and gives the cause and the remedy."""

    http_status = 422


def display_name(path: str | os.PathLike[str]) -> str:
    """A path as text that is safe to log: valid UTF-8, of bounded length, with no URL credentials."""
    name = os.fspath(path)
    if _URL.match(name):
        name = _URL_PASSWORD.sub(r"\1", name, count=1).partition("?")[0]
    if len(name) > _NAME_LIMIT_CHARACTERS:
        name = name[:_NAME_LIMIT_CHARACTERS] + "..."
    try:
        return os.fsencode(name).decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return name.encode(errors="backslashreplace").decode()


def confine(path: str | os.PathLike[str], roots: Iterable[str | os.PathLike[str]] = ()) -> Path:
    """Return the real path of a regular file that lies under one of `roots`, or anywhere if there are none.

    Open the returned path, not the given one. Whoever can write inside a root can still swap a folder
    for a link between this check and the read.
    """
    name = display_name(path)
    if _URL.match(os.fspath(path)):
        raise MediaError(f"{name}: workers fetch no URLs. Download it, then send its path or its bytes.")
    try:
        real = Path(os.path.realpath(path))
    except ValueError as error:
        raise MediaError(f"{name!r}: not a file name ({error}). Send a path, or the bytes.") from None

    # This comes before any look at the file, so that a refusal does not reveal what exists outside.
    allowed = [os.path.realpath(root) for root in roots]
    if allowed and not any(real.is_relative_to(root) for root in allowed):
        raise MediaError(
            f"{name}: outside media_roots ({', '.join(map(display_name, allowed))}). "
            "Move it there, or add its folder to the model's media_roots option."
        )

    try:
        mode = real.stat().st_mode
    except OSError as error:
        raise unreadable(name, error) from None
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "a device, pipe or socket"
        raise MediaError(f"{name}: this is {kind}. Send the path of a regular file.")
    return real


def unreadable(name: str, error: OSError) -> MediaError:
    """The error for a file that the operating system will not hand over."""
    return MediaError(
        f"{name}: {error.strerror or error}. Send an absolute path that the worker can read, or the bytes."
    )
