"""Counts the sampled frames that damage has cost a video, and puts that into words."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from ..sources import MediaError, display_name
from .sampling import Span


class Tally(NamedTuple):
    """The ticks of a span, or of a whole video, by what became of them."""

    read: int = 0
    lost: int = 0
    """There should have been a frame, and none decoded."""
    blemished: int = 0
    """Among those read, the ones with damage close by."""

    def plus(self, other: Tally) -> Tally:
        return Tally(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class DamageLog:
    """What one thread meets while it decodes one span. Times are in seconds."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self._expected: set[int] = set()
        self._damaged: set[int] = set()
        self._sampled: set[int] = set()
        self._first_damage: Fraction | None = None

    def packet(self, time: Fraction | None, *, damaged: bool) -> None:
        if time is None:
            return
        self._expected.add(self._span.tick(time))
        if damaged:
            self._damaged.add(self._span.tick(time))
            self._first_damage = time if self._first_damage is None else min(time, self._first_damage)

    def hole(self, after: Fraction, before: Fraction, frame_rate: float) -> None:
        """The packets between two times are gone from the file."""
        step = Fraction(1 / frame_rate).limit_denominator(1_000_000)
        ticks = range(
            max(self._span.first, self._span.tick(after + step)), self._span.tick(before - step) + 1
        )
        if self._span.fps <= frame_rate:
            gone: Iterable[int] = ticks
        else:
            gone = (self._span.tick(after + n * step) for n in range(1, round((before - after) / step)))
        self._damaged.update(gone)

    def sampled(self, tick: int) -> None:
        self._sampled.add(tick)

    def failed_by(self, time: Fraction) -> bool:
        return self._first_damage is not None and self._first_damage <= time

    def tally(self) -> Tally:
        # An undamaged file has packets that give no frame too, such as those before its first key frame.
        missed = (self._expected | self._damaged) - self._sampled if self._damaged else set()
        first, stop = self._span.first, self._span.stop
        lost = sum(first <= tick and (stop is None or tick < stop) for tick in missed)
        return Tally(len(self._sampled), lost, len(self._damaged & self._sampled))


def nothing_decodes(path: Path) -> MediaError:
    return MediaError(f"{display_name(path)}: no frame of it can be decoded. Copy or export it again.")


def describe(warnings: Iterable[str], tally: Tally) -> str | None:
    """One warning for a file, without its name, or None if it was read whole."""
    sentences = list(warnings)
    total = tally.read + tally.lost
    if tally.lost:
        sentences.append(f"{tally.lost} of {total} sampled frames are lost to damage.")
    elif tally.blemished:
        sentences.append(f"{tally.blemished} of {total} sampled frames lie next to damage, and may show it.")
    return " Also, ".join(sentences) or None
