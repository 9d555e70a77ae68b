"""Seeded changes and faults behind a door, while clients keep asking."""

import contextlib
import http.client
import json
import os
import random
import signal
import threading
from collections import Counter
from unittest import mock

from door_parts import STREAMING, connect, read, send
from harness import free_port, is_alive, until

from launcher.door import control, history

PATIENCE = 120
CUT = "a reply that had begun was cut"


def configure(machine, name, *lines):
    base = (f"LAUNCH_ENGINE_CMD={STREAMING}", "LAUNCH_DOOR=1", "LAUNCH_HEALTH_INTERVAL=1", "LAUNCH_DRAIN_TIMEOUT=")
    machine.config(name, *base, *lines)


class Load:
    """Clients that never retry: streaming and not, short and long, on kept and on new connections."""

    def __init__(self, port, headers=None, long_tokens=0):
        self._port, self._headers, self._done = port, headers, threading.Event()
        self._outcomes, self._counts, self.served = [], Counter(), 0
        kinds = [(is_stream, is_kept, 3) for is_stream in (False, True) for is_kept in (False, True)]
        kinds += [(is_stream, True, long_tokens) for is_stream in (False, True) if long_tokens]
        self._threads = [threading.Thread(target=self._ask_forever, args=kind, daemon=True) for kind in kinds]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()

    def _ask_forever(self, is_stream, is_kept, tokens):
        link = connect(self._port)
        link.timeout = PATIENCE
        while not self._done.is_set():
            outcome = self._ask(link, is_stream, tokens)
            self._outcomes.append(outcome)
            self._counts[is_stream, is_kept, tokens] += 1
            if outcome != "ok":
                self._done.wait(0.05)
            if outcome != "ok" or not is_kept:
                link.close()

    def _ask(self, link, is_stream, tokens):
        try:
            reply = send(link, headers=self._headers, stream=is_stream, max_tokens=tokens, first=0.2).getresponse()
        except (OSError, http.client.HTTPException) as error:
            return repr(error)
        with contextlib.suppress(OSError, http.client.HTTPException):
            content = reply.read()
            if reply.status != 200:
                return f"{reply.status} {content}"
            if not is_stream or (b"[DONE]" in content and b'"error"' not in content):
                return "ok"
        return CUT

    def take(self):
        """What went wrong since the last call, once every client has been through a whole new request."""
        before = self._counts.copy()
        until(lambda: sum(n >= before[k] + 2 for k, n in self._counts.copy().items()) == len(self._threads), PATIENCE)
        outcomes = [self._outcomes.pop(0) for _ in range(len(self._outcomes))]
        self.served += outcomes.count("ok")
        assert outcomes[-1] == "ok", outcomes[-1]
        return Counter(outcome for outcome in outcomes if outcome != "ok")


def engine_pid(replica):
    return next(process["pid"] for process in replica["processes"] if process["name"] == "engine")


def word_at(url):
    return json.loads(read(send(connect(int(url.rpartition(":")[2])))).content)["choices"][0]["text"]


