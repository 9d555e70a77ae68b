"""The stand-in's core, which answers each line with a token. It imports little, since every test starts one."""

import contextlib
import importlib
import json
import os
import signal
import sys
import time


def knob(name, default=None):
    with contextlib.suppress(OSError, KeyError, ValueError), open(os.environ["FAKE_KNOBS"]) as file:
        return json.load(file)[name]
    return os.environ.get(f"FAKE_{name.upper()}", default)


def main():
    if "--stubborn" not in sys.argv:  # Otherwise it keeps ignoring SIGTERM, as its server did when it started.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as title:
        title.write(knob("core_title", "VLLM::EngineCore"))
    try:
        word = importlib.import_module("vllm.words").WORD
    except ImportError:
        word = knob("word", "token")
    for _ in sys.stdin:
        print(word, flush=True)
    time.sleep(600)


if __name__ == "__main__":
    main()
