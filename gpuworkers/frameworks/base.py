"""What a worker needs of a framework. By itself this is `framework="other"`: pinned, but not capped."""

import os

from ..errors import DeviceError
from ..slot import Slot
from . import caps

_OUT_OF_MEMORY_TYPES = ("OutOfMemoryError", "ResourceExhaustedError")
_OUT_OF_MEMORY_TEXTS = (
    "RESOURCE_EXHAUSTED",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "_STATUS_ALLOC_FAILED",
    "Failed to allocate memory for requested buffer",
    "is smaller than requested bytes",
    "Dst tensor is not initialized",  # TensorFlow's InternalError, when the copy of an input does not fit.
    "OOM when allocating",
)


class Framework:
    def environment(self, slot: Slot) -> dict[str, str | None]:
        """Variables that the cap rests on, which the user's code may not change. None removes one."""
        return {}

    def has_started_cuda(self) -> bool:
        """Whether it is too late to pin and cap this process."""
        return False

    def cap(self, slot: Slot) -> None:
        """Hold a model's process, which is pinned already, to its slot. Call it before the user's code."""
        cards = [] if slot.gpu is None else os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        limits = caps.Limits(
            cards, slot.memory_limit, slot.memory_fraction, self.environment(slot), job=False
        )
        caps.hold(limits, [slot.framework])
        self.start(slot)

    def start(self, slot: Slot) -> None:
        """Import the framework in a process that is held to `slot`. Raise DeviceError if it has no card."""

    def verify(self, model: object) -> None:
        """Raise DeviceError unless work really runs on the card."""

    def probe(self) -> None:
        """Raise if the CUDA context no longer works."""

    def is_fatal(self, error: BaseException) -> bool:
        """Whether `error` calls for a new process, even though `probe` passes."""
        return False

    def held(self) -> int | None:
        """The bytes that the framework's allocator holds on the card, if it can tell."""
        return None

    def peak(self) -> int | None:
        """The most bytes that tensors have needed at once, if it can tell."""
        return None

    def trim(self) -> None:
        """Give cached blocks back, after running out of memory."""


def is_out_of_memory(error: BaseException) -> bool:
    """Goes by name and text, since one model may use several frameworks and none may be imported here."""
    if isinstance(error, MemoryError) or type(error).__name__ in _OUT_OF_MEMORY_TYPES:
        return True
    text = str(error)
    return any(sign in text for sign in _OUT_OF_MEMORY_TEXTS)


def not_on_card(framework: str, remedy: str) -> DeviceError:
    return DeviceError(
        f"{framework} cannot use the card and would run on the CPU. {remedy} "
        'To run on the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'
    )
