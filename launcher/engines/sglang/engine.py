"""SGLang's flags, metrics and log."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from launcher.engines import diagnosis
from launcher.engines.diagnosis import Diagnosis
from launcher.engines.flags import Flags, Option
from launcher.engines.installation import Installation
from launcher.engines.interface import USUAL_WEIGHTS, Engine, PauseSigns, Series, UsageMetrics
from launcher.engines.knobs import Knob, Situation
from launcher.engines.sglang import tuning
from launcher.engines.sglang.config_check import SglangConfigCheck
from launcher.engines.sglang.pairing import SglangPairing

_FETCHED_FORMATS = (
    "auto",
    "pt",
    "safetensors",
    "fastsafetensors",
    "npcache",
    "mistral",
    "bitsandbytes",
    "runai_streamer",
)
_FAILURES = {
    r"is greater than the derived context_length": Diagnosis(
        "", "The model does not support this context length. Lower it.", ("CONTEXT_LENGTH",)
    ),
    r"leave no GPU memory for the KV cache|increase --mem-fraction-static": Diagnosis(
        "", "The weights leave no room for a KV cache. Allow more memory, or use more GPUs.",
        ("MEM_FRACTION_STATIC", "TP_SIZE"),
    ),
    r"CUDA out of memory|CUDA error: out of memory": Diagnosis(
        "", "Ask for less memory or smaller batches, or use more GPUs.",
        ("MEM_FRACTION_STATIC", "MAX_RUNNING_REQUESTS", "CHUNKED_PREFILL_SIZE"),
    ),
    r"memory capacity is unbalanced": Diagnosis("", "Something else holds memory on one of the GPUs (`launch gpus`)."),
}  # fmt: skip
# Beside these, every path that has "weight" in it is blocked, as for vLLM.
_CONTROL_PATHS = (
    "flush_cache|(release|resume)_memory_occupation|(pause|continue)_generation|get_server_info|set_internal_state",
    "slow_down|configure_logging|freeze_gc|pd_role_switch|(un)?load_lora_adapter(_from_tensors)?|set_trace_level",
    "hicache|get_hicache_l3_cache_layout|unified-cache|checkpoint|dumper|(add|remove|list)_external_corp(us|ora)",
    "(start|stop|dump)_expert_distribution_record|(get_)?remote_instance_transfer_engine_info",
)


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    inquiry = Path(__file__).with_name("inquiry.py")

    server_modules = ("sglang.launch_server",)
    own_keys = {
        "MAX_MODEL_LEN": "CONTEXT_LENGTH",
        "MAX_NUM_SEQS": "MAX_RUNNING_REQUESTS",
        "MAX_NUM_BATCHED_TOKENS": "MAX_PREFILL_TOKENS",
        "GPU_MEMORY_UTILIZATION": "MEM_FRACTION_STATIC",
        "TENSOR_PARALLEL_SIZE": "TP_SIZE",
        "PIPELINE_PARALLEL_SIZE": "PP_SIZE",
        "DATA_PARALLEL_SIZE": "DP_SIZE",
        "KV_CACHE_MEMORY_BYTES": "",
        "ENFORCE_EAGER": "DISABLE_DECODE_CUDA_GRAPH",
        "ENABLE_AUTO_TOOL_CHOICE": "",
        "LORA_MODULES": "LORA_PATHS",
        "SEED": "RANDOM_SEED",
        "TOKENIZER": "TOKENIZER_PATH",
        "SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS": "SPECULATIVE_NUM_STEPS",
        "SPECULATIVE_CONFIG__METHOD": "SPECULATIVE_ALGORITHM",
        "SPECULATIVE_CONFIG__MODEL": "SPECULATIVE_DRAFT_MODEL_PATH",
    }

    default_port = 30000
    model_flag = "model-path"
    fraction_flag = "mem-fraction-static"
    context_flag = "context-length"
    batch_flags = ("max-running-requests", "chunked-prefill-size")
    tokenizer_flag = "tokenizer-path"
    adapters_flag = "lora-paths"
    tool_flags = ("tool-call-parser",)
    parallel_flags = ("tp-size", "pp-size", "dp-size")
    rank_flags = ("nnodes", "node-rank", "dist-init-addr")
    counting_flags = "[tpd]p-size|nnodes|context-length"
    memory_flags = ("tp-size", "pp-size", "kv-cache-dtype", "dtype", "quantization", "revision", "cpu-offload-gb")

    key_flags = ("api-key", "admin-api-key")

    drains_by_itself = True

    metrics = {
        "running": "sglang:num_running_reqs",
        "waiting": "sglang:num_queue_reqs",
        "prompt_tokens": "sglang:prompt_tokens_total",
        "generated": "sglang:generation_tokens_total",
        "steps": "sglang:realtime_tokens_total",  # Only this counter moves before a request ends.
        "finished": "sglang:num_requests_total",
        "kv_usage": "sglang:token_usage",
        "preemptions": "sglang:num_retracted_requests_total",
        "cache_hits": "sglang:cached_tokens_total",
        "cache_queries": "sglang:prompt_tokens_total",
        "drafts": "sglang:spec_verify_calls_total",
    }
    histograms = {"sglang:time_to_first_token_seconds": "ttft", "sglang:inter_token_latency_seconds": "gap"}
    usage = UsageMetrics(
        responses="sglang:http_responses_total",
        status_label="status_code",
        prompts="sglang:prompt_tokens_histogram",
        outputs="sglang:generation_tokens_histogram",
        durations="sglang:e2e_request_latency_seconds",
    )
    # Its scheduler counts no request during prefill, and then only every 40 steps.
    open_requests = Series("sglang:http_requests_active", "method", "POST")
    phases = {
        "server_args=": "starting the core",
        "Init parallel begin": "setting up devices",
        "Load weight begin": "loading weights",
        "Load weight end": "allocating the KV cache",
        "CUDA graph begin": "capturing graphs",
        "max_total_num_tokens=": "starting the server",
    }
    kv_pattern = r"max_total_num_tokens=(\d+)"
    idle_pattern = r"Prefill batch, #new-seq: 1, #new-token: \d, .* #running-req: 0, #queue-req: 0"
    self_kill_pattern = r"Received (?i:sigquit) from a child|SIGQUIT received"
    core_titles = ("sglang::sched", "sglang::detok")
    control_paths = "|".join(_CONTROL_PATHS)

    pause = PauseSigns("/ready", "/server_info", "/health_generate")
    pairing = SglangPairing()
    config_check = SglangConfigCheck()
    prompt_scoring = {"echo": True, "logprobs": 1}

    def default_options(self, installation: Installation, stop_timeout: float | None) -> list[Option]:
        return [Option.of("enable-metrics")]

    def rank_options(self, rank: int, nodes: int, master: str) -> list[Option]:
        address = master if ":" in master else f"{master}:25000"
        return [
            Option.of("nnodes", str(nodes)),
            Option.of("node-rank", str(rank)),
            Option.of("dist-init-addr", address),
        ]

    def gpus_needed(self, flags: Flags, machines: int) -> int:
        if flags.has("enable-dp-attention"):  # The data-parallel ranks then share the tensor-parallel GPUs.
            return self.weight_shares(flags)
        return math.prod(map(flags.number, self.parallel_flags))

    def weight_shares(self, flags: Flags) -> int:
        return flags.number("tp-size") * flags.number("pp-size")

    def weight_patterns(self, flags: Flags) -> tuple[str, ...]:
        return USUAL_WEIGHTS if flags.value("load-format", "auto") in _FETCHED_FORMATS else ()

    def speculation(self, flags: Flags) -> str:
        return flags.value("speculative-algorithm")

    def draft_model(self, flags: Flags) -> tuple[str, str, str]:
        return "speculative-draft-model-path", flags.value("speculative-draft-model-path"), "main"

    def side_ports(self, flags: Flags, env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        if flags.value("disaggregation-mode") == "prefill":
            yield "DISAGGREGATION_BOOTSTRAP_PORT", flags.value("disaggregation-bootstrap-port", "8998")

    def diagnose(self, log: str) -> Diagnosis:
        return diagnosis.diagnose(log, _FAILURES)

    def knobs(self, situation: Situation) -> Iterator[Knob]:
        return tuning.knobs(situation)


SGLANG = Sglang()
