"""Writes recorded/ from the launcher that this interpreter has installed, which must be the release:

    PYTHONPATH=tests RELEASE/.venv/bin/python tests/pinned/record_release.py

Run it to pin more, never to make a test pass.
"""

import getpass
import json
import re
import shutil
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import release_interface
import release_tours
from harness import REPO, Machine, free_port, until

import launcher

RECORDED = Path(__file__).with_name("recorded")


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


def held(machine):
    """`a-p` has replaced `a`, serves, and is held."""
    machine.write("profiles/p.env", "FAKE_WORD=second\n")
    machine.launch("a-p", "--replace")
    machine.launch("hold", "a-p", "--reason", "driver upgrade")


def sweeping(machine):
    """A sweep has put `a` aside, and measures an arm."""
    machine.write("profiles/p.env", "FAKE_WORD=arm\nFAKE_BENCH_SLEEPS=600\n")
    machine.sweep("a-p")
    machine.begin("sweep", "s", "--replace")
    until((machine.folder / "bench.jsonl").exists, 120)


def record_state(scene):
    with temporary_machine() as machine:
        machine.env["PATH"] = "/usr/bin:/bin"
        machine.config("a", f"PORT={(port := free_port())}", "FAKE_WORD=first")
        machine.launch("a")
        scene(machine)
        machine.power_cut()
        for path in machine.state.rglob("*"):
            name = path.relative_to(machine.state)
            if path.is_file() and name.parts[0] != "engines" and path.suffix != ".log" and path.name[0] != ".":
                text = re.sub(rf"\b{port}\b", "8765", path.read_text())
                for real, neutral in neutral_paths(machine).items():
                    text = text.replace(real, neutral)
                text = re.sub(rf'(: "|by ){getpass.getuser()}\b', r"\1ops", text)
                text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "an-earlier-boot", text)
                (copy := RECORDED / scene.__name__ / name).parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(re.sub(rf'"{socket.gethostname()}\b', '"node1', text))


def main():
    assert launcher.__version__ == "0.1.0" and not Path(launcher.__file__).is_relative_to(REPO), "not the release"
    shutil.rmtree(RECORDED, ignore_errors=True)
    RECORDED.mkdir()
    documents = {"names": release_interface.public_names(), "options": release_interface.command_options()}
    for name in release_tours.TOURS:
        with temporary_machine() as machine:
            documents[name] = release_tours.take(name, machine)
    for name, document in documents.items():
        text = json.dumps(document, indent=1)
        one_line_lists = re.sub(r"\[\n[^]]*]", lambda match: json.dumps(json.loads(match[0])), text)
        (RECORDED / f"{name}.json").write_text(one_line_lists + "\n")
    record_state(held)
    record_state(sweeping)


if __name__ == "__main__":
    main()
