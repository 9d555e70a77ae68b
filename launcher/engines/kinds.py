"""What differs between the engines: flags with a meaning to us, metrics and log lines."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Engine:
    name: str  # also its package and its default command
    title: str
    default_port: int
    model_flag: str  # empty: the model is positional
    api_key_variable: str  # empty: it takes no key from the environment
    parallel_flags: tuple[str, ...]  # their product is the number of GPUs
    fraction_flag: str
    speculation_flags: tuple[str, ...]
    rank_flags: tuple[str, ...]  # derived from the nodes
    rank_args: Callable[[int, int, str], list[str]]
    required_args: tuple[str, ...]
    metrics: dict[str, str]  # our name: theirs
    phases: dict[str, str]  # log fragment: phase, in the order in which the phases first come
    kv_pattern: str
    histograms: dict[str, str] = field(default_factory=dict)  # theirs: our name
    rank_label: str = ""  # of metrics, for each data-parallel rank
    sleep_paths: tuple[str, ...] = ()  # each answers {"NAME": true} while the engine is meant not to work
    eager_pattern: str = ""  # in the log of a start that compiles nothing
    core_titles: tuple[str, ...] = ()  # how the titles begin of the processes without which no token comes

    @property
    def variable_prefix(self) -> str:
        return f"{self.name.upper()}_"


def _vllm_rank(rank: int, nodes: int, master: str) -> list[str]:
    shared = ["--nnodes", str(nodes), "--node-rank", str(rank), "--master-addr", master]
    return [*shared, "--headless"] if rank else shared


def _sglang_rank(rank: int, nodes: int, master: str) -> list[str]:
    address = master if ":" in master else f"{master}:25000"
    return ["--nnodes", str(nodes), "--node-rank", str(rank), "--dist-init-addr", address]


VLLM = Engine(
    name="vllm",
    title="vLLM",
    default_port=8000,
    model_flag="",
    api_key_variable="VLLM_API_KEY",
    parallel_flags=(
        "tensor-parallel-size",
        "pipeline-parallel-size",
        "data-parallel-size",
        "prefill-context-parallel-size",
    ),
    fraction_flag="gpu-memory-utilization",
    speculation_flags=("speculative-config", "spec-method"),
    rank_flags=("nnodes", "node-rank", "master-addr", "headless"),
    rank_args=_vllm_rank,
    required_args=(),
    metrics={
        "running": "vllm:num_requests_running",
        "waiting": "vllm:num_requests_waiting",
        "prompt_tokens": "vllm:prompt_tokens_total",
        "generated": "vllm:generation_tokens_total",
        "steps": "vllm:iteration_tokens_total_count",
        "finished": "vllm:request_success_total",
        "kv_usage": "vllm:kv_cache_usage_perc",
        "cache_hits": "vllm:prefix_cache_hits_total",
        "cache_queries": "vllm:prefix_cache_queries_total",
        "drafts": "vllm:spec_decode_num_drafts_total",
        "drafted": "vllm:spec_decode_num_draft_tokens_total",
        "accepted": "vllm:spec_decode_num_accepted_tokens_total",
        "awake": "vllm:engine_sleep_state",
        "sleep_changes": "vllm:sleep_mode_operations_in_flight",
    },
    phases={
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
    },
    kv_pattern=r"KV cache size: ([\d,]+) tokens",
    histograms={
        "vllm:time_to_first_token_seconds": "ttft",
        "vllm:inter_token_latency_seconds": "gap",
        "vllm:time_per_output_token_seconds": "gap",  # its name before 0.10.2
    },
    rank_label="engine",
    sleep_paths=("/is_sleeping", "/is_paused"),
    eager_pattern=r"enforce_eager=True|CompilationMode\.NONE|compilation_config=\{.level.: ?0",
    core_titles=("VLLM::Engine", "VLLM::Worker"),
)

SGLANG = Engine(
    name="sglang",
    title="SGLang",
    default_port=30000,
    model_flag="model-path",
    api_key_variable="",
    parallel_flags=("tp-size", "pp-size", "dp-size"),
    fraction_flag="mem-fraction-static",
    speculation_flags=("speculative-algorithm",),
    rank_flags=("nnodes", "node-rank", "dist-init-addr"),
    rank_args=_sglang_rank,
    required_args=("--enable-metrics",),
    metrics={
        "running": "sglang:num_running_reqs",
        "waiting": "sglang:num_queue_reqs",
        "prompt_tokens": "sglang:prompt_tokens_total",
        "generated": "sglang:generation_tokens_total",
        "steps": "sglang:realtime_tokens_total",  # the only one that moves before a request ends
        "finished": "sglang:num_requests_total",
        "kv_usage": "sglang:token_usage",
        "cache_hits": "sglang:cached_tokens_total",
        "cache_queries": "sglang:prompt_tokens_total",
        "drafts": "sglang:spec_verify_calls_total",
    },
    phases={
        "Load weight begin": "loading weights",
        "Load weight end": "allocating the KV cache",
        "CUDA graph begin": "capturing graphs",
        "max_total_num_tokens=": "starting the server",
    },
    kv_pattern=r"max_total_num_tokens=(\d+)",
    histograms={"sglang:time_to_first_token_seconds": "ttft", "sglang:inter_token_latency_seconds": "gap"},
    core_titles=("sglang::sched", "sglang::detok"),
)

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG)}
