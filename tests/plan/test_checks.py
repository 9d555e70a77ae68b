import pytest
from harness import PROXY, REPO

from launcher.engines.vllm.log import diagnose

R = "VLLM_DSPARK_REMOTE"


def said(composition, level):
    return [str(finding) for finding in composition.findings if finding.level == level]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("KV_CACHE_MEMORY_BYTE=6G", "Did you mean KV_CACHE_MEMORY_BYTES?"),
        ("MAX_NUM_BATCHED_TOKEN=4096", "Did you mean MAX_NUM_BATCHED_TOKENS?"),
        ("HF_OVERIDES={}", "Did you mean HF_OVERRIDES?"),
        ("PROT=8001", "Did you mean PORT?"),
        ("max_num_seqs=8", "Did you mean MAX_NUM_SEQS?"),
        ("PREFIX_CACHING=1", "Did you mean ENABLE_PREFIX_CACHING?"),
        ("SPECULATIV_CONFIG__METHOD=ngram", "Did you mean SPECULATIVE_CONFIG?"),
        ("SWAP_SPACE=4", "it was removed"),
        ("MAX_NUM_SEQS=many", "whole number"),
        ("TENSOR_PARALLEL_SIZE=0", "from 1"),
        ("ENFORCE_EAGER=maybe", "true/false"),
        ("DTYPE=bf16", "expected one of"),
        ("GPU_MEMORY_UTILIZATION=86", "such as 0.86"),
        ("GPU_MEMORY_UTILIZATION=0,9", "a point for decimals"),
        ("KV_CACHE_MEMORY_BYTES=6", "give a unit"),
        ("PORT=70000", "1 to 65535"),
        ("SPECULATIVE_CONFIG={method:ngram}", "not JSON"),
        ('SPECULATIVE_CONFIG={"num_speculative_token":3}', "Did you mean num_speculative_tokens?"),
        ("SPECULATIVE_CONFIG__DEPTH=3", "has no key 'depth'"),
        ("MAX_NUM_SEQS__X=3", "no JSON flag"),
        ("EXTRA_ARGS=--port 1", "also set by configs/base.env"),
        ("EXTRA_ARGS=--max-num-sqs 4", "Did you mean --max-num-seqs?"),
        ("EXTRA_ARGS=--swap-space 4", "not a vLLM"),
        ("EXTRA_ARGS=--enforce-eager true", "expected no value"),
        ("EXTRA_ARGS=--api-key hunter2", "process list"),
        ("EXTRA_ARGS=--kv-cache-memory-bytes 6GiB", "does not read 6GiB"),
        ("TP_SIZE=2", "Use TENSOR_PARALLEL_SIZE"),
        ("MODEL_PATH=/m", "Use MODEL"),
        ("VLLM_EXTRA_ARGS=--seed 1", "Use EXTRA_ARGS"),
        ("VLLM_MAX_NUM_SEQS=4", "Use MAX_NUM_SEQS"),
        ("VLLM_PORT=8000", "internal port"),
        ("EXP_DOCKER_ENV='A=1 B=2'", "launch import"),
        ("LAUNCH_START_TIMEOT=5", "Did you mean LAUNCH_START_TIMEOUT?"),
        ("LAUNCH_START_TIMEOUT=soon", "90s, 10m or 1h"),
        ("LAUNCH_EXPECT_LOG='size: ('", "regular expression"),
        ("LAUNCH_GPUS=7-4", "rising ranges"),
        ("LAUNCH_ENGINE=tgi", "vllm or sglang"),
        ("LAUNCH_USE=nope", "no profile, config or file"),
        ("LAUNCH_NODES=-oProxyCommand=x", "ssh hosts"),
        ("SERVICE_PROXY_REDY=log:x", "Did you mean SERVICE_PROXY_READY?"),
        ("SERVICE_PROXI_READY=log:x", "belongs to no service"),
        ("SERVICE_P_CMD='a | b'", "no shell"),
        ("SERVED_MODEL_NAME=CHANGE_ME", "placeholder"),
        (f"{R}_TIMEOUT=5", f"Did you mean {R}_TIMEOUT_MS?"),
        (f"{R}_TIMEOUT_MS=0", "from 1"),
        (f"{R}_POLICY=fast", "shadow, resilience, capacity"),
        (f"{R}_MARKOV_IDENTITY=abc", "64 hex digits"),
        (f"{R}_ROUND_MS=3,2", "never decrease"),
    ],
)
def test_an_error_names_its_line_and_a_fix(composed, line, message):
    (error,) = said(composed(line), "error")
    assert error.startswith("error: configs/a.env:2: ")
    assert message in error


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([f"{R}_ASYNC=1"], "POLICY=capacity"),
        ([f"{R}_ASYNC=1", f"{R}_POLICY=capacity", f"{R}_ON_FAIL=raise"], "ON_FAIL=raise"),
        ([f"{R}_BACKOFF_MAX_MS=10"], "below the first backoff"),
        ([f"{R}=tcp://h:1?bind=a", f"{R}_BIND=b"], "differs from the endpoint"),
        ([f"{R}=http://h:1"], "o1rdma://"),
        ([f"{R}_IDENTITY="], "IDENTITY is required"),
        ([f"{R}_ROUND_MS=1,2", "SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS_PER_BATCH_SIZE=[[1,2,5]]"], "need 6"),
        (["LAUNCH_NODES=n0 n1", "TENSOR_PARALLEL_SIZE=2", "NODE_RANK=0"], "derived from LAUNCH_NODES"),
        (["SERVICE_PROXY_ENV_CUDA_VISIBLE_DEVICES=1"], "ends in _GPUS"),
        (["LAUNCH_NODES=n0 n1"], "do not divide over 2 nodes"),
        (["TENSOR_PARALLEL_SIZE=4", "LAUNCH_GPUS=0,1"], "the engine uses 4"),
        (["API_KEY=hunter2", "SERVICE_PROXY_CMD=proxy --key ${API_KEY}"], "would put API_KEY"),
        (["SERVICE_PROXY_AFTER=b", "SERVICE_B_CMD=b", "SERVICE_B_AFTER=proxy"], "wait for each other"),
    ],
)
def test_settings_that_conflict(composed, lines, message):
    (error,) = said(composed(PROXY, *lines, to_run=False), "error")
    assert message in error


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["MAX_SEQS=4"], "Did you mean MAX_NUM_SEQS?"),
        (["SERVER_PORT=8408"], "Did you mean PORT?"),
        (["MEM_FRACTION=0.7"], "Did you mean GPU_MEMORY_UTILIZATION?"),
        (["MTP_NUM_TOKENS=3"], "Did you mean SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS?"),
        (["MAX_CONCURRENT_REQUESTS=8"], "Did you mean MAX_NUM_SEQS?"),
        (["ADDITIONAL_ARGS=--enforce-eager"], "Did you mean EXTRA_ARGS?"),
        (["QWEN_CTX_SIZE=8192"], "Did you mean MAX_MODEL_LEN?"),
        (["NUM_GPUS=2"], "Did you mean TENSOR_PARALLEL_SIZE?"),
        (["VLLM_GPU_MEM_FRAC=0.5"], "Did you mean GPU_MEMORY_UTILIZATION?"),
        (["SGLANG_TP=2"], "Did you mean TENSOR_PARALLEL_SIZE?"),
        (["LAUNCH_ENGINE=sglang", "CTX=4096"], "Did you mean CONTEXT_LENGTH?"),
        (["FAB_IF=fab0"], "Did you mean NCCL_SOCKET_IFNAME?"),
        (["THINKING=1", "COLOUR=red"], "Nothing is known to read THINKING, COLOUR"),
        (["HOST=0.0.0.0"], "Set API_KEY"),
        (["VLLM_NO_USAGE_STAT=1"], "Did you mean VLLM_NO_USAGE_STATS?"),
        (["VLLM_DSV41_KV_PAIR=3"], "ignores VLLM_DSV41_KV_PAIR"),
        (["KV_CACHE_MEMORY_BYTES=6GB"], "taken as decimal"),
        ([PROXY, f"{R}_ASYNC=1", f"{R}_POLICY=capacity"], "can deadlock"),
        ([PROXY, f"SERVICE_PROXY_READY=${{{R}}}"], "can evict"),
    ],
)
def test_warnings(composed, lines, message):
    composition = composed(*lines)
    assert not composition.findings.failed
    assert any(message in warning for warning in said(composition, "warning"))


