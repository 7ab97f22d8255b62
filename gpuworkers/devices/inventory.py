"""The cards that this process was granted."""

import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from ..errors import ConfigError, DeviceError
from ..scheduling.accounting import Card
from ..settings.schema import Settings
from ..settings.units import GiB
from . import visibility
from .nvml import Device, Nvml

logger = logging.getLogger(__name__)

UNIFIED_MARGIN_BYTES = 2 * GiB
"""Kept back for the system where the card shares the host's memory; a quarter of it on small boards."""
TEGRA_MARKERS = (Path("/etc/nv_tegra_release"), Path("/dev/nvhost-gpu"))


class Inventory:
    def __init__(self, settings: Settings) -> None:
        self._declared = settings.devices
        self.nvml = Nvml()
        self.why_cpu: str | None = None
        """Why there is no card, if there is none."""
        self._devices = {device.uuid: device for device in self._discover()}
        if self.why_cpu and settings.require_gpu:
            raise DeviceError(f"No GPU: {self.why_cpu}, and `require_gpu` is set. Grant a card, or unset it.")

    def cards(self, uuids: Sequence[str] | None = None) -> list[Card]:
        """A fresh reading of each card, or of those in `uuids`."""
        return [self._read(self._devices[uuid]) for uuid in (self._devices if uuids is None else uuids)]

    def select(self, names: Sequence[str]) -> list[str]:
        """The UUIDs that indices or UUID prefixes name, among those granted. No names means all."""
        chosen = [
            device.uuid
            for device in self._devices.values()
            if not names or any(_names(name, device.index, device.uuid) for name in names)
        ]
        if self._devices and not chosen:
            here = ", ".join(f"{device.index} ({device.uuid})" for device in self._devices.values())
            raise ConfigError(f"GPU {', '.join(names)} is not granted to this process. Choose from: {here}.")
        return chosen

    def processes(self, uuid: str) -> dict[int, int]:
        device = self._devices[uuid]
        return {} if device.handle is None else self.nvml.processes(device)

    def lists_processes(self, uuid: str) -> bool:
        """Whether NVML can give a figure for each process on this card."""
        device = self._devices[uuid]
        return device.handle is not None and self.nvml.lists_processes(device)

    def _discover(self) -> list[Device]:
        wanted = visibility.entries(os.environ.get("CUDA_VISIBLE_DEVICES"))
        if wanted == []:
            self.why_cpu = "CUDA_VISIBLE_DEVICES grants no device"
            return []
        listed = self.nvml.devices()
        devices = listed or self._without_nvml()
        if not devices:
            self.why_cpu = (
                "this host has no NVIDIA driver" if listed is None else "the driver lists no device"
            )
            return []
        if wanted is not None:
            if visibility.ambiguous(devices, wanted, os.environ.get("CUDA_DEVICE_ORDER")):
                logger.warning(
                    "CUDA_VISIBLE_DEVICES holds indices, and CUDA may number these mixed cards differently. "
                    "They are read as nvidia-smi's. Use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
                )
            devices = visibility.granted(devices, wanted)
        if fault := next((device.fault for device in devices if device.fault), None):
            raise DeviceError(fault)
        return devices

    def _without_nvml(self) -> list[Device]:
        is_tegra = any(marker.exists() for marker in TEGRA_MARKERS)
        indices = sorted(self._declared) or ([0] if is_tegra else [])
        name = "NVIDIA Jetson" if is_tegra else "Declared GPU"
        return [Device(index, f"{socket.gethostname()}-gpu{index}", name) for index in indices]

    def _read(self, device: Device) -> Card:
        known = device.handle is not None
        memory = self.nvml.memory(device) if known else None
        if memory is None:
            memory = (self._declared[device.index], 0) if device.index in self._declared else _unified()
        return Card(
            uuid=device.uuid,
            index=device.index,
            name=device.name,
            total=memory[0],
            used=memory[1],
            utilisation=self.nvml.utilisation(device) if known else None,
            pin=None if known else str(device.index),
        )


def _names(name: str, index: int, uuid: str) -> bool:
    return int(name) == index if name.isdecimal() else uuid.startswith(name)


def _unified() -> tuple[int, int]:
    import psutil

    system = psutil.virtual_memory()
    margin = min(UNIFIED_MARGIN_BYTES, system.total // 4)
    return system.total, min(system.total, system.total - system.available + margin)
