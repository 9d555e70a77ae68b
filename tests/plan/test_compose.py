import shlex
import subprocess

import pytest
from harness import REPO

from launcher.errors import ConfigError


def arguments(composition):
    assert not composition.findings.failed, composition.findings
    words = shlex.join(composition.plan.server.argv[2:])
    return (
        words.replace(" --host 127.0.0.1 --port 8000", "")
        .replace(" --shutdown-timeout 5", "")
        .removeprefix("tiny")
        .strip()
    )


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["MAX_NUM_SEQS=8"], "--max-num-seqs 8"),
        (["MAX_NUM_SEQS=8", "MAX_NUM_SEQS="], ""),
        (["MAX_NUM_SEQS=8", "LAUNCH_UNSET=MAX_NUM_SEQS"], ""),
        (["ENFORCE_EAGER=Yes"], "--enforce-eager"),
        (["ENFORCE_EAGER=off"], "--no-enforce-eager"),
        (["DISABLE_LOG_STATS=0"], ""),
        (["ENABLE_PREFIX_CACHING=1", "DISABLE_PREFIX_CACHING=1"], "--no-enable-prefix-caching"),
        (["DISABLE_PREFIX_CACHING=1", "ENABLE_PREFIX_CACHING=1"], "--enable-prefix-caching"),
        (['SERVED_MODEL_NAME=one "t w o"'], "--served-model-name one 't w o'"),
        (["KV_CACHE_MEMORY_BYTES=6GiB"], "--kv-cache-memory-bytes 6442450944"),
        (["KV_CACHE_MEMORY_BYTES=6.5G"], "--kv-cache-memory-bytes 6979321856"),
        (["MAX_MODEL_LEN=32K"], "--max-model-len 32K"),
        (["FLAG_FORK_DEPTH=1", "FLAG_FORK_MODE=true"], "--fork-depth 1 --fork-mode"),
        (['EXTRA_ARGS=--hf-overrides {"a": "b c"} --seed "1"'], """--hf-overrides '{"a": "b c"}' --seed 1"""),
        (["EXTRA_ARGS='--hf-overrides={\"a\": 1}'"], """'--hf-overrides={"a": 1}'"""),
        (['EXTRA_ARGS=--chat-template "a b"', "EXTRA_ARGS=${EXTRA_ARGS} --seed 1"], "--chat-template 'a b' --seed 1"),
        (
            ['SPECULATIVE_CONFIG={"method":"ngram"}', "SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS=3"],
            """--speculative-config '{"method":"ngram","num_speculative_tokens":3}'""",
        ),
        (["SPECULATIVE_CONFIG__METHOD=ngram", "SPECULATIVE_CONFIG="], ""),
        (["COMPILATION_CONFIG__PASS_CONFIG__X=True"], """--compilation-config '{"pass_config":{"x":true}}'"""),
    ],
)
def test_keys_become_arguments(composed, lines, expected):
    assert arguments(composed(*lines)) == expected


def test_other_keys_become_variables(composed, monkeypatch):
    monkeypatch.setenv("MAX_NUM_SEQS", "3")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    composition = composed("_HELPER=x", "NCCL_IB_GID_INDEX=", "ENV_SEED=${_HELPER}")
    assert composition.plan.server.env == {"NCCL_IB_GID_INDEX": "", "SEED": "x"}
    assert composition.plan.inherited["NCCL_DEBUG"] == "INFO"
    assert arguments(composition) == ""


def test_later_layers_win_and_set_is_seen_everywhere(composed, machine):
    machine.write("configs/site.env", "SEED=1\n_N=1\nMAX_LORAS=${_N}\n")
    machine.write("configs/a-b.env", "LAUNCH_USE=base\nSEED=2\nBLOCK_SIZE=16\n")
    machine.write("profiles/cpu.env", "SEED=0\n")
    machine.write("profiles/cpu-pin.env", "SEED=3\n")
    composition = composed(name="a-b-cpu-pin", sets=["_N=4", "BLOCK_SIZE=32"])
    assert arguments(composition) == "--block-size 32 --max-loras 4 --seed 3"


def test_profiles_that_disagree_and_reordered_names_warn(composed, machine):
    machine.write("profiles/x.env", "SEED=1\n")
    machine.write("profiles/y.env", "SEED=2\n")
    machine.write("configs/a-y-x.env", "LAUNCH_USE=base\n")
    said = "\n".join(map(str, composed("", name="a-x-y").findings))
    assert "profiles/y.env:1: SEED overrides the profile profiles/x.env:1" in said
    assert "is not the config a-y-x" in said


def test_an_unknown_name_gets_the_nearest(composed, machine):
    machine.write("profiles/lazy.env", "")
    with pytest.raises(ConfigError, match=r"no profile 'lazzy'.*Did you mean lazy"):
        composed("", name="a-lazzy")


def test_services_start_in_order(composed):
    plan = composed(
        "SERVICE_ROUTER_CMD=/bin/true", "SERVICE_ROUTER_AFTER=engine", "SERVICE_A_CMD=/bin/true", "SERVICE_A_AFTER=b",
        'SERVICE_B_CMD=/bin/sh -c "echo 1; echo 2"', "SERVICE_OFF_CMD=", "SERVICE_OFF_READY=log:x",
    ).plan  # fmt: skip
    assert [program.name for program in plan.programs] == ["b", "a", "engine", "router"]
    assert plan.programs[0].argv == ("/bin/sh", "-c", "echo 1; echo 2")


