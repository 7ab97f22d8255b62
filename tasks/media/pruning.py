"""Finds the files that have gone, and refuses to forget them when it looks as if a disk is not mounted."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from gpuworkers import GpuWorkersError

from ..sources import display_name
from .absence import PathSet, is_absence, missing_part

_FOLDERS_SHOWN = 10


class PruneRefused(GpuWorkersError):
    """Pruning looked like an accident, so nothing was done. `paths` are the files that it would forget."""

    def __init__(self, message: str, paths: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.paths = tuple(paths)


def find_gone(roots: Sequence[str], candidates: Collection[bytes]) -> list[bytes]:
    """The candidates that lie under one of the roots, and are no longer there."""
    folders = tuple(_prefix(root) for root in roots if root)
    return sorted(path for path in candidates if path.startswith(folders) and _is_absent(path))


def check_safe(
    roots: Sequence[str], gone: Sequence[bytes], present: Collection[bytes], entries: Mapping[bytes, int]
) -> None:
    """`present` is the media that the walk found, and `entries` counts those of every file in the index."""
    if not gone:
        return
    lost, total = sum(entries[path] for path in gone), sum(entries.values())
    doubts = [*_doubtful_roots(roots, present), *_emptied_folders(gone, present)]
    if 2 * lost > total or 2 * len(gone) > len(entries):
        doubts.append("most of the index would go")
    if not doubts:
        return
    paths = [os.fsdecode(path) for path in gone]
    folders = Counter(display_name(Path(path).parent) for path in paths)
    shown = [f"{count} in {folder}" for folder, count in folders.most_common(_FOLDERS_SHOWN)]
    if len(folders) > _FOLDERS_SHOWN:
        shown.append(f"the rest in {len(folders) - _FOLDERS_SHOWN} more folders")
    raise PruneRefused(
        f"Nothing was done, because {doubts[0]}. Pruning would remove {len(gone)} of {len(entries)} files "
        f"and {lost} of {total} entries: {', '.join(shown)}. Check that every disk is mounted. "
        "If the files are really gone, add --confirm-prune (in Python, confirm_prune=True).",
        paths,
    )


def _doubtful_roots(roots: Sequence[str], present: Collection[bytes]) -> Iterator[str]:
    for root in roots:
        prefix = _prefix(root)
        if _is_absent(os.fsencode(root)):
            yield f"{display_name(root)} is missing"
        elif Path(root).is_dir() and not any(path.startswith(prefix) for path in present):
            yield f"{display_name(root)} holds no photos or videos"


def _emptied_folders(gone: Sequence[bytes], present: Collection[bytes]) -> Iterator[str]:
    """A mount point further down holds no media while its disk is away, whatever else it holds."""
    media = PathSet(present)
    for folder in sorted({missing_part(path).parent for path in gone}):
        if not media.under(folder):
            yield f"{display_name(folder)} holds no photos or videos"


def _prefix(root: str) -> bytes:
    return os.path.realpath(os.fsencode(root)).rstrip(b"/") + b"/"


def _is_absent(path: bytes) -> bool:
    try:
        Path(os.fsdecode(path)).stat()
    except OSError as error:
        return is_absence(error)
    return False
