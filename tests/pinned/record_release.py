"""Writes into recorded/ from the launcher that this interpreter has installed, which must be a release:

    PYTHONPATH=tests/support RELEASE/.venv/bin/python tests/pinned/record_release.py NAME...

A NAME is `options`, a tour, or `state` for a state folder. Run it to pin more, never to make a test pass.
"""

import getpass
import json
import re
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import release_interface
import release_tours
from harness import REPO, STANDIN, Machine
from standbys import importing, standby_pid

import launcher

RECORDED = Path(__file__).with_name("recorded")
DOOR_PORT = 8765  # a reader puts a free port in its place
KEPT = ("", ".json", ".jsonl", ".env", ".py")  # no logs, and nothing that a start makes again


def neutral_paths(machine):
    """What stands in a stored file for each path of the machine that wrote or reads it."""
    return {sys.executable: "/opt/env/bin/python", str(machine.folder): "/srv/machine", str(REPO): "/opt/checkout"}


@contextmanager
def temporary_machine():
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        try:
            yield machine
        finally:
            machine.power_cut()


def fill_state(machine):
    """A capacity sweep; then `a`, changed once, as two replicas behind a door; and `b`, held, with a standby."""
    machine.config("c")
    machine.write("profiles/p.env", "FAKE_SPEED=150\n")
    search = ("SWEEP_OBJECTIVE='p95_ttft_ms <= 105'", "SWEEP_CONCURRENCY=1-64", "SWEEP_ROUNDS=2")
    bench = ("SWEEP_BENCH_CMD=", f"PYTHONPATH={STANDIN / 'bench'}", "SWEEP_OUTPUT_TOKENS=2", "SWEEP_PROMPTS=1")
    machine.sweep("c c-p", *search, *bench)
    machine.launch("sweep", "s")
    for word in ("first", "second"):
        machine.config("a", f"PORT={DOOR_PORT}", "LAUNCH_REPLICAS=2", "API_KEY=a-made-up-key", f"FAKE_WORD={word}")
        machine.launch("a", "--replace")
    importing(machine, name="b")
    machine.launch("b")
    standby_pid(machine, "b")
    machine.launch("hold", "b", "--reason", "driver upgrade")


def record_state(folder):
    """With the configs, which hold the key, and with what the release reports of the sweep."""
    folder.mkdir()
    with temporary_machine() as machine:
        machine.env["PATH"] = "/usr/sbin:/usr/bin:/bin"
        fill_state(machine)
        (machine.folder / "report.json").write_text(machine.launch("report", "s", "--json").stdout)
        machine.power_cut()
        for path in (*machine.state.rglob("*"), *machine.root.rglob("*"), machine.folder / "report.json"):
            name = path.relative_to(machine.folder)
            is_cache = {"engines", "standbys", "__pycache__"} & set(name.parts)
            if path.is_file() and path.suffix in KEPT and not (is_cache or path.name[0] == "."):
                (copy := folder / name).parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(made_neutral(path.read_text(), machine))


def made_neutral(text, machine):
    for real, neutral in neutral_paths(machine).items():
        text = text.replace(real, neutral)
    text = re.sub(rf'(: "|by ){getpass.getuser()}(?="|\W )', r"\1ops", text)
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "an-earlier-boot", text)
    return re.sub(rf'"{socket.gethostname()}\b', '"node1', text)


def record_document(name):
    with temporary_machine() as machine:
        document = release_interface.command_options() if name == "options" else release_tours.take(name, machine)
    text = json.dumps(document, indent=1)
    one_line_lists = re.sub(r"\[\n[^]]*]", lambda match: json.dumps(json.loads(match[0])), text)
    (RECORDED / f"{name}.json").write_text(one_line_lists + "\n")


def main():
    assert not Path(launcher.__file__).is_relative_to(REPO), "this is the checkout, not a release"
    for name in sys.argv[1:]:
        if name == "state":
            record_state(RECORDED / launcher.__version__)
        else:
            record_document(name)


if __name__ == "__main__":
    main()
