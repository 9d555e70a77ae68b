"""A private machine for one test: a root, a state folder, leases, and the real `launch` command."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import forked
import httpx
import psutil

REPO = Path(__file__).parents[2]
STANDIN = REPO / "tests/standin"
LAUNCH = str(Path(sys.executable).with_name("launch"))
ENGINE = f"{sys.executable} {STANDIN / 'engine.py'}"
ROUTER = f"{sys.executable} {STANDIN / 'router.py'}"
BASE = f"""\
LAUNCH_ENGINE_CMD={ENGINE}
MODEL=tiny
PORT=auto
LAUNCH_HEALTH_INTERVAL=0.4
LAUNCH_HEALTH_TIMEOUT=10
LAUNCH_STOP_TIMEOUT=5
LAUNCH_DRAIN_TIMEOUT=3
"""
PROXY = """\
SPECULATIVE_CONFIG={"method":"dspark","num_speculative_tokens":5}
VLLM_DSPARK_REMOTE=tcp://127.0.0.1:${LAUNCH_SPARE_PORT}
VLLM_DSPARK_REMOTE_IDENTITY=abababababababababababababababababababababababababababababababab
SERVICE_PROXY_CMD=${LAUNCH_PYTHON} -m launcher.demo.proxy
SERVICE_PROXY_READY=log:listening on
"""
NO_NVML = 12
# Tests do not see each other's leases, so each has ports of its own, below those that the kernel hands out.
PORT_BLOCKS, FIXED_PORTS, RECENT_PORTS = range(10000, 25000, 100), range(30100, 32700), 30
_claims = []
_http = httpx.Client(trust_env=False, verify=False, timeout=120)


def until(condition, timeout=30):
    """The condition's first true value. The timeout only ends a test that would hang."""
    deadline, pause = time.monotonic() + timeout, 0.05
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never true: line {condition.__code__.co_firstlineno}"
        time.sleep(pause)
        pause = min(0.25, pause * 1.3)  # A look may be a command, which takes CPU from what it waits for.
    return value


def claim(numbers):
    """One that no other test has, in any process, while the returned socket is open."""
    holder = socket.socket(socket.AF_UNIX)
    for number in random.SystemRandom().sample(numbers, len(numbers)):
        with contextlib.suppress(OSError):
            holder.bind(f"\0launch-test-port-{number}")
            return number, holder
    raise AssertionError(f"other tests hold all of {numbers}")


def free_port():
    port, holder = claim(FIXED_PORTS)
    _claims.append(holder)
    if len(_claims) > RECENT_PORTS:
        _claims.pop(0).close()
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind(("127.0.0.1", port))
        return port
    return free_port()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def command_line(process):
    """Empty for a process that has ended since it was listed."""
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


