"""The real `launch` command in a fork of a process that has imported it, since imports are most of a command's time.

Such a command can also be killed at a chosen moment.
"""

import functools
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

from launcher.cli.main import main


@functools.cache
def _server():
    # A fork imports the caller's main module again, so the server holds what that needs.
    multiprocessing.set_forkserver_preload(["pytest", "harness", "preloaded"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent), OPENBLAS_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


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


def _count_side_effects(file, fatal):
    effects = []

    def count(event, arguments):
        if effect := side_effect(event, arguments):
            effects.append(effect)
            os.write(file, f"{effect}\n".encode())
            if len(effects) == fatal:
                signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(count)


def _become_launch(arguments, env, cwd, streams, fatal):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(":"))
    for number, name in enumerate(("in", "out", "err")):
        os.dup2(file := os.open(Path(streams, name), os.O_RDWR), number)
        os.close(file)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = ["launch", *arguments]
    if fatal is not None:
        _count_side_effects(os.open(Path(streams, "effects"), os.O_WRONLY), fatal)
    main()


class Command:
    """With `fatal`, its side effects are counted from 1, and it is killed before the one of that number."""

    def __init__(self, machine, *arguments, stdin="", env=(), fatal=None):
        self.arguments, self._streams = list(map(str, arguments)), tempfile.TemporaryDirectory()
        for name, text in {"in": stdin, "out": "", "err": "", "effects": ""}.items():
            Path(self._streams.name, name).write_text(text)
        order = (self.arguments, machine.environment(env), machine.folder, self._streams.name, fatal)
        self._process = _server().Process(target=_become_launch, args=order)
        self._process.start()

    def read(self, stream):
        return Path(self._streams.name, stream).read_text()

    @property
    def code(self):
        return self._process.exitcode

    @property
    def is_done(self):
        return self.code is not None

    @property
    def was_killed(self):
        return self.code == -signal.SIGKILL

    @property
    def output(self):
        return self.read("out") + self.read("err")

    @property
    def effects(self):
        """Those that it has had, and last the one that it was killed before."""
        return self.read("effects").splitlines()

    def kill(self):
        self._process.kill()
        return self.wait()

    def wait(self, timeout=90):
        try:
            self._process.join(timeout)
            assert self.is_done, f"{self}\n{self.output}"
        finally:
            self._process.kill()
        assert "Traceback" not in self.read("err"), self.output
        return self

    def __str__(self):
        last = f" at side effect {len(self.effects)}, {self.effects[-1]}" if self.effects else ""
        end = "still runs" if self.code is None else f"killed{last}" if self.was_killed else f"exit {self.code}"
        return f"launch {' '.join(self.arguments)} ({end})"