def test_a_vllm_flag_is_no_variable_under_sglang(composed):
    assert "Use CONTEXT_LENGTH" in said(composed("LAUNCH_ENGINE=sglang", "MAX_MODEL_LEN=4K"), "error")[0]


def test_ordinary_variables_pass(composed):
    names = "HF_HOME OMP_NUM_THREADS NCCL_DEBUG TZ LANG DEBUG TOKENIZERS_PARALLELISM ENV_MODE XDG_CACHE_HOME USER"
    names += " SSL_CERT_FILE HF_TOKEN API_KEY OPENAI_API_KEY HF_HUB_OFFLINE CUDA_HOME LD_LIBRARY_PATH TMPDIR no_proxy"
    names += " UCX_TLS RAY_ADDRESS TP_SOCKET_IFNAME EXL3_ROUTER MKL_NUM_THREADS TORCHINDUCTOR_CACHE_DIR ENV_SERVER_PORT"
    assert composed(*(f"{name}=1" for name in names.split())).findings == []


def test_all_findings_come_at_once_and_nothing_starts(machine):
    machine.config("a", "A=$(date)", "MAX_NUM_SEQ=8", "GPU_MEMORY_UTILIZATION=86")
    for command in ("check", "up"):
        error = machine.launch(command, "a", code=2).stderr
        assert all(f"configs/a.env:{line}: " in error for line in (8, 9, 10))
    assert machine.json("runs") == []


