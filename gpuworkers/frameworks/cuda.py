"""Questions for the CUDA driver and libraries themselves, with no framework in between."""

import ctypes
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

DRIVER = "libcuda.so.1"
_NO_DEVICE = 100
_CAPABILITY_ATTRIBUTES = (75, 76)


def driver_has_started() -> bool:
    return _started_driver() is not None


def context_fault() -> int:
    """The error that has stuck to one of this process's contexts, or 0. Asking starts no context.

    Libraries built on CUDA's runtime share each card's primary context. Others make their own current.
    """
    if (driver := _started_driver()) is None:
        return 0
    current, count = ctypes.c_void_p(), ctypes.c_int()
    driver.cuCtxGetCurrent(ctypes.byref(current))
    driver.cuDeviceGetCount(ctypes.byref(count))
    fault: int = driver.cuCtxSynchronize() if current else 0
    for device in range(count.value):
        fault = fault or _primary_context_fault(driver, device)
    driver.cuCtxSetCurrent(current)
    return fault


def _primary_context_fault(driver: ctypes.CDLL, device: int) -> int:
    context, flags, active = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_int()
    fault = driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
    if active.value and not (fault := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)):
        fault = driver.cuCtxSetCurrent(context) or driver.cuCtxSynchronize()
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return int(fault)


def _started_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL(DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    return None if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) else driver  # Fails before cuInit.


def cards_found() -> int:
    """How many the driver has started with in sight, or 0 if it has not started."""
    count = ctypes.c_int()
    if (driver := _started_driver()) is not None:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def has_found_no_card() -> bool:
    """Whether the driver has seen no card, which is final. If it has yet to look, it looks now."""
    try:
        return bool(ctypes.CDLL(DRIVER, mode=os.RTLD_NOLOAD).cuInit(0) == _NO_DEVICE)
    except OSError:
        return False


def compute_capability() -> str | None:
    """That of the first visible card, such as "8.6". Asking starts the driver, which reads the pin."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        return None
    if driver.cuInit(0):
        return None
    parts = [ctypes.c_int() for _ in _CAPABILITY_ATTRIBUTES]
    for part, attribute in zip(parts, _CAPABILITY_ATTRIBUTES, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, 0)
    return ".".join(str(part.value) for part in parts)


def variable_as_cuda_sees_it(name: str) -> str | None:
    """From the C library, where `os.putenv` and native code write without `os.environ` knowing."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    value = getenv(name.encode())
    return None if value is None else os.fsdecode(value)


def missing_libraries(names: Iterable[str]) -> list[str]:
    """Those that load neither from one of NVIDIA's wheels nor from the system's search path."""

    def loads(library: str) -> bool:
        try:
            ctypes.CDLL(library)
        except OSError:
            return False
        return True

    def in_wheels(name: str) -> list[str]:
        return [str(path) for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")]

    return [name for name in names if not any(map(loads, [name, *in_wheels(name)]))]


def clashing_wheels() -> list[tuple[str, ...]]:
    """Each set of NVIDIA's installed wheels that have written the same library, so that only one has it."""
    owners = defaultdict(set)
    for wheel in metadata.distributions():
        if (name := wheel.name or "").startswith("nvidia"):
            for file in wheel.files or ():
                if ".so" in file.suffixes:
                    owners[file.locate()].add(name)
    return sorted({tuple(sorted(names)) for names in owners.values() if len(names) > 1})
