"""Exact search of an index of any format: by likeness, over a copy of its vectors in memory, or by label."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .database import Database
from .ranking import Scored, Stretch, best_rows, best_stretches
from .results import Hit, Moment
from .store import VECTOR_TYPE

_BLOCK_ROWS = 16384
"""Loading by blocks never holds the vectors twice, and lets a growing index be followed cheaply."""
_SCORE_DIGITS = 5
_LIKENESS_MARGIN = 0.1
"""Frames whose cosine is this close to that of the best one are taken to show the same thing."""
_MIN_GAP_SECONDS = 3.0
_GAP_TICKS = 2.5
"""A moment goes on past one sampled frame that does not match."""


class _Block(NamedTuple):
    ids: NDArray[np.int64]
    files: NDArray[np.int64]
    times: NDArray[np.float64]
    labels: NDArray[np.int16]
    vectors: NDArray[np.float32]


class Searcher:
    """Loads vectors on the first search by likeness, and then only new ones, unless entries were removed.

    It belongs to the thread that uses its database.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._blocks: list[_Block] = []
        self._label_codes: dict[str | None, int] = {}
        self._loaded_at: tuple[int, int] | None = None

    def search(
        self,
        vector: NDArray[np.float32] | None,
        top: int,
        labels: Collection[str] | None = None,
        *,
        moments: bool = False,
    ) -> list[Hit]:
        """With no vector, objects are ranked by the detector's confidence."""
        with self._database.snapshot() as token:
            if vector is None:
                scored, margin = self._by_confidence(labels or ()), math.inf
            else:
                if token != self._loaded_at:
                    self._load()
                    self._loaded_at = token
                scored, margin = self._by_likeness(vector, labels), _LIKENESS_MARGIN
            if moments:
                return [self._moment(each) for each in best_stretches(scored, top, margin, self._gap_of)]
            rows = best_rows(scored.scores, top)
            return [self._hit(int(scored.ids[row]), float(scored.scores[row])) for row in rows]

    def count(self, up_to_id: int = 2**63 - 1) -> int:
        query = "SELECT count(*) FROM entries INDEXED BY entries_by_file WHERE id <= ?"
        return int(self._database.rows(query, [up_to_id])[0][0])

    def labels(self) -> list[str]:
        query = "SELECT DISTINCT label FROM entries WHERE label IS NOT NULL ORDER BY label"
        return [label for (label,) in self._database.rows(query)]

    def _by_likeness(self, vector: NDArray[np.float32], labels: Collection[str] | None) -> Scored:
        if not self._blocks:
            return _as_columns([])
        ids, files, times, codes, vectors = zip(*self._blocks, strict=True)
        query = vector.astype(np.float32)
        scores = np.concatenate([matrix @ query for matrix in vectors])
        scored = Scored(np.concatenate(ids), np.concatenate(files), np.concatenate(times), scores)
        if labels is None:
            return scored
        return scored.only(
            np.isin(np.concatenate(codes), [self._label_codes.get(each, -1) for each in labels])
        )

    def _by_confidence(self, labels: Collection[str]) -> Scored:
        # Format 1 kept no confidence, only the threshold that it must have reached.
        confidence = "confidence" if self._database.format > 1 else "NULL"
        threshold = "(SELECT json_extract(recipe, '$.threshold') FROM files WHERE files.id = file)"
        query = (
            f"SELECT id, file, time, coalesce({confidence}, {threshold}, 0) FROM entries"
            " WHERE label IN (SELECT value FROM json_each(?))"
        )
        return _as_columns(sorted(self._database.rows(query, [json.dumps(list(labels))])))

    def _load(self) -> None:
        if self._blocks and self.count(self._last_id) != sum(len(block.ids) for block in self._blocks):
            self._blocks.clear()
        if self._blocks and len(self._blocks[-1].ids) < _BLOCK_ROWS:
            self._blocks.pop()
        query = "SELECT id, file, time, label, vector FROM entries WHERE id > ? ORDER BY id LIMIT ?"
        while rows := self._database.rows(query, [self._last_id, _BLOCK_ROWS]):
            ids, files, times, labels, vectors = zip(*rows, strict=True)
            codes = [self._label_codes.setdefault(label, len(self._label_codes)) for label in labels]
            matrix = np.frombuffer(b"".join(vectors), VECTOR_TYPE).reshape(len(rows), -1)
            self._blocks.append(
                _Block(
                    np.array(ids), np.array(files), np.array(times, float), np.array(codes, np.int16), matrix
                )
            )

    @property
    def _last_id(self) -> int:
        return int(self._blocks[-1].ids[-1]) if self._blocks else 0

    def _gap_of(self, file: int) -> float:
        [(recipe,)] = self._database.rows("SELECT recipe FROM files WHERE id = ?", [file])
        return max(_MIN_GAP_SECONDS, _GAP_TICKS / float(json.loads(recipe).get("fps") or 1))

    def _hit(self, entry: int, score: float) -> Hit:
        [(path, time, label, *box)] = self._database.rows(
            "SELECT path, time, label, x0, y0, x1, y1 FROM entries JOIN files ON files.id = file"
            " WHERE entries.id = ?",
            [entry],
        )
        score = round(score, _SCORE_DIGITS)
        return Hit(os.fsdecode(path), score, time, None if label is None else tuple(box), label)

    def _moment(self, stretch: Stretch) -> Moment:
        hit = self._hit(stretch.entry, stretch.score)
        start, end = (None, None) if hit.time is None else (stretch.start, stretch.end)
        return Moment(hit.source, hit.score, hit.time, hit.box, hit.label, start, end, stretch.hits)


def _as_columns(rows: list[Any]) -> Scored:
    ids, files, times, scores = np.array(rows, float).reshape(-1, 4).T
    return Scored(ids.astype(np.int64), files.astype(np.int64), times, scores.astype(np.float32))
