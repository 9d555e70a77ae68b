"""A guess is always said, and a part is never presented as the whole."""
# ruff: noqa: E501  (a case to a line)

import shlex

import pytest
from import_tools import imported

from launcher.errors import ConfigError

STACK = "services: {llm: {image: vllm/vllm-openai, env_file: .env, command: '${MODEL} -tp 2 --nnodes 2 --seed $SEED'}}"
SCRIPT = 'source "$(dirname "$0")/../env/prod.env"\nvllm serve "$MODEL" -tp 2 --seed "$SEED"\n'
UNIT = "[Service]\nEnvironmentFile=/absent/.env\nExecStart=/e/vllm serve $MODEL -tp 2 --seed ${SEED}\n"
INSTALLER = '[ -f "$1" ] || exit 1\ncat > /absent/run.sh <<EOF\nvllm serve $MODEL -tp 2 --seed $SEED\nEOF\n'


@pytest.mark.parametrize(
    ("env_file", "reader", "text"),
    [
        (".env", "compose.yaml", STACK),
        (".env.example", "deploy/compose.yaml", STACK),
        ("env/prod.env", "scripts/start.sh", SCRIPT),
        ("chat.env", "chat.service", UNIT),
        ("chat.env", "install.sh", INSTALLER),
    ],
)
def test_an_env_file_names_its_reader_with_a_command_that_imports_the_whole(machine, env_file, reader, text):
    file = machine.write(f"their stack/{env_file}", "MODEL=acme/m\nSEED=7\n")
    machine.write(f"their stack/{reader}", text)
    machine.write("their stack/stop.sh", "echo $MODEL $SEED")
    machine.write("other/compose.yaml", STACK)
    part = machine.launch("import", file)
    assert reader in part.stdout.splitlines()[0]
    assert "stop.sh" not in part.stderr
    assert "other/" not in part.stderr
    whole = machine.launch(*shlex.split(part.stderr.partition("For the whole, run: launch ")[2]))
    assert {"MODEL=acme/m", "SEED=7", "TENSOR_PARALLEL_SIZE=2"} <= {*whole.stdout.splitlines()}
    assert ("one node of 2" in whole.stderr) == (text == STACK)


def test_an_env_file_alone_says_that_flags_may_live_elsewhere(tmp_path):
    result = imported(tmp_path, "MODEL=m\nSEED=1", beside={"next/.env": "", "next/compose.yaml": STACK})
    assert "Flags may live elsewhere" in result.said


@pytest.mark.parametrize(
    ("text", "engine", "is_a_guess"),
    [
        ("# For SGLang\nMODEL_PATH=m", "sglang", False),
        ("VLLM_MODEL=m", None, False),
        ("MODEL_PATH=m", None, True),
        ("MODEL=m\nMEM_FRACTION_STATIC=0.8", "sglang", True),
        ("model: m\nport: 9", None, True),
        ("model: m\nmax-num-seqs: 9\nport: 9", None, False),
        ("# vLLM or SGLang\nMODEL=m", None, True),
    ],
)
def test_the_engine_is_named_or_said_to_be_a_guess(tmp_path, text, engine, is_a_guess):
    result = imported(tmp_path, text)
    assert (result.values.get("LAUNCH_ENGINE"), "is a guess" in result.said) == (engine, is_a_guess)


@pytest.mark.parametrize("key", ["EXTRA_ARGS", "MORE_FLAGS", "TOOL_CALLING_ARGS"])
def test_flags_win_over_keys_wherever_they_stand_and_each_conflict_is_listed(tmp_path, key):
    text = f"SEED=1\n{key}=--seed 2 --dtype half --enforce-eager\nDTYPE=auto\nENFORCE_EAGER=true"
    result = imported(tmp_path, text)
    assert result.values == {"SEED": "2", "DTYPE": "half", "ENFORCE_EAGER": "1"}
    assert [line.split()[1] for line in result.said.splitlines() if "twice" in line] == ["SEED", "DTYPE"]


def test_the_command_line_outranks_its_config_file_and_neither_loses_a_flag(tmp_path):
    result = imported(
        tmp_path, "vllm serve m --config c.yaml --seed 2 --own a", beside={"c.yaml": "model: x\nseed: 1\nmine: b"}
    )
    assert result.values == {"MODEL": "m", "SEED": "2", "EXTRA_ARGS": "--mine b --own a"}


def test_another_services_keys_are_not_the_engines(tmp_path):
    result = imported(tmp_path, "UI_HOST=0.0.0.0\nUI_PORT=1\nUI_API_KEY=x\nUI_MODEL=a/b\nVLLM_MODEL=m")
    assert result.values == {"MODEL": "m"}
    assert ": API_KEY" not in result.said


@pytest.mark.parametrize(("line", "is_hinted"), [("DATA_HOST=/data", False), ("QUEUE_GPU_TYPE=a100", False), ("UI_PORT=x", False), ("CHAT_HOST=0.0.0.0", True)])  # fmt: skip
def test_a_setting_is_hinted_at_only_where_the_value_fits(tmp_path, composed, line, is_hinted):
    assert ("the setting" in imported(tmp_path, f"MODEL=m\n{line}").said) == is_hinted
    assert ("Did you mean" in str(composed(line, to_run=False).findings)) == is_hinted


@pytest.mark.parametrize("stray", ["sudo nano /etc/systemd/system/a.service\n\n", "a.service:\n", "; it's a unit\n"])
def test_a_unit_after_a_stray_line(tmp_path, stray):
    result = imported(tmp_path, f"{stray}[Unit]\nDescription=A\n[Service]\nExecStart=vllm serve m\n")
    assert result.values == {"MODEL": "m"}


