"""Searches an index of any format: by a vector, over its blocks in memory, or by label."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .blocks import Block, as_matrix, load_blocks
from .database import Database, as_id
from .ranking import Scored, Stretch, best_rows, best_stretches
from .results import Hit, Moment
from .schema import BLOCK_IDS
from .sketch import Query
from .spaces import LIKENESS, Space

_SCORE_DIGITS = 5
_MIN_GAP_SECONDS = 3.0
_GAP_TICKS = 2.5
"""A moment goes on past one sampled frame that does not match."""
_THREADS = min(8, os.cpu_count() or 1)


class Searcher:
    """Loads a space's blocks on its first search, and later only those that have changed.

    It belongs to the thread that uses its database.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._loaded: dict[Space, _Loaded] = {}
        self._labelled: tuple[object, Scored] | None = None

    def search(
        self,
        vector: NDArray[np.float32] | None,
        top: int,
        labels: Collection[str] | None = None,
        *,
        space: Space = LIKENESS,
        offset: int = 0,
        moments: bool = False,
    ) -> list[Hit]:
        """With no vector, objects are ranked by the detector's confidence."""
        with self._database.snapshot() as version:
            if vector is None:
                scored, margin, weak = self._by_confidence(labels or (), version), math.inf, 0.0
            else:
                scored = self._by_vector(vector.astype(np.float32), space, labels, version)
                margin, weak = space.margin, space.weak
            if moments:
                stretches = best_stretches(scored, top, offset, margin, self._gap_of)
                hits: list[Hit] = [self._moment(each) for each in stretches]
            else:
                rows = best_rows(scored, offset + top)[offset:]
                hits = [self._hit(int(scored.ids[row]), float(scored.scores[row])) for row in rows]
        return [replace(hit, weak=hit.score < weak) for hit in hits]

    def count(self) -> int:
        return int(self._database.rows("SELECT count(*) FROM entries INDEXED BY entries_by_file")[0][0])

    def labels(self) -> list[str]:
        query = "SELECT DISTINCT label FROM entries WHERE label IS NOT NULL ORDER BY label"
        return [label for (label,) in self._database.rows(query)]

    def vector(self, entry: int) -> NDArray[np.float32] | None:
        found = self._database.rows("SELECT vector FROM entries WHERE id = ?", [as_id(entry)])
        return as_matrix(found[0])[0] if found else None

    def _by_vector(
        self, vector: NDArray[np.float32], space: Space, labels: Collection[str] | None, version: object
    ) -> Scored:
        loaded = self._loaded.get(space)
        if loaded is None or loaded.version != version:
            blocks = load_blocks(self._database, space, loaded.blocks if loaded else ())
            loaded = self._loaded[space] = _Loaded(blocks, version)
        if not loaded.blocks:
            return _as_columns([])
        scored = loaded.scored(Query.of(vector))._replace(exact=partial(self._exact_scores, space, vector))
        return scored if labels is None else scored.only(loaded.rows_with(labels))

    def _exact_scores(
        self, space: Space, vector: NDArray[np.float32], ids: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        query = f"SELECT id, vector FROM {space.table} WHERE id IN (SELECT value FROM json_each(?))"
        scores = []
        for start in range(0, len(ids), BLOCK_IDS):
            some = ids[start : start + BLOCK_IDS].tolist()
            vectors = dict(self._database.rows(query, [json.dumps(some)]))
            # Unlike BLAS, einsum gives equal vectors equal scores, in whatever row they stand.
            scores.append(np.einsum("ij,j->i", as_matrix([vectors[each] for each in some]), vector))
        return np.concatenate(scores)

    def _by_confidence(self, labels: Collection[str], version: object) -> Scored:
        """The last answer is kept for its further pages."""
        asked = (frozenset(labels), version)
        if self._labelled is None or self._labelled[0] != asked:
            query = (
                f"SELECT id, file, time, {self._confidence} FROM entries"
                " WHERE label IN (SELECT value FROM json_each(?))"
            )
            self._labelled = asked, _as_columns(self._database.rows(query, [json.dumps(list(labels))]))
        return self._labelled[1]

    @property
    def _confidence(self) -> str:
        """As SQL. Format 1 kept no confidence, only the threshold that it must have reached."""
        threshold = "(SELECT json_extract(recipe, '$.threshold') FROM files WHERE files.id = file)"
        return f"coalesce({'confidence' if self._database.format > 1 else 'NULL'}, {threshold}, 0)"

    def _gap_of(self, file: int) -> float:
        [(recipe,)] = self._database.rows("SELECT recipe FROM files WHERE id = ?", [file])
        return max(_MIN_GAP_SECONDS, _GAP_TICKS / float(json.loads(recipe).get("fps") or 1))

    def _hit(self, entry: int, score: float) -> Hit:
        [(path, time, label, *box)] = self._database.rows(
            "SELECT path, time, label, x0, y0, x1, y1"
            " FROM entries JOIN files ON files.id = file WHERE entries.id = ?",
            [entry],
        )
        place = None if label is None else tuple(box)
        return Hit(os.fsdecode(path), round(float(score), _SCORE_DIGITS), time, place, label, entry=entry)

    def _moment(self, stretch: Stretch) -> Moment:
        hit = self._hit(stretch.entry, stretch.score)
        start, end = (None, None) if hit.time is None else (stretch.start, stretch.end)
        return Moment(**vars(hit), start=start, end=end, hits=stretch.hits)


class _Loaded:
    """The blocks of one space, at one version of the index."""

    def __init__(self, blocks: Sequence[Block], version: object) -> None:
        self.blocks, self.version = blocks, version
        self._ids, self._files, self._times = (
            np.concatenate([block.rows[name] for block in blocks] or [np.empty(0)])
            for name in ("id", "file", "time")
        )
        self._bounds = np.empty((2, len(self._ids)), np.float32)
        ends = itertools.accumulate(len(block.rows) for block in blocks)
        self._parts = [
            (block, self._bounds[:, end - len(block.rows) : end])
            for block, end in zip(blocks, ends, strict=True)
        ]

    def scored(self, query: Query) -> Scored:
        """The next call overwrites its scores, which spares each search the cost of fresh memory."""

        def bound(first: int) -> None:
            for block, (ceilings, doubts) in self._parts[first::_THREADS]:
                block.bound(query, ceilings, doubts)

        with ThreadPoolExecutor(_THREADS) as threads:
            others = threads.map(bound, range(1, min(_THREADS, len(self._parts))))
            bound(0)
            list(others)
        return Scored(self._ids, self._files, self._times, *self._bounds)

    def rows_with(self, labels: Collection[str]) -> NDArray[np.intp]:
        wanted = [
            np.array([label in labels for label in block.labels]).take(block.rows["label"])
            for block in self.blocks
        ]
        return np.flatnonzero(np.concatenate(wanted))


def _as_columns(rows: Sequence[tuple[int, int, float | None, float]]) -> Scored:
    table = np.array(rows, float).reshape(-1, 4)
    ids, files, times, scores = table[table[:, 0].argsort()].T
    doubts = np.zeros(len(rows), np.float32)
    return Scored(ids.astype(np.int64), files.astype(np.int64), times, scores.astype(np.float32), doubts)
