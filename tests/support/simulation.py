"""A node in memory, on which operations, failures and crashes interleave around the real next-step function.

A command is a generator that yields wherever the real one lets go of the lock, and may be killed there. What is owed
to whom is kept beside the intents, from the events alone.
"""

import random
from dataclasses import dataclass, replace

from launcher.operate import changes
from launcher.operate.next_step import Adopt, Save, Start, Stop, TakeBack, next_step
from launcher.operate.snapshot import ObservedRun, Outcome, Snapshot
from launcher.state.intent import TO_START, Intent, Probation
from launcher.verify.probation import Tally

NAMES, PORTS, GPUS = "abc", (1, 2), (0, 1, 2, 3)
LONG_AFTER = 10**9
MOST_STEPS = 200
PROBATION = 40  # in events


@dataclass(frozen=True)
class Plan:
    serial: int
    name: str
    port: int
    replicas: int
    door: bool
    is_good: bool
    fails_clients: bool


class Node:
    def __init__(self, seed):
        self.rng, self.counter = random.Random(seed), 0
        self.intents, self.runs, self.commands, self.story = {}, {}, [], []
        self.plan_of, self.holds, self.loaded = {}, {}, set()  # by run: its Plan, and its port and GPU
        self.set_aside, self.sweep, self.held = frozenset(), "", frozenset()
        self.stopped, self.clock = set(), 0
        self.taken_back = []
        self.good, self.owed = {}, {}  # name: the Plan that serves; name: (its Plan, the name that displaced it)

    def new_id(self):
        self.counter += 1
        return str(self.counter)

    def snapshot(self):
        return Snapshot(
            dict(self.intents), dict(self.runs), frozenset(), self.held, self.set_aside, self.sweep, self.clock
        )

    def change(self, run_id, **fields):
        self.runs[run_id] = replace(self.runs[run_id], **fields)

    def write(self, intent):
        self.story.append(intent)
        self.intents[intent.name] = intent

    def live(self):
        return [run for run in self.runs.values() if run.is_live]

    # The commands

    def settle(self, names):
        for _ in range(MOST_STEPS):
            if not isinstance(step := next_step(snapshot := self.snapshot(), names), Save):
                return snapshot
            self.write(step.intent)
        raise AssertionError("the writes never end")

    def reconcile(self, names, starts=True):
        tried = set()
        for _ in range(MOST_STEPS):
            names = (snapshot := self.snapshot()).related(names)
            if not (step := next_step(snapshot, names, tried, starts)):
                if not self.sweep:
                    self.set_aside = frozenset()
                return
            if isinstance(step, Save):
                self.write(step.intent)
                yield
                continue
            tried.add(step)
            yield  # what was decided may be stale by the time that it is done
            self.story.append(step)
            if isinstance(step, Adopt):
                self.adopt(step.run_id)
            elif isinstance(step, Stop):
                assert step.run_id not in self.snapshot().owners, "a wanted run is stopped"
                if self.runs[step.run_id].is_running:
                    self.change(step.run_id, outcome=Outcome.STOPPED)
            elif isinstance(step, TakeBack):
                self.take_back(step)
            else:
                yield from self.take_start(step, snapshot.intents[step.name])
        raise AssertionError("the steps never end")

    def take_start(self, step, intent):
        snapshot = self.snapshot()
        if snapshot.intents[step.name] != intent or next_step(snapshot, [step.name], OnlyStep(step)) != step:
            return
        assert intent.name not in self.stopped, "a stop did not stay stopped"
        if run_id := self.start(intent, step.replica, self.plan_of[intent.run_id]):
            yield from self.hand_over(run_id)
        elif snapshot.fallbacks(intent):
            self.write(changes.rolled_back(snapshot, intent, "no room"))

    def take_back(self, step):
        snapshot = self.settle([step.name])
        if (intent := snapshot.intents[step.name]).id != step.intent_id or not intent.probation:
            return
        failed, plan = changes.reopened(intent), self.plan_of[intent.run_id]
        assert intent.verb != "rollback", "a rollback is rolled back"
        assert intent.name not in self.held | self.stopped, "rolled back against a hold or a stop"
        assert self.clock < intent.probation.until, "rolled back after its probation"
        returning = [self.plan_of[entry.run_id] for entry in snapshot.fallbacks(failed)]
        others = [run for run in self.live() if run.id not in intent.runs]
        ports = self.reserved(snapshot, intent.name) | {("port", self.plan_of[run.id].port) for run in others}
        has_gpus = len(others) + sum(old.replicas for old in returning) <= len(GPUS)
        if not has_gpus or any(("port", old.port) in ports for old in returning):
            self.write(replace(intent, probation=None))
            return
        self.write(changes.rolled_back(snapshot, failed, step.why, step.run_id))
        self.taken_back.append(plan)
        self.good.pop(intent.name, None)
        self.owed |= {old.name: (old, intent.name) for old in returning}

    def hand_over(self, run_id):
        """A command that is killed here leaves a run without a supervisor. The lock is not let go."""
        if self.is_stormy and self.rng.random() < 0.05:
            self.change(run_id, is_supervised=False)
            raise Killed
        yield

    def adopt(self, run_id):
        if (run := self.runs[run_id]).is_live and not run.is_supervised:
            survives = run_id in self.loaded
            self.change(
                run_id,
                is_supervised=True,
                is_live=survives,
                outcome=run.outcome or (None if survives else Outcome.LOST),
            )

    def reserved(self, snapshot, but):
        """What ways back and pending starts of other operations will need."""
        entries = [e for i in snapshot.in_force if i.name != but for e in (*snapshot.fallbacks(i), i)]
        return {("port", self.plan_of[entry.run_id].port) for entry in entries}

    def start(self, intent, replica, plan):
        snapshot = self.snapshot().with_intent(intent)
        kept, before = snapshot.kept(intent), snapshot.predecessors(intent, replica)
        dying = [run.id for run in self.live() if run.outcome or snapshot.is_unwanted(run)]
        leaving = [run_id for run_id in kept if not snapshot.run(run_id).door_port == intent.door_port != 0]
        if ("port", plan.port) in self.reserved(snapshot, intent.name):
            return None
        for more in ([], dying, dying + before, dying + kept):
            going = [*leaving, *more]
            taken = {thing for run in self.live() if run.id not in going for thing in self.holds[run.id]}
            gpu = next((gpu for gpu in GPUS if ("gpu", gpu) not in taken), None)
            needs = {("gpu", gpu)} | (set() if plan.door else {("port", plan.port)})
            if gpu is not None and not needs & taken:
                break
        else:
            return None
        run_id = self.new_id()
        waits_for = tuple(id_ for id_ in going if id_ in leaving or self.holds[id_] & needs)
        self.runs[run_id] = ObservedRun(run_id, plan.name, waits_for=waits_for, door_port=intent.door_port)
        self.plan_of[run_id], self.holds[run_id] = plan, needs
        self.write(intent.with_run(replica, run_id))
        return run_id

    def up(self, plan, is_replace):
        yield from self.reconcile(NAMES, starts=False)
        snapshot = self.settle(NAMES)
        rivals = [i for i in snapshot.in_force if i.name == plan.name or self.plan_of[i.run_id].port == plan.port]
        rivals += [
            i for i in snapshot.in_force for e in snapshot.fallbacks(i) if self.plan_of[e.run_id].port == plan.port
        ]
        rivals += filter(None, [snapshot.displacer(plan.name)])
        if not is_replace and any(old.name != plan.name or any(snapshot.still_running(old.runs)) for old in rivals):
            return
        displaced = {old.name: old for old in (snapshot.intents.get(plan.name), *rivals) if old}
        fresh = Intent(
            plan.name, "", id=self.new_id(), runs=(TO_START,) * plan.replicas, door_port=plan.port * plan.door
        )
        self.note_returns(snapshot)
        wanted = changes.displacing(snapshot, fresh, displaced.values(), is_replace)
        if snapshot.fallbacks(wanted):
            wanted = replace(wanted, probation=Probation(PROBATION))
        if run_id := self.start(wanted, 0, plan):
            self.story.append((plan, is_replace))
            self.stopped.discard(plan.name)
            self.note_displacement(snapshot, plan.name, displaced)
            yield from self.hand_over(run_id)
            yield from self.reconcile([plan.name])

    def stop(self, name):
        snapshot = self.settle([name])
        if intent := snapshot.intents.get(name):
            self.note_returns(snapshot)
            self.write(changes.stopped(snapshot, intent, self.new_id(), "stopped"))
            self.stopped.add(name)
            self.good.pop(name, None)
            self.owed = {old: debt for old, debt in self.owed.items() if name not in (old, debt[1])}
            yield
            yield from self.reconcile([name])

    def rollback(self, name):
        snapshot = self.settle([name])
        if (intent := snapshot.intents.get(name)) in snapshot.in_force and snapshot.fallbacks(intent):
            self.write(changes.rolled_back(snapshot, intent, "rolled back"))
            yield
            yield from self.reconcile([name])

    def ensure(self, name):
        if name in self.held or self.sweep:
            return
        yield from self.reconcile([name], starts=False)
        snapshot = self.settle([name])
        if intent := snapshot.intents.get(name := snapshot.successor(name)):
            self.write(changes.revived(snapshot, intent, "ensure", LONG_AFTER * self.counter))
            yield
            yield from self.reconcile([name])

    def run_sweep(self):
        if self.sweep or self.held:
            return
        yield from self.reconcile(NAMES, starts=False)
        if self.sweep:
            return
        snapshot = self.settle(NAMES)
        while changing := next(filter(snapshot.fallbacks, snapshot.in_force), None):
            self.write(changes.rolled_back(snapshot, changing, "given up for a sweep"))
            snapshot = self.settle(NAMES)
        in_use = (i for i in snapshot.in_force if any(not snapshot.run(run_id).outcome for run_id in i.runs))
        self.set_aside, self.sweep = frozenset(intent.run_id for intent in in_use), "sweep"
        try:
            yield
            yield from self.reconcile(NAMES, starts=False)
            yield from [None] * self.rng.randrange(6)
            self.settle(NAMES)
            self.set_aside = frozenset()
        finally:
            self.sweep = ""
        yield from self.reconcile(NAMES)

    # What is owed

    def note_returns(self, snapshot):
        for intent in snapshot.in_force:
            if intent.name in self.owed and self.owed[intent.name][0] == self.plan_of[intent.run_id]:
                self.good[intent.name] = self.owed.pop(intent.name)[0]

    def note_displacement(self, snapshot, successor_intent, displaced):
        self.owed = {old: (plan, successor_intent if by in displaced else by) for old, (plan, by) in self.owed.items()}
        for name, intent in displaced.items():
            if (plan := self.good.pop(name, None)) and any(not snapshot.run(run_id).outcome for run_id in intent.runs):
                self.owed[name] = plan, successor_intent

    def note_ready(self, name):
        snapshot = self.snapshot()
        self.note_returns(snapshot)
        intent = snapshot.intents[name]
        if intent in snapshot.in_force and all(snapshot.run(run_id).has_served for run_id in intent.runs):
            plan = self.plan_of[intent.run_id]
            if self.good.get(name) != plan:
                self.owed = {old: debt for old, debt in self.owed.items() if debt[1] != name}
            self.good[name] = plan

    # The supervisors

    def advance(self, run):
        """Returns whether anything happened."""
        if not run.is_supervised:
            return False
        if run.outcome:
            self.loaded.discard(run.id)
            self.change(run.id, is_live=False)
        elif run.id not in self.loaded:
            if any(self.runs[other].is_live for other in run.waits_for):
                return False
            assert not any(self.holds[run.id] & self.holds[other] for other in self.loaded), "two engines in one place"
            self.loaded.add(run.id)
            return True
        elif run.has_served:
            if not self.plan_of[run.id].fails_clients or run.tally.errors:
                return False
            self.change(run.id, tally=Tally(requests=20, errors=20))
        elif self.plan_of[run.id].is_good:
            self.change(run.id, has_served=True)
            self.note_ready(run.name)
        else:
            self.change(run.id, outcome=Outcome.FAILED)
            return True
        self.story.append(self.runs[run.id])
        if not self.is_stormy or self.rng.random() < 0.7:
            self.commands.append(self.reconcile([run.name]))
        return True

    def step_command(self, command):
        try:
            next(command)
        except (StopIteration, Killed):
            self.commands.remove(command)

    def kill(self, command):
        command.close()
        self.commands.remove(command)

    def happen(self):
        rng, live = self.rng, self.live()
        name, dice = rng.choice(NAMES), rng.random()
        self.clock += 1
        if dice < 0.4 and self.commands:
            self.step_command(rng.choice(self.commands))
        elif dice < 0.72 and live:
            self.advance(rng.choice(live))
        elif dice < 0.86:
            has_door = rng.random() < 0.4
            replicas = rng.randint(1, 2) if has_door else 1
            plan = Plan(
                int(self.new_id()), name, rng.choice(PORTS), replicas, has_door, rng.random() < 0.6, rng.random() < 0.3
            )
            self.commands.append(self.up(plan, is_replace=rng.random() < 0.8))
        elif dice < 0.93:
            verb = rng.choice([self.stop, self.rollback, self.ensure, self.ensure, lambda _: self.run_sweep()])
            self.commands.append(verb(name))
        elif dice < 0.965 and self.commands:
            self.kill(rng.choice(self.commands))
        elif dice < 0.98 and live:
            self.change(rng.choice(live).id, is_supervised=False)
        elif dice < 0.988 and live:
            self.change((run := rng.choice(live)).id, outcome=run.outcome or Outcome.FAILED)
        elif dice < 0.994:
            self.held ^= {name}
        else:
            self.reboot()

    def reboot(self):
        self.story.append("reboot")
        for command in list(self.commands):
            self.kill(command)
        for run in self.live():
            self.change(run.id, is_supervised=False)
        self.loaded.clear()

    def play(self, events):
        self.is_stormy = True
        for _ in range(events):
            self.happen()
        for command in list(self.commands):
            self.kill(command)
        self.is_stormy, self.held = False, frozenset()
        self.calm()
        self.story.append("ensure")
        for name in NAMES:
            self.commands.append(self.ensure(name))
            self.calm()
        self.judge()

    def calm(self):
        while self.commands or any([self.advance(run) for run in self.live()]):  # noqa: C419 - each takes its turn
            while self.commands:
                self.step_command(self.commands[0])

    def judge(self):
        snapshot = self.snapshot()
        self.note_returns(snapshot)
        assert next_step(snapshot, NAMES) is None, "one ensure did not converge"
        assert not self.owed, f"given up for a Plan that never came up: {self.owed}"
        for run in self.live():
            assert run.has_served and not run.outcome and run.id in snapshot.owners, f"{run} is left over"
            assert run.name not in self.stopped, "a stop did not stay stopped"
        for intent in snapshot.in_force:
            is_failing = any(self.runs[run_id].tally.errors for run_id in intent.runs if run_id)
            assert not (intent.probation and is_failing), f"{intent.name} fails its clients, and stays on probation"
        for name, plan in self.good.items():
            serving = [run for run in self.live() if self.plan_of[run.id] == plan]
            assert len(serving) == plan.replicas, f"{name} does not serve"


class Killed(Exception):
    pass


@dataclass
class OnlyStep:
    """As `tried`: every step but this one."""

    step: Start

    def __contains__(self, other):
        return other != self.step


def simulate(seed):
    node = Node(seed)
    try:
        node.play(node.rng.randint(20, 90))
    except AssertionError as error:
        raise AssertionError("\n".join([*map(str, node.story), f"seed {seed}: {error}"])) from None
    return node
