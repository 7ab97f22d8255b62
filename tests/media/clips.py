"""Generated videos whose frames say which frame they are."""

from fractions import Fraction

import av
import numpy as np

RATE = 25
WIDTH, HEIGHT = 160, 96
_BITS = 10
_CELL = WIDTH // _BITS


def numbered(number):
    """The number in binary across the top half, and a moving bar below, so that frames depend on others."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for bit in range(_BITS):
        pixels[: HEIGHT // 2, bit * _CELL : (bit + 1) * _CELL] = 255 * (number >> bit & 1)
    left = number % (WIDTH - 10)
    pixels[HEIGHT // 2 :, left : left + 10] = 200
    return pixels


def number_of(pixels):
    return sum(int(pixels[HEIGHT // 4, bit * _CELL + _CELL // 2, 1] > 128) << bit for bit in range(_BITS))


def write_clip(
    path, pictures, *, codec="libx264", rate=RATE, stamps=None, options=None, muxer=None, adjust=None, sound=0
):
    """`stamps` count 1/rate seconds, `adjust` gets the stream, and `sound` is seconds of silence."""
    pictures = list(pictures)
    with av.open(f"file:{path}", "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=rate, options=options or {})
        stream.height, stream.width = pictures[0].shape[:2]
        audio = container.add_stream("aac", rate=8000, layout="mono") if sound else None
        if adjust:
            adjust(stream)
        for pixels, stamp in zip(pictures, stamps or range(len(pictures)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            container.mux(_silence(audio, sound))
    return path


def write_sound(path):
    with av.open(path, "w") as container:
        container.mux(_silence(container.add_stream("aac", rate=8000, layout="mono"), 1))
    return path


def _silence(stream, seconds):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    return [*stream.encode(silence), *stream.encode()]


def zero(path, start, stop=1.0):
    """Blank a share of a file, as a failing disk or an unfinished download leaves it."""
    content = bytearray(path.read_bytes())
    first, last = int(start * len(content)), int(stop * len(content))
    content[first:last] = bytes(last - first)
    path.write_bytes(content)
    return path


def write_numbered(path, frames, **options):
    return write_clip(path, map(numbered, range(frames)), **options)
