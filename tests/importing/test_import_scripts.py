"""Scripts are followed as bash would run them, and leave no trace."""
# ruff: noqa: E501  (a case to a line)

import os
import socket
import subprocess
import sys

import pytest
from import_tools import imported

from launcher.errors import ConfigError
from launcher.importing import deferred, scripts
from launcher.importing.command import Command
from launcher.importing.shell.state import Trace

# Each calls `show`. None has any other effect, so that bash can really run it.
AS_BASH_DOES = r"""
show a 'b c' "d  e" f\ g "" '' a"b"'c' $'x\ty' "a\"b\\c\d" \$X "$" a#b # comment
X=' a  b '; E=; show $X "$X" p$X"q" $E "$E" ${E:-"d e"} ${E:-d e} "${E:-'q'}" ${E-unset} ${U-unset} ${X:+--x "$X"}
show "${U:-{\"a\": 1\}}" ${U:-'{"a":1}'} "${U:-${V:-deep}}" "${U:-"in quotes"}" ${U:=set} $U
P=/a/b.c/d.tar.gz; show ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P/a/X} ${P//\//_} ${P/#\/a/} ${P/%gz/xz} ${#P} ${P//[.]}
P=Hello; n=P; show ${P,,} ${P^^} ${P,} ${P:1:3} ${P: -2} ${P:1} ${P:0:-1} ${!n} "${P/l}"
S='  x y '; S="${S#"${S%%[![:space:]]*}"}"; show "$S"
A=(a 'b c'); A+=(d "$(echo e f)" $(echo g h)); A[1]+=x; show "${A[@]}" ${#A[@]} "${A[*]}" $A ${A[-1]} "${A[@]:1:2}" "${!A[@]}"
E=(); show "${E[@]}" ${E[@]+"${E[@]}"} "${E[*]}" x; F=(1); show ${F[@]+"${F[@]}"} "${F[@]/#/-}"
declare -A M=([a-b]=1 ["c d"]=2); M[e]=3; k='c d'; show ${M[a-b]} ${M[$k]} ${M[e]} ${M[none]:-none}
A=(↵  --a 1 # why↵  # --b 2↵  --c "3 4"↵); show "${A[@]}"
f() { local x=$1 y; shift; y=$#; show "$x" $y "$@" "$*" "${@:2}"; }; x=outer; f 1 '2 3' 4; show $x
function g { return 3; }; g || show failed $?; ! g && show negated; h() ( show sub; exit 1 ); h || show after
set -euo pipefail; set -- a 'b c'; for w; do show "$w"; done; show "$1" "${3:-none}" $# ${1}0
set -- --port 1 -v x; while [[ $# -gt 0 ]]; do case "$1" in --port) P=$2; shift 2;; -v|-w) shift;; *) show $1 $P; shift;; esac; done
set -- -p 9 -v rest; while getopts ":p:v" o; do case $o in p) show $OPTARG;; v) show v;; esac; done; shift $((OPTIND-1)); show "$@"
for i in {1..3} x; do [ $i = 2 ] && continue; [ $i = x ] && break; show $i; done; for ((i=0; i<2; i++)); do show $i; done
i=0; until (( i >= 2 )); do let i+=1; show $i; done; n=3; show $((n*2+1)) $(( (n+1)/3 )) $((n>2?7:8)) $((2**10)) $((-7/2)) $((n%2==1 && !0)) $(($n<<1))
if [ -z "" -a 1 -lt 2 ]; then show a; fi; if test x != x; then show b; elif [ ! -d /absent ]; then show c; else show d; fi
v=Qwen3-8B; [[ $v == Qwen* && ( $v != *FP8 || -z $v ) ]] && show glob; [[ $v == "Qwen*" ]] || show literal; [[ ! -n $v ]] || show not
v=ab-12; if [[ $v =~ ^(a|b)+-([0-9]+)$ ]]; then show ${BASH_REMATCH[2]}; fi; [[ a < b ]] && show less
case 'a b' in a) show 1;; "a "*|c) show 2↵;; (*) show 3;; esac; case x in (y) ;; [w-z]) show 4; esac
show "$(echo "a  b" | tr a-z A-Z)" `echo c` "$(printf '%s-%03d,' x 1 y 2)" $(basename /a/b.sh .sh) "$(echo "$(echo n)")"
show a \↵  `# a comment` \↵  b\↵c
x=1; J=$(cat <<EOF↵{"n": $x, "s": "\$y"}↵  ${x:-z}↵EOF↵); show "$J"
read -r -d '' J <<-'EOF' || true↵	a $b↵	c↵	EOF↵show "$J"
cat <<EOF | while IFS== read -r k v; do show $k "$v"; done↵A=1 2↵B=x=y↵EOF
IFS=, read -ra G <<< "0,1,2"; show ${#G[@]} "${G[@]}"; mapfile -t L < <(printf 'a\nb\n'); show "${L[@]}"
C="show --a 'b c'"; $C; eval "$C"; command show 1; builtin echo x >/dev/null; X=1 eval 'show $X'
export $(echo A=1 B=2 | xargs); declare -x C=3; readonly D=4; show $A $B $C $D; unset A; show ${A:-gone}
(X=in; show $X) ; { Y=group; } 2>/dev/null; show ${X:-out} $Y >/dev/null 2>&1 last; true | show piped
cd /usr; (cd lib && show "$(pwd)"); pushd /etc >/dev/null; show $PWD; popd >/dev/null; show $PWD "$(cd "$(dirname /usr/bin/x)/.." && pwd)"
printf -v Q '%q ' 'a b' c; eval "show $Q"; time show timed; show x{a,b}y
""".strip().splitlines()


