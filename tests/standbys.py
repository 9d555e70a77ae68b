"""Set-ups with a standby on the stand-in."""

import json
import sys

from harness import STANDIN, until

MODULE = """\
import os, time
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


def seen(machine):
    return {role: json.loads((machine.folder / f"{role}.json").read_text()) for role in ("server", "helper")}


def stored(machine, name="a"):
    return json.loads((machine.state / "runs" / machine.status(name)["run_id"] / "status.json").read_text())


def standby_pid(machine, name="a", kind="imported", other_than=None):
    """Once it is ready."""

    def ready():
        status = stored(machine, name)
        is_ready = (status["standby"]["kind"], status["standby"]["state"]) == (kind, "ready")
        return is_ready and status["state"] == "ready" and (pid := status["spares"][0]["pid"]) != other_than and pid

    return until(ready, 60)


def events(machine, event, name="a"):
    return [entry for entry in machine.json("runs", name)["events"] if entry["event"] == event]
