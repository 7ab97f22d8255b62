"""An index of photos and videos, to fill and to search."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpuworkers import ConfigError

from ..detector import DEFAULT_THRESHOLD
from ..images import Source, read_image
from .database import Database
from .indexing import OnFailure, carry_out
from .inputs import OnProgress, OnWarning
from .messages import Embedded, ReadRequest
from .planning import Recipe, make_plan
from .results import Hit, IndexReport
from .sampling import DEFAULT_FPS
from .searching import Searcher
from .store import Store, check_model
from .walking import Paths
from .worker_tasks import embed_photo

DEFAULT_TOP = 10
_QUERY_SHORT_SIDE_PIXELS = 512
"""Twice what the indexer looks at."""
_QUERY_LONG_SIDE_PIXELS = 8192


class Index:
    """One index file. It keeps its vectors loaded between searches. Use it from one thread at a time.

    Raises `IndexFileError`, and leaves the file as it was, if that is no index, has a newer format,
    or was made by another model than the running indexer's.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self._database = Database(Path(path), create=create)
        self._searcher = Searcher(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of vectors: one for each photo, frame and object."""
        return self._searcher.count()

    def close(self) -> None:
        self._database.close()

    def labels(self) -> list[str]:
        """The labels of the objects that it holds, in alphabetical order."""
        return self._searcher.labels()

    def update(
        self,
        paths: Paths,
        *,
        fps: float = DEFAULT_FPS,
        objects: bool = True,
        threshold: float = DEFAULT_THRESHOLD,
        prune: bool = False,
        confirm_prune: bool = False,
        reindex: bool = False,
        on_progress: OnProgress | None = None,
        on_failure: OnFailure | None = None,
        on_warning: OnWarning | None = None,
    ) -> IndexReport:
        """Index what is new, edited or unfinished, or with `reindex` everything, and follow what has moved.

        `prune` forgets files that have gone from the named folders. Where that looks like an accident, it
        raises `PruneRefused` and leaves the index as it was, unless `confirm_prune` is given.
        """
        recipe, store = Recipe(fps, objects, threshold), Store(self._database)
        plan = make_plan(store, paths, recipe, prune=prune, confirm_prune=confirm_prune, reindex=reindex)
        return carry_out(plan, store, on_progress, on_failure, on_warning)

    def search(
        self,
        image: Source | None = None,
        *,
        top: int = DEFAULT_TOP,
        label: str | None = None,
        labels: Collection[str] | None = None,
        moments: bool = False,
        timeout: float | None = None,
    ) -> list[Hit]:
        """The best matches, best first: like `image`, with any of `labels`, or both.

        `image` is a path, encoded bytes or an array. It is read here, so the workers need not see its file,
        and is embedded ahead of any backfill. A search without one needs no worker. With `moments`, each
        hit is a `Moment`, which stands for the hits around it.
        """
        if top < 1:
            raise ConfigError(f"top is {top}. Ask for at least one hit.")
        wanted = None if labels is None else [labels] if isinstance(labels, str) else list(labels)
        if label is not None:
            wanted = [label, *(wanted or ())]
        if image is None and not wanted:
            raise ConfigError("There is nothing to search for. Give a picture, labels or both.")
        vector = None if image is None else self._embed(image, timeout)
        return self._searcher.search(vector, top, wanted, moments=moments)

    def _embed(self, image: Source, timeout: float | None) -> NDArray[np.float32]:
        reply: Embedded = embed_photo.delay(ReadRequest(source=read_query(image))).get(timeout=timeout)
        check_model(self._database, reply["model"])
        [(_, [vector])] = reply["pictures"]
        return vector


def read_query(image: Source) -> NDArray[np.uint8]:
    """Decode a query, and shrink it to what is worth sending."""
    side = _QUERY_SHORT_SIDE_PIXELS
    decoded = read_image(image, at_least=lambda width, height: (side, side)).image
    factor = max(1, min(decoded.size) // side, max(decoded.size) // _QUERY_LONG_SIDE_PIXELS)
    return np.asarray(decoded.reduce(factor))
