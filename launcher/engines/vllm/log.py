"""What vLLM's log says: the phases of a start, and the cause of a failure."""

import re

from launcher.engines import diagnosis
from launcher.engines.diagnosis import KILLED, MEMORY_KEYS, Diagnosis, undecorated

PHASES = {
    "non-default args": "inspecting the model",
    "Resolved architecture": "configuring",
    "Using max model len": "starting the core",
    "Initializing a V1 LLM engine": "setting up devices",
    "Starting to load model": "loading weights",
    "Loading model from scratch": "loading weights",
    "Loading safetensors checkpoint shards": "loading weights",
    "Model loading took": "compiling",
    "Starting torch.compile": "compiling",
    "torch.compile took": "profiling memory",
    "torch.compile takes": "profiling memory",
    "KV cache size:": "warming up",
    "Capturing CUDA graph": "capturing graphs",
    "init engine (": "starting the server",
    "Starting vLLM server on": "starting the server",
}
_FAILURES = {
    r"is less than desired \w+ memory utilization": Diagnosis(
        "", "Something else holds memory (`launch gpus`). Free it, or ask for less.", MEMORY_KEYS
    ),
    r"Error in memory profiling": Diagnosis(
        "", "Free memory changed while the engine measured it. Try again.", may_pass=True
    ),
    r"No available memory for the cache blocks": Diagnosis(
        "", "The weights leave no room for a KV cache. Allow more memory, or use more GPUs.",
        (*MEMORY_KEYS, "TENSOR_PARALLEL_SIZE"),
    ),
    r"larger than the available KV cache memory|larger than the maximum number of tokens that can be": Diagnosis(
        "", "One full-length request does not fit. Enlarge the KV cache, or shorten the context.",
        (*MEMORY_KEYS, "MAX_MODEL_LEN"),
    ),
    r"is greater than the derived max_model_len": Diagnosis(
        "", "The model does not support this context length. Lower it.", ("MAX_MODEL_LEN",)
    ),
    r"must be divisible by tensor parallel size": Diagnosis(
        "", "Choose a size that divides the model's attention heads.", ("TENSOR_PARALLEL_SIZE",)
    ),
    r"No valid attention backend": Diagnosis(
        "", "No backend supports this GPU with these types.", ("ATTENTION_BACKEND", "KV_CACHE_DTYPE", "DTYPE")
    ),
    r"ipc path .* is longer than \d+ characters|AF_UNIX path too long": Diagnosis(
        "", "A socket's path is too long. Set TMPDIR and VLLM_RPC_BASE_PATH to a short folder, such as /tmp.",
        ("TMPDIR", "VLLM_RPC_BASE_PATH", "ENV_TMPDIR"),
    ),
    r"No module named 'launch_guard'": Diagnosis(
        "", "The launcher's guard for API keys is on PYTHONPATH. Have the engine's wrapper pass that variable on.",
        ("LAUNCH_ENGINE_CMD",),
    ),
    r"Failed core proc\(s\): \{[^}]*: -9\b": KILLED,
}  # fmt: skip
_COMPILE_CACHE = re.compile(r"""(?:File "|Error.*?['" ])(/[^'" ]*/torch_compile_cache)/""")
_CACHE_FOLDER = re.compile(r"(/\S*/torch_compile_cache)/")
_SERVES = re.compile(r"init engine \(|Starting vLLM server on|Application startup complete")


def diagnose(log: str) -> Diagnosis:
    if (found := diagnosis.diagnose(log, _FAILURES)).advice:
        return found
    lines = list(map(undecorated, log.splitlines()))
    in_traceback = next(filter(None, map(_COMPILE_CACHE.search, lines)), None) if found.is_error else None
    if cache := in_traceback[1] if in_traceback else _cache_just_loaded(lines):
        return found._replace(advice=f"The compile cache may be stale or damaged. Delete {cache}, and start again.")
    return found


def _cache_just_loaded(lines: list[str]) -> str:
    """Return the compile cache's folder, if the engine loaded from it and then never began to serve."""
    loaded_at = max((at for at, line in enumerate(lines) if "Directly load " in line), default=None)
    if loaded_at is None or any(map(_SERVES.search, lines[loaded_at:])):
        return ""
    return next((found[1] for found in map(_CACHE_FOLDER.search, lines) if found), "vLLM's torch_compile_cache")
