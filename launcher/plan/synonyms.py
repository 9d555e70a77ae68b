"""What a key from elsewhere probably means, judged by its words, and which variables something is known to read."""

import functools
import re
from typing import NamedTuple

from launcher.engines.catalogue import Catalogue
from launcher.engines.registry import ENGINES
from launcher.host.gpu_choice import GpuRequest
from launcher.plan import flag_values
from launcher.plan.variables import contributes

_READ_BY_SOMETHING = re.compile(
    r"(UCX|MKL|KMP|GOMP|OPENBLAS|NUMEXPR|NUMBA|RAY|RAYON|TOKENIZERS|HUGGING_?FACE|SAFETENSORS|MODELSCOPE|TIKTOKEN"
    r"|TORCH[A-Z]*|CUBLAS(LT)?|CUDNN|CUTE|CUTLASS|NVSHMEM|NVCC|NVTE|FLASH_ATTN|FLASH_ATTENTION|DG|DEEPEP|TILELANG"
    r"|HIP|HSA|ROCM|ROCR|RCCL|AMD|AITER|MIOPEN|ZE|SYCL|ONEAPI|CCL|HABANA|PT_HPU|ASCEND|HCCL|NEURON|XLA|JAX|TPU|FI"
    r"|NIXL|MOONCAKE|MC|LMCACHE|RUNAI|OUTLINES|XGRAMMAR|OTEL|PROMETHEUS|WANDB|AWS|S3|GOOGLE|AZURE|UV|PIP|CONDA|GRPC|RUST"
    r"|XDG|LC|TVM|TRTLLM|OMPI|MLX5|MALLOC|TCMALLOC|UVICORN|SGL|EXL3|DSV41)_\w+"
    r"|PYTHON[A-Z]+|GPU_MAX_HW_QUEUES|\w+_SOCKET_IFNAME|(LIBRARY|CPLUS_INCLUDE|C_INCLUDE)_PATH"
    r"|TZ|LANG|LANGUAGE|TERM|HOME|USER|LOGNAME|SHELL|DEBUG|TMP|TEMP|TMPDIR|CC|CXX|CPATH|MAX_JOBS|VIRTUAL_ENV"
)
_READ_BY_HUGGING_FACE = re.compile(
    "HF_(HOME|HUB_|XET_|TOKEN|ENDPOINT|DATASETS_|MODULES_|ASSETS_|DEBUG|ENABLE_|PARALLEL_)"
)
DEPTH = "SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS"
COMMON = {
    **dict.fromkeys(("TP", "TP_SIZE", "TENSOR_PARALLEL", "VLLM_TP", "VLLM_TP_SIZE"), "TENSOR_PARALLEL_SIZE"),
    **dict.fromkeys(("PP", "PP_SIZE", "PIPELINE_PARALLEL"), "PIPELINE_PARALLEL_SIZE"),
    **dict.fromkeys(("DP", "DP_SIZE"), "DATA_PARALLEL_SIZE"),
    **dict.fromkeys(("MODEL_PATH", "MODEL_NAME", "MODEL_ID", "HF_MODEL", "MODEL_DIR", "VLLM_MODEL"), "MODEL"),
    **dict.fromkeys(("VLLM_EXTRA_ARGS", "VLLM_ARGS", "EXTRA_FLAGS", "EXTRA_VLLM_ARGS"), "EXTRA_ARGS"),
    **dict.fromkeys(("GPU_MEM_UTIL", "GPU_MEMORY_UTIL", "GPU_UTIL"), "GPU_MEMORY_UTILIZATION"),
    **dict.fromkeys(("MAX_LEN", "MAX_MODEL_LENGTH", "CONTEXT_LENGTH"), "MAX_MODEL_LEN"),
    **dict.fromkeys(("SERVED", "SERVED_NAME"), "SERVED_MODEL_NAME"),
    **dict.fromkeys(("GPUS", "GPU_IDS"), "LAUNCH_GPUS"),
    "API_PORT": "PORT",
    "VLLM_HOST": "HOST",
    "IMAGE": "LAUNCH_IMAGE",
}
# Of the bash deployment. Each parses cleanly here and would do nothing; `launch import` converts them.
OLD_VARIABLE_LISTS = ("OFFLOAD_DOCKER_ENV", "OFFLOAD_DSPARK_ENV", "EXP_DOCKER_ENV")
OLD_RENAMED = {
    "EXP_EXTRA_ARGS": "EXTRA_ARGS",
    "PROD_KV_BYTES": "KV_CACHE_MEMORY_BYTES",
    "KV_BYTES_OVERRIDE": "KV_CACHE_MEMORY_BYTES",
    "MAX_LEN_OVERRIDE": "MAX_MODEL_LEN",
    "SPEC_OVERRIDE": "SPECULATIVE_CONFIG",
    "OVERLAYS": "LAUNCH_OVERLAYS",
    "OFFLOAD_DOCKER_ARGS": "LAUNCH_CONTAINER_ARGS",
    "EXTRA_DOCKER_ARGS": "LAUNCH_CONTAINER_ARGS",
    "HEAD": "LAUNCH_NODES",
    "WORKER": "LAUNCH_NODES",
}
OLD = (*OLD_VARIABLE_LISTS, *OLD_RENAMED, "LABEL", "MODEL_DIR", "SERVED", "IMAGE")
# The old key FAB_IF sets all three.
FABRIC_INTERFACES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")


