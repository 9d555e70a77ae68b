"""Production on one port, for faults to strike, and what has to hold whatever they do.

Each Plan's engine answers with a word of its own. The scene is read from files and /proc, which costs little.
"""

import contextlib
import http.client
import json
import os
import signal
import sys
import time

from forked import Command
from harness import STANDIN, free_port, until

from launcher.host import processes
from launcher.host.processes import MARKER, Identity

# It holds a lock on its port for as long as it lives, and loads for as long as its gate is shut.
_ENGINE = """\
[ "$1" = serve ] || exit 1
exec 9> {folder}/port-$FAKE_PORT
flock -n 9 || echo $FAKE_WORD >> {folder}/doubled
echo $$ > {folder}/loading-$FAKE_WORD
while [ -e {folder}/gate-$FAKE_WORD ]; do sleep 0.1 9>&-; done
case $FAKE_WORD in bad*) echo "ValueError: a bad Plan"; exit 1;; esac
exec {python} -S {standin} "$@"
"""
_ENDED = ("stopped", "failed")


class Scene:
    def __init__(self, machine):
        self.machine, self.port, self.story = machine, free_port(), []
        self._began = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")) - 1
        script = _ENGINE.format(folder=machine.folder, python=sys.executable, standin=STANDIN / "engine.py")
        self._engine = machine.write("engine", f"#!/bin/sh\n{script}")
        self._engine.chmod(0o755)

    def config(self, name, word, *lines, port=None):
        own = (
            f"LAUNCH_ENGINE_CMD={self._engine}",
            f"ENV_FAKE_WORD={word}",
            "LAUNCH_GPUS=none",
            "LAUNCH_HEALTH_INTERVAL=1h",
        )
        self.machine.config(name, *own, *(f"{key}={port or self.port}" for key in ("PORT", "ENV_FAKE_PORT")), *lines)

    def begin(self, *arguments, fatal=0):
        self.story.append(command := Command(self.machine, *arguments, fatal=fatal))
        return command

    def launch(self, *arguments, codes=(0,), fatal=0):
        command = self.begin(*arguments, fatal=fatal).wait()
        assert command.was_killed or codes is None or command.code in codes, f"{command}\n{command.output}"
        return command

    def gate(self, word):
        return self.machine.folder / f"gate-{word}"

    def loading(self, word):
        """The process that last began to load this Plan."""
        with contextlib.suppress(OSError, ValueError):
            return Identity.of(int((self.machine.folder / f"loading-{word}").read_text()))
        return None

    def statuses(self):
        """Oldest first. A damaged one is left out."""
        found = []
        for path in sorted(self.machine.state.glob("runs/*/status.json")):
            with contextlib.suppress(OSError, ValueError):
                found.append(json.loads(path.read_text()))
        return [status for status in found if status]

    def live(self):
        return [status for status in self.statuses() if status["state"] not in _ENDED]

    def processes(self):
        """All that the commands have started, each with its marker."""
        found = {}
        for entry in processes.table_since(self._began):
            if not entry.ended:
                env = processes.environment(entry.pid)
                if env.get("TEST_MACHINE") == str(self.machine.folder):
                    found[entry] = env.get(MARKER, "")
        return found

    def word(self, port=None):
        """What the port answers, if anything."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=30)) as link:
            try:
                link.request("POST", "/v1/completions", '{"max_tokens": 1}')
            except ConnectionRefusedError:
                return None
            return json.load(link.getresponse())["choices"][0]["text"]

    def is_settled(self):
        """Every live run is ready with all of its processes, and there is no other process."""
        expected = []
        for status in (live := self.live()):
            if status["state"] != "ready":
                return False
            programs = ["engine", *(entry["name"] for entry in status["processes"])]  # the core has the engine's marker
            expected += ["supervisor", *(f"{status['run_id']}/{name}" for name in programs)]
        found = self.processes()
        is_whole = sorted(found.values()) == sorted(expected) and all(entry.state != "T" for entry in found)
        return is_whole and live == self.live()

    def settle(self):
        until(self.is_settled, timeout=60)

    def converge(self, words, name="a"):
        """One `ensure` leaves one of these words served, and the next has nothing to do. None is for no engine."""
        self.launch("ensure", name, codes=None)
        self.settle()
        word = self.word()
        assert word in words, f"{word} is served, and not one of {words}"
        before = self.processes().keys()
        again = self.launch("ensure", name)
        assert {entry.pid for entry in self.processes()} == {entry.pid for entry in before}, f"{again} was not idle"
        self.story.append(f"{word} is served")

    def finish(self):
        """A stop leaves nothing and stays, no port ever had two engines, and no supervisor failed."""
        self.launch("stop", "--all", "--now")
        assert not self.processes(), "the stop left processes"
        self.launch("ensure", "a")
        assert (self.processes(), self.live()) == ({}, []), "the stop did not stay"
        assert not (self.machine.folder / "doubled").exists(), "two engines had one port"
        assert "lease:" not in self.launch("status", codes=(3,)).output
        self.launch("runs")
        assert [path for path in self.machine.state.glob("runs/*/supervisor.log") if path.read_text()] == []

    def clear(self):
        for step in self.story:
            if isinstance(step, Command) and not step.is_done:
                step.kill()
        while left := self.processes():
            for entry in left:
                Identity.of(entry.pid).signal(signal.SIGKILL)

    def account(self):
        """For a failure."""
        lines = [f"{step}\n{getattr(step, 'output', '')}".strip() for step in self.story]
        lines += [f"process {entry.pid} {entry.state} {marker}" for entry, marker in self.processes().items()]
        lines += [f"run {status['run_id']} of {status['name']} is {status['state']}" for status in self.statuses()]
        for folder in sorted(self.machine.state.glob("runs/*")):
            for path in filter(lambda path: path.exists(), (folder / "events.jsonl", folder / "supervisor.log")):
                lines.append(f"{folder.name}/{path.name}:\n{path.read_text()}")
        lines += [" ".join(path.read_text().split()) for path in self.machine.state.glob("intents/[!.]*")]
        return "\n".join(lines)


@contextlib.contextmanager
def staged(machine):
    scene = Scene(machine)
    try:
        yield scene
        scene.finish()
    except Exception as error:
        error.add_note(scene.account())
        raise
    finally:
        scene.clear()
