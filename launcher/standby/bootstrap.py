"""The folder that a parked engine runs from, and the command that starts it there."""

import os
import shutil
import socket
import zipfile
from pathlib import Path

from launcher import storage
from launcher.host import unix_sockets
from launcher.plan.model import Plan
from launcher.standby.in_engine.link import SOCKET
from launcher.standby.in_engine.main import BY_PATH, ON_PATH, ROOT, TRACE
from launcher.standby.in_engine.recorder import LEARNT
from launcher.standby.traces import ImportTrace

_ARCHIVE, _PACKAGE = "standby.pyz", "launch_standby"  # In an archive, a container's root leaves no bytecode behind.
# Read at once: an upgrade of the launcher may replace them on disk.
_FILES = {f"{_PACKAGE}/{path.name}": path.read_bytes() for path in Path(__file__).with_name("in_engine").glob("*.py")}
_FILES["__main__.py"] = f"from {_PACKAGE}.main import main\nmain()\n".encode()


def lay_out(folder: Path, trace: ImportTrace) -> socket.socket:
    """Returns the socket that the engine will call."""
    shutil.rmtree(folder, ignore_errors=True)
    storage.make_dir(folder / LEARNT)
    storage.write_json(folder / TRACE, trace, durable=False)
    with zipfile.ZipFile(folder / _ARCHIVE, "w") as archive:
        for name, content in _FILES.items():
            archive.writestr(name, content)
    listener = unix_sockets.listen_at(folder / SOCKET, socket.SOCK_SEQPACKET)
    listener.setblocking(False)
    return listener


def command(plan: Plan, folder: Path, argv: list[str]) -> list[str]:
    """`argv` is an ordinary start's."""
    python, archive = plan.location.interpreter() or "", os.fspath(folder / _ARCHIVE)
    if python != argv[0]:
        return [python, archive, ROOT, ON_PATH, *argv]
    program = next(at for at, word in enumerate(argv) if at and (word == "-m" or not word.startswith("-")))
    return [*argv[:program], archive, ROOT, BY_PATH, *argv[program:]]