def _table(text: str) -> dict[str, tuple[str, ...]]:
    """Make a table from lines of `SPELLING … = WORD …`."""
    rows = (line.split("=") for line in text.strip().splitlines())
    return {spelling: tuple(words.split()) for spellings, words in rows for spelling in spellings.split()}


# Those with nothing after the = tell no setting from another.
_SYNONYMS = _table("""
    VLLM SGLANG LLM ENGINE INFERENCE OPENAI SERVE SERVING DEFAULT OVERRIDE ENABLE ENABLED USE NUM NUMBER N SIZE OF =
    SERVER API HTTP LISTEN BIND DEGREE =
    TP = TENSOR PARALLEL
    PP = PIPELINE PARALLEL
    DP = DATA PARALLEL
    EP = EXPERT PARALLEL
    PARALLELISM = PARALLEL
    MEM VRAM = MEMORY
    UTIL UTILISATION FRACTION FRAC USAGE RATIO = UTILIZATION
    LEN = LENGTH
    CTX = CONTEXT
    MAXIMUM = MAX
    SEQ SEQUENCE SEQUENCES REQS REQUESTS = SEQS
    CONCURRENCY = CONCURRENT
    BATCHED = BATCH
    CACHING = CACHE
    TOKEN = TOKENS
    ARG ARGUMENTS FLAGS OPTS OPTIONS PARAMS = ARGS
    ADDITIONAL CUSTOM MORE OTHER = EXTRA
    SPEC SPECULATION = SPECULATIVE
    QUANT QUANTISATION = QUANTIZATION
    ATTN = ATTENTION
    PRECISION TYPE = DTYPE
    ADDR IP = ADDRESS
    DIRECTORY FOLDER DIR = PATH
    HUGGINGFACE = HF
    CONTAINER = DOCKER
    GPUS = GPU
    TOOLS = TOOL
    CALLS CALLING = CALL
    CMD = COMMAND
    REV = REVISION
    CFG JSON = CONFIG
    DEVICE = DEVICES
    IDS = ID
""")
# Each line has the default engine's key, and what else people call it. Every flag also answers to its own words.
_SETTINGS = """
    MODEL MODEL_PATH MODEL_ID MODEL_NAME MODEL_REPO MODEL_HANDLE MODEL_TAG MODEL_REPO_ID
    MODEL HF_MODEL HF_MODEL_ID HF_MODEL_NAME HF_MODEL_REPO HF_REPO REPO_ID LOCAL_MODEL_PATH CHECKPOINT WEIGHTS
    SERVED_MODEL_NAME SERVED SERVED_NAME SERVED_MODEL MODEL_ALIAS
    PORT HOST_PORT
    HOST ADDRESS
    MAX_MODEL_LEN MAX_LEN CONTEXT MAX_CONTEXT MAX_CONTEXT_LEN CONTEXT_WINDOW MAX_SEQ_LEN MODEL_LEN
    MAX_NUM_SEQS MAX_CONCURRENT MAX_CONCURRENT_REQUESTS CONCURRENCY CONCURRENT_REQUESTS MAX_BATCH
    MAX_NUM_BATCHED_TOKENS BATCH_TOKENS
    GPU_MEMORY_UTILIZATION MEM_UTIL GPU_UTIL GPU_MEM
    TENSOR_PARALLEL_SIZE
    PIPELINE_PARALLEL_SIZE
    DATA_PARALLEL_SIZE
    KV_CACHE_DTYPE KV_DTYPE
    KV_CACHE_MEMORY_BYTES KV_BYTES KV_CACHE_BYTES KV_CACHE_MEMORY
    DTYPE DATA_TYPE MODEL_DTYPE
    ENFORCE_EAGER EAGER EAGER_MODE
    ENABLE_AUTO_TOOL_CHOICE AUTO_TOOL TOOL_CALLING
    TOOL_CALL_PARSER TOOL_PARSER
    REVISION MODEL_REVISION
    QUANTIZATION QUANT_METHOD
    CHAT_TEMPLATE CHAT_TEMPLATE_PATH CHAT_TEMPLATE_FILE
    SEED
    TOKENIZER
    SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS SPEC_TOKENS MTP_TOKENS MTP_SPEC_TOKENS
    SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS DRAFT_TOKENS DSPARK_TOKENS MTP_K
    SPECULATIVE_CONFIG__METHOD SPEC_METHOD SPEC_DECODE_METHOD
    SPECULATIVE_CONFIG__MODEL SPEC_MODEL DRAFT_MODEL DRAFT_MODEL_PATH
    EXTRA_ARGS ARGS COMMAND
    API_KEY
    LAUNCH_IMAGE IMAGE DOCKER_IMAGE IMAGE_NAME
    LAUNCH_CONTAINER_ARGS DOCKER_ARGS DOCKER_EXTRA_ARGS DOCKER_RUN_ARGS
    LAUNCH_GPUS GPUS GPU_IDS GPU_DEVICES GPU_DEVICE_IDS GPU_LIST GPU_INDEX
    LAUNCH_GPUS CUDA_DEVICES VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES
"""
# These come near a setting, but only a person can tell.
_LIKELY = {
    "TENSOR_PARALLEL_SIZE": ("NUM_GPUS", "GPU_COUNT", "N_GPUS", "WORLD_SIZE"),
    "MAX_MODEL_LEN": ("MAX_TOKENS",),
    "MAX_NUM_SEQS": ("BATCH_SIZE",),
    "SPECULATIVE_CONFIG": ("MTP", "SPECULATIVE", "EAGLE"),
    "ENABLE_AUTO_TOOL_CHOICE": ("TOOLS",),
    "NCCL_SOCKET_IFNAME": ("FAB_IF", "IFNAME", "INTERFACE", "IFACE", "ETH_IF", "IF_NAME"),
    "LAUNCH_NODES": ("HEAD_IP", "WORKER_IP", "WORKER_HOST", "WORKER_HOST_IP", "HEAD_HOST", "NODES"),
    "LAUNCH_IMAGE": ("IMAGE_TAG", "VLLM_TAG"),
    "KV_CACHE_DTYPE": ("KV_CACHE",),
    "LIMIT_MM_PER_PROMPT": ("LIMIT_MM", "MAX_IMAGES"),
    "LORA_MODULES": ("LORA_PATH",),
    "LAUNCH_CONTAINER_ARGS": ("SHM_SIZE",),
    "OVERRIDE_GENERATION_CONFIG": ("TEMPERATURE", "TOP_P", "TOP_K"),
    "HF_HOME": ("HF_CACHE", "CACHE_DIR", "MODEL_CACHE"),
}
_COUNTING = {"NUM", "NUMBER", "N"}


