"""`launch` in a fork of a process that has imported the launcher, since imports are most of a command's time."""

import functools
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import launcher
from launcher.cli.main import main

_NOT_IN_A_COMMAND = (
    "__main__",
    "daemon",
    "in_engine",
    "plugin",
    "proxy",
    "agent",
    "courier",
    "inquiry",
    "plots",
    "page",
)
_LIBRARIES = ("__main__", "harness", "pytest", "typer.main")


@functools.cache
def _context():
    modules = (module.name for module in pkgutil.walk_packages(launcher.__path__, "launcher."))
    wanted = [name for name in modules if not set(name.split(".")) & set(_NOT_IN_A_COMMAND)]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_LIBRARIES, *wanted])
    return context


def _become_launch(arguments, env, cwd, streams):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:0] = filter(None, [env.get("PYTHONPATH")])
    for number, name in enumerate(("in", "out", "err")):
        os.dup2(file := os.open(Path(streams, name), os.O_RDWR | os.O_CREAT), number)
        os.close(file)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = ["launch", *arguments]
    main()


def run(arguments, env, cwd, stdin):
    with tempfile.TemporaryDirectory() as streams:
        Path(streams, "in").write_text(stdin)
        command = _context().Process(target=_become_launch, args=(list(map(str, arguments)), env, cwd, streams))
        command.start()
        try:
            command.join()
        finally:
            command.kill()
        out, err = (Path(streams, name).read_text() for name in ("out", "err"))
    return subprocess.CompletedProcess(arguments, command.exitcode, out, err)
