"""Holds this process to its slot, whatever the code in it asks of its framework.

`run` loads this package into the Python of a program that knows nothing of gpuworkers. So it imports only the
standard library and itself, and keeps to what Python 3.8 understands.
"""

from __future__ import annotations

from collections.abc import Collection

from . import environment, imports, rmm, tensorflow, torch
from .limits import SlotLimits, warn

__all__ = ["SlotLimits", "hold", "release"]


def hold(
    limits: SlotLimits, frameworks: Collection[str] = ("tensorflow", "torch", "rmm", "onnxruntime")
) -> None:
    """Keep the pin and the variables as `limits` has them, and cap each framework once it is imported."""
    environment.hold(limits)
    if not limits.cards:
        return
    if "tensorflow" in frameworks:
        imports.watch("tensorflow", lambda _: tensorflow.load_cusolver(), lambda _: tensorflow.cap(limits))
    if "torch" in frameworks:
        cap = torch.Cap(limits)
        imports.watch("torch", cap.before_import, cap.after_import)
    if "rmm" in frameworks:
        imports.watch("rmm", lambda _: None, lambda module: rmm.cap(module, limits))
    if "onnxruntime" in frameworks and limits.job:
        text = "ONNX Runtime cannot be capped from outside. Give each session a gpu_mem_limit."
        imports.watch("onnxruntime", lambda _: None, lambda _: warn(text))


def release() -> None:
    """The variables may change again. A framework that has been capped stays so until the next `hold`."""
    environment.release()
    imports.forget()
