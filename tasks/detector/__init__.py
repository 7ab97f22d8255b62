"""The ready-made object detector: DETR with a ResNet-50 backbone. Importing this needs no ML package."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..vision.runtime import load_model
from .labels import LabelError
from .results import DEFAULT_THRESHOLD, LABELS, Detection, Detections

if TYPE_CHECKING:
    from gpuworkers import Slot

    from .model import Detector

__all__ = ["DEFAULT_THRESHOLD", "LABELS", "Detection", "Detections", "LabelError", "load"]


def load(slot: Slot) -> Detector:
    detector: Detector = load_model("detector", f"{__name__}.model:Detector", slot)
    return detector
