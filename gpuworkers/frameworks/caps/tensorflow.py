"""Writes the cap into each configuration that TensorFlow makes its devices from.

`tf.config.set_logical_device_configuration` would not do. The program can replace it, `set_memory_growth`
raises after it, and `Session(config=...)` and `list_local_devices()` pass it by. Whichever of those comes
first makes the allocator, whose limit then stands for the life of the process.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from .limits import SlotLimits, warn

_limits: SlotLimits | None = None
_in_force = False
"""Whether TensorFlow has made its allocator."""
_fixed_pool = 0


def load_cusolver() -> None:
    """TensorFlow 2.21 leaves this wheel's folder off its search path, and then falls back to the CPU."""
    for folder in sys.path:
        for library in Path(folder).glob("nvidia/cusolver/lib/libcusolver.so.*"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library))


def cap(limits: SlotLimits) -> None:
    global _limits
    if _limits is None:
        _intercept()
    elif _in_force:
        if limits.memory != _limits.memory:
            warn(f"TensorFlow has started, and keeps its first cap of {_limits.memory >> 20} MiB.")
        return
    _limits = limits


def fixed_pool() -> int:
    """The bytes that the allocator takes with its first tensor: its whole limit, or 0 if it may grow."""
    return _fixed_pool


def _intercept() -> None:
    from tensorflow.core.protobuf.config_pb2 import ConfigProto
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.client import device_lib, pywrap_tf_session

    def capped(serialised: bytes | None) -> Any:
        config = ConfigProto.FromString(serialised or b"")
        _limit(config)
        return config

    def capped_copy(config: Any) -> Any:
        return capped(None if config is None else config.SerializeToString())

    configure_context = pywrap_tfe.TFE_ContextOptionsSetConfig
    session_options = pywrap_tf_session.TF_NewSessionOptions
    list_devices = device_lib.list_local_devices
    pywrap_tfe.TFE_ContextOptionsSetConfig = lambda options, config: configure_context(
        options, capped(config).SerializeToString()
    )
    pywrap_tf_session.TF_NewSessionOptions = lambda target=None, config=None: session_options(
        target, capped_copy(config)
    )
    device_lib.list_local_devices = lambda session_config=None: list_devices(capped_copy(session_config))


def _limit(config: Any) -> None:
    """Give each card that `config` uses a limit within the cap. A lower one of the program's own stands."""
    import tensorflow as tf

    global _in_force, _fixed_pool
    assert _limits is not None
    options, cap_mib = config.gpu_options, _limits.memory >> 20
    present = range(len(tf.config.experimental.list_physical_devices("GPU")))
    cards = options.visible_device_list.split(",") if options.visible_device_list else [*map(str, present)]
    cards = cards[: config.device_count.get("GPU", len(cards))]
    if not cards:
        return
    is_first, _in_force = not _in_force, True
    options.visible_device_list = ",".join(cards)
    options.per_process_gpu_memory_fraction = 0
    options.experimental.use_unified_memory = False
    if hasattr(options.experimental, "use_cuda_malloc_async"):
        options.experimental.use_cuda_malloc_async = False  # That allocator ignores the limit.
    if not _limits.job:
        # Otherwise each failed allocation waits 10 s for memory, which a model's one call will never free.
        options.experimental.disallow_retry_on_allocation_failure = True
    per_card = options.experimental.virtual_devices
    while len(per_card) < len(cards):
        per_card.add()
    for card in per_card:
        asked = list(card.memory_limit_mb) or [cap_mib]
        if sum(asked) > cap_mib:
            warn(
                f"TensorFlow was asked for {sum(asked):.0f} MiB of a card, and gets the cap of {cap_mib} MiB."
            )
            asked = [share * cap_mib // sum(asked) for share in asked]
        card.memory_limit_mb[:] = asked
    grows = {"true": True, "false": False}.get(
        os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", ""), options.allow_growth
    )
    if is_first and not grows:
        _fixed_pool = int(per_card[0].memory_limit_mb[0]) << 20
