"""The root cause of a failed start, out of the hundreds of lines that an engine logs."""

import re
from dataclasses import dataclass

_DECORATION = re.compile(
    r"\x1b\[[\d;]*m|\(\w[\w =-]{0,40} pid=\d+\) *|\[rank\d+\]: *|(?:ERROR|CRITICAL) [\d-]+ [\d:]+ \[[^\]]*\] *"
)
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)\b ?:|[\w .-]*\berror: |Value error, |Error: ")
_NOISE = re.compile(r"^(?:WARNING|INFO|DEBUG|W\d{4} |File \"|raise )")
_ECHO = re.compile(r"Engine core initialization failed|See root cause|See stack trace|validation errors? for")


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    advice: str = ""
    keys: tuple[str, ...] = ()  # the settings that bear on it
    may_pass: bool = False
    is_error: bool = True  # or else merely the log's last line


KILLED = Diagnosis(
    "",
    "Host memory has probably run out (`dmesg` would say so). Free some, or raise the limit of the container or job.",
    ("CPU_OFFLOAD_GB", "LAUNCH_MIN_FREE_RAM"),
)
STALLED = (
    "If it waits for other GPUs or nodes, check NCCL_SOCKET_IFNAME, NCCL_IB_GID_INDEX and VLLM_HOST_IP, "
    "or try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO says more."
)
_COMPILE_CACHE = re.compile(r"""(?:File "|Error.*?['" ])(/[^'" ]*/torch_compile_cache)/""")
_CACHE_FOLDER = re.compile(r"(/\S*/torch_compile_cache)/")
_SERVES = re.compile(r"init engine \(|Starting vLLM server on|Application startup complete")
_MEMORY = ("GPU_MEMORY_UTILIZATION", "KV_CACHE_MEMORY_BYTES")
_KNOWN = {
    r"is less than desired \w+ memory utilization": Diagnosis(
        "", "Something else holds memory (`launch gpus`). Free it, or ask for less.", _MEMORY
    ),
    r"Error in memory profiling": Diagnosis(
        "", "Free memory changed while the engine measured it. Try again.", may_pass=True
    ),
    r"No available memory for the cache blocks": Diagnosis(
        "", "The weights leave no room for a KV cache. Allow more memory, or use more GPUs.",
        (*_MEMORY, "TENSOR_PARALLEL_SIZE"),
    ),
    r"larger than the available KV cache memory|larger than the maximum number of tokens that can be": Diagnosis(
        "", "One full-length request does not fit. Enlarge the KV cache, or shorten the context.",
        (*_MEMORY, "MAX_MODEL_LEN"),
    ),
    r"CUDA out of memory|CUDA error: out of memory": Diagnosis(
        "", "Ask for less memory or smaller batches, or use more GPUs.",
        (*_MEMORY, "MAX_NUM_SEQS", "MAX_NUM_BATCHED_TOKENS"),
    ),
    r"is greater than the derived (?:max_model_len|context_length)": Diagnosis(
        "", "The model does not support this context length. Lower it.", ("MAX_MODEL_LEN", "CONTEXT_LENGTH")
    ),
    r"must be divisible by tensor parallel size": Diagnosis(
        "", "Choose a size that divides the model's attention heads.", ("TENSOR_PARALLEL_SIZE",)
    ),
    r"NCCL error": Diagnosis(
        "", "The GPUs cannot reach each other. Check /dev/shm and the interfaces; NCCL_DEBUG=INFO says more.",
        ("NCCL_SOCKET_IFNAME", "NCCL_IB_GID_INDEX", "VLLM_HOST_IP"),
    ),
    r"No valid attention backend": Diagnosis(
        "", "No backend supports this GPU with these types.", ("ATTENTION_BACKEND", "KV_CACHE_DTYPE", "DTYPE")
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
    r"[Ee]xit code:? -9\b|Failed core proc\(s\): \{[^}]*: -9\b": KILLED,
    r"ipc path .* is longer than \d+ characters|AF_UNIX path too long": Diagnosis(
        "", "A socket's path is too long. Set TMPDIR and VLLM_RPC_BASE_PATH to a short folder, such as /tmp.",
        ("TMPDIR", "VLLM_RPC_BASE_PATH", "ENV_TMPDIR"),
    ),
    r"No module named 'launch_guard'": Diagnosis(
        "", "The launcher's guard for API keys is on PYTHONPATH. Have the engine's wrapper pass that variable on.",
        ("LAUNCH_ENGINE_CMD",),
    ),
    r"No space left on device": Diagnosis("", "A disk or /dev/shm is full."),
}  # fmt: skip
_ANY_KNOWN = re.compile("|".join(_KNOWN))


def diagnose(log: str) -> Diagnosis:
    everything = [undecorated(line) for line in log.splitlines()]
    lines = [line for line in everything if line and not _NOISE.match(line)]
    errors = [line for line in lines if _EXCEPTION.match(line) and not _ECHO.search(line)]
    for line in filter(_ANY_KNOWN.search, errors + lines):
        known = next(known for pattern, known in _KNOWN.items() if re.search(pattern, line))
        return Diagnosis(line[:600], known.advice, known.keys + _named_keys(line), known.may_pass)
    cause = errors[0] if errors else lines[-1] if lines else ""
    in_traceback = next(filter(None, map(_COMPILE_CACHE.search, everything)), None) if errors else None
    cache = in_traceback[1] if in_traceback else _cache_just_loaded(everything)
    advice = f"The compile cache may be stale or damaged. Delete {cache}, and start again." if cache else ""
    return Diagnosis(cause[:600], advice, _named_keys(cause), is_error=bool(errors))


def _cache_just_loaded(lines: list[str]) -> str:
    """The compile cache's folder, if the engine loaded from it and then never began to serve."""
    loaded_at = max((at for at, line in enumerate(lines) if "Directly load " in line), default=None)
    if loaded_at is None or any(map(_SERVES.search, lines[loaded_at:])):
        return ""
    return next((found[1] for found in map(_CACHE_FOLDER.search, lines) if found), "vLLM's torch_compile_cache")


def undecorated(line: str) -> str:
    return _DECORATION.sub("", line[:2000]).strip()


def _named_keys(line: str) -> tuple[str, ...]:
    words = re.findall(r"--([a-z][\w-]+)|\b([a-z]+(?:_[a-z]+)+)\b", line)
    return tuple((flag or name).upper().replace("-", "_") for flag, name in words)
