"""Which frames of a video are looked at, and how they are shared out among workers.

Time is cut into ticks of 1/fps seconds, and the first frame of each tick is sampled. That choice depends on
nothing outside the tick, so spans of whole ticks can be decoded apart and still give each frame once.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

from gpuworkers import ConfigError

DEFAULT_FPS = 1.0
MIN_FPS = 1e-6
MAX_FPS = 1000.0
FRAMES_PER_SPAN = 8
"""One batch for a model. A search waits for the span that a worker has in hand, so spans stay short."""
RUN_UP_SECONDS = 4
"""A .mpg file stamps only some of its frames. After a seek, times are guesses until a few have passed."""


class Join(NamedTuple):
    """From this byte of a file on, `shift` is added to the video track's timestamps."""

    position: int
    shift: int


class Span(NamedTuple):
    """Ticks `first` up to `stop`, or to the end of the video if `stop` is None."""

    fps: float
    first: int = 0
    stop: int | None = None
    joins: tuple[Join, ...] = ()
    position: int = 0
    """With `joins`, time cannot be sought, so decoding begins at this byte."""

    @classmethod
    def from_list(cls, fields: Sequence[Any]) -> Self:
        span = cls(*fields)
        return span._replace(joins=tuple(Join(*join) for join in span.joins))

    def as_list(self) -> list[Any]:
        """For a message. A worker that does not know of joins takes three fields, and refuses more."""
        joined = [[list(join) for join in self.joins], self.position] if self.joins else []
        return [self.fps, self.first, self.stop, *joined]

    @property
    def start(self) -> Fraction:
        """In seconds."""
        return self.first / _exact(self.fps)

    def tick(self, time: Fraction) -> int:
        return math.floor(time * _exact(self.fps))


class Timing(NamedTuple):
    """A video's length in seconds, and its mean frame rate."""

    duration: float
    frame_rate: float
    joins: tuple[Join, ...] = ()
    key_frames: tuple[tuple[float, int], ...] = ()
    """With `joins`, the time and the position of each."""
    warnings: tuple[str, ...] = ()
    """What the file holds, or should hold, that will not be read."""

    def spans(self, fps: float, first: int = 0) -> Iterator[Span]:
        """Cover the video from tick `first`. The last span is open, as the length is only an estimate."""
        step = round(FRAMES_PER_SPAN * max(1.0, fps / self.frame_rate))
        while first + step < self.duration * fps:
            yield Span(fps, first, first + step, self.joins, self.position(first / fps))
            first += step
        yield Span(fps, first, None, self.joins, self.position(first / fps))

    def position(self, time: float) -> int:
        """The byte from which to decode a video with joins, in order to reach `time`."""
        passed = bisect.bisect_right(self.key_frames, time - RUN_UP_SECONDS, key=lambda each: each[0])
        return self.key_frames[passed - 1][1] if passed else 0

    def share(self, span: Span) -> float:
        """About how many frames `span` samples."""
        stop = self.duration * span.fps if span.stop is None else span.stop
        return max(0.0, stop - span.first) * min(1.0, self.frame_rate / span.fps)


def check_fps(fps: float) -> None:
    if not MIN_FPS <= fps <= MAX_FPS:
        raise ConfigError(f"fps is {fps}. Give a rate from {MIN_FPS:f} to {MAX_FPS:g} frames a second.")


def _exact(fps: float) -> Fraction:
    """The rate as it was typed: as a float, 0.3 is a little less, and would miss the frame at 10 s."""
    return Fraction(fps).limit_denominator(1_000_000)
