"""Camera RAW files, developed by LibRaw."""

from __future__ import annotations

import io
from typing import IO, Any

import rawpy
from PIL import Image

SUFFIXES = (
    ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .srf .raf .orf .rw2 .rwl .pef .srw .3fr .iiq .erf .mrw .x3f"
)
MIN_PREVIEW_PIXELS = 1024
"""The long side of a preview that may stand in for the picture. Anything smaller is a thumbnail."""

# Fujifilm, Olympus (three), Panasonic, early Canon, Minolta and Sigma. Most other makers write TIFF.
_SIGNATURES = (b"FUJIFILM", b"IIRO", b"IIRS", b"MMOR", b"IIU\0", b"II\x1a\0", b"\0MRM", b"FOVb")
_TURNS_BY_FLIP = {3: Image.Transpose.ROTATE_180, 5: Image.Transpose.ROTATE_90, 6: Image.Transpose.ROTATE_270}
_SIDEWAYS_FLIP = 4


class UnsupportedImage(Exception):
    """An undamaged file of a kind that no decoder here reads. The message gives the cause and the remedy."""


def has_signature(head: bytes) -> bool:
    """Whether these first bytes are those of a RAW format that is not a TIFF."""
    return head.startswith(_SIGNATURES) or head[4:12] == b"ftypcrx "


class RawPhoto:
    """A RAW file whose header has been read. It holds the file's bytes, and belongs to one thread."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        try:
            self._raw = self._open()
        except rawpy.LibRawFileUnsupportedError:
            raise _unsupported() from None
        sizes = self._raw.sizes
        self._flip = sizes.flip
        self.size = (
            (sizes.height, sizes.width) if self._flip & _SIDEWAYS_FLIP else (sizes.width, sizes.height)
        )
        """Upright."""

    def develop(self, needed: tuple[int, int] | None) -> tuple[Image.Image, tuple[int, int]]:
        """The upright picture and its full size. It is halved if that is still as large as `needed`."""
        half = (self.size[0] + 1) // 2, (self.size[1] + 1) // 2
        try:
            if needed and needed[0] <= half[0] and needed[1] <= half[1]:
                image = self._process(half_size=True)
                if image.size in (half, self.size):  # LibRaw reshapes what some odd sensors give.
                    return image, self.size
            image = self._process(half_size=False)
        except rawpy.LibRawFileUnsupportedError:
            image = self._largest_preview()
        return image, image.size

    def _open(self) -> Any:
        self._file.seek(0)
        return rawpy.imread(self._file)

    def _process(self, *, half_size: bool) -> Image.Image:
        return Image.fromarray(self._raw.postprocess(use_camera_wb=True, half_size=half_size).squeeze())

    def _largest_preview(self) -> Image.Image:
        """For sensor data in a compression that LibRaw does not know."""
        try:
            preview = self._open().extract_thumb().data  # The failure has closed the first handle.
        except rawpy.LibRawNonFatalError:
            raise _unsupported() from None
        if isinstance(preview, bytes):
            image: Image.Image = Image.open(io.BytesIO(preview), formats=["JPEG"])
        else:
            image = Image.fromarray(preview)
        if max(image.size) < MIN_PREVIEW_PIXELS:
            raise _unsupported()
        return image.transpose(_TURNS_BY_FLIP[self._flip]) if self._flip in _TURNS_BY_FLIP else image


def _unsupported() -> UnsupportedImage:
    return UnsupportedImage(
        "LibRaw cannot decode this RAW file, and finds no large preview in it. "
        "Upgrade rawpy, or export the photo as JPEG."
    )
