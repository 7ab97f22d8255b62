"""What a worker needs of a framework. By itself this is `framework="other"`: only CuPy and RMM are capped."""

import os
import re

from ..errors import DeviceError
from ..slot import Slot
from . import caps, cuda, numbering

_OUT_OF_MEMORY_SIGNS = (
    # CUDA's own words, as PyTorch, CTranslate2, ONNX Runtime, Triton and others pass them on.
    r"(?i:\bcuda.{0,40}\bout of memory)",
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
    # cuBLAS, cuFFT, cuRAND and cuDNN.
    r"\bCU[A-Z_]+_ALLOC(ATION)?_FAILED",
    # XLA. Remote services use this status too, for a quota.
    r"RESOURCE_EXHAUSTED: .{0,200}(?i:out of memory|failed to allocate|error allocating)",
    # TensorFlow. The second is its InternalError, when the copy of an input does not fit.
    r"OOM when allocating|Dst tensor is not initialized",
    # ONNX Runtime's arena.
    r"Failed to allocate memory for requested buffer|is smaller than requested bytes",
)
_OUT_OF_MEMORY = re.compile("|".join(_OUT_OF_MEMORY_SIGNS))


class Framework:
    def environment(self, slot: Slot) -> dict[str, str | None]:
        """Variables that the cap rests on, which the user's code may not change. None removes one."""
        return {} if slot.gpu is None else {"CUPY_GPU_MEMORY_LIMIT": str(slot.memory_limit)}

    def has_started_cuda(self) -> bool:
        """Whether it is too late to pin and cap this process."""
        return False

    def cap(self, slot: Slot) -> None:
        """Hold a model's process, which is pinned already, to its slot. Call it before the user's code."""
        cards, order = numbering.renumber_this_process() if slot.gpu is not None else ([], {})
        variables = {**self.environment(slot), **order}
        limits = caps.SlotLimits(cards, slot.memory_limit, slot.memory_fraction, variables, job=False)
        caps.hold(limits, [slot.framework, "rmm"])
        self.start(slot)

    def start(self, slot: Slot) -> None:
        """Import the framework in a process that is held to `slot`. Raise DeviceError if it has no card."""

    def verify(self, model: object) -> None:
        """Raise DeviceError unless work really runs on the card."""

    def verify_part(self, part: object) -> None:
        """Likewise for a variant or for what variants share, either of which may have nothing on the card."""
        self.verify(part)

    def probe(self) -> None:
        """Raise if the CUDA context on any of its cards no longer works."""
        if fault := cuda.context_fault():
            raise DeviceError(f"The CUDA context has error {fault}, which only a new process clears.")

    def convolve(self, slot: Slot) -> None:
        """Run a tiny convolution on the card. It needs cuDNN, which supports fewer cards than CUDA does."""

    def is_fatal(self, error: BaseException) -> bool:
        """Whether `error` calls for a new process, even though `probe` passes."""
        return False

    def held(self) -> int | None:
        """The bytes that the framework's allocator holds on the first card, if it can tell."""
        return None

    def peak(self) -> int | None:
        """The most bytes that tensors have needed at once, if it can tell."""
        return None

    def trim(self) -> None:
        """Give cached blocks back, after running out of memory."""


def card_places() -> range:
    """The framework's numbers for the cards that this process is pinned to."""
    return range(os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1)


def is_out_of_memory(error: BaseException) -> bool:
    """Goes by name and text, since one model may use several frameworks and none may be imported here."""
    kind = type(error)
    if isinstance(error, MemoryError) or kind.__name__ == "OutOfMemoryError":
        return True
    if kind.__name__ == "ResourceExhaustedError" and kind.__module__.startswith("tensorflow"):
        return True
    return _OUT_OF_MEMORY.search(str(error)) is not None


def not_on_card(framework: str, remedy: str) -> DeviceError:
    return DeviceError(
        f"{framework} cannot use the card and would run on the CPU. {remedy} "
        'To run on the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'
    )
