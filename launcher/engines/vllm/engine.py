"""vLLM's flags, variables and metrics."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from launcher.engines.diagnosis import Diagnosis
from launcher.engines.flags import Flags, Option
from launcher.engines.installation import Installation
from launcher.engines.interface import USUAL_WEIGHTS, Engine, Guard, Problem, Series, SleepMode, UsageMetrics
from launcher.engines.knobs import Knob, Situation
from launcher.engines.vllm import connectors, tuning
from launcher.engines.vllm.config_check import VllmConfigCheck
from launcher.engines.vllm.guard.launch_guard import CONTROL_HEADER, DEVELOPMENT
from launcher.engines.vllm.log import PHASES, diagnose
from launcher.engines.vllm.pairing import VllmPairing

_FOLDER = Path(__file__).parent
_FIRST_WITH_SHUTDOWN_TIMEOUT = (0, 18)
_SPLITS = ("tensor-parallel-size", "pipeline-parallel-size")
_WEIGHTS = {
    "auto": ("consolidated*.safetensors", *USUAL_WEIGHTS),
    "mistral": ("consolidated*.safetensors",),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
    **dict.fromkeys(("hf", "bitsandbytes"), USUAL_WEIGHTS),
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor", "runai_streamer"), ("*.safetensors",)),
}


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
    inquiry = _FOLDER / "in_engine/parser.py"
    quiet_variables = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}

    server_modules = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server")
    command_modules = ("vllm", "vllm.entrypoints.cli.main", "vllm.scripts")
    listens_everywhere = True

    default_port = 8000
    fraction_flag = "gpu-memory-utilization"
    context_flag = "max-model-len"
    cache_size_flag = "kv-cache-memory-bytes"
    batch_flags = ("max-num-seqs", "max-num-batched-tokens")
    tokenizer_flag = "tokenizer"
    model_config_flag = "hf-config-path"
    adapters_flag = "lora-modules"
    tool_flags = ("enable-auto-tool-choice", "tool-call-parser")
    parallel_flags = (*_SPLITS, "data-parallel-size", "prefill-context-parallel-size")
    successors = {
        "TASK": "RUNNER and CONVERT do that now",
        "DISABLE_LOG_REQUESTS": "Requests are no longer logged by default",
        "ENABLE_REASONING": "REASONING_PARSER alone does that now",
        "GUIDED_DECODING_BACKEND": "Use STRUCTURED_OUTPUTS_CONFIG__BACKEND",
        "SPECULATIVE_MODEL": "Use SPECULATIVE_CONFIG__MODEL",
        "NUM_SPECULATIVE_TOKENS": "Use SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS",
        "ROPE_SCALING": "Use HF_OVERRIDES",
        "ROPE_THETA": "Use HF_OVERRIDES",
    }
    rank_flags = ("nnodes", "node-rank", "master-addr", "headless")
    worker_flag = "headless"
    portless_flags = ("uds", "grpc")
    counting_flags = ".*-parallel-size|nnodes|max-num-(seqs|batched-tokens)|block-size"
    memory_flags = (
        *_SPLITS,
        "kv-cache-dtype",
        "dtype",
        "quantization",
        "speculative-config",
        "revision",
        "cpu-offload-gb",
    )
    saving_flags = ("kv-transfer-config", "kv-offloading-size", "profiler-config")

    api_key_variable = "VLLM_API_KEY"
    address_variable = "VLLM_HOST_IP"
    socket_variable = "VLLM_RPC_BASE_PATH"
    compatibility_variable = "VLLM_ENABLE_CUDA_COMPATIBILITY"
    cache_variables = ("VLLM_CACHE_ROOT",)
    port_variables = ("VLLM_PORT", "VLLM_DP_MASTER_PORT", connectors.NIXL_PORT, connectors.MOONCAKE_PORT)

    metrics = {
        "running": "vllm:num_requests_running",
        "waiting": "vllm:num_requests_waiting",
        "prompt_tokens": "vllm:prompt_tokens_total",
        "generated": "vllm:generation_tokens_total",
        "steps": "vllm:iteration_tokens_total_count",
        "finished": "vllm:request_success_total",
        "kv_usage": "vllm:kv_cache_usage_perc",
        "preemptions": "vllm:num_preemptions_total",
        "cache_hits": "vllm:prefix_cache_hits_total",
        "cache_queries": "vllm:prefix_cache_queries_total",
        "drafts": "vllm:spec_decode_num_drafts_total",
        "drafted": "vllm:spec_decode_num_draft_tokens_total",
        "accepted": "vllm:spec_decode_num_accepted_tokens_total",
        "awake": "vllm:engine_sleep_state",
        "sleep_changes": "vllm:sleep_mode_operations_in_flight",
    }
    histograms = {
        "vllm:time_to_first_token_seconds": "ttft",
        "vllm:inter_token_latency_seconds": "gap",
        "vllm:time_per_output_token_seconds": "gap",  # This was its name before 0.10.2.
    }
    # The statuses come grouped, as 4xx. A request without the key is refused before it is counted.
    usage = UsageMetrics(
        responses="http_requests_total",
        status_label="status",
        prompts="vllm:request_prompt_tokens",
        shed="vllm:admission_rejections_total",
        tool_calls=Series("vllm:tool_call_parser_invocations_total", "outcome", "tool_call"),
        adapters=Series("vllm:lora_requests_info", "running_lora_adapters"),
        outputs="vllm:request_generation_tokens",
        durations="vllm:e2e_request_latency_seconds",
    )
    rank_label = "engine"
    rank_header = "X-data-parallel-rank"
    phases = PHASES
    kv_pattern = r"KV cache size: ([\d,]+) tokens"
    eager_pattern = r"enforce_eager=True|CompilationMode\.NONE|compilation_config=\{.level.: ?0"
    compile_pattern = r"during inference: .* latency spike"
    idle_pattern = (
        r"Avg prompt throughput: \d\.\d tokens/s, Avg generation throughput: 0\.\d tokens/s, "
        r"Running: 0 reqs, Waiting: 0 "
        r'|"GET /is_(?:paused|sleeping)/? HTTP/[\d.]+" (?:200|404)\b'  # They exist only in development mode.
    )
    core_titles = ("VLLM::Engine", "VLLM::Worker")
    control_paths = DEVELOPMENT

    # At level 1 the weights go to host memory, and the KV cache is dropped.
    sleep = SleepMode(
        "enable-sleep-mode", "VLLM_SERVER_DEV_MODE", "/sleep?level=1", "/wake_up", ("/is_sleeping", "/is_paused")
    )
    guard = Guard(
        folder=_FOLDER / "guard",
        checks_keys=Option.of("middleware", "launch_guard.Keys"),
        checks_control=Option.of("middleware", "launch_guard.Control"),
        control_header=CONTROL_HEADER,
        defeated_by="VLLM_USE_RUST_FRONTEND",
        why_defeated="Its Rust frontend takes none",
    )
    pairing = VllmPairing()
    config_check = VllmConfigCheck()
    has_benchmark = True
    prompt_scoring = {"prompt_logprobs": 0}

    def default_options(self, installation: Installation, stop_timeout: float | None) -> list[Option]:
        if stop_timeout is None or not takes_shutdown_timeout(installation):
            return []
        return [Option.of("shutdown-timeout", str(math.ceil(stop_timeout)))]

    def rank_options(self, rank: int, nodes: int, master: str) -> list[Option]:
        shared = [Option.of("nnodes", str(nodes)), Option.of("node-rank", str(rank)), Option.of("master-addr", master)]
        return [*shared, Option.of(self.worker_flag)] if rank else shared

    def gpus_needed(self, flags: Flags, machines: int) -> int:
        copies = flags.number("data-parallel-size")
        if flags.has("data-parallel-rank"):
            copies = 1
        elif flags.has("data-parallel-size-local"):  # Each machine runs this many copies, or a part of one.
            local = flags.number("data-parallel-size-local")
            copies = min(local * machines, max(local, copies))
        return copies * math.prod(map(flags.number, (*_SPLITS, "prefill-context-parallel-size")))

    def weight_shares(self, flags: Flags) -> int:
        shares = math.prod(map(flags.number, _SPLITS))
        if flags.has("enable-expert-parallel"):  # The experts are most of such a model.
            shares *= flags.number("data-parallel-size")
        return shares

    def weight_patterns(self, flags: Flags) -> tuple[str, ...]:
        return _WEIGHTS.get(flags.value("load-format", "auto"), ())

    def speculation(self, flags: Flags) -> str:
        if flags.value("speculative-config"):
            return str(flags.document("speculative-config").get("method", "draft"))
        return flags.value("spec-method")

    def draft_model(self, flags: Flags) -> tuple[str, str, str]:
        config = flags.document("speculative-config")
        return "speculative-config", str(config.get("model") or ""), config.get("revision") or "main"

    def side_ports(self, flags: Flags, env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        yield from (("KV_EVENTS_CONFIG", port) for port in connectors.event_ports(flags.document("kv-events-config")))
        yield from connectors.transfer_ports(flags.document("kv-transfer-config"), env)

    def diagnose(self, log: str) -> Diagnosis:
        return diagnose(log)

    def problems(self, flags: Flags) -> Iterator[Problem]:
        if flags.has(self.adapters_flag) and not flags.has("enable-lora") and not flags.has("config"):
            message = "Without ENABLE_LORA=1, the adapters of LORA_MODULES are not served."
            yield Problem("error", message, flag=self.adapters_flag)

    def knobs(self, situation: Situation) -> Iterator[Knob]:
        return tuning.knobs(situation)

    def lasting_caches(self, env: Mapping[str, str]) -> dict[str, str]:
        """Left alone, vLLM compiles Triton's kernels into one folder, and the next start looks in another."""
        root = env.get("VLLM_CACHE_ROOT") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
        return {"TRITON_CACHE_DIR": os.path.join(root, "torch_compile_cache/triton")}


def takes_shutdown_timeout(installation: Installation) -> bool:
    """A wrapper or an unseen image may hide a vLLM that would refuse to start with the flag."""
    if installation.catalogue:
        return "shutdown-timeout" in installation.catalogue["flags"]
    has_no_vllm = bool(installation.search_path) and not installation.base and not installation.image_id
    return has_no_vllm or installation.release >= _FIRST_WITH_SHUTDOWN_TIMEOUT


VLLM = Vllm()
