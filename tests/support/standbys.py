"""Set-ups with a standby, most of them on the stand-in."""

import json
import sys

import psutil
from harness import STANDIN, until

MODULE = """\
import contextlib, os, time
if not os.environ.get("FAKE_LOW_PRIORITY"):  # At the lowest priority, a standby starves beside other tests.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "wb", buffering=0) as session:
        session.write(b"0")
AT = time.time()
SEEN = {name: os.environ.get(name) for name in ("SET_BY_SERVER", "FOR_HELPER")}
print("imported", __name__)
"""


def importing(machine, *lines, name="a"):
    for module in ("of_server", "of_server_later", "of_helper", "looked_for"):
        if not (machine.root / f"lib/{module}.py").exists():
            machine.write(f"lib/{module}.py", MODULE)
    settings = [f"LAUNCH_ENGINE_CMD={sys.executable} {STANDIN / 'importing.py'}", f"PYTHONPATH={machine.root}/lib"]
    machine.config(name, *settings, f"FAKE_SEEN={machine.folder}", "LAUNCH_STANDBY=imported", *lines)


def seen(machine, prefix=""):
    return {role: json.loads((machine.folder / f"{prefix}{role}.json").read_text()) for role in ("server", "helper")}


def stored(machine, name="a"):
    return json.loads((machine.state / "runs" / machine.status(name)["run_id"] / "status.json").read_text())


def standby_pid(machine, name="a", kind="imported", other_than=None, timeout=60):
    """Once it is ready."""

    def ready():
        status = stored(machine, name)
        is_ready = (status["standby"]["kind"], status["standby"]["state"]) == (kind, "ready")
        return is_ready and status["state"] == "ready" and (pid := status["spares"][0]["pid"]) != other_than and pid

    return until(ready, timeout)


def parked_on_nodes(machine, name="a", timeout=60):
    until(lambda: machine.status(name)["standby"]["state"] == "ready", timeout)
    parts = (json.loads(path.read_text()) for path in machine.state.glob("node/runs/*/status.json"))
    return {part["spares"][0]["pid"] for part in parts if part.get("is_ahead") and not part.get("ended_at")}


def events(machine, event, name="a"):
    return [entry for entry in machine.json("runs", name)["events"] if entry["event"] == event]


def crash_into_the_standby(demo, name, crash, headers=None):
    """On real vLLM, in float32: in bfloat16, near ties fall by what else is in the batch, such as a probe.

    Returns the parked children.
    """

    def greedy():
        question = {"prompt": "The capital of France is", "max_tokens": 24, "temperature": 0}
        return demo.post(name=name, headers=headers, **question).json()["choices"]

    ordinary = greedy()
    parked = parked_on_nodes(demo, name, 400) or {standby_pid(demo, name, timeout=400)}
    children = {child.pid for pid in parked for child in psutil.Process(pid).children(recursive=True)}
    crash()
    status = demo.reaches("ready", name, 400, restarts=1)
    assert parked <= {process["pid"] for process in status["processes"]}
    assert (greedy(), events(demo, "standby lost", name)) == (ordinary, [])
    return children
