"""The real `launch` command in a fork of this process, which spares its imports and can kill it at a chosen moment."""

import functools
import importlib
import os
import pkgutil
import signal
import sys
import tempfile
import traceback

import typer
from harness import until

import launcher
from launcher.cli.main import main

_PACKAGES = ("cli", "api", "lifecycle", "operate", "plan", "sweep", "preflight")


@functools.cache
def load_launcher():
    for module in pkgutil.walk_packages(launcher.__path__, "launcher."):
        if module.name.split(".")[1] in _PACKAGES:
            importlib.import_module(module.name)

    def parsed(name: str | None = None, now: bool = False):
        """typer imports more as it parses."""

    (app := typer.Typer()).command()(parsed)
    app(["--name", "a"], standalone_mode=False)


def side_effect(event, arguments):
    """In words, if this audit event changes something that another process can see."""
    if event == "os.rename":
        return f"writing {os.path.relpath(arguments[1])}"
    if event == "os.remove" and os.path.lexists(arguments[0]):
        return f"removing {os.path.relpath(arguments[0])}"
    if event == "open" and arguments[2] & os.O_CREAT and "/live/" in str(arguments[0]):
        return f"creating {os.path.relpath(arguments[0])}"
    if event == "subprocess.Popen":
        return f"starting {' '.join(map(str, arguments[1][:5]))}"
    if event == "os.kill" and arguments[1]:
        return f"sending signal {arguments[1]}"
    return "calling a supervisor" if event == "socket.connect" else ""


class Command:
    """`fatal` is the number of the side effect before which it is killed, from 1."""

    def __init__(self, machine, *arguments, fatal=0):
        load_launcher()
        self.arguments, self.code = arguments, None
        self._output, self._effects = (tempfile.TemporaryFile("a+", dir=machine.folder) for _ in range(2))  # noqa: SIM115
        self.pid = os.fork()
        if not self.pid:
            try:
                self._run(machine, fatal)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(70)

    def _run(self, machine, fatal):
        os.environ.clear()
        os.environ.update(machine.env)
        os.chdir(machine.folder)
        for stream in (1, 2):
            os.dup2(self._output.fileno(), stream)
        sys.stdout = sys.stderr = open(1, "w", buffering=1)  # noqa: SIM115
        sys.argv, effects = ["launch", *self.arguments], []

        def count(event, arguments):
            if effect := side_effect(event, arguments):
                effects.append(effect)
                os.write(self._effects.fileno(), f"{effect}\n".encode())
                if len(effects) == fatal:
                    signal.raise_signal(signal.SIGKILL)

        sys.addaudithook(count)
        main()

    @property
    def is_done(self):
        if self.code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        return self.code is not None

    @property
    def was_killed(self):
        return self.code == -signal.SIGKILL

    @property
    def output(self):
        return os.pread(self._output.fileno(), 2**20, 0).decode()

    @property
    def effects(self):
        """Those that it has had, and last the one that it was killed before."""
        return os.pread(self._effects.fileno(), 2**20, 0).decode().splitlines()

    def kill(self):
        if not self.is_done:
            os.kill(self.pid, signal.SIGKILL)
        return self.wait()

    def wait(self):
        until(lambda: self.is_done, timeout=90)
        assert "Traceback" not in self.output, self.output
        return self

    def __str__(self):
        last = f" at side effect {len(self.effects)}, {self.effects[-1]}" if self.effects else ""
        end = "still runs" if self.code is None else f"killed{last}" if self.was_killed else f"exit {self.code}"
        return f"launch {' '.join(self.arguments)} ({end})"