class Machine:
    def __init__(self, folder, forks=False):
        """With `forks`, `launch` spares most commands their imports. `begin` always starts a new interpreter."""
        self.forks = forks
        self.folder, self.root, self.state = folder, folder / "root", folder / "state"
        (self.root / "configs").mkdir(parents=True, exist_ok=True)
        inherited = {
            name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_", "LAUNCH_DEMO"))
        }
        first_port, holder = claim(PORT_BLOCKS)
        weakref.finalize(self, holder.close)
        self.env = inherited | {
            "PATH": os.environ["PATH"],
            "LAUNCH_ROOT": str(self.root),
            "LAUNCH_STATE": str(self.state),
            "LAUNCH_LEASES": str(folder / "leases"),
            "LAUNCH_AUTO_PORTS": f"{first_port}-{first_port + PORT_BLOCKS.step - 1}",
            "FAKE_KNOBS": str(folder / "knobs.json"),
            "FAKE_BENCH_LOG": str(folder / "bench.jsonl"),
            "TEST_MACHINE": str(folder),  # every process of this test inherits it
        }
        if os.path.exists("/dev/nvidiactl"):
            self.gpus(error=NO_NVML)  # only the tests of a real card may take it

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Whatever a test leaves running has to stop cleanly."""
        try:
            if (self.state / "runs").exists():
                self.launch("stop", "--all", "--now")
                self.assert_clean()
        finally:
            self.power_cut()

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def config(self, name="a", *lines):
        return self.write(f"configs/{name}.env", BASE + "\n".join(lines) + "\n")

    def sweep(self, arms, *lines):
        """The sweep `s`: one round of the stand-in's benchmark."""
        base = [f"SWEEP_ARMS={arms}", "SWEEP_ROUNDS=1", f"SWEEP_BENCH_CMD={ENGINE} bench"]
        self.write("configs/sweeps/s.env", "\n".join([*base, *lines, ""]))

    def set_json(self, variable, value):
        draft = self.folder / "draft.json"
        draft.write_text(json.dumps(value))
        draft.replace(self.env[variable])

    def knobs(self, **values):
        self.set_json("FAKE_KNOBS", values)

    def gpus(self, *cards, **machine):
        self.env |= {"FAKE_NVML": str(self.folder / "nvml.json"), "PYTHONPATH": str(STANDIN / "nvml")}
        self.set_json("FAKE_NVML", {"gpus": cards, **machine})

    def environment(self, changes=()):
        return {name: value for name, value in (self.env | dict(changes)).items() if value is not None}

    def begin(self, *arguments, env=(), command=(LAUNCH,), **options):
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "cwd": self.folder,
        } | options
        return subprocess.Popen([*command, *map(str, arguments)], env=self.environment(env), text=True, **options)

    def launch(self, *arguments, code=0, stdin="", **options):
        if self._can_fork(**options):
            command = forked.Command(self, *arguments, stdin=stdin, **options).wait(timeout=None)
            done = subprocess.CompletedProcess(arguments, command.code, command.read("out"), command.read("err"))
        else:
            process = self.begin(*arguments, stdin=subprocess.PIPE, **options)
            out, err = process.communicate(stdin)
            done = subprocess.CompletedProcess(arguments, process.returncode, out, err)
        assert "Traceback" not in done.stderr, done.stderr
        assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def _can_fork(self, env=(), **options):
        """Whatever changes how Python starts needs a new interpreter, and so does a bare environment."""
        env = self.environment(env)
        has_own_modules = not env.pop("PYTHONPATH", str(STANDIN)).startswith(str(STANDIN))
        is_plain = "PATH" in env and not any(name.startswith(("PYTHON", "LC_", "LANG", "_")) for name in env)
        return self.forks and is_plain and not has_own_modules and not options

    def json(self, *arguments, **options):
        return json.loads(self.launch(*arguments, "--json", **{"code": None, **options}).stdout)

    def status(self, name="a"):
        return next(iter(self.json("status", name)), {"state": None})

    def reaches(self, state, name="a", timeout=30, **facts):
        def matching():
            seen.update(self.status(name))
            assert state == "failed" or seen["state"] != "failed" or "ensure" in seen["reason"]
            return seen["state"] == state and all(seen[key] == value for key, value in facts.items()) and seen

        seen = {}
        try:
            return until(matching, timeout)
        except AssertionError:
            raise AssertionError(f"never {state} {facts}: {seen}") from None

    def pid(self, process="engine", name="a"):
        status = self.status(name)
        pids = {entry["name"]: entry["pid"] for entry in status["processes"]} | {"supervisor": status["supervisor_pid"]}
        if process != "core":
            return pids[process]
        return pids["engine"] and next((child.pid for child in psutil.Process(pids["engine"]).children()), None)

    def fetch(self, url, headers=None):
        return _http.get(url, headers=headers)

    def get(self, path, name="a"):
        return self.fetch(self.status(name)["url"] + path)

    def facts(self, name="a"):
        return self.get("/facts", name).json()

    def post(self, path="/v1/completions", name="a", url=None, headers=None, **body):
        return _http.post((url or self.status(name)["url"]) + path, json=body, headers=headers)

    def word(self, name="a", **options):
        return self.post(name=name, max_tokens=1, **options).json()["choices"][0]["text"]

    def serve(self, requests, words, tokens, name="a"):
        """Send them as a client, and wait until the run has counted them."""

        def counted():
            stored = json.loads((self.state / "runs" / self.status(name)["run_id"] / "status.json").read_text())
            return (stored.get("traffic") or {}).get("totals", {}).get("finished", 0)

        before = counted()
        for _ in range(requests):
            self.post(name=name, prompt="word " * words, max_tokens=tokens)
        until(lambda: counted() >= before + requests)

    def story(self, name="a"):
        return [event["state"] for event in self.json("runs", name)["events"] if event["event"] == "state"]

    def processes(self):
        found, marker = [], f"TEST_MACHINE={self.folder}".encode()
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                env = file.readall()
                is_bare_core = not env and os.readlink(f"/proc/{pid}/cwd") == str(self.root)
                if is_bare_core or marker in env.split(b"\0"):
                    found.append(psutil.Process(pid))
        return found

    def command_lines(self):
        return list(filter(None, map(command_line, self.processes())))

    def power_cut(self):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        until(lambda: not self.processes())

    def assert_clean(self):
        """No orphan, no stuck lease, no unreadable record, and no fault in a supervisor."""
        left = [process.as_dict(["pid", "ppid", "status", "cmdline"]) for process in self.processes()]
        assert not left, left
        assert "lease:" not in self.launch("status", code=None).stdout
        for folder in self.state.glob("runs/*"):
            assert json.loads((folder / "record.json").read_text())["format"] == 1
            assert json.loads((folder / "status.json").read_text())["state"] in ("stopped", "failed")
            logged = (folder / "supervisor.log").read_text().splitlines()
            assert [line for line in logged if not line.startswith("Waiting for pid ")] == []  # a slow lock is no fault


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(is_within, old, new)) if isinstance(old, list) else old == new


def bench_calls(machine):
    log = Path(machine.env["FAKE_BENCH_LOG"])
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
