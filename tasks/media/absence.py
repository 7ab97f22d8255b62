"""Tells a file that has gone from one whose disk is away, leaving no mount point or one without media."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from .store import FileState


class PathSet:
    """Real paths of files, to be looked up by folder."""

    def __init__(self, paths: Iterable[bytes]) -> None:
        self._sorted = sorted(paths)

    def under(self, folder: Path) -> list[bytes]:
        name = os.fsencode(folder).rstrip(b"/")
        # "0" is the byte after "/".
        return self._sorted[bisect_left(self._sorted, name + b"/") : bisect_left(self._sorted, name + b"0")]


def is_absence(error: OSError) -> bool:
    """A file that merely cannot be reached is not gone."""
    return isinstance(error, FileNotFoundError | NotADirectoryError)


def missing_part(path: bytes) -> Path:
    """The highest folder that has gone with this absent file, or else the file. Its parent is still there."""
    file = Path(os.fsdecode(path))
    return next(each for each in (file, *file.parents) if os.path.isdir(each.parent))  # noqa: PTH112


def really_moved(
    found_again: Mapping[FileState, FileState],
    roots: Sequence[str],
    present: Collection[bytes],
    entries: Mapping[bytes, int],
) -> set[FileState]:
    """Of the absent files whose content was found at another path, those whose disk is not merely away.

    `present` is the media that the walk found, and `entries` counts those of every file in the index.
    """
    walked, indexed = PathSet(present), PathSet(path for path, count in entries.items() if count)
    named = [os.path.realpath(root) for root in roots if root]
    by_part: defaultdict[Path, list[FileState]] = defaultdict(list)
    for old in found_again:
        by_part[missing_part(old.path)].append(old)
    in_use = {
        folder
        for folder in {part.parent for part in by_part}
        if walked.under(folder) or any(map(os.path.exists, indexed.under(folder)))
    }

    def is_accounted_for(part: Path) -> bool:
        """Within a named folder, a rename may come with a few edits and deletions. It keeps the times."""
        held = set(indexed.under(part))
        found = [old for old in by_part[part] if old.path in held]
        same_time = sum(old.mtime_ns == found_again[old].mtime_ns for old in found)
        return len(found) == len(held) or (2 * same_time > len(held) and any(map(part.is_relative_to, named)))

    return {
        old for part in by_part if part.parent in in_use and is_accounted_for(part) for old in by_part[part]
    }
