"""Faults for runs on the stand-in, shared by the fault tests and scripts/faults. Each asserts that it has landed."""

import json
import random
import signal
import time
from dataclasses import dataclass

from harness import PROXY, free_port, until
from scene import staged

from launcher.host.processes import Identity

VICTIMS = ("engine", "core", "proxy", "supervisor")
STATES = ("starting", "ready", "degraded", "restarting", "stopping")
SIGNALS = (signal.SIGKILL, signal.SIGSTOP)
DISTURBANCES = ("undisturbed", "adopted", "orphaned")
FILES = ("status", "intent", "hold", "lease")
DAMAGES = {"emptied": lambda text: "", "{}": lambda text: "{}", "cut short": lambda text: text[: len(text) // 2]}
_WATCHFUL = (
    "LAUNCH_HEALTH_INTERVAL=0.3\nLAUNCH_HEALTH_TIMEOUT=2\nLAUNCH_HEALTH_FAILURES=2\nLAUNCH_MAX_RESTARTS=9\n"
    "LAUNCH_START_TIMEOUT=10\nLAUNCH_DRAIN_TIMEOUT=6\nLAUNCH_STOP_TIMEOUT=1\n"
    f"{PROXY}SERVICE_PROXY_CMD=sh -c 'echo listening on; exec sleep 600'\nFAKE_OWN_PROXY=1"
)
_KNOBS = {
    "starting": {"status": 503},
    "degraded": {"log_line": "remote DSpark circuit breaker open"},
    "restarting": {"status": 503},
    "stopping": {"no_metrics": 1},
}


@dataclass(frozen=True)
class Operation:
    """On the name `a`, which serves the word "prod"."""

    arguments: tuple[str, ...]
    name: str = ""  # of the config that it reads
    word: str = ""  # that config's. One that begins with "bad" cannot start

    def begin(self, scene, fatal=0):
        if self.name:
            scene.config(self.name, self.word)
            scene.story.append(f"{self.name}.env says {self.word}")
        return scene.begin(*self.arguments, fatal=fatal)

    @property
    def is_bad(self):
        return self.word.startswith("bad")

    @property
    def result(self):
        if self.arguments[0] == "stop":
            return None
        return "prod" if self.is_bad or not self.word else self.word


def _replace(name, word):
    return Operation((name, "--replace"), name, word)


def _reload(word):
    return Operation(("restart", "a", "--reload"), "a", word)


CANDIDATES = {
    "replace": _replace("b", "new"),
    "bad replace": _replace("b", "bad"),
    "reload": _reload("new"),
    "bad reload": _reload("bad"),
}
OPERATIONS = {
    "up": Operation(("a",), "a", "prod"),
    **CANDIDATES,
    "rollback": Operation(("rollback", "b")),
    "stop": Operation(("stop", "a")),
}
CROSSINGS = ("replace", "bad replace", "stop", "stop the old", "rollback", "sweep")


def _start_production(scene, *lines):
    scene.config("a", "prod", *lines)
    scene.launch("a")


def _bring_to(scene, state):
    """Each state is held until a fault has landed in it. Returns the run's status."""
    knobs = _KNOBS.get(state, {})
    if state == "starting":
        scene.config("a", "prod", _WATCHFUL)
        scene.machine.knobs(**knobs)
        scene.launch("a", "--no-wait")
    else:
        _start_production(scene, _WATCHFUL)
        scene.machine.knobs(**knobs)
    if state == "restarting":
        scene.launch("restart", "--no-wait", "--now")
    stopper = scene.begin("stop") if state == "stopping" else None

    def is_there(status):
        engine = "starting" if state.endswith("starting") else "ready"
        is_whole = [entry["state"] for entry in status["processes"]] == ["ready", engine]
        return status["state"] == state and is_whole and (engine == "ready" or status.get("last_probe"))

    status = until(lambda: next(filter(is_there, scene.live()), None))
    if stopper:
        assert stopper.kill().was_killed
    return status


def _strike(scene, status, faults):
    """With the supervisor paused, so that it clears no victim away before that one's turn."""
    pids = {entry["name"]: entry["pid"] for entry in status["processes"]} | {"supervisor": status["supervisor"]["pid"]}
    (pids["core"],) = (entry.pid for entry in scene.processes() if entry.parent == pids["engine"])
    victims = {name: Identity.of(pid) for name, pid in pids.items()}
    victims["supervisor"].signal(signal.SIGSTOP)
    until(lambda: victims["supervisor"].frozen)
    assert [now["state"] for now in scene.live()] == [status["state"]], "the state has passed"
    for name in filter(faults.get, VICTIMS):
        victim, number = victims[name], faults[name]
        assert victim.alive, f"the {name} has gone"
        victim.signal(number)
        until(lambda victim=victim, number=number: victim.frozen if number == signal.SIGSTOP else not victim.alive)
        scene.story.append(f"{number.name} to the {name} while {status['state']}")
    if "supervisor" not in faults:
        victims["supervisor"].signal(signal.SIGCONT)
    return [victims[name] for name in faults]


def signalled(scene, state, faults):
    """`faults` has a signal for each victim. Recovery is by `ensure` alone, as under cron."""
    struck = _strike(scene, _bring_to(scene, state), faults)
    scene.machine.knobs()
    scene.launch("ensure", "a", codes=None)
    until(lambda: not any(victim.alive for victim in struck), timeout=60)
    scene.settle()
    word = None if state == "stopping" else "prod"
    if state != "starting":  # a first start is not retried by its supervisor, and may fail only after that `ensure`
        assert scene.word() == word, "it takes a second `ensure`"
    scene.converge({word})


def killed(scene, kind, fatal):
    """Kill a command before its side effect of this number. Returns the command, which may have had fewer."""
    operation, before = OPERATIONS[kind], "prod"
    if kind != "up":
        _start_production(scene)
    if kind == "rollback":
        assert CANDIDATES["replace"].begin(scene).wait().code == 0
        before = "new"
    command = operation.begin(scene, fatal).wait()
    assert command.was_killed == (0 < fatal <= len(command.effects))
    assert command.was_killed or command.code == operation.is_bad, f"{command}\n{command.output}"
    done = command.effects[:-1] if command.was_killed else command.effects
    is_stored = any(effect.startswith("writing state/intents/") for effect in done)  # in one write, all or nothing
    scene.converge({operation.result if is_stored else before})
    return command


def crossed(scene, first_kind, second_kind, kills_first=False, fatal=0):
    """A second operation, while the candidate of the first is loading."""
    first = CANDIDATES[first_kind]
    _start_production(scene)
    scene.gate(first.word).touch()
    command = first.begin(scene)
    candidate = until(lambda: scene.loading(first.word))
    if kills_first:
        assert command.kill().was_killed
    second, words = _crossing(scene, first, second_kind)
    assert candidate.alive and scene.word() is None, "the candidate is not loading"
    crossing = second.begin(scene, fatal)
    if second_kind == "sweep":  # which may wait for the candidate
        deadline = time.monotonic() + 2
        until(lambda: crossing.is_done or not candidate.alive or time.monotonic() > deadline)
        scene.gate(first.word).unlink()
    crossing.wait()
    scene.gate(first.word).unlink(missing_ok=True)
    command.wait()
    if crossing.was_killed:
        words |= {first.result}
    else:
        scene.settle()
        assert scene.word() in words, "it takes a further command"
    scene.converge(words)


def _crossing(scene, first, kind):
    """The second operation, and the words that may be served after both."""
    if kind == "sweep":
        scene.config("arm", "arm")
        scene.machine.sweep("arm", "SWEEP_CONCURRENCY=1", "SWEEP_OUTPUT_TOKENS=1")
        return Operation(("sweep", "s", "--replace")), {"prod", first.result}
    if kind == "stop the old" and first.name != "a":
        return OPERATIONS["stop"], {None if first.is_bad else first.word}
    second = {
        "replace": _replace("c", "newer"),
        "bad replace": _replace("c", "bad-too"),
        "rollback": Operation(("rollback", first.name)),
    }.get(kind, Operation(("stop", first.name)))
    return second, {second.result}


def damaged(scene, file, damage, kills_supervisor=False):
    """One file of `a`. The run `other` is not affected, and a's engine is neither lost, doubled nor past stopping."""
    machine, port = scene.machine, free_port()
    _start_production(scene)
    scene.config("other", "other", port=port)
    scene.launch("other")
    if file == "hold":
        scene.launch("hold", "a")
    status = until(lambda: scene.is_settled() and scene.live()[0])
    supervisor, engine = (Identity.of(entry["pid"]) for entry in (status["supervisor"], *status["processes"]))
    supervisor.signal(signal.SIGKILL if kills_supervisor else signal.SIGSTOP)
    until(lambda: supervisor.frozen or not supervisor.alive)
    path = {
        "status": machine.state / "runs" / status["run_id"] / "status.json",
        "intent": machine.state / "intents/a.json",
        "hold": machine.state / "holds/a.json",
        "lease": machine.folder / "leases" / f"{status['run_id']}.json",
    }[file]
    path.write_text(DAMAGES[damage](path.read_text()))
    supervisor.signal(signal.SIGCONT)
    scene.story.append(f"a's {file} {damage}{', and its supervisor killed' * kills_supervisor}")
    for command in ("status", "ensure"):
        scene.launch(command, "other")
    if file in ("intent", "hold"):  # the others can be written anew from what is there
        assert str(path) in scene.launch("ensure", "a", codes=(1, 75)).output
    for arguments in (("ensure", "a"), ("a",)):
        scene.launch(*arguments, codes=None)
    assert (engine.alive, scene.word()) == (True, "prod")
    scene.launch("stop", "a")
    assert (engine.alive, scene.word(), scene.word(port)) == (False, None, "other")
    if file == "hold":
        scene.launch("release", "a")
    scene.converge({None})


def on_probation(scene, kind, disturbance, fatal=0):
    """A change fails its clients. Whatever befalls its supervisor or the rollback, production comes back."""
    change = CANDIDATES[kind]
    _start_production(scene)
    scene.config(change.name, change.word, "FAKE_CLIENTS=500")
    scene.launch(*change.arguments)
    scene.settle()
    (status,) = scene.live()
    supervisor = Identity.of(status["supervisor"]["pid"])
    if disturbance == "adopted":
        supervisor.signal(signal.SIGKILL)
        until(lambda: not supervisor.alive)
        scene.launch("ensure", "a")
    elif disturbance == "orphaned":  # The failures are on record, and nobody is left to act on them.
        supervisor.signal(signal.SIGKILL)
        until(lambda: not supervisor.alive)
        path = scene.machine.state / "runs" / status["run_id"] / "status.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"traffic": {"requests": 12, "errors": 12}}))
        scene.launch("ensure", "a", codes=None, fatal=fatal)
        scene.launch("ensure", "a", codes=None)
    scene.story.append(f"{change.word} fails its clients, {disturbance}")
    for _ in range(0 if disturbance == "orphaned" else 10):
        assert scene.machine.post(url=status["url"], max_tokens=1).status_code == 500
    until(lambda: status["run_id"] not in (now["run_id"] for now in scene.live()))
    scene.converge({"prod"})


def _killed_at_random(scene, rng):
    """How many side effects a command has varies with timing. One that got to its end is tried with an earlier."""
    kind, fatal = rng.choice(list(OPERATIONS)), rng.randint(1, 14)
    while not (command := killed(scene, kind, fatal)).was_killed:
        scene.launch("stop", "--all", "--now")
        fatal = rng.randint(1, len(command.effects))
        for path in scene.machine.state.glob("intents/*"):
            path.unlink()


def random_cycle(machine, seed):
    """Returns what happened."""
    rng = random.Random(seed)
    with staged(machine) as scene:
        match rng.choice(("signals", "killed", "crossed", "damaged", "probation")):
            case "signals":
                faults = {victim: rng.choice(SIGNALS) for victim in rng.sample(VICTIMS, rng.randint(1, 3))}
                signalled(scene, rng.choice(STATES), faults)
            case "killed":
                _killed_at_random(scene, rng)
            case "crossed":
                kinds = rng.choice(list(CANDIDATES)), rng.choice(CROSSINGS)
                crossed(scene, *kinds, kills_first=rng.random() < 0.5, fatal=rng.choice((0, rng.randint(1, 15))))
            case "damaged":
                damaged(scene, rng.choice(FILES), rng.choice(list(DAMAGES)), kills_supervisor=rng.random() < 0.5)
            case "probation":
                on_probation(scene, rng.choice(("replace", "reload")), rng.choice(DISTURBANCES), rng.randint(0, 12))
        return "; ".join(map(str, scene.story))
