"""The stand-in engine, with what a standby is about: it imports modules, and spawns a helper that does too.

It does so as vLLM does: a variable is set between two imports, and another just for the helper. The modules are the
test's. Each process writes what it saw into FAKE_SEEN.
"""

import contextlib
import gc
import importlib
import importlib.util
import json
import multiprocessing
import os
import resource
import sys
import time

import engine


def file_of(role, is_follower):
    return os.path.join(os.environ["FAKE_SEEN"], f"{'follower-' * is_follower}{role}.json")


def tell(role, modules):
    seen = {
        "argv": sys.argv,
        "path": sys.path,
        "cwd": os.getcwd(),
        "main": sys.modules["__main__"].__file__,
        "cpus": sorted(os.sched_getaffinity(0)),
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "env": {name: value for name, value in os.environ.items() if name != "LAUNCH_PROCESS"},
        "unwanted": "looked_for" in sys.modules,
        "modules": {module.__name__: module.SEEN for module in modules},
    }
    when = {"pid": os.getpid(), "imported_at": max(module.AT for module in modules)}
    when["is_collected"] = any(tracked is modules[0] for tracked in gc.get_objects())
    with open(file_of(role, "--headless" in sys.argv), "w") as file:
        json.dump({"seen": seen, **when}, file)


def helper(pipe):
    tell("helper", [importlib.import_module("of_helper")])
    with contextlib.suppress(ImportError):
        importlib.import_module("not_installed")
    pipe.send("up")
    time.sleep(600)


if __name__ == "__main__":
    if "--headless" in sys.argv:
        time.sleep(float(engine.knob("follower_takes", 0)))
    first = importlib.import_module("of_server")
    importlib.util.find_spec("looked_for")
    assert "SET_BY_SERVER" not in os.environ
    if engine.knob("fails_if_ahead") and time.time() - first.AT > 0.3:
        sys.exit("RuntimeError: imported too long ago")
    os.environ["SET_BY_SERVER"] = os.environ.get("FAKE_WORD", "plain")
    second = importlib.import_module("of_server_later")
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    os.environ["FOR_HELPER"] = engine.knob("for_helper", "same")
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=helper, args=(theirs,), daemon=True).start()
    theirs.close()
    del os.environ["FOR_HELPER"]
    assert ours.recv() == "up"
    tell("server", [first, second])
    while "--nnodes" in sys.argv and not os.path.exists(file_of("server", is_follower=True)):
        time.sleep(0.02)  # no rank serves before all have met
    engine.serve()
