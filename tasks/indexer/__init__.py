"""The ready-made indexer: DINOv2 turns an image into a unit vector. Importing this needs no ML package."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..vision.runtime import load_model

if TYPE_CHECKING:
    from gpuworkers import Slot

    from .model import Indexer

__all__ = ["load"]


def load(slot: Slot) -> Indexer:
    indexer: Indexer = load_model("indexer", f"{__name__}.model:Indexer", slot)
    return indexer
