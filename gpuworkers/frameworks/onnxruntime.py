"""ONNX Runtime is capped one session at a time, by `Slot.onnxruntime_kwargs()`."""

import gc
from typing import Any

from ..errors import DeviceError
from ..slot import Slot
from .base import Framework, not_on_card

_CUDA = "CUDAExecutionProvider"
_NO_LIMIT = 2**63


class OnnxRuntime(Framework):
    def start(self, slot: Slot) -> None:
        import onnxruntime

        if _CUDA not in onnxruntime.get_available_providers():
            raise not_on_card("ONNX Runtime", "Install `onnxruntime-gpu` in place of `onnxruntime`.")
        if hasattr(onnxruntime, "preload_dlls"):  # From 1.21. Without it, CUDA from pip is not found.
            onnxruntime.preload_dlls()

    def verify(self, model: object) -> None:
        remedy = "Make it with InferenceSession(path, **slot.onnxruntime_kwargs())."
        # A session that cannot load CUDA only logs that, and the hook may keep its sessions anywhere.
        on_card = [session for session in _sessions() if _CUDA in session.get_providers()]
        if not on_card:
            raise not_on_card("The ONNX Runtime session", remedy)
        for session in on_card:
            if int(session.get_provider_options()[_CUDA].get("gpu_mem_limit", _NO_LIMIT)) >= _NO_LIMIT:
                raise DeviceError(f"An ONNX Runtime session has no memory cap. {remedy}")
            session.disable_fallback()  # Or its provider's first failure would move it to the CPU for good.

    def is_fatal(self, error: BaseException) -> bool:
        return type(error).__name__ == "EPFail"

    def probe(self) -> None:
        import numpy
        import onnxruntime

        onnxruntime.OrtValue.ortvalue_from_numpy(numpy.ones(2, "float32"), "cuda", 0).numpy()


def _sessions() -> list[Any]:
    import onnxruntime

    return [each for each in gc.get_objects() if issubclass(type(each), onnxruntime.InferenceSession)]
