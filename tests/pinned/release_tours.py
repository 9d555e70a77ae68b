"""Sessions that use every command, noting each exit code and the keys and types of each JSON answer."""

import json
import shlex
import signal

import psutil
from harness import PROXY, free_port, until

# Their keys are data, such as the names of variables or of start-up phases.
_MAPS = ("env", "inherited", "timings")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_PATCH = '--- a/vllm/words.py\n+++ b/vllm/words.py\n@@ -1 +1 @@\n-WORD = "stock"\n+WORD = "patched"\n'


def _paths(value, path):
    yield path, _TYPES.get(type(value))
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _paths(item, f"{path}.{'*' if path.rpartition('.')[2] in _MAPS else key}")


def shape(value):
    """Each path, with the types found there. A null only shows that its key exists."""
    found = {}
    for path, kind in _paths(value, "$"):
        found.setdefault(path, set()).update([kind] if kind else [])
    return {path: " ".join(sorted(kinds)) for path, kinds in sorted(found.items())}


class Tour:
    def __init__(self, machine):
        self.machine, self.seen = machine, {}

    def __call__(self, line, when=""):
        result = self.machine.launch(*shlex.split(line), code=None)
        facts = {"exit": result.returncode}
        if "--json" in line:
            facts["json"] = shape(json.loads(result.stdout or "null"))
        self.seen[f"{line} # {when}" if when else line] = facts


def reading(machine, run):
    machine.gpus({}, {})
    machine.config("a", PROXY, "MAX_NUM_SEQS=4")
    machine.config("bad", "MAX_NUM_SEQS=many")
    machine.write("profiles/p.env", "# More at once.\nMAX_NUM_SEQS=8\n")
    machine.write("old.env", "MODEL=tiny\nMAX_MODEL_LEN=4096\n")
    for line in (
        "list --json", "show a-p --json", "show nothing", "explain a-p --json", "explain a-p MAX_NUM_SEQS --json",
        "diff a a-p --json", "check a", "check bad --json", "doctor a --json", "doctor bad --json",
        "doctor a --set MODEL=/no/such/folder", "gpus --json", "up a --dry-run --json", "bad", "show a --no-such-flag",
        "status --json", "logs a", "runs nothing", "import root/old.env", "export systemd a", "init fresh",
    ):  # fmt: skip
        run(line)


def overlaying(machine, run):
    words = machine.write("packages/vllm/words.py", 'WORD = "stock"\n')
    machine.write("patches/word.patch", _PATCH)
    lock = "root/patches/lock.json --from image=root/packages"
    run(f"overlay lock {lock} --patch root/patches/word.patch")
    run(f"overlay build {lock} --out built --json")
    words.write_text('WORD = "other"\n')
    run(f"overlay verify {lock} --json")


def _until_measured(machine):
    until(lambda: machine.post(max_tokens=100) and (machine.status()["health"] or {}).get("acceptance"), 60)


def _degrade_briefly(machine):
    psutil.Process(machine.pid("proxy")).send_signal(signal.SIGKILL)
    until(lambda: machine.story()[-2:] == ["degraded", "ready"])
    _until_measured(machine)


def running(machine, run):
    machine.gpus({})
    machine.config("a", PROXY, f"PORT={free_port()}")
    machine.write("profiles/p.env", "FAKE_WORD=other\n")
    machine.write("profiles/broken.env", "FAKE_FAILS=broken\n")
    run("a")
    _until_measured(machine)
    for line in ("status --json", "gpus --json", "a-p", "ensure a", "a-broken --replace", "hold a --reason repair"):
        run(line)
    run("status a --json", "held")
    psutil.Process(machine.pid()).send_signal(signal.SIGKILL)
    until(lambda: machine.status()["state"] not in ("ready", "degraded"))
    run("ensure a", "held, with its engine dead")
    run("release a")
    machine.reaches("ready")
    _degrade_briefly(machine)
    for line in ("stop a", "status", "runs --json", "runs a --json", "runs a-broken --json"):
        run(line)


def measuring(machine, run):
    machine.config("a")
    machine.write("profiles/p.env", "FAKE_SPEED=200\n")
    machine.sweep("a a-p", "SWEEP_ROUNDS=2", "SWEEP_CONCURRENCY=1")
    for line in ("sweep s --dry-run --json", "sweep s --json", "report s --json", "report nothing"):
        run(line)


TOURS = {tour.__name__: tour for tour in (reading, overlaying, running, measuring)}


def take(name, machine):
    tour = Tour(machine)
    TOURS[name](machine, tour)
    return tour.seen
