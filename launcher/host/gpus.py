"""What NVML says about this machine's GPUs."""

import functools
import os
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from launcher.errors import Busy

_UNIFIED_MEMORY = ("GB10", "Thor", "Orin")
_MASK_BITS = 64


@dataclass(frozen=True)
class Gpu:
    """A card or a MIG slice, as NVML reported it."""

    index: int
    uuid: str
    name: str
    total: int | None = None
    free: int | None = None
    pids: tuple[int, ...] = ()  # These are only displayed, since they may be another namespace's.
    cpus: tuple[int, ...] = ()
    unified: bool = False
    unusable: str = ""
    pid_bytes: tuple[int | None, ...] = ()  # Each of `pids` holds this much memory.

    @property
    def used(self) -> int | None:
        return self.total and self.total - (self.free or 0)

    def used_by(self, pids: Container[int]) -> int | None:
        """Return None where the driver does not tell, or knows these processes by other pids, as in a container."""
        return sum(size or 0 for pid, size in zip(self.pids, self.pid_bytes, strict=False) if pid in pids) or None

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def visible_as(self) -> str:
        """Older vLLM fails on UUIDs, so whole GPUs go by index."""
        return self.uuid if self.is_slice or self.index < 0 else str(self.index)


@functools.cache
def _nvml() -> Any:
    """Return the library, or None on a machine without NVIDIA's software."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return None
        raise Busy(f"The NVIDIA driver is not usable: {error}. To run without GPUs, use --gpus none.") from None
    return pynvml


def _ask(function: str, *arguments: Any) -> Any:
    """Return None where this card or driver has no answer."""
    nvml = _nvml()
    try:
        return getattr(nvml, f"nvml{function}")(*arguments)
    except (nvml.NVMLError, AttributeError):
        return None


def let_go() -> None:
    """Close NVML until it is next asked. Its handles and XidWatches must not be used afterwards."""
    if _nvml.cache_info().currsize and _nvml():
        _ask("Shutdown")
    _nvml.cache_clear()


def driver_version() -> str | None:
    return _ask("SystemGetDriverVersion") if _nvml() else None


def discover() -> list[Gpu]:
    found = []
    count = _nvml() and _ask("DeviceGetCount")
    for index in range(count or 0):
        handle = _ask("DeviceGetHandleByIndex", index)
        if handle is None or _ask("DeviceGetUUID", handle) is None:
            found.append(Gpu(index, f"unknown-{index}", "unknown", unusable="lost by the driver"))
        elif (_ask("DeviceGetMigMode", handle) or [0])[0]:
            found.append(_describe(index, handle, handle, "split by MIG; name a slice's UUID"))
            slots = range(_ask("DeviceGetMaxMigDeviceCount", handle) or 0)
            slices = (_ask("DeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots)
            found += [_describe(index, piece, handle) for piece in slices if piece is not None]
        else:
            found.append(_describe(index, handle, handle))
    return found


def _describe(index: int, handle: Any, card: Any, unusable: str = "") -> Gpu:
    import psutil

    name = _ask("DeviceGetName", handle) or "unknown"
    # Version 1 counts the driver's reserve as used.
    memory = _ask("DeviceGetMemoryInfo", handle, getattr(_nvml(), "nvmlMemory_v2", None))
    memory = memory or _ask("DeviceGetMemoryInfo", handle)
    total, free = (memory.total - getattr(memory, "reserved", 0), memory.free) if memory else (None, None)
    if unified := memory is None and any(part in name for part in _UNIFIED_MEMORY):
        total, free = psutil.virtual_memory()[:2]
    running = _ask("DeviceGetComputeRunningProcesses", handle) or ()
    pids, sizes = tuple(process.pid for process in running), tuple(process.usedGpuMemory for process in running)
    return Gpu(index, _ask("DeviceGetUUID", handle), name, total, free, pids, _near(card), unified, unusable, sizes)


def _near(card: Any) -> tuple[int, ...]:
    masks = _ask("DeviceGetCpuAffinity", card, (os.cpu_count() or 1) // _MASK_BITS + 1) or ()
    bits = range(_MASK_BITS)
    return tuple(word * _MASK_BITS + bit for word, mask in enumerate(masks) for bit in bits if mask >> bit & 1)


@functools.cache
def distance(first: int, second: int) -> int:
    """Return 0 over NVLink, else NVML's level of the nearest PCI ancestor."""
    cards = [_ask("DeviceGetHandleByIndex", index) for index in (first, second)]
    if _ask("DeviceGetP2PStatus", *cards, getattr(_nvml(), "NVML_P2P_CAPS_INDEX_NVLINK", 2)) == 0:
        return 0
    return int(_ask("DeviceGetTopologyCommonAncestor", *cards) or 0) + 1


def telemetry(gpus: list[Gpu]) -> dict[str, float]:
    """Sums over the GPUs (the clock is the slowest one's). What NVML lacks is left out."""
    if not gpus:
        return {}
    cards = [_ask("DeviceGetHandleByIndex", index) for index in {gpu.index for gpu in gpus}]
    now = refresh(gpus)
    readings = {
        "gpu_memory_bytes": [gpu.used for gpu in now],
        "sm_clock_mhz": [_ask("DeviceGetClockInfo", card, 1) for card in cards],
        "power_mw": [_ask("DeviceGetPowerUsage", card) for card in cards],
        "energy_mj": [_ask("DeviceGetTotalEnergyConsumption", card) for card in cards],
    }
    known = {name: values for name, values in readings.items() if values and None not in values}
    return {name: (min if name == "sm_clock_mhz" else sum)(values) for name, values in known.items()}


def refresh(gpus: list[Gpu]) -> list[Gpu]:
    """Return the same GPUs as they are now, without asking about the others."""
    now = []
    for gpu in gpus:
        card = _ask("DeviceGetHandleByIndex", gpu.index) if _nvml() else None
        handle = _ask("DeviceGetHandleByUUID", gpu.uuid) if card is not None and gpu.is_slice else card
        fresh = None if handle is None else _describe(gpu.index, handle, card)
        is_same = fresh is not None and fresh.uuid == gpu.uuid
        now.append(fresh if fresh and is_same else Gpu(gpu.index, gpu.uuid, gpu.name, unusable="lost by the driver"))
    return now


class XidWatch:
    """The driver's error events, from the first `take` after it was made or closed. Earlier ones are not delivered."""

    def __init__(self, gpus: list[Gpu]) -> None:
        self._gpus = gpus
        self._events: Any = None

    def _listen(self) -> None:
        self._events = _ask("EventSetCreate") if self._gpus and _nvml() else None
        if self._events is None:
            return
        for index in {gpu.index for gpu in self._gpus}:
            kind = getattr(_nvml(), "nvmlEventTypeXidCriticalError", 8)
            _ask("DeviceRegisterEvents", _ask("DeviceGetHandleByIndex", index), kind, self._events)

    def take(self, most: int = 32) -> list[int]:
        if self._events is None:
            self._listen()
        codes: list[int] = []
        while self._events is not None and len(codes) < most:
            if (event := _ask("EventSetWait_v2", self._events, 0)) is None:
                break
            codes.append(event.eventData)
        return codes

    def close(self) -> None:
        if self._events is not None:
            _ask("EventSetFree", self._events)
        self._events = None