@pytest.mark.parametrize("options", [{}, {"engine": "vllm"}])
@pytest.mark.parametrize(
    "text",
    [
        "[Service]\nExecStart=/absent/run --port 1",
        "[Service]\nExecStart=/bin/bash /absent/run",
        "models: {a: {cmd: env X=/y /absent/run --seed 1}, b: {cmd: docker run gguf ask}}",
        "#!/bin/sh\nmkdir /absent/logs\nnohup /absent/run &",
        "services: {a: {image: mine, entrypoint: /absent/run}}",
    ],
)
def test_a_wrapper_that_is_not_here_is_named_without_idle_advice(tmp_path, text, options):
    with pytest.raises(ConfigError, match=r"It runs /absent/run, which is not on this machine\. Import that script\.$"):
        imported(tmp_path, text, **options)


@pytest.mark.parametrize(("image", "is_advised"), [("mine m/m", True), ("postgres postgres", False)])
def test_the_engine_option_is_advised_only_where_it_would_help(tmp_path, image, is_advised):
    with pytest.raises(ConfigError) as caught:
        imported(tmp_path, f"docker run {image}")
    assert ("--engine" in str(caught.value)) == is_advised


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Description=nothing\nUI_PORT=1\nCOLOUR=red", "Found no setting"),
        ("image:\n  repository: vllm/vllm-openai\n  tag: v1\ncommand: [vllm, serve, m]", "helm template"),
        ("[ -f /absent ] || { echo 'make /absent' >&2; return 1; }\nMODEL=m", 'It says: "make /absent"'),
        ("echo hello\nif true; then printf 'no %s' disk; exit; fi\nMODEL=m", 'It says: "no disk"'),
        ("for n in {1..99}; do echo $n; done\nexit 1", 'It says: "80\n81'),
        ("MODEL=${M:?pick a model}", 'It says: "pick a model"'),
        ("HF_TOKEN=hunter2-hunter2\necho bad $HF_TOKEN\nexit 1", 'It says: "bad <secret>"'),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        imported(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "more", "said"),
    [
        ("systemd-run -p CPUQuota=400% --property=MemoryMax=9G --setenv=NCCL_A=1 -E NCCL_B=2 vllm serve m", {"NCCL_A": "1", "NCCL_B": "2"}, "CPUQuota, MemoryMax: not applied"),
        ("#!/bin/sh\n#SBATCH --nodes=4  # all\n#SBATCH -t 10\nvllm serve m", {}, "#SBATCH --nodes=4, #SBATCH -t 10:"),
        ("vllm serve m -tp $((SLURM_NNODES * 4))", {}, "TENSOR_PARALLEL_SIZE: its value comes from the arithmetic"),
        ("vllm serve m --seed ${HOSTNAME##*-}", {}, "SEED: its value comes from $HOSTNAME"),
    ],
)  # fmt: skip
def test_what_a_script_leaves_to_its_machine_is_listed(tmp_path, text, more, said):
    result = imported(tmp_path, text)
    assert result.values == {"MODEL": "m"} | more
    assert said in result.said


@pytest.mark.parametrize(
    ("options", "is_missing"), [("", True), ("-v /data:/absent", False), ("-v /absent:/data", True)]
)
def test_a_model_that_nothing_mounts(tmp_path, options, is_missing):
    for text in (
        f"docker run {options} vllm/vllm-openai /absent/m",
        f"IMAGE=vllm\nMODEL=/absent/m\nDOCKER_ARGS={options}",
    ):
        assert ("mount is missing" in imported(tmp_path, text).said) == is_missing


def test_a_configs_mount_replaces_its_sites(composed):
    site = "LAUNCH_CONTAINER_ARGS=-v /a:/opt/x:ro --init --mount type=bind,src=/b,dst=/y -v /c:/z"
    plan = composed("LAUNCH_IMAGE=i", site, "LAUNCH_CONTAINER_ARGS+=' --volume=/d:/opt/x/ -v /e:/y'", to_run=False).plan
    assert plan.container.args == ("--init", "-v", "/c:/z", "--volume=/d:/opt/x/", "-v", "/e:/y")


@pytest.mark.parametrize(("tag", "is_kept"), [(":v0.8.5", True), (":latest", False), ("", False)])
def test_a_removed_flag_is_kept_for_a_pinned_image(tmp_path, tag, is_kept):
    result = imported(tmp_path, f"docker run host:5000/vllm-openai{tag} m --swap-space 4")
    assert (result.values.get("EXTRA_ARGS") == "--swap-space 4") == is_kept
    assert ("SWAP_SPACE" in imported(tmp_path, f"SWAP_SPACE=4\nIMAGE=vllm{tag}").values) == is_kept


RANKS = """\
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: big}
spec:
  replicas: 2
  template:
    spec:
      containers:
        - image: vllm/vllm-openai
          command: [sh, -c]
          args:
            - |
              RANK=$${HOSTNAME##*-}
              [ $$RANK = 0 ] && ROLE='--port 9' || ROLE=--headless
              vllm serve m -tp 4 $ROLE FLAGS
"""


def test_pods_are_the_ranks_of_one_engine_or_its_replicas(tmp_path):
    ranks = imported(tmp_path, RANKS.replace("FLAGS", "--nnodes 2 --node-rank $RANK --master-addr big-0"))
    copies = imported(tmp_path, RANKS.replace("FLAGS", ""))
    assert ranks.values == copies.values | {"LAUNCH_NODES": "CHANGE_ME CHANGE_ME"}
    assert copies.values["PORT"] == "9"
    assert ("LAUNCH_REPLICAS" in ranks.said, "LAUNCH_REPLICAS" in copies.said) == (False, True)