@pytest.mark.parametrize("script", AS_BASH_DOES, ids=lambda script: script[:30])
def test_words_are_those_that_bash_gives(tmp_path, script):
    script = script.replace("↵", "\n")
    (tmp_path / "show").write_text(f"#!/bin/sh\nprintf '%s\\0' show \"$@\" >> {tmp_path}/shown\n")
    (tmp_path / "show").chmod(0o755)
    subprocess.run(["bash", "-c", script], env={"PATH": f"{tmp_path}:{os.defpath}"}, cwd=tmp_path, capture_output=True)
    trace = Trace()
    scripts.trace_of(Command(folder=str(tmp_path)), script, "x.sh", (), trace)
    ours = [deferred.here(word) for command in trace.started for word in command.words]
    assert ours == (tmp_path / "shown").read_text().split("\0")[:-1]


CAREFUL = r"""#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
[ -f .env ] && { set -a; source .env; set +a; }
: "${HF_TOKEN:?set HF_TOKEN}"
log() { echo "[$(date +%T)] $*" | tee -a "$LOG"; }
die() { log "$@" >&2; exit 1; }
LOG=logs/vllm-$(date +%F).log
MODEL_DIR=${MODEL_DIR:-$HOME/models/big}
UNUSED=7
command -v nvidia-smi >/dev/null || die "no driver"
[[ -d "$MODEL_DIR" ]] || die "no model"
if pgrep -f "vllm serve" >/dev/null; then die "already running"; fi
if [ -z "${HF_TOKEN:-}" ]; then exit 2; fi
source .venv/bin/activate
export VLLM_USE_FLASHINFER_SAMPLER=0 LD_LIBRARY_PATH="/opt/cuda/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
start() {
  local args=(--port "$PORT" --chat-template ./chat.jinja --tensor-parallel-size "$(nvidia-smi -L | wc -l)")
  [[ "${EAGER:-1}" == 1 ]] && args+=(--enforce-eager)
  CUDA_VISIBLE_DEVICES=1 nohup vllm serve "$MODEL_DIR" "${args[@]}" --api-key "$KEY" $EXTRA "$@" >"$LOG" 2>&1 &
  echo $! > vllm.pid
  until curl -sf "localhost:$PORT/health"; do kill -0 $! || die "it died"; sleep 5; done
}
case "${1:-}" in
  stop) kill "$(cat vllm.pid)" ;;
  start) shift; start "$@" ;;
  *) echo "usage: $0 start|stop"; exit 1 ;;
esac
"""


