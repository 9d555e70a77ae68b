"""A foreground command owns whatever serves in its place. real/test_systemd.py has it under systemd itself."""

import os
import signal
import socket
from contextlib import contextmanager

import psutil
import pytest
from door_parts import needs_haproxy
from harness import free_port, until

from launcher import storage

pytestmark = pytest.mark.timeout(600)


@contextmanager
def unit(machine):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, open(machine.folder / "journal", "w") as journal:
        systemd.bind(f"\0{machine.folder}")
        env = {"NOTIFY_SOCKET": f"@{machine.folder}"}
        process = machine.begin("up", "a", "--foreground", env=env, stdout=journal, stderr=journal)
        while b"READY=1" not in systemd.recv(2**16):
            pass
        systemd.shutdown(socket.SHUT_RD)
        yield process


def owns(process, machine, name):
    """A process is in the control group of the one that started it."""
    status = machine.reaches("ready", name)
    pids = {status["supervisor_pid"], *([status["door"]["pid"]] if status.get("door") else [])}
    return process.poll() is None and pids <= {child.pid for child in psutil.Process(process.pid).children(True)}


@pytest.mark.parametrize("door", [0, pytest.param(1, marks=needs_haproxy)])
def test_it_owns_every_successor_and_its_end_leaves_nothing(machine, door):
    port = f"PORT={free_port()}"
    machine.config("a", port, "FAKE_WORD=a")
    machine.config("b", port, "FAKE_WORD=b", f"LAUNCH_DOOR={door}")
    machine.config("bad", port, "FAKE_FAILS=no")
    machine.sweep("a", "SWEEP_CONCURRENCY=1", "SWEEP_OUTPUT_TOKENS=1")
    with unit(machine) as process:
        for command, code, name in (
            ("restart --reload", 0, "a"),
            ("b --replace", 0, "b"),
            ("restart a --reload --follow", 0, "b"),
            ("bad --replace", 1, "b"),
            ("sweep s --replace", 0, "b"),
            ("rollback", 0, "a"),
            ("b --replace", 0, "b"),
        ):
            machine.launch(*command.split(), code=code)
            assert owns(process, machine, name), command
        process.terminate()
        assert process.wait() == 0
    machine.assert_clean()
    machine.launch("ensure")
    machine.assert_clean()


def test_a_unit_tries_a_failed_run_again_and_ends_with_a_stop(machine):
    machine.config("a", "LAUNCH_MAX_RESTARTS=0")
    with unit(machine) as process:
        first = machine.status()["run_id"]
        os.kill(machine.pid(), signal.SIGKILL)
        until(lambda: machine.status()["run_id"] != first)
        assert owns(process, machine, "a")
        machine.launch("stop")
        assert process.wait() == 0


def test_a_stop_during_a_change_brings_nothing_back(machine):
    port = f"PORT={free_port()}"
    machine.config("a", port)
    machine.config("b", port, "FAKE_DELAY=600")
    with unit(machine) as process:
        machine.launch("b", "--replace", "--no-wait")
        until(lambda: machine.status("b")["phase"] == "configuring")
        process.terminate()
        assert process.wait() == 0
    machine.launch("ensure")
    machine.assert_clean()


def test_a_damaged_intent_or_a_suspended_owner_ends_nothing(machine):
    machine.config()
    with unit(machine) as process:
        with storage.locked(machine.state):  # A process that is suspended with this lock would block every command.
            process.send_signal(signal.SIGSTOP)
            until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        machine.launch("restart", "--reload")
        (machine.state / "intents/a.json").write_text("{")
        process.send_signal(signal.SIGCONT)
        until(lambda: (machine.folder / "journal").read_text().count("a is ready") == 2)
        assert (process.poll(), machine.word()) == (None, "token")
        process.terminate()
        assert process.wait() == 0
    machine.assert_clean()


def test_outside_a_unit_a_failed_run_ends_it(machine):
    machine.config("a", "LAUNCH_MAX_RESTARTS=0")
    process = machine.begin("a", "--foreground")
    machine.reaches("ready")
    machine.launch("restart", "--reload")
    os.kill(machine.pid(), signal.SIGKILL)
    assert ("a failed" in process.communicate()[1], process.returncode) == (True, 1)
