"""Object detection over files and folders."""

from __future__ import annotations

import itertools
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from gpuworkers import ConfigError

from ..app import detect
from ..detector import DEFAULT_THRESHOLD, LABELS
from ..images import read_image
from ..sources import MediaError
from .damage import Tally, describe, nothing_decodes
from .dispatch import Detected, detect_pieces
from .drawing import DrawingFolder
from .inputs import MediaFile, OnProgress, OnWarning, Piece, Progress, survey
from .results import Failure, Frame, PartlyRead, describe_passed_over
from .sampling import DEFAULT_FPS, check_fps
from .video import read_span
from .walking import Paths

logger = logging.getLogger(__name__)


def detect_files(
    paths: Paths,
    *,
    fps: float = DEFAULT_FPS,
    threshold: float = DEFAULT_THRESHOLD,
    labels: Collection[str] | None = None,
    draw: str | os.PathLike[str] | None = None,
    on_progress: OnProgress | None = None,
    on_warning: OnWarning | None = None,
) -> Iterator[Frame | Failure]:
    """Yield a `Frame` for each photo and sampled video frame, and one `Failure` for each bad file, in order.

    The workers must see the files under the same absolute paths. `draw` is a folder for annotated copies.
    A file that was only partly read is logged after its frames, or else passed to `on_warning`.
    """
    folder = None if draw is None else DrawingFolder(draw)
    passed_over: Counter[str] = Counter()
    inputs = survey(paths, passed_over)
    if passed_over:
        logger.info("%s", describe_passed_over(passed_over), extra={"action": "passed_over"})
    return detect_inputs(inputs, fps, threshold, labels, folder, on_progress, on_warning or _log)


def detect_inputs(
    inputs: Sequence[MediaFile | Failure],
    fps: float,
    threshold: float,
    labels: Collection[str] | None,
    folder: DrawingFolder | None,
    on_progress: OnProgress | None,
    on_warning: OnWarning,
) -> Iterator[Frame | Failure]:
    """`detect_files`, for a caller that looks at the inputs first: failures alone need no worker."""
    check_fps(fps)
    readable = [each for each in inputs if isinstance(each, MediaFile)]
    labels = checked_query(threshold, labels if readable else None)
    progress = Progress(readable, fps, on_progress)
    replies = detect_pieces((piece for each in readable for piece in each.pieces(fps)), threshold, labels)
    by_file = itertools.groupby(replies, key=lambda reply: reply[0].file)
    for each in inputs:
        if isinstance(each, Failure):
            yield each
        else:
            yield from _one_file(each, next(by_file)[1], folder, progress, on_warning)


def checked_query(threshold: float, labels: Collection[str] | None) -> list[str] | None:
    """Fail once, rather than once a file, on what the detector would refuse. Returns the labels as a list."""
    if not 0 <= threshold <= 1:
        raise ConfigError(f"threshold is {threshold}. Give a number from 0 to 1, such as 0.9.")
    if labels is None:
        return None
    wanted = [labels] if isinstance(labels, str) else list(labels)
    if not set(wanted) <= set(LABELS):
        try:  # Other weights know other labels, so the worker has the last word.
            detect.delay(np.zeros((1, 1, 3), np.uint8), labels=wanted).get()
        except ValueError as error:
            raise ConfigError(str(error)) from None
    return wanted


def _one_file(
    file: MediaFile,
    replies: Iterable[tuple[Piece, Detected | Failure]],
    folder: DrawingFolder | None,
    progress: Progress,
    on_warning: OnWarning,
) -> Iterator[Frame | Failure]:
    failed, tally = False, Tally()
    for piece, reply in replies:
        if folder is not None and not isinstance(reply, Failure):
            try:
                # Decoded again here, so that no pixels have to come back from the worker.
                for frame, image in zip(reply.frames, _pictures(piece), strict=False):
                    folder.save(frame, image)
            except MediaError as error:
                reply = Failure.of(file.path, error)
        progress.advance(piece)
        if not isinstance(reply, Failure):
            tally = tally.plus(reply.tally)
            yield from reply.frames
        elif not failed:
            failed = True
            yield reply
    if failed:
        return
    if not tally.read:
        yield Failure.of(file.path, nothing_decodes(file.path))
    elif warning := describe(file.warnings, tally):
        on_warning(PartlyRead.of(file.path, warning))


def _log(warning: PartlyRead) -> None:
    logger.warning("%s", warning, extra={"action": "partly_read"})


def _pictures(piece: Piece) -> Iterator[Image.Image]:
    if piece.span is None:
        yield read_image(piece.path).image
    else:
        yield from (Image.fromarray(sample.pixels) for sample in read_span(piece.path, piece.span))
