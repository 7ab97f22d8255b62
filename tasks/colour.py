"""Turns any of Pillow's pixel formats into 8-bit RGB."""

from __future__ import annotations

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms


def to_rgb(image: Image.Image) -> Image.Image:
    """Deep pixels are scaled rather than clipped, and transparency goes on white.

    Only CMYK goes through its colour profile: the models were trained on RGB values as they are stored.
    """
    if image.mode.startswith(("I", "F")):
        image = _from_deep_grey(image)
    elif image.mode == "CMYK":
        image = _from_ink(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        paper = Image.new("RGB", image.size, "white")
        paper.paste(layer, mask=layer)
        return paper
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_deep_grey(image: Image.Image) -> Image.Image:
    stored = np.asarray(image)
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    # Floats and 32-bit integers declare no range, so the usual one is widened to hold their values.
    black = min(float(values.min()), 0)
    white = max(float(values.max()), _usual_white(image))
    values -= black
    values *= 255 / (white - black)
    grey = np.rint(values, out=values).astype(np.uint8)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _usual_white(image: Image.Image) -> int:
    if image.mode == "F":
        return 1
    # Pillow scales every format to 16 bits but TIFF.
    bits: int = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    return (1 << min(bits, 16)) - 1


def _from_ink(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        # With a damaged profile, the plain conversion is still close.
        with suppress(ImageCms.PyCMSError, OSError):
            screen = ImageCms.createProfile("sRGB")
            inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image
