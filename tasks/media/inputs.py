"""Tells photos from videos by their content, and cuts them into the pieces that are sent to workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ..cut_off import is_cut_off
from ..images import SIGNATURE_BYTES, has_image_signature, open_image, read_image
from ..sources import MediaError, confine, display_name
from .containers import VIDEO_SUFFIXES, NoVideoTrack, measure
from .results import Failure, PartlyRead
from .sampling import Span, Timing
from .walking import Listing, Paths, suffix_of, walk

OnProgress: TypeAlias = Callable[[float, float], object]
"""Called with the pictures done so far and the total, both estimates where videos are involved."""
OnWarning: TypeAlias = Callable[[PartlyRead], object]


@dataclass(frozen=True, slots=True, eq=False)
class MediaFile:
    """A photo, or a video if it has a `timing`, to be read from `first_tick` on."""

    path: Path
    timing: Timing | None = None
    warnings: tuple[str, ...] = ()
    """What is known to be missing before any worker has read it."""
    first_tick: int = 0

    def pieces(self, fps: float) -> Iterator[Piece]:
        if self.timing is None:
            yield Piece(self, None)
        else:
            yield from (Piece(self, span) for span in self.timing.spans(fps, self.first_tick))

    def pictures(self, fps: float, span: Span | None = None) -> float:
        """About how many pictures it gives, in `span` or in all."""
        return 1.0 if self.timing is None else self.timing.share(span or Span(fps, self.first_tick))


@dataclass(frozen=True, slots=True)
class Piece:
    """A photo, or one span of a video."""

    file: MediaFile
    span: Span | None

    @property
    def path(self) -> Path:
        """Absolute, since workers run in another folder."""
        return self.file.path.absolute()


class Progress:
    def __init__(self, files: Iterable[MediaFile], fps: float, on_progress: OnProgress | None) -> None:
        self._fps = fps
        self._report = on_progress or (lambda done, total: None)
        self._done = 0.0
        self._total = sum(each.pictures(fps) for each in files)
        self._report(self._done, self._total)

    def advance(self, piece: Piece) -> None:
        self._done += piece.file.pictures(self._fps, piece.span)
        self._report(min(self._done, self._total), self._total)


def survey(paths: Paths, passed_over: Counter[str]) -> list[MediaFile | Failure]:
    files: list[MediaFile | Failure] = []
    for listing in walk(paths, passed_over):
        if isinstance(listing, Failure):
            files.append(listing)
        elif (examined := examine(listing)) is None:
            passed_over[suffix_of(listing.path)] += 1
        else:
            files.append(examined)
    return files


def examine(listing: Listing) -> MediaFile | Failure | None:
    """None is for a file with only sound, met in a folder. Faults in a photo's data are left to a worker."""
    path = listing.path
    try:
        return _photo(path) or _video(path)
    except MediaError as error:
        return None if isinstance(error, NoVideoTrack) and not listing.named else Failure.of(path, error)


def _photo(path: Path) -> MediaFile | None:
    try:
        with confine(path).open("rb") as file:
            if not has_image_signature(file.read(SIGNATURE_BYTES)):
                return None
            whole = not is_cut_off(file)
    except OSError as error:
        raise MediaError(
            f"{display_name(path)}: {error.strerror}. Check the path and its permissions."
        ) from None
    # The `detect` task's result has no place for a warning, so a photo that needs one is decoded here too.
    warning = None if whole else read_image(path, at_least=lambda width, height: (1, 1)).warning
    return MediaFile(path, warnings=(warning,) if warning else ())


def _video(path: Path) -> MediaFile:
    try:
        timing = measure(path)
    except MediaError as error:
        if isinstance(error, NoVideoTrack) or path.suffix.lower() in VIDEO_SUFFIXES:
            raise
        with open_image(path):  # It is not called a video, so it gets the error of a photo.
            return MediaFile(path)
    return MediaFile(path, timing, timing.warnings)
