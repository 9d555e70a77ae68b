"""The stored intents and what is live, as one value. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from launcher.state.intent import TO_START, Intent
from launcher.verify.probation import Tally


class Outcome(Enum):
    """How a run has ended, or is ending."""

    STOPPED = auto()
    FAILED = auto()
    BUSY = auto()  # The run failed for a reason that may pass.
    LOST = auto()


@dataclass(frozen=True)
class ObservedRun:
    """What the next step needs to know of a run."""

    id: str
    name: str
    is_live: bool = True
    outcome: Outcome | None = None
    has_served: bool = False
    is_supervised: bool = True
    waits_for: tuple[str, ...] = ()  # These runs have to go before this one can start.
    is_arm: bool = False
    is_orphan: bool = False  # Its sweep has gone, or its command did before it gave it a supervisor.
    door_port: int = 0
    reason: str = ""
    tally: Tally = field(default_factory=Tally)

    @property
    def is_running(self) -> bool:
        return self.is_live and self.outcome is None


@dataclass(frozen=True)
class Snapshot:
    """The intents and the runs, as they were read under the lock."""

    intents: Mapping[str, Intent] = field(default_factory=dict)
    # The live runs are here, and those that intents list.
    runs: Mapping[str, ObservedRun] = field(default_factory=dict)
    damaged: frozenset[str] = frozenset()  # The intents of these names cannot be read.
    held: frozenset[str] = frozenset()
    set_aside: frozenset[str] = frozenset()  # A sweep has displaced the intents with these run ids.
    sweep: str = ""  # This sweep holds them aside. It is empty once the sweep has gone.
    now: float = 0

    def with_intent(self, intent: Intent) -> "Snapshot":
        return replace(self, intents={**self.intents, intent.name: intent}, damaged=self.damaged - {intent.name})

    def run(self, run_id: str) -> ObservedRun:
        return self.runs.get(run_id) or ObservedRun(run_id, "", is_live=False, outcome=Outcome.LOST if run_id else None)

    def counts(self, entry: Intent) -> bool:
        """Return whether no later operation has dealt with that name."""
        return entry.name not in self.intents or self.intents[entry.name].id == entry.id

    def displaced(self, intent: Intent) -> list[Intent]:
        return [entry for entry in intent.fallback if entry.name == intent.name or self.counts(entry)]

    def fallbacks(self, intent: Intent) -> list[Intent]:
        return [entry for entry in self.displaced(intent) if entry.wanted]

    @cached_property
    def in_force(self) -> list[Intent]:
        """A displaced name's own file may still say that it is wanted."""
        wanted = [intent for intent in self.intents.values() if intent.wanted]
        displaced = {entry.name for intent in wanted for entry in self.displaced(intent) if entry.name != intent.name}
        return [intent for intent in wanted if intent.name not in displaced]

    def displacer(self, name: str) -> Intent | None:
        """Return the operation of another name whose fallback this one is."""
        others = (intent for intent in self.in_force if intent.name != name)
        return next((intent for intent in others if name in (entry.name for entry in self.fallbacks(intent))), None)

    def kept(self, intent: Intent) -> list[str]:
        """Return the runs that it displaces, and that serve until their turn comes."""
        listed = (run_id for entry in self.displaced(intent) for run_id in entry.runs)
        return [run_id for run_id in listed if self.run(run_id).is_running and run_id not in intent.runs]

    def predecessors(self, intent: Intent, replica: int) -> list[str]:
        """Return those that stand in this replica's place behind the same door."""
        shared = (entry for entry in self.displaced(intent) if entry.door_port == intent.door_port != 0)
        return [run_id for entry in shared for run_id in entry.runs[replica:][:1] if run_id in self.kept(intent)]

    @cached_property
    def owners(self) -> dict[str, Intent]:
        return {run_id: intent for intent in self.in_force for run_id in (*intent.runs, *self.kept(intent))}

    def is_unwanted(self, run: ObservedRun) -> bool:
        """Without a readable intent, nothing is known of a run, and it is left alone."""
        if run.id in self.owners:
            return False
        intent = self.intents.get(run.name)
        return (
            run.is_orphan
            or bool(intent and not run.is_arm and intent.replaced_by not in self.damaged)
            or (any(entry.name == run.name for owner in self.in_force for entry in self.displaced(owner)))
        )

    def is_proven(self, intent: Intent) -> bool:
        return intent.proven or (not self.fallbacks(intent) and any(self.run(id_).has_served for id_ in intent.runs))

    def breach(self, intent: Intent) -> tuple[str, str] | None:
        """Return why a change has failed its probation, and the run that shows it best."""
        if not intent.probation:
            return None
        runs = [run for run in map(self.run, intent.runs) if run.has_served]
        for run in runs:
            if run.outcome is Outcome.FAILED:
                return run.reason, run.id
        why = Tally.total(run.tally for run in runs).breach(intent.probation.usual_share)
        return (why, max(runs, key=lambda run: (run.tally.crashes, run.tally.errors)).id) if why else None

    def still_running(self, runs: Iterable[str]) -> tuple[str, ...]:
        """With a gap for each replica that has ended."""
        return tuple(run_id if self.run(run_id).is_running else TO_START for run_id in runs)

    def is_paused(self, intent: Intent) -> bool:
        """Holds stop only what would start by itself."""
        is_held = intent.name in self.held and intent.verb in ("restore", "ensure")
        return is_held or (bool(self.sweep) and intent.run_id in self.set_aside)

    def successor(self, name: str) -> str:
        """Return the name that has taken this one's place, or else itself."""
        seen = {name}
        while (intent := self.intents.get(name)) and intent.replaced_by and intent.replaced_by not in seen:
            seen.add(name := intent.replaced_by)
        return name

    def successor_intent(self, name: str) -> Intent | None:
        """Return what is wanted in this name's place: itself, what has replaced it, or what is about to."""
        name = self.successor(name)
        for intent in self.in_force:
            if name in (intent.name, *(entry.name for entry in self.displaced(intent))):
                return intent
        return None

    def related(self, names: Iterable[str]) -> set[str]:
        """Return these names, those in one operation with them, and what a dead command has left."""
        found = {*names, *(run.name for run in self.runs.values() if run.is_orphan and run.is_live)}
        if not self.sweep:
            found |= {intent.name for intent in self.intents.values() if intent.run_id in self.set_aside}
        groups = [
            {intent.name, intent.replaced_by, *(entry.name for entry in (*intent.fallback, *intent.restores))} - {""}
            for intent in self.intents.values()
        ]
        while more := {name for group in groups if group & found for name in group} - found:
            found |= more
        return found
