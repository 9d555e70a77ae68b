"""Everything that a start needs, from the files or from a record."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace

from launcher.errors import Findings, LaunchError
from launcher.plan import machine, pins, recovery
from launcher.plan.compose import Composition
from launcher.plan.model import Plan
from launcher.state import provenance
from launcher.state.runs import Run
from launcher.storage import Json
from launcher.verify import terms


@dataclass(frozen=True)
class Request:
    """A Plan that is to be started, with the values that are never stored."""

    plan: Plan
    secrets: dict[str, str]
    environ: dict[str, str]
    facts: Json  # The facts go into the run's record.
    findings: Findings = field(default_factory=Findings)

    @classmethod
    def of(cls, composition: "Composition", verb: str) -> "Request":
        """Raises ConfigError with everything that is wrong with the files or this machine."""
        plan, findings = composition.plan, composition.findings
        if not findings.failed:
            findings += machine.check(plan, composition.settings.where)
        findings.raise_errors()
        facts = {
            "verb": verb,
            "engine": provenance.of_engine(composition.installation),
            **provenance.of_files(composition),
        }
        return cls(plan, composition.variables.secret_values, dict(os.environ), facts, findings)

    @classmethod
    def again(
        cls,
        run: Run,
        verb: str,
        secrets: dict[str, str] | None = None,
        environ: dict[str, str] | None = None,
        plan: Plan | None = None,
    ) -> "Request":
        plan = plan or run.setup
        with suppress(LaunchError, OSError):
            plan = pins.to_served(plan, run.read_status().model_revision)
        secrets = recovery.secret_values(plan, secrets or {})
        findings = machine.check(plan)
        findings.raise_errors()
        facts = {key: run.record.get(key) for key in provenance.OF_THE_FILES}
        facts |= {"verb": verb, "plan_of": run.id, "engine": provenance.of_engine(plan.location.inspect())}
        with suppress(LaunchError, OSError):  # A damaged status must not keep a run down.
            facts["terms"] = terms.of_repeat(run, verb)
        return cls(plan, secrets, environ or recovery.environment(plan), facts, findings)

    def where(self, key: str) -> str:
        """Return a key's file and line."""
        return str((self.facts.get("settings") or {}).get(key, {}).get("where", ""))

    def with_facts(self, **facts: object) -> "Request":
        return replace(self, facts=self.facts | facts)
