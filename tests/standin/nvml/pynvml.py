"""A simulated NVML. The JSON file FAKE_NVML describes the machine, and is read again for each call."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_TIMEOUT, NVML_ERROR_LIBRARY_NOT_FOUND = 3, 10, 12
GIB = 2**30
_delivered = []


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(f"NVML error {value}")
        self.value = value


def _machine():
    while (machine := json.loads(Path(os.environ["FAKE_NVML"]).read_text())).get("hangs"):
        time.sleep(0.1)
    return machine


def _handle():
    """A file that is there while this process has the library open."""
    return Path(f"{os.environ['FAKE_NVML']}.open-{os.getpid()}")


def hold(gib):
    """For a stand-in engine that takes memory, on every card."""
    if gib > 80 - sum(amount for pid, amount in held().items() if pid != os.getpid()):
        raise MemoryError("CUDA out of memory")
    Path(f"{os.environ['FAKE_NVML']}.draft-{os.getpid()}").write_text(str(gib))
    os.rename(f"{os.environ['FAKE_NVML']}.draft-{os.getpid()}", f"{os.environ['FAKE_NVML']}.held-{os.getpid()}")


def held():
    path = Path(os.environ["FAKE_NVML"])
    files = {int(file.name.rpartition("-")[2]): file for file in path.parent.glob(f"{path.name}.held-*")}
    return {pid: float(file.read_text()) for pid, file in files.items() if os.path.exists(f"/proc/{pid}/cwd")}


def _card(handle):
    index, slot = handle
    card = _machine()["gpus"][index]
    return card if slot is None else card["slices"][slot]


def nvmlInit():
    if code := _machine().get("error"):
        raise NVMLError(code)
    _handle().touch()


def nvmlShutdown():
    _handle().unlink()


def nvmlSystemGetDriverVersion():
    return _machine().get("driver", "580.1")


def nvmlDeviceGetCount():
    return len(_machine()["gpus"])


def nvmlDeviceGetHandleByIndex(index):
    return index, None


def nvmlDeviceGetHandleByUUID(uuid):
    return tuple(map(int, uuid.split("-")[1:]))


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle[0]:04}" if handle[1] is None else "MIG-{}-{}".format(*handle)


def nvmlDeviceGetName(handle):
    return _card(handle).get("name", "Simulated")


def nvmlDeviceGetMemoryInfo(handle, version=None):
    if "GB10" in nvmlDeviceGetName(handle):
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return SimpleNamespace(total=80 * GIB, free=int((_card(handle).get("free", 80) - sum(held().values())) * GIB))


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=pid, usedGpuMemory=None) for pid in (*_card(handle).get("pids", ()), *held())]


def nvmlDeviceGetCpuAffinity(handle, words):
    return [sum(1 << cpu for cpu in _card(handle).get("cpus", ()))]


def nvmlDeviceGetTopologyCommonAncestor(first, second):
    return 10 if _card(first).get("switch") == _card(second).get("switch") else 50


def nvmlDeviceGetMigMode(handle):
    return [int("slices" in _card(handle))] * 2


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return len(_card(handle)["slices"])


def nvmlDeviceGetMigDeviceHandleByIndex(handle, slot):
    return handle[0], slot


def nvmlEventSetCreate():
    return _delivered


def nvmlEventSetWait_v2(events, timeout):
    if len(events) == len(xids := _machine().get("xids", ())):
        raise NVMLError(NVML_ERROR_TIMEOUT)
    events.append(xids[len(events)])
    return SimpleNamespace(eventData=events[-1])
