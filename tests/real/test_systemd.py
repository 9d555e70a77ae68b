"""An exported unit under systemd itself, which is process 1 of namespaces of its own and sees no other unit."""

import functools
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import LAUNCH, command_line, free_port, until

UNIT = "launch-a.service"
BOOT = """\
mount --bind -o ro /proc/sys /proc/sys
mount -t tmpfs tmpfs /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo 0123456789abcdef0123456789abcdef > /run/machine-id
mount --bind /run/machine-id /etc/machine-id
exec env -i container=test SYSTEMD_UNIT_PATH="$1" SYSTEMD_GENERATOR_PATH=/nowhere \\
  /lib/systemd/systemd --unit=basic.target
"""
NAMESPACES = ("--pid", "--mount", "--uts", "--ipc")


@pytest.fixture
def systemctl(machine, private_network):
    """Also moves the machine's `launch` into the namespaces, though not into the unit."""
    for target in ("basic", "sysinit", "network-online"):
        units = machine.write(f"units/{target}.target", "[Unit]\nDefaultDependencies=no\n").parent
    journal = machine.folder / "journal"
    machine.write(f"units/{UNIT}.d/log.conf", f"[Service]\nStandardOutput=append:{journal}\nRestartSec=1\n")
    hierarchy = next(part.mountpoint for part in psutil.disk_partitions(all=True) if part.fstype == "cgroup2")
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    (group := Path(hierarchy, own, f"launch-test-{os.getpid()}")).mkdir()
    isolated = ["unshare", *NAMESPACES, "--cgroup", "--mount-proc", "--kill-child", "sh", "-ec", BOOT, "boot", units]
    outer = subprocess.Popen(["sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec "$@"', group, *isolated])
    try:
        init = until(psutil.Process(outer.pid).children)[0]
        until(Path(f"/proc/{init.pid}/root/run/systemd/private").exists)
        enter = ("nsenter", "--target", str(init.pid), *NAMESPACES)

        def run(*arguments):
            return subprocess.run([*enter, "systemctl", *arguments], capture_output=True, text=True)

        run.init = init
        machine.begin = functools.partial(machine.begin, command=(*enter, LAUNCH))
        yield run
        machine.launch("stop", "--all", "--now")
    finally:
        vars(machine).pop("begin", None)
        outer.kill()
        outer.wait()
        until(lambda: "populated 0" in (group / "cgroup.events").read_text())
        for folder, _, _ in os.walk(group, topdown=False):
            os.rmdir(folder)


def install(machine, systemctl):
    machine.write(f"units/{UNIT}", machine.launch("export", "systemd", "a").stdout)
    assert systemctl("daemon-reload").returncode == 0


def inside_and_outside(systemctl):
    """The command lines of all processes but systemd, by whether they are in the unit's control group."""
    found = {True: [], False: []}
    namespace = os.readlink(f"/proc/{systemctl.init.pid}/ns/pid")
    for process in psutil.process_iter():
        with suppress(OSError):
            if process != systemctl.init and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                found[UNIT in Path(f"/proc/{process.pid}/cgroup").read_text()].append(command_line(process))
    return list(filter(None, found[True])), list(filter(None, found[False]))


@pytest.mark.parametrize("door", [0, 1])
def test_the_unit_stays_active_and_owns_whatever_serves(machine, systemctl, door):
    lines = (f"PORT={free_port()}", f"LAUNCH_DOOR={door}")
    machine.config("a", *lines, "FAKE_WORD=first")
    machine.config("b", *lines, "FAKE_WORD=other")
    machine.sweep("a", "SWEEP_CONCURRENCY=1", "SWEEP_OUTPUT_TOKENS=1")
    install(machine, systemctl)
    assert systemctl("start", UNIT).returncode == 0
    main, url = systemctl("show", "--property=MainPID", UNIT).stdout, machine.status()["url"]

    def serves(word):
        assert machine.word(url=url) == word
        assert systemctl("is-active", UNIT).stdout == "active\n"
        assert systemctl("show", "--property=MainPID", UNIT).stdout == main
        until(lambda: not inside_and_outside(systemctl)[1], 10)
        assert sum("engine.py serve" in command for command in inside_and_outside(systemctl)[0]) == 1

    machine.launch("restart")
    serves("first")
    machine.config("a", *lines, "FAKE_WORD=second")
    machine.launch("restart", "--reload")
    serves("second")
    machine.config("a", *lines, "FAKE_WORD=third")
    assert systemctl("reload", UNIT).returncode == 0
    serves("third")
    machine.config("a", *lines, "FAKE_TOKEN_IDS=0")
    assert systemctl("reload", UNIT).returncode != 0
    serves("third")
    machine.launch("b", "--replace")
    serves("other")
    machine.config("a", *lines)
    machine.launch("sweep", "s", "--replace")
    serves("other")
    machine.launch("rollback")
    serves("third")
    machine.launch("b", "--replace")
    machine.config("b", *lines, "FAKE_WORD=last")
    assert systemctl("reload", UNIT).returncode == 0
    serves("last")
    assert systemctl("stop", UNIT).returncode == 0
    assert systemctl("show", "--property=Result", UNIT).stdout == "Result=success\n"
    machine.launch("ensure")
    assert (inside_and_outside(systemctl), machine.json("status")) == (([], []), [])


def test_a_unit_whose_processes_are_all_killed_comes_back(machine, systemctl):
    machine.config("a", f"PORT={free_port()}", "LAUNCH_DOOR=1")
    install(machine, systemctl)
    assert systemctl("start", UNIT).returncode == 0
    first = machine.status()["run_id"]
    systemctl("kill", "--signal=KILL", UNIT)
    until(lambda: machine.status()["run_id"] != first and systemctl("is-active", UNIT).stdout == "active\n")
    assert (machine.word(), machine.status()["warnings"]) == ("token", {})
    assert systemctl("stop", UNIT).returncode == 0
