import pytest
from harness import REPO

OLD_SITE = "MODEL_DIR=/models/v41\nHEAD=spark0\nWORKER=spark1\nPROD_KV_BYTES=4026531840\nDRAFTER=127.0.0.1\n"
OLD_FILE = """\
. ./common.env
LABEL=exp-12
if [ -n "$DRAFTER" ]; then
  EXP_DOCKER_ENV="$COMMON VLLM_DSPARK_REMOTE_BIND=${DRAFTER/127/127} HF_TOKEN=hunter2-hunter2"
fi
KV_BYTES_OVERRIDE=6442450944
SPEC_OVERRIDE=
EXP_EXTRA_ARGS='--max-num-seqs 8 --swap-space 4 --kernel-config {"enable_flashinfer_autotune":false}'
EXTRA_DOCKER_ARGS="-v \\$HOME/c:/c"
OVERLAYS="a.py=/usr/lib/python3/dist-packages/vllm/a.py"
"""


def keys(result):
    return dict(line.split("=", 1) for line in result.stdout.splitlines()[1:])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_old_bash_file(machine, newline):
    machine.write("old/common.env", "COMMON=CUDA_MODULE_LOADING=LAZY\n")
    file, site = machine.write("old/exp.env", OLD_FILE.replace("\n", newline)), machine.write("old/site.env", OLD_SITE)
    result = machine.launch("import", file, "--base", site)
    assert keys(result) == {
        "LAUNCH_USE": "A",
        "KV_CACHE_MEMORY_BYTES": "6442450944",
        "SPECULATIVE_CONFIG": "",
        "LAUNCH_CONTAINER_ARGS+": "' -v $HOME/c:/c'",
        "LAUNCH_OVERLAYS": "a.py=/usr/lib/python3/dist-packages/vllm/a.py",
        "CUDA_MODULE_LOADING": "LAZY",
        "VLLM_DSPARK_REMOTE_BIND": "127.0.0.1",
        "MAX_NUM_SEQS": "8",
        "KERNEL_CONFIG": """'{"enable_flashinfer_autotune":false}'""",
    }
    assert all(word in result.stderr for word in ("LABEL", "--swap-space 4", "HF_TOKEN", "COMMON"))
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize("middle", ["return 1", "return 0", "exit 0", "if true; then", ". ./absent.env", "X=${NO:?no}"])
def test_a_file_that_does_not_reach_its_end_is_refused(machine, middle):
    result = machine.launch("import", machine.write("x.env", f"PORT=1\n{middle}\nSEED=2\n"), code=2)
    assert "did not evaluate to its end" in result.stderr
    assert result.stdout == ""


def test_common_spellings(machine):
    file = machine.write("x.env", "export MODEL_PATH=/m\nTP_SIZE=$((1 + 1))\nVLLM_PORT=9000\nNCCL_DEBUG=INFO\n")
    expected = {"MODEL": "/m", "TENSOR_PARALLEL_SIZE": "2", "PORT": "9000", "NCCL_DEBUG": "INFO"}
    assert keys(machine.launch("import", file)) == expected


def test_a_command_line(machine):
    line = "A=1 vllm serve m -tp 2 \\\n --max_model_len=4K --no-enforce-eager -cc.mode 3 --own 'x y' > log 2>&1 &"
    assert keys(machine.launch("import", "-", stdin=line)) == {
        "MODEL": "m",
        "TENSOR_PARALLEL_SIZE": "2",
        "MAX_MODEL_LEN": "4K",
        "ENFORCE_EAGER": "0",
        "COMPILATION_CONFIG__MODE": "3",
        "EXTRA_ARGS": '''"--own 'x y'"''',
        "A": "1",
    }


def test_yaml(machine):
    text = "model: m\nenforce-eager: true\nserved_model_name: [x, y]\nhf-overrides:\n  a: 1\nport: 9000\n"
    expected = {"MODEL": "m", "ENFORCE_EAGER": "1", "SERVED_MODEL_NAME": "'x y'", "HF_OVERRIDES": """'{"a": 1}'"""}
    assert keys(machine.launch("import", machine.write("x.yaml", text))) == expected | {"PORT": "9000"}


@pytest.mark.parametrize("name", ["A", "D-kv6-async-pack-1m", "C-target-only"])
def test_show_imported_again_gives_the_same_arguments(machine, name):
    options, env = (name, "--root", REPO, "--set", "SERVED_MODEL_NAME=a 'b c'"), {"LAUNCH_DEMO": "/ab sent"}
    options += ("--set", "LAUNCH_ENGINE_CMD='/ab sent/vllm'")
    shown = machine.launch("show", *options, env=env).stdout
    for source, stdin in (("-", shown), (machine.write("shown.sh", shown), "")):
        machine.write("configs/again.env", machine.launch("import", source, stdin=stdin).stdout)
        again, first = machine.json("show", "again"), machine.json("show", *options, env=env)
        assert (again["argv"], again["env"]) == (first["argv"], first["env"])


def test_the_engine_the_service_and_a_scripts_arguments_are_chosen_on_the_command_line(machine):
    script = "case $1 in a) mine serve a/one;; b) docker run --name x img $2 --tp 2; docker run --name y img z/z;; esac"
    result = machine.launch("import", "-", "--engine", "sglang", "--service", "x", "--", "b", "b/two", stdin=script)
    assert keys(result).items() >= {"LAUNCH_ENGINE": "sglang", "MODEL": "b/two", "LAUNCH_IMAGE": "img"}.items()
    assert "y: each engine is a config of its own" in result.stderr
