"""Picks the best of a search's scored entries, one by one or grouped into moments. It reads no file."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SHARE_OF_PAGE = 3
"""One video gets at most one in this many places, while other files have hits to fill them."""


class Scored(NamedTuple):
    """Entries as columns, in the order in which they were added. A photo's time is NaN."""

    ids: NDArray[np.int64]
    files: NDArray[np.int64]
    times: NDArray[np.float64]
    scores: NDArray[np.float32]

    def only(self, rows: NDArray[np.bool_]) -> Scored:
        return Scored(self.ids[rows], self.files[rows], self.times[rows], self.scores[rows])


class Stretch(NamedTuple):
    """A run of matching entries in one file, under the id and the score of its best."""

    entry: int
    score: float
    start: float
    end: float
    hits: int


def best_rows(scores: NDArray[np.float32], top: int) -> NDArray[np.intp]:
    """The rows of the highest scores, best first, and earliest first among equals."""
    floor = np.partition(scores, -top)[-top] if top < len(scores) else -np.inf
    rows = np.flatnonzero(scores >= floor)
    return rows[np.argsort(-scores[rows], kind="stable")[:top]]


def best_stretches(scored: Scored, top: int, margin: float, gap_of: Callable[[int], float]) -> list[Stretch]:
    """Best first. A stretch holds entries within `margin` of its best, at most `gap_of(file)` apart."""
    if not len(scored.ids):
        return []
    peaks = np.full(scored.files.max() + 1, -np.inf, np.float32)
    np.maximum.at(peaks, scored.files, scored.scores)
    files = [int(file) for file in best_rows(peaks, top) if np.isfinite(peaks[file])]
    scored = scored.only(np.isin(scored.files, files))

    allowed = max(1, top // _SHARE_OF_PAGE)
    first_choice: list[Stretch] = []
    spare: list[Stretch] = []
    for file in files:
        stretches = _stretches(scored.only(scored.files == file), margin, gap_of(file))
        first_choice += itertools.islice(stretches, allowed)
        if len(first_choice) < top:
            spare += itertools.islice(stretches, top)
    return _ranked([*_ranked(first_choice), *_ranked(spare)][:top])


def _stretches(entries: Scored, margin: float, gap: float) -> Iterator[Stretch]:
    """Those of one file, best first. Weaker entries in and beside a stretch begin no other."""
    while len(entries.ids):
        best = int(entries.scores.argmax())
        times = np.nan_to_num(entries.times)
        strong = np.sort(times[entries.scores >= entries.scores[best] - margin])
        runs = np.cumsum(np.diff(strong, prepend=strong[0]) > gap)
        run = strong[runs == runs[np.searchsorted(strong, times[best])]]
        yield Stretch(
            int(entries.ids[best]), float(entries.scores[best]), float(run[0]), float(run[-1]), len(run)
        )
        entries = entries.only((times < run[0] - gap) | (times > run[-1] + gap))


def _ranked(stretches: list[Stretch]) -> list[Stretch]:
    return sorted(stretches, key=lambda each: (-each.score, each.entry))