def test_a_config_without_a_model_can_be_shown_but_not_started(machine):
    machine.config("a", "MODEL=")
    assert "MODEL is not set" in machine.json("show", "a")["warnings"][0]
    assert "configs/a.env:8: MODEL is not set" in machine.launch("a", code=2).stderr


@pytest.mark.parametrize("line", ["EXTRA_ARGS=--api-key hunter2", "SERVICE_P_CMD=router --api-key=hunter2"])
def test_a_secret_in_a_command_is_refused_and_not_repeated(machine, line):
    machine.config("a", line)
    result = machine.launch("explain", "a", code=2)
    assert "hunter2" not in result.stdout + result.stderr


def test_a_setting_in_the_callers_environment_is_ignored_aloud(machine):
    machine.config("a", "SEED=${SEED:-1}", "DTYPE=auto")
    ignored = {"API_KEY": "hunter2", "LAUNCH_GPUS": "0", "MAX_NUM_SEQS": "8"}
    shown = machine.json("show", "a", env=ignored | {"SEED": "2", "DTYPE": "auto", "HOST": "box"})
    assert [warning.split()[0] for warning in shown["warnings"]] == list(ignored)
    assert ("--max-num-seqs" in shown["argv"], "hunter2" in str(shown)) == (False, False)


def test_the_machine_is_checked(machine):
    machine.config("a", "MODEL=/absent/model", "SERVICE_P_CMD=absent-program")
    assert "configs/a.env:8: The model /absent/model does not exist" in machine.launch("a", code=2).stderr
    assert "absent-program was not found" in machine.launch("doctor", "a", code=1).stderr
    machine.config("a", "LAUNCH_MIN_FREE_RAM=900TiB")
    assert "the floor is" in machine.launch("a", code=75).stderr
    machine.config("a")
    assert "/dev/shm" in machine.launch("doctor", "a").stdout


@pytest.mark.parametrize(
    ("line", "is_suspect"),
    [
        ("GLOO_SOCKET_IFNAME=lo", False),
        ("GLOO_SOCKET_IFNAME=l", True),
        ("GLOO_SOCKET_IFNAME=lo,absent0", True),
        ("NCCL_SOCKET_IFNAME=absent0,l", False),
        ("NCCL_SOCKET_IFNAME='=l'", True),
        ("NCCL_SOCKET_IFNAME=^absent0", False),
        ("NCCL_SOCKET_IFNAME=absent0", True),
        ("NCCL_IB_GID_INDEX=", True),
        ("NCCL_IB_GID_INDEX=0", False),
    ],
)
def test_settings_that_would_hang_a_handshake(machine, line, is_suspect):
    machine.config("a", line)
    assert ("warning: configs/a.env:8" in machine.launch("doctor", "a").stderr) == is_suspect


@pytest.mark.parametrize(
    "arguments",
    [
        "a --set nonsense", "a --gpus x", "a --name ../up", "a --site nope", "a --root /absent", "stauts",
        "absent.env", "runs nope", "runs --since when", "hold --for ever", "import /absent", "import .",
        "explain a NOPE", "diff a nope", "status --watch --json",
        "overlay verify /dev/null", "report", "sweep nope", "replay nope", "export cron nope", "status --nope",
    ],
)  # fmt: skip
def test_a_mistake_exits_2_without_a_traceback(machine, arguments):
    machine.config()
    assert machine.launch(*arguments.split(), code=2).stderr


@pytest.mark.parametrize(
    ("log", "cause", "key"),
    [
        ("length", "is greater than the derived max_model_len", "MAX_MODEL_LEN"),
        ("kv-size", "larger than the available KV cache memory", "KV_CACHE_MEMORY_BYTES"),
        ("model", "Cannot find an appropriate cached snapshot", "MODEL"),
        ("heads", "must be divisible by tensor parallel size", "TENSOR_PARALLEL_SIZE"),
        ("flag", "unrecognized arguments: --fork-depth", "FORK_DEPTH"),
    ],
)
def test_the_cause_in_logs_of_real_failed_starts(log, cause, key):
    found = diagnose((REPO / f"tests/fixtures/logs/{log}.log").read_text())
    assert cause in found.cause
    assert key in found.keys


@pytest.mark.parametrize(
    ("message", "key"),
    [
        ("ValueError: Free memory on device is less than desired GPU memory utilization", "GPU_MEMORY_UTILIZATION"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "MAX_NUM_SEQS"),
        ("ValueError: No available memory for the cache blocks.", "GPU_MEMORY_UTILIZATION"),
        ("RuntimeError: NCCL error: unhandled system error", "NCCL_SOCKET_IFNAME"),
        ("ValueError: No valid attention backend found for cuda", "ATTENTION_BACKEND"),
        ("AssertionError: Error in memory profiling.", None),
    ],
)
def test_gpu_failures_are_explained(message, key):
    prefix = "(EngineCore pid=7) ERROR 12-25 08:24:43 [core.py:9] "
    found = diagnose(f"{prefix}{message}\n(APIServer pid=1) RuntimeError: Engine core initialization failed.\n")
    assert found.cause == message
    assert key in found.keys if key else found.may_pass