def test_the_shipped_name_means_what_its_users_mean(machine):
    shown = machine.json("show", "D-kv6-async-pack", "--root", REPO, env={"LAUNCH_DEMO": "/absent"})
    control = machine.json("show", "D-kv6-async-process-nap-lazy", "--root", REPO, env={"LAUNCH_DEMO": "/absent"})
    assert shown["argv"] == control["argv"]
    assert shown["argv"][shown["argv"].index("--kv-cache-memory-bytes") + 1] == "6442450944"
    assert shown["env"]["VLLM_DSPARK_REMOTE_ASYNC_PROXY"] == "process"
    assert len(shown["env"].keys() - control["env"].keys()) == 5
    assert [service["name"] for service in shown["services"]] == ["proxy"]
    (warning,) = shown["warnings"]
    assert "VLLM_DSV41_KV_PAIR" in warning


def test_without_the_demo_the_command_to_run_is_named(machine):
    result = machine.launch("D-kv6-async-pack", "--root", REPO, env={"LAUNCH_DEMO": "/absent"}, code=2)
    assert "launch demo install" in result.stderr


def test_the_dgx_spark_site_shows_both_ranks_and_contacts_nothing(machine):
    trap = machine.write("bin/ssh", f"#!/bin/sh\ntouch {machine.folder}/contacted\n")
    trap.chmod(0o755)
    options = ("D-kv6-async-pack", "--root", REPO, "--site", "dgx-spark")
    env = {"PATH": str(trap.parent)}
    shown = machine.json("show", *options, env=env)
    head, worker = (" ".join(rank["argv"]) for rank in shown["ranks"])
    assert head.endswith("--nnodes 2 --node-rank 0 --master-addr 192.0.2.1")
    assert worker.endswith("--nnodes 2 --node-rank 1 --master-addr 192.0.2.1 --headless")
    assert "--max-model-len 327680" in head
    assert "--shm-size 64g" in " ".join(shown["ranks"][1]["container_argv"])
    assert any("LAUNCH_IMAGE is a placeholder" in warning for warning in shown["warnings"])
    assert "placeholder" in machine.launch(*options, env=env, code=2).stderr
    assert not (machine.folder / "contacted").exists()


def test_show_can_be_pasted(machine):
    echo = machine.write("my engine", '#!/bin/sh\nprintf "%s\\n" "$@" "$ODD"\n')
    echo.chmod(0o755)
    machine.config(
        "a", f"LAUNCH_ENGINE_CMD='{echo}'", "ODD='$(x) \"y'", 'HF_OVERRIDES={"a": "it\'s"}', "SERVICE_P_CMD=sleep 9"
    )
    pasted = subprocess.run(["sh"], input=machine.launch("show", "a").stdout, capture_output=True, text=True)
    assert pasted.stdout.splitlines() == [*machine.json("show", "a")["argv"][1:], '$(x) "y']


def test_explain_and_diff(machine):
    config = machine.config("a", "SEED=1", "API_KEY=hunter2-hunter2")
    profile = machine.write("profiles/p.env", "# Another seed.\nSEED=2\n")
    assert machine.json("explain", "a-p", "SEED") == [
        {"file": str(config), "line": 8, "value": "1"},
        {"file": str(profile), "line": 2, "value": "2"},
    ]
    text = machine.launch("explain", "a-p", env={"NCCL_DEBUG": "INFO"}).stdout
    assert "becomes --seed 2\n  overrides configs/a.env:8: 1" in text
    assert "NCCL_DEBUG=INFO\n  from the caller's environment" in text
    assert "hunter2" not in text
    assert {"section": "arguments", "name": "--seed", "a": "1", "b": "2"} in machine.json("diff", "a", "a-p")
    assert "Another seed." in machine.launch("list").stdout


def test_init_keeps_what_exists(machine):
    mine = machine.write("profiles/kv6.env", "# Mine.\n")
    machine.launch("init", machine.root)
    assert mine.read_text() == "# Mine.\n"
    assert all(entry["summary"] for entries in list(machine.json("list").values())[1:] for entry in entries)
    own = ("--set", "_MODEL=m", "--set", "LAUNCH_ENGINE_CMD=vllm")
    assert machine.json("show", "vllm", "--site", "template", *own)["argv"][1:3] == ["serve", "m"]


@pytest.mark.parametrize(
    ("typed", "offered"), [("D-kv6-as", "D-kv6-async-pack"), ("show A-ta", "A-target-only"), ("sta", "status")]
)
def test_completion_offers_names(machine, typed, offered):
    env = {"_LAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": f"launch {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert offered in machine.launch(env=env | {"LAUNCH_ROOT": str(REPO)}).stdout.split()


def test_sglang_takes_the_same_keys(composed):
    lines = ("LAUNCH_ENGINE=sglang", "TENSOR_PARALLEL_SIZE=2", "LAUNCH_NODES=n0 n1", "LAUNCH_MASTER_ADDR=head")
    plan = composed(*lines, to_run=False).plan
    assert " ".join(plan.ranks[1].argv[1:]) == (
        "serve --model-path tiny --host 127.0.0.1 --port 8000 --enable-metrics --tp-size 2 "
        "--nnodes 2 --node-rank 1 --dist-init-addr head:25000"
    )
    assert plan.ranks[1].gpus.count == 1
