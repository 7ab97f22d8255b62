"""A model process that does its imports while the model is parked, and is told its cards at the wake.

It does not import the app, whose module may use the card, and may have changed by then.
"""

import importlib
import importlib.util
import os
import sys

from ..devices.hiding import hide_cards
from ..errors import DeviceError, LoadError
from ..frameworks import ADAPTERS, caps
from ..frameworks.pinning import cuda_has_started, pin_this_process
from ..slot import Slot
from .loading import import_preloads
from .protocol import Boot, Preload

_REMEDY = "Take the module that starts it out of `preload`."
_NO_CARD = ""


class Preloaded:
    """Making one does the imports. It raises GpuWorkersError if that leaves the process of no use."""

    def __init__(self, order: Preload) -> None:
        sys.path[:], slot = order.sys_path, order.slot
        del sys.argv[1:]
        hide_cards()
        if slot.gpu is not None:
            _cap_before_the_imports(slot)
        is_installed = slot.framework != "other" and importlib.util.find_spec(slot.framework)
        import_preloads([slot.framework, *order.modules] if is_installed else order.modules)
        if slot.gpu is not None and cuda_has_started():
            raise DeviceError(f"Its imports start CUDA, which then can never be given a card. {_REMEDY}")
        files = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values())
        self._files = {path: _identity(path) for path in files if isinstance(path, str)}

    def pin(self, boot: Boot) -> None:
        """Leave this process as one that was started for `boot` would be, or raise GpuWorkersError."""
        for path, identity in self._files.items():
            if _identity(path) != identity:
                raise LoadError(f"{path} has changed since it was imported.")
        caps.release()
        pin_this_process(boot.slot, boot.environment, _REMEDY)


def _cap_before_the_imports(slot: Slot) -> None:
    """Or a library could keep a function of the framework's that the cap replaces only afterwards."""
    variables = ADAPTERS[slot.framework].environment(slot)
    limits = caps.SlotLimits([_NO_CARD], slot.memory_limit, slot.memory_fraction, variables, job=False)
    caps.hold(limits, [slot.framework, "rmm"])


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116  There are thousands, and a caller is waiting.
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
