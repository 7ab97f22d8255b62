"""Saves what is left of a JPEG or PNG that has lost its end, and says how much is missing."""

from __future__ import annotations

import io
import math
import os
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, JpegImagePlugin

MAX_MISSING_SHARE = 0.2
END_OF_JPEG = b"\xff\xd9"
_END_OF_PNG = b"IEND\xaeB`\x82"
_START_OF_JPEG = b"\xff\xd8\xff"
_START_OF_SCAN = b"\xff\xda"
_MIN_PROGRESSIVE_SCANS = 3
"""The first scans hold little more than one colour for each block of 8 x 8 pixels."""


def is_cut_off(file: IO[bytes]) -> bool:
    """Whether this is a JPEG or PNG without an end marker. Nothing is decoded."""
    file.seek(0)
    head = file.read(4)
    end = END_OF_JPEG if head.startswith(_START_OF_JPEG) else _END_OF_PNG if head == b"\x89PNG" else None
    if end is None:
        return False
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(end)))
    if file.read() == end:
        return False
    # Phones append clips and depth maps after the end. A thumbnail has an end of its own, before the scans.
    try:
        return end not in (_scans(file) if end == END_OF_JPEG else _whole(file))
    except (SyntaxError, OSError):  # It ends within its header.
        return True


def open_remains(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open a file for which `is_cut_off` holds."""
    remains = _whole(file).rstrip(b"\0")  # An interrupted copy may end in zeros, which would decode as noise.
    ending = END_OF_JPEG if remains.startswith(_START_OF_JPEG) else b""
    return Image.open(io.BytesIO(remains + ending), formats=["JPEG", "PNG"])


def load_remains(image: ImageFile.ImageFile, file: IO[bytes]) -> str:
    """Load what `open_remains` gave, and return a warning. Raises if too much is gone."""
    if image.format == "PNG":
        missing = _load_png(image)
    else:
        image.load()
        edge = _right_edge(image)
        missing = _share_at_bottom((edge == 127) | (edge == 128))  # The decoder fills in with mid grey.
    how_much = f"about {math.ceil(100 * missing)}% of the picture is missing"
    if missing > MAX_MISSING_SHARE:
        raise ValueError(how_much)
    if image.info.get("progressive"):
        scans = 1 + _scans(file).count(_START_OF_SCAN)
        if scans < _MIN_PROGRESSIVE_SCANS:
            raise ValueError("only a blurred first pass is there")
        how_much = f"any detail that came after pass {scans} is missing"
    elif not missing:
        how_much = "none of the picture is missing"
    return f"the file is cut off, and {how_much}. Copy it again if you can."


def _load_png(image: ImageFile.ImageFile) -> float:
    try:
        image.load()
    except OSError as error:
        if image.info.get("interlace") or "truncated" not in str(error).lower():
            raise
        image.tile = []  # The rows so far are in place, and the rest are zeros.
        return _share_at_bottom(_right_edge(image) == 0)
    return 0.0


def _right_edge(image: Image.Image) -> NDArray[Any]:
    """The pixel of each row that is decoded last."""
    return np.asarray(image.crop((image.width - 1, 0, *image.size))).reshape(image.height, -1)


def _share_at_bottom(is_filler: NDArray[np.bool_]) -> float:
    return float(np.logical_and.accumulate(is_filler[::-1].all(axis=1)).mean())


def _whole(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _scans(file: IO[bytes]) -> bytes:
    """What follows a JPEG's header, which Pillow reads up to the first scan."""
    file.seek(0)
    JpegImagePlugin.JpegImageFile(file)
    return file.read()
