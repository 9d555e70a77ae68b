"""Keys that people bring from other launchers, and what they are here."""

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
FABRIC_INTERFACES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")  # their FAB_IF