class Meaning(NamedTuple):
    key: str
    is_certain: bool  # It has the setting's words, and no others.


def is_read(name: str, catalogue: Catalogue) -> bool:
    """Return whether the engine, a library beneath it or the system is known to read such a variable."""
    if name.startswith("HF_"):  # People coin many of these themselves.
        return bool(_READ_BY_HUGGING_FACE.match(name))
    return name in catalogue.variables or contributes(name) or bool(_READ_BY_SOMETHING.fullmatch(name))


def words_of(key: str) -> frozenset[str]:
    written = list(filter(None, key.upper().split("_")))
    words = frozenset(word for spelling in written for word in _SYNONYMS.get(spelling, (spelling,)))
    return words | {"COUNT"} if words == {"GPU"} and _COUNTING & set(written) else words  # NUM_GPUS is not GPUS.


@functools.cache
def _phrases(engine: str, keys: frozenset[str]) -> dict[frozenset[str], Meaning]:
    phrases = {words_of(key): Meaning(key, True) for key in sorted(keys, reverse=True)}
    for row in map(str.split, _SETTINGS.strip().splitlines()):
        if ours := ENGINES[engine].own_keys.get(row[0], row[0]):
            of_engines = filter(None, (other.own_keys.get(row[0]) for other in ENGINES.values()))
            # SGLang counts both the steps and the tokens of a draft, so the words alone cannot tell which is meant.
            meant = Meaning(ours, row[0] != DEPTH or ours == DEPTH)
            phrases |= {words_of(name): meant for name in (*row, *of_engines)}
    for key, names in _LIKELY.items():
        ours = key if key in keys else phrases.get(words_of(key), Meaning(key, False)).key
        phrases |= {words_of(name): Meaning(ours, False) for name in names}
    return phrases


