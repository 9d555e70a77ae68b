import os
import re

import pytest
from door_parts import OpenDoor
from harness import command_line

from launcher.door import control, history, protocol
from launcher.host import leases, ports


@pytest.fixture
def door(machine, monkeypatch):
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    door = OpenDoor(machine)
    yield door
    control.close(door.port)
    assert (leases.live(), protocol.ports(), ports.is_free("127.0.0.1", door.port)) == ([], [], True)
    assert all("streaming.py" in command_line(p) for p in machine.processes() if p.pid != os.getpid())
    log = history.log_path(door.port)
    assert not re.findall("Traceback|runtime error|hlua", log.read_text() if log.exists() else "")