class Story:
    """Each step returns what it may cost clients, and leaves `name`, `word` and `replicas` as they should then be."""

    def __init__(self, machine, seed):
        self.machine, self.random, self.port = machine, random.Random(seed), free_port()
        self.name, self.word, self.replicas = "a", "w0", self.random.randint(1, 4)
        self.earlier, self.words = None, (f"w{number}" for number in range(1, 10**6))
        self.own_failures = 0  # A step's own requests have failed this often.
        self.cards = self.random.choice((self.replicas, 4, 8))
        machine.gpus(*[{}] * self.cards)

    def write(self, name, word, replicas, *lines):
        settings = (f"PORT={self.port}", "FAKE_STEP=0.1", "LAUNCH_HEALTH_TIMEOUT=5", "LAUNCH_HEALTH_FAILURES=2")
        own = (f"FAKE_WORD={word}", f"LAUNCH_REPLICAS={replicas}", "LAUNCH_MAX_RESTARTS=99", "LAUNCH_STABLE_AFTER=1")
        # A fault right after a change would rightly roll it back.
        configure(self.machine, name, *settings, *own, "LAUNCH_PROBATION=0", *lines)

    def settled(self):
        def row():
            seen[:] = [status := self.machine.status(self.name)]
            states = [replica["state"] for replica in status.get("replicas", ())]
            is_whole = status["state"] == "ready" and states == ["ready"] * self.replicas
            return is_whole and all(is_alive(engine_pid(replica)) for replica in status["replicas"]) and status

        seen = []
        try:
            status = until(row, PATIENCE)
        except AssertionError:
            raise AssertionError(f"never settled: {seen}") from None
        assert [word_at(replica["url"]) for replica in status["replicas"]] == [self.word] * self.replicas
        assert len({gpu for replica in status["replicas"] for gpu in replica["gpus"]}) == self.replicas
        return status

    def _change(self, name, word, replicas, *command):
        self.earlier, self.name, self.word, self.replicas = (self.name, self.word, self.replicas), name, word, replicas
        self.write(name, word, replicas, f"LAUNCH_DOOR_WAIT={self.random.choice(('9m', '10m'))}")
        self.machine.launch(*command)

    def _kill(self, pid, number=signal.SIGKILL):
        os.kill(pid, number)
        until(lambda: not is_alive(pid), PATIENCE)

    def _of_a_run(self, status, key):
        replica = self.random.choice(status["replicas"])
        return json.loads((self.machine.state / "runs" / replica["run_id"] / "status.json").read_text())[key]

    def _keeper(self):
        (lease,) = (self.machine.folder / "leases").glob("door-*.json")
        return json.loads(lease.read_text())["holders"][0]["pid"]

    def restart(self, status):
        self.machine.launch("restart", self.name)
        assert not {*map(engine_pid, status["replicas"])} & {*map(engine_pid, self.settled()["replicas"])}
        self.earlier = None

    def reload(self, _):
        self._change(self.name, next(self.words), self.replicas, "restart", self.name, "--reload")

    def bad_reload(self, _):
        self.write(self.name, "bad", self.replicas, "FAKE_FAILS=no such model")
        self.machine.launch("restart", self.name, "--reload", code=1)
        self.write(self.name, self.word, self.replicas)
        self.earlier = None

    def replace(self, _):
        other = "b" if self.name == "a" else "a"
        self._change(other, next(self.words), self.random.randint(1, min(4, self.cards)), other, "--replace")

    def rollback(self, status):
        if not self.earlier:
            self.reload(status)
        self.machine.launch("rollback", self.name)
        (self.name, self.word, self.replicas), self.earlier = self.earlier, None

    def scale(self, status):
        setup = json.loads((self.machine.state / "runs" / status["run_id"] / "record.json").read_text())["setup"]
        self.replicas, self.earlier = self.random.randint(1, min(4, self.cards)), None
        self.write(self.name, self.word, self.replicas, f"LAUNCH_DOOR_WAIT={setup['door']['wait']}")
        self.machine.launch(self.name, "--replace")
        pairs = zip(status["replicas"], self.settled()["replicas"], strict=False)
        assert all(engine_pid(before) == engine_pid(after) for before, after in pairs)

    def crash(self, status, number=signal.SIGKILL):
        victim = self.random.choice(status["replicas"])
        self._kill(engine_pid(victim), number)
        others = {engine_pid(replica) for replica in status["replicas"] if replica is not victim}
        assert others < {*map(engine_pid, self.settled()["replicas"])}
        return {CUT}

    def lose_core(self, status):
        return self.crash(status, signal.SIGUSR1)

    def freeze(self, status):
        return self.crash(status, signal.SIGSTOP)

    def fatal_request(self, status):
        """It is tried three times, as an SDK does."""
        body = {"kills": self.random.choice(("server", "core")), "prompt": next(self.words)}
        assert [read(send(connect(self.port), **body)).status for _ in range(3)] == [502] * 3
        self.own_failures += 3
        until(lambda: self.machine.status(self.name)["crashes"] >= status["crashes"] + 3, PATIENCE)
        return {CUT, "502"}

    def bad_requests(self, status):
        for code in (500, 502, 503):
            assert read(send(connect(self.port), status=code)).status == code
        for token in (0, 2):
            assert b'"error"' in read(send(connect(self.port), stream=True, max_tokens=3, fails_at=token)).content
        self.own_failures += 5
        self._keeps_engines(status)

    def restart_now(self, _):
        self.machine.launch("restart", self.name, "--now")
        self.earlier = None
        return {CUT, "502"}  # A request may be cut at one replica, and again at the next.

    def failed_at_the_door(self):
        with mock.patch.dict(os.environ, self.machine.env):
            control.view(self.port)  # The keeper takes a sample for this.
            return history.between(self.port, 0).failed

    def lose_supervisor(self, status):
        self._kill(self._of_a_run(status, "supervisor")["pid"])
        self.machine.launch("ensure")
        self._keeps_engines(status)

    def lose_keeper(self, status):
        self._kill(self._keeper())
        assert self._keeps_engines(status)["door"]["pid"] == status["door"]["pid"]

    def lose_haproxy(self, status):
        self._kill(status["door"]["pid"])
        assert word_at(status["url"]) == self.word
        self._keeps_engines(status)
        return {CUT, "RemoteDisconnected", "ConnectionResetError", "BrokenPipeError"}  # the connections that it had

    def reboot(self, _):
        self.machine.power_cut()
        self.machine.launch("ensure")
        return {CUT, "RemoteDisconnected", "Connection", "BrokenPipeError"}

    def _keeps_engines(self, status):
        now = self.settled()
        assert list(map(engine_pid, now["replicas"])) == list(map(engine_pid, status["replicas"]))
        return now


CHANGES = ("restart", "reload", "bad_reload", "replace", "rollback", "scale", "restart_now")
FAULTS = ("crash", "lose_core", "freeze", "lose_supervisor", "lose_keeper", "lose_haproxy", "reboot")
FAULTS += ("fatal_request", "bad_requests")
UNCOUNTED = ("lose_haproxy", "reboot")  # The counts die with HAProxy, which leaves only an estimate.


def play(machine, seed, steps, say=lambda text: None):
    """`steps` are names, or a number of random ones. Returns how many requests were served."""
    story = Story(machine, seed)
    names = story.random.choices(CHANGES + FAULTS, k=steps) if isinstance(steps, int) else steps
    story.write(story.name, story.word, story.replicas)
    machine.launch(story.name)
    status = story.settled()
    with Load(story.port, long_tokens=12) as load:
        assert not load.take()
        for name in names:
            before, counted = story.replicas, story.failed_at_the_door() - story.own_failures
            allowed = tuple(getattr(story, name)(status) or ())
            status, lost = story.settled(), load.take()
            counted = story.failed_at_the_door() - story.own_failures - counted
            replicas = f"{before} to {story.replicas} replicas on {story.cards} GPUs"
            say(f"seed {seed}: {name}, {replicas}, counted {counted}, lost {dict(lost)}")
            assert name in UNCOUNTED or counted == lost.total(), f"{name} lost {lost}, and the door counted {counted}"
            assert all(outcome.startswith(allowed) for outcome in lost), f"{name} lost {lost}"
    machine.launch("stop", "--all")
    machine.assert_clean()
    assert list((machine.folder / "leases").iterdir()) == []
    assert "Traceback" not in (machine.state / "doors" / f"{story.port}.log").read_text()
    return load.served