def _agrees(key: str, setting: str, catalogue: Catalogue) -> bool:
    """Compare the words that were passed over: MODEL_SIZE is no MODEL, and ENABLE_TOOLS no TOOL_SERVER."""
    written, flag = set(key.upper().split("_")), catalogue.keys.get(setting, (None,))[0]
    is_text = (flag.type == "text" and not flag.optional_value) if flag else "__" not in setting
    is_amount_or_switch = written & {*_COUNTING, "SIZE", "ENABLE", "ENABLED", "USE"} - set(setting.split("_"))
    return not (is_text and is_amount_or_switch) and set(setting.split("_")) & {"SERVER", "OVERRIDE", "BIND"} <= written


def meaning(key: str, catalogue: Catalogue) -> Meaning | None:
    """Return the setting with the same words, else the longest within the key, else the shortest that holds it."""
    words, phrases = words_of(key), _phrases(catalogue.engine, frozenset(catalogue.keys))
    if found := phrases.get(words):
        return Meaning(found.key, found.is_certain and _agrees(key, found.key, catalogue))
    if not words:
        return None
    last = next(filter(None, map(words_of, reversed(key.split("_")))))
    # One word, as in MODEL_CACHE, says little unless it comes last, as in QWEN_MODEL.
    within = [phrase for phrase in phrases if phrase < words and (len(phrase) > 1 or phrase == last)]
    around = [phrase for phrase in phrases if words < phrase and len(words) >= max(2, len(phrase) - 1)]
    nearest = max(within, key=len, default=None) or min(around, key=len, default=None)
    return Meaning(phrases[nearest].key, False) if nearest else None


def fits(setting: str, value: str, catalogue: Catalogue) -> bool:
    """Return whether the value would do for the setting that its key seems to mean."""
    try:
        if flag := catalogue.keys.get(setting, (None,))[0]:
            flag_values.options_for(flag, value, value)
        elif setting == "LAUNCH_GPUS" and value != "all":
            GpuRequest.parse(value, 1)
        elif setting == DEPTH:
            int(value)
    except ValueError:
        return False
    return setting != "HOST" or "/" not in value
