import subprocess
import sys

import pytest

from launcher.host import processes


@pytest.mark.parametrize("is_ending", [False, True])
def test_a_process_that_is_ending_is_not_taken_for_an_unmarked_orphan(monkeypatch, is_ending):
    """The kernel drops a process's memory, and with it these two files, before the process is a zombie."""
    script = "print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], env={}, start_new_session=True, **pipes) as child:
        child.stdout.readline()
        read, gone = processes._read, ("environ", "cmdline") if is_ending else ()
        monkeypatch.setattr(processes, "_read", lambda pid, name: "" if name in gone else read(pid, name))
        found = processes.family("no-such-run/", (), adopts=[child.pid])
    assert [member.pid for member in found] == ([] if is_ending else [child.pid])
