"""Every arm composed and checked before anything is touched."""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass

from launcher import storage, units
from launcher.config.expansion import fill
from launcher.errors import ConfigError, Findings
from launcher.host.processes import Identity, boot_id
from launcher.operate import displacement, fleet
from launcher.operate.request import Request
from launcher.plan import placement
from launcher.plan.compose import Composition, compose
from launcher.records.runs import Run
from launcher.sweep.spec import Spec


@dataclass(frozen=True)
class Arms:
    requests: dict[str, Request]  # by label
    composition: Composition  # the control's
    findings: Findings

    @classmethod
    def prepare(cls, spec: Spec) -> "Arms":
        findings, requests = Findings(), {}
        compositions = [
            compose(arm.source, f"sweep.{spec.name[:100]}.{number}") for number, arm in enumerate(spec.arms)
        ]
        for arm, composition in zip(spec.arms, compositions, strict=True):
            _check_context(spec, composition)
            with suppress(ConfigError):  # its findings are gathered with those of the other arms
                requests[arm.label] = Request.of(composition, "sweep").with_facts(
                    owner=asdict(Identity.own()), measured=True
                )
            findings += [finding for finding in composition.findings if finding not in findings]
        findings.raise_errors()
        arms = cls(requests, compositions[0], findings)
        arms._check_distinct(spec)
        arms._check_bench(spec)
        return arms

    @property
    def control(self) -> Request:
        return next(iter(self.requests.values()))

    def digests(self) -> dict[str, str]:
        return {label: storage.digest(request.plan.essence()) for label, request in self.requests.items()}

    def _check_distinct(self, spec: Spec) -> None:
        first: dict[str, str] = {}
        for label, digest in self.digests().items():
            if first.setdefault(digest, label) != label and not spec.allow_same:
                raise ConfigError(
                    f"{spec.path}: the arms {first[digest]} and {label} have the same Plan. "
                    "To measure noise that way, set SWEEP_ALLOW_SAME=1."
                )

    def _check_bench(self, spec: Spec) -> None:
        plan = self.control.plan
        command = fill(spec.bench_cmd[0], {"LAUNCH_PYTHON": sys.executable}) if spec.bench_cmd else "vllm"
        if (spec.bench_cmd or plan.engine != "vllm") and not shutil.which(
            os.path.join(plan.folder, command) if "/" in command else command
        ):
            raise ConfigError(f"{spec.path}: the benchmark {command} was not found. Set SWEEP_BENCH_CMD to its path.")

    def check_machine(self, leaving: list[Run]) -> Findings:
        """Raises Busy if an arm could not start once these runs have gone. Returns the nodes' warnings."""
        ids, findings = [run.id for run in leaving], Findings()
        for plan in (request.plan for request in self.requests.values()):
            if (node := plan.ranks[0].node) and plan.link.call(node, "boot") != boot_id():
                raise ConfigError(f"Arms listen on loopback, so run the sweep on rank 0's node, {node}.")
            fleet.check(plan, ids, findings)
            placement.place(plan, *displacement.split_leases(ids), os.environ)
        return findings


def _check_context(spec: Spec, composition: Composition) -> None:
    given = composition.arguments.given("max-model-len") or composition.arguments.given("context-length")
    needed = max(spec.input_tokens) + spec.output_tokens
    if given and given.value[:1].isdigit() and units.size(given.value) < needed and not spec.bench_cmd:
        composition.findings.error(
            given.entry.where, f"The sweep needs a context of {needed} tokens, and this allows {given.value}."
        )
