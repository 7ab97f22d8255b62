"""TensorFlow is capped in MiB, through a logical device, before its first op."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

from ..settings.units import MiB
from ..slot import Slot
from .base import Framework, not_on_card

_BINDING_ALLOCATOR: dict[str, str | None] = {"TF_GPU_ALLOCATOR": None}  # cuda_malloc_async ignores the cap.
_CACHE_FLAG = "--tf_xla_persistent_cache_directory"
_REMEDY = "Install `tensorflow[and-cuda]`, and look in its output for the library that it could not load."


class TensorFlow(Framework):
    def environment(self, slot: Slot) -> dict[str, str | None]:
        # Where XLA keeps what it compiles is read when the cap is set, which is too early for a hook.
        flags = os.environ.get("TF_XLA_FLAGS", "")
        if slot.gpu is not None and _CACHE_FLAG not in flags:
            return _BINDING_ALLOCATOR | {"TF_XLA_FLAGS": f'{flags} {_CACHE_FLAG}="{slot.cache_dir / "xla"}"'}
        return dict(_BINDING_ALLOCATOR)

    def job_environment(self, slot: Slot) -> dict[str, str | None]:
        return _BINDING_ALLOCATOR | {"TF_PER_DEVICE_MEMORY_LIMIT_MB": str(slot.memory_limit // MiB)}

    def has_started_cuda(self) -> bool:
        context = sys.modules.get("tensorflow.python.eager.context")
        current = context.context_safe() if context else None
        return current is not None and current._physical_devices is not None

    def cap(self, slot: Slot) -> None:
        _load_cusolver()
        import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
        if not gpus:
            raise not_on_card("TensorFlow", _REMEDY)
        limit = tf.config.LogicalDeviceConfiguration(memory_limit=slot.memory_limit // MiB)
        tf.config.set_logical_device_configuration(gpus[0], [limit])

    def verify(self, model: object) -> None:
        import tensorflow as tf

        # With no usable GPU this block runs on the CPU without complaint, so ask the tensor.
        with tf.device("/GPU:0"):
            tensor = tf.ones(2) + 1
        if "GPU" not in tensor.device:
            raise not_on_card("TensorFlow", _REMEDY)

    def probe(self) -> None:
        import tensorflow as tf

        with tf.device("/GPU:0"):
            tf.reduce_sum(tf.random.uniform([2])).numpy()

    def held(self) -> int | None:
        # TensorFlow reports tensors, not its pool. Too low a figure only makes the ledger more careful.
        return self.peak()

    def peak(self) -> int | None:
        import tensorflow as tf

        return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])


def _load_cusolver() -> None:
    """TensorFlow 2.21 leaves this wheel's folder off its search path, and then falls back to the CPU."""
    for folder in sys.path:
        for library in Path(folder).glob("nvidia/cusolver/lib/libcusolver.so.*"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library))
