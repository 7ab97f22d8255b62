"""Turns a decoded video frame into the picture that a player shows."""

from __future__ import annotations

import struct
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray

_MAX_STRETCH = 8
"""No real format has pixels further from square, and a damaged header must not blow a frame up."""

# By their numbers in ITU-T H.273. FFmpeg's scaler lacks these matrices, but has one that is close.
_UNSPECIFIED, _BT709, _BT2020 = 2, 1, 9
_NEAREST_MATRIX = {3: _UNSPECIFIED, 10: _BT2020, 12: _BT709, 13: _BT2020}


def displayed(frame: av.VideoFrame, pixel_aspect: Fraction | None) -> NDArray[np.uint8]:
    """Height x width x 3 RGB values, with square pixels, turned and mirrored as the file asks."""
    width = frame.width
    if pixel_aspect and 1 / _MAX_STRETCH <= pixel_aspect <= _MAX_STRETCH:
        width = max(1, round(width * pixel_aspect))
    frame.colorspace = _NEAREST_MATRIX.get(frame.colorspace, frame.colorspace)
    pixels = frame.reformat(width=width, format="rgb24").to_ndarray()

    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        # The matrix takes (x, y) to (ax + cy, bx + dy). The nearest quarter turn is applied.
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels, dtype=np.uint8)