def test_a_careful_start_script(tmp_path):
    result = imported(tmp_path, CAREFUL, "start.sh", {".env": "PORT=8123\nKEY=hunter2-hunter2\n"})
    assert result.values == {
        "LAUNCH_ENGINE_CMD": "HERE/.venv/bin/vllm",
        "MODEL": "/home/op/models/big",
        "PORT": "8123",
        "CHAT_TEMPLATE": "HERE/chat.jinja",
        "ENFORCE_EAGER": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "LD_LIBRARY_PATH": "/opt/cuda/lib",
        "CUDA_VISIBLE_DEVICES": "1",
    }
    for listed in ("TENSOR_PARALLEL_SIZE: its value comes from `nvidia-smi`", "API_KEY", "$EXTRA", "UNUSED", "`curl`"):
        assert listed in result.said
    assert "hunter2" not in result.text + result.said


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("sudo -E nohup env A_B=1 /e/bin/python3 -u -m vllm.entrypoints.openai.api_server --model m", {"LAUNCH_ENGINE_CMD": "/e/bin/vllm", "A_B": "1"}),
        ("exec uv run --with x vllm serve m", {}),
        ("source /c/etc/profile.d/conda.sh\nconda activate v\nvllm serve m", {"LAUNCH_ENGINE_CMD": "/c/envs/v/bin/vllm"}),
        ("conda run -p /c/e vllm serve m", {"LAUNCH_ENGINE_CMD": "/c/e/bin/vllm"}),
        ("python3 -m sglang.launch_server --model-path m --tp 2", {"LAUNCH_ENGINE": "sglang", "TP_SIZE": "2"}),
        ("taskset -c 0-3 numactl -m 0 vllm serve m", {"LAUNCH_CPUS": "0-3", "LAUNCH_ENGINE_CMD": "numactl -m 0 vllm"}),
        ("tmux new -d -s x 'vllm serve m --seed 1 | tee log'", {"SEED": "1"}),
        ("P=1\nscreen -dmS x bash -lc \"vllm serve m --seed $P\"", {"SEED": "1"}),
        ("cat > run.sh <<EOF\nvllm serve \\$1\nEOF\nchmod +x run.sh\n./run.sh m", {}),
        ("cat > c.yaml <<EOF\nseed: 1\nport: 2\nEOF\nvllm serve m --config c.yaml --port 3", {"SEED": "1", "PORT": "3"}),
        ("sudo tee /etc/v.service <<EOF\n[Service]\nExecStart=vllm serve m\nEOF\nsystemctl start v", {}),
        ("if lsof -i :1; then P=2; else P=1; fi\nvllm\u00a0serve m --port $P", {"PORT": "1"}),
        ("while true; do vllm serve m; sleep 5; done", {}),
        ("export MODEL=m PORT=9\nvllm serve $MODEL --port $PORT", {"PORT": "9"}),
        ("export VLLM_PORT=9\nvllm serve m --port $VLLM_PORT", {"PORT": "9"}),
        ("vllm serve m --seed $FROM_CALLER", {"SEED": "given"}),
        ('$ vllm serve m \\  \n  --hf-overrides {"a":1} --api-key <your key>', {"HF_OVERRIDES": '{"a":1}'}),
        ("Run it:\n```bash\nvllm serve m\n```\n", {}),
    ],
)  # fmt: skip
def test_ways_to_start_an_engine(tmp_path, script, expected):
    assert imported(tmp_path, script).values == {"MODEL": "m"} | expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("docker run --rm --gpus all -p 8404:8000 vllm/vllm-openai --model m", {"PORT": "8404"}),
        ("docker run -itp 127.0.0.1:9:80 vllm/vllm-openai m --port 80 --host 0.0.0.0", {"PORT": "9", "HOST": "127.0.0.1"}),
        ("""docker run --gpus '"device=2,3"' -e CUDA_VISIBLE_DEVICES=1 vllm/vllm-openai m""", {"LAUNCH_GPUS": "3"}),
        ("sudo podman run --device nvidia.com/gpu=1 vllm/vllm-openai m", {"LAUNCH_GPUS": "1", "LAUNCH_CONTAINER_CMD": "podman"}),
        ("docker run --ipc=host --privileged -v ./c:/c -v ~/h:/h:ro vllm/vllm-openai m", {"LAUNCH_CONTAINER_ARGS": "--ipc host --privileged -v HERE/c:/c -v /home/op/h:/h:ro"}),
        ("export NCCL_A=1 NCCL_B=2\ndocker run -e NCCL_A --env-file vars vllm/vllm-openai m", {"NCCL_A": "1", "NCCL_C": "a b"}),
        ("docker run -e M=m --entrypoint bash vllm/vllm-openai -c 'pip install x && vllm serve $M'", {}),
        ("docker run -v ./entry.sh:/e.sh --entrypoint /e.sh vllm/vllm-openai m", {"SEED": "5", "LAUNCH_CONTAINER_ARGS": "-v HERE/entry.sh:/e.sh"}),
        ("docker run -d --name n -e NCCL_A=1 vllm/vllm-openai sleep infinity\ndocker exec -it n vllm serve m", {"NCCL_A": "1"}),
        ("if docker ps -a | grep -q n; then docker start n; else ID=$(docker run -d vllm/vllm-openai m); fi", {}),
    ],
)  # fmt: skip
def test_ways_to_start_a_container(tmp_path, script, expected):
    beside = {"vars": "# c\nNCCL_C=a b\n", "entry.sh": 'exec vllm serve "$@" --seed 5'}
    always = {"MODEL": "m", "LAUNCH_IMAGE": "vllm/vllm-openai", "LAUNCH_ENGINE_CMD": "vllm"}
    assert imported(tmp_path, script, beside=beside).values == always | expected


