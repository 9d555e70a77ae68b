"""The root cause of a failed start, out of the hundreds of lines that an engine logs."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_DECORATION = re.compile(
    r"\x1b\[[\d;]*m|\(\w[\w =-]{0,40} pid=\d+\) *|\[rank\d+\]: *|(?:ERROR|CRITICAL) [\d-]+ [\d:]+ \[[^\]]*\] *"
)
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)\b ?:|[\w .-]*\berror: |Value error, |Error: ")
_NOISE = re.compile(r"^(?:WARNING|INFO|DEBUG|W\d{4} |File \"|raise )")
_ECHO = re.compile(r"Engine core initialization failed|See root cause|See stack trace|validation errors? for")


class Diagnosis(NamedTuple):
    cause: str
    advice: str = ""
    keys: tuple[str, ...] = ()  # These settings bear on the cause.
    may_pass: bool = False
    is_error: bool = True  # Otherwise the cause is merely the log's last line.


KILLED = Diagnosis(
    "",
    "Host memory has probably run out (`dmesg` would say so). Free some, or raise the limit of the container or job.",
    ("CPU_OFFLOAD_GB", "LAUNCH_MIN_FREE_RAM"),
)
STALLED = (
    "If it waits for other GPUs or nodes, check NCCL_SOCKET_IFNAME, NCCL_IB_GID_INDEX and VLLM_HOST_IP, "
    "or try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO says more."
)
MEMORY_KEYS = ("GPU_MEMORY_UTILIZATION", "KV_CACHE_MEMORY_BYTES")
_KNOWN = {
    r"CUDA out of memory|CUDA error: out of memory": Diagnosis(
        "", "Ask for less memory or smaller batches, or use more GPUs.",
        (*MEMORY_KEYS, "MAX_NUM_SEQS", "MAX_NUM_BATCHED_TOKENS"),
    ),
    r"NCCL error": Diagnosis(
        "", "The GPUs cannot reach each other. Check /dev/shm and the interfaces; NCCL_DEBUG=INFO says more.",
        ("NCCL_SOCKET_IFNAME", "NCCL_IB_GID_INDEX", "VLLM_HOST_IP"),
    ),
    r"gated repo|Cannot access gated": Diagnosis("", "The model needs an HF_TOKEN that may read it.", ("MODEL",)),
    r"Invalid repository ID|not a valid model identifier|Repo id must|Unrecognized model|Can't load the config"
    r"|Repository Not Found|couldn't connect to|Could not detect config format|appropriate cached snapshot": Diagnosis(
        "", "The model was not found. Check its name or path.", ("_MODEL", "MODEL")
    ),
    r"Address already in use": Diagnosis("", "Something else took the port.", ("PORT", "MASTER_PORT")),
    r"unrecognized arguments|error: argument ": Diagnosis("", "The engine refuses this argument.", ("EXTRA_ARGS",)),
    r"Failed to infer device type|No CUDA GPUs are available": Diagnosis(
        "", "The engine sees no GPU (`launch doctor`).", ("LAUNCH_GPUS",)
    ),
    r"PTX was compiled with an unsupported toolchain|NVIDIA driver on your system is too old"
    r"|driver version is insufficient": Diagnosis(
        "", "The NVIDIA driver is too old for this build of the engine. Upgrade it, or use a build for an older CUDA.",
        ("LAUNCH_ENGINE_CMD", "LAUNCH_IMAGE"),
    ),
    r"[Ee]xit code:? -9\b": KILLED,
    r"No space left on device": Diagnosis("", "A disk or /dev/shm is full."),
}  # fmt: skip


def diagnose(log: str, of_the_engine: Mapping[str, Diagnosis]) -> Diagnosis:
    """`of_the_engine` has the patterns of one engine's own failures. The others here are those of its libraries."""
    known = {**of_the_engine, **_KNOWN}
    lines = [line for line in map(undecorated, log.splitlines()) if line and not _NOISE.match(line)]
    errors = [line for line in lines if _EXCEPTION.match(line) and not _ECHO.search(line)]
    for line in filter(re.compile("|".join(known)).search, errors + lines):
        found = next(found for pattern, found in known.items() if re.search(pattern, line))
        return Diagnosis(line[:600], found.advice, found.keys + _named_keys(line), found.may_pass)
    cause = errors[0] if errors else lines[-1] if lines else ""
    return Diagnosis(cause[:600], "", _named_keys(cause), is_error=bool(errors))


def undecorated(line: str) -> str:
    return _DECORATION.sub("", line[:2000]).strip()


def _named_keys(line: str) -> tuple[str, ...]:
    words = re.findall(r"--([a-z][\w-]+)|\b([a-z]+(?:_[a-z]+)+)\b", line)
    return tuple((flag or name).upper().replace("-", "_") for flag, name in words)
