"""`python ARCHIVE NAME LINK PROGRAM…` runs PROGRAM as `python PROGRAM…` would, once it is told to.

NAME is 0 for the server, 0.0 for the first process that this spawns, and so on. A child's LINK is a descriptor, or
empty if it is to run at once.
"""

from __future__ import annotations

import json
import os
import re
import runpy
import shutil
import socket
import sys

from .children import Children, become_spawned, reserve_descriptors
from .link import GIVES_UP, Link
from .parking import Parking
from .recorder import Recorder

ROOT, TRACE = "0", "lesson.json"
ON_PATH, BY_PATH = "command", "script"  # A server's LINK is one of these, and says how PROGRAM is found.


def _ours(command: str) -> str:
    """Return its file, if this interpreter is the one that it names, with no options."""
    if not (path := shutil.which(command)):
        return ""
    with open(path, "rb") as file:
        named = re.match(
            rb"""#! ?(?:/bin/sh\n'''exec' ['"]?|/usr/bin/env +)?([^'"\n]+?)(?:\n|['"]? "\$0")""", file.read(4096)
        )
    python = shutil.which(os.fsdecode(named[1])) if named else None
    is_ours = python and os.path.dirname(python) == os.path.dirname(sys.executable)
    return path if python and is_ours and os.path.samefile(python, sys.executable) else ""


def _take_place_of(program: list[str]) -> None:
    """Set the arguments and the search path that Python would have given it."""
    sys.argv = [program[0], *program[2:]] if program[0] in ("-m", "-c") else program
    first = {"-m": os.getcwd(), "-c": ""}.get(program[0], os.path.dirname(os.path.realpath(program[0])))
    sys.path[:1] = [] if getattr(sys.flags, "safe_path", sys.flags.isolated) else [first]


def _run(program: list[str]) -> None:
    if program[0] == "-c":
        sys.argv = ["-c", *program[2:]]
        exec(program[1], {"__name__": "__main__"})
    elif program[0] == "-m":
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], run_name="__main__")


def main() -> None:
    archive, name, way, *program = sys.argv
    folder, link, reserved = os.path.dirname(archive), None, []
    if name == ROOT:
        link = Link.to_supervisor(folder)
        if way == ON_PATH and not (program := [_ours(command := program[0]), *program[1:]])[0]:
            link.send(GIVES_UP, why=f"{command} is not a script for {sys.executable}", is_lasting=True)
            sys.exit(1)
    elif way:
        reserved = reserve_descriptors()
        link = Link(socket.socket(fileno=os.dup(int(way))))
        os.dup2(reserved[0], int(way))
        reserved.append(int(way))
    with open(os.path.join(folder, TRACE), encoding="utf-8") as file:
        trace = json.load(file)
    _take_place_of(program)
    recorder = Recorder(folder, name)
    children = Children(archive, name, recorder)
    sys.meta_path.insert(0, recorder)
    if link:
        parking = Parking(link, recorder, children, name == ROOT)
        order = parking.until_called(trace["steps"].get(name, []), trace["is_own"], trace["avoided"])
        if name != ROOT:
            become_spawned(order, reserved)
            program = ["-c", order["code"], "--multiprocessing-fork"]
    _run(program)