def test_variables_stay_expandable_and_plainly_quoted(tmp_path):
    script = 'export HF_HOME=$HOME/hf\nexport PYTHONPATH=/p:$PYTHONPATH\nPATH=/c:$PATH\nvllm serve m --own "it\'s"'
    assert imported(tmp_path, script).text.splitlines()[1:] == [
        "MODEL=m",
        'EXTRA_ARGS="--own \\"it\'s\\""',
        "HF_HOME=$HOME/hf",
        "PYTHONPATH=/p:${PYTHONPATH-}",
        "PATH=/c:$PATH",
    ]


def test_what_a_script_unsets_stays_unset(tmp_path):
    assert "LAUNCH_UNSET=http_proxy" in imported(tmp_path, "unset http_proxy X\nvllm serve m").text.splitlines()


@pytest.fixture
def bystanders(tmp_path):
    """A file, a process, a listener and some programs of the test's own, which all have to be left alone."""
    folder = tmp_path / "theirs"
    folder.mkdir()
    (folder / "kept").write_text("kept")
    for name in ("docker", "vllm", "tool"):
        (folder / name).write_text(f"#!/bin/sh\necho ran; echo ran > {folder}/{name}.ran\n")
        (folder / name).chmod(0o755)

    def state():
        return {
            path.name: (path.stat().st_mode, path.stat().st_mtime_ns, path.read_text()) for path in folder.iterdir()
        }

    before = state()
    with subprocess.Popen(["sleep", "600"]) as process, socket.create_server(("127.0.0.1", 0)) as listener:
        try:
            yield f"PATH={folder}:$PATH\n_D={folder} _PID={process.pid} _PORT={listener.getsockname()[1]}\n"
            assert (state(), process.poll()) == (before, None)
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
        finally:
            process.kill()


EFFECTS = f"""\
docker rm -f old
$_D/tool
/bin/rm $_D/kept
command touch $_D/new
builtin kill $_PID
/bin/kill $_PID
eval "kill $_PID"
( exec /bin/chmod 0 $_D/kept )
echo gone > $_D/kept
: >> $_D/appended 2> $_D/errors
echo x | tee $_D/teed
echo x > /dev/tcp/127.0.0.1/$_PORT
trap "rm $_D/kept" EXIT
bash -c "mv $_D/kept $_D/moved"
sed -i s/kept/lost/ $_D/kept
echo $_PID | xargs kill
{sys.executable} -Sc "import socket; socket.create_connection(('127.0.0.1', $_PORT))"
awk 'BEGIN {{ system("touch {{}}/by-awk") }}'
""".splitlines()


def test_a_scripts_commands_leave_no_trace(tmp_path, bystanders):
    lines = [line.replace("{}", str(tmp_path / "theirs")) for line in EFFECTS]
    script = bystanders + "\n".join([*lines, *(f"X=$( {line} )" for line in lines), "vllm serve m > $_D/log"])
    result = imported(tmp_path, script, "start.sh")
    assert result.values["MODEL"] == "m"
    assert all(name in result.said for name in ("`docker rm`", "`tool`", "`kill`", "teed"))


def test_an_env_files_substitutions_are_evaluated_but_change_nothing(tmp_path, bystanders):
    lines = [f"_X=$( {line.replace('{}', str(tmp_path / 'theirs'))} )" for line in EFFECTS]
    lines += ["MODEL=$(head $_D/kept)", f"SEED=$({sys.executable} -Sc 'print(6 * 7)')", "DTYPE=$(docker run x)"]
    result = imported(tmp_path, bystanders + "\n".join([*lines, "TOKENIZER=$(vllm --version)"]), "x.env")
    assert (result.values["MODEL"], result.values["SEED"]) == ("kept", "42")
    assert "DTYPE: its value comes from `docker`" in result.said
    assert "TOKENIZER: its value comes from `vllm`" in result.said


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("#!/bin/sh\nMODEL=m\nllama-server -m $MODEL", "Found no `vllm serve` .* `llama-server`"),
        ("#!/bin/sh\ndocker compose up -d", "import the Compose file"),
        ("docker run ghcr.io/x/tgi --model-id m", "give --engine"),
        ("vllm serve a --port 1 &\nvllm serve b --port 2", "--service: a, b"),
        ("echo ok\nvllm serve 'm", "file:2: .*never closed"),
        ("vllm serve m \u2013port 1", "typographic"),
        ("f() { f; }\nf\nvllm serve m", "without end"),
        ("X=x\nwhile :; do X=$X$X; done\nvllm serve m", "128 KiB"),
        ("while :; do while :; do :; done; done\nvllm serve m", "limit of"),
    ],
)
def test_a_script_that_cannot_be_imported_says_why(tmp_path, script, message):
    with pytest.raises(ConfigError, match=message):
        imported(tmp_path, script)
