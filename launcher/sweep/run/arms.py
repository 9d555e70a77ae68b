"""Every arm composed and checked before anything is touched."""

import math
import os
import shutil
import sys
import tempfile
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from launcher import storage, units
from launcher.config.expansion import fill
from launcher.config.settings import Settings
from launcher.engines.catalogue import key_of
from launcher.engines.vllm import benchmark
from launcher.errors import ConfigError, Findings, did_you_mean
from launcher.host.processes import Identity
from launcher.lifecycle.request import Request
from launcher.plan.compose import Composition, compose
from launcher.state import diff, runs
from launcher.state.runs import Run
from launcher.storage import Json
from launcher.sweep import store
from launcher.sweep.lineup import Arm
from launcher.sweep.run import production
from launcher.sweep.run.bench import Bench, BenchFailed
from launcher.sweep.spec import Spec
from launcher.sweep.store import Sweep

# An arm is one engine with nothing in front of it or beside it. The first spelling of each is the one that is set.
ALONE = {"LAUNCH_DOOR": ("0", "false", "no", "off"), "LAUNCH_REPLICAS": ("1",), "LAUNCH_STANDBY": ("off",)}
_LOG_LINES = 3
_METHOD = "name concurrency input_tokens output_tokens prompts metric margin bench_cmd bench_args allow_same"
# These count only if they are set, so that older digests stand.
_METHOD_IF_SET = "least_rounds output_lengths request_rates objective dataset cached_share"


@dataclass(frozen=True)
class Arms:
    requests: dict[str, Request]  # The keys are the arms' labels.
    composition: Composition  # The composition is the control's.
    findings: Findings
    contexts: dict[str, int] = field(default_factory=dict)  # Only arms that set a context length are listed.

    @classmethod
    def prepare(cls, spec: Spec) -> "Arms":
        findings, requests, contexts = Findings(spec.warnings), {}, {}
        compositions = [_compose(arm, f"sweep.{spec.name[:100]}.{number}") for number, arm in enumerate(spec.arms)]
        _check_removals(spec, compositions[0].settings)
        for arm, composition in zip(spec.arms, compositions, strict=True):
            if context := _checked_context(spec, composition):
                contexts[arm.label] = context
            with suppress(ConfigError):  # Its findings are gathered with those of the other arms.
                requests[arm.label] = Request.of(composition, "sweep").with_facts(
                    owner=asdict(Identity.own()), measured=True
                )
            new = [finding for finding in composition.findings if finding not in findings]
            if arm.without:
                new = [finding._replace(message=f"Without {arm.without}: {finding.message}") for finding in new]
            findings += new
        findings.raise_errors()
        _check_batch_sizes(spec, compositions, findings)
        arms = cls(requests, compositions[0], findings, contexts)
        arms._check_distinct(spec)
        arms._check_command(spec)
        return arms

    @property
    def control(self) -> Request:
        return next(iter(self.requests.values()))

    def plus(self, other: "Arms") -> "Arms":
        return replace(self, requests=self.requests | other.requests, contexts=self.contexts | other.contexts)

    def digests(self) -> dict[str, str]:
        return {label: storage.digest(request.plan.identity()) for label, request in self.requests.items()}

    def check_machine(self, leaving: list[runs.Run]) -> Findings:
        return production.check_machine(list(self.requests.values()), leaving)

    def _check_distinct(self, spec: Spec) -> None:
        first: dict[str, str] = {}
        for label, digest in self.digests().items():
            if first.setdefault(digest, label) != label and not spec.allow_same:
                raise ConfigError(
                    f"{spec.path}: the arms {first[digest]} and {label} have the same Plan. "
                    "To measure noise that way, set SWEEP_ALLOW_SAME=1."
                )

    def _check_command(self, spec: Spec) -> None:
        plan = self.control.plan
        command = fill(spec.bench_cmd[0], {"LAUNCH_PYTHON": sys.executable}) if spec.bench_cmd else ""
        command = command or benchmark.program_for(plan.command, is_own=False)[0]
        is_the_engines_own = plan.kind.has_benchmark and not spec.bench_cmd
        if not (is_the_engines_own or shutil.which(os.path.join(plan.folder, command) if "/" in command else command)):
            raise ConfigError(f"{spec.path}: the benchmark {command} was not found. Set SWEEP_BENCH_CMD to its path.")

    def check_benchmark(self, spec: Spec) -> None:
        """Have `vllm bench serve` read its arguments, tokenizer and data. That costs its imports."""
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(
                Bench(Sweep(runs.new_id()), spec, self.control, self.composition.installation, Path(folder))
            ) as bench,
        ):
            try:
                longest = bench.check(self.control.plan)
            except BenchFailed as failure:
                ending = "".join(f"\n  {line[:300]}" for line in bench.log.tail().strip().splitlines()[-_LOG_LINES:])
                advice = "Check SWEEP_BENCH_ARGS, SWEEP_DATASET and TOKENIZER. Its output ends:"
                raise ConfigError(f"{spec.path}: in a trial, {failure}. {advice}{ending}") from None
        for label, context in self.contexts.items():
            if spec.has_own_lengths and longest > context:
                raise ConfigError(
                    f"{spec.path}: the longest prompt and its output need {longest} tokens, and {label} allows "
                    f"{context}. Drop the long prompts, or lower SWEEP_OUTPUT_TOKENS."
                )


def _compose(arm: Arm, name: str) -> Composition:
    asked = Settings.load(arm.source)
    undone = {key: plain[0] for key, plain in ALONE.items() if asked.get(key, plain[0]).lower() not in plain}
    if asked.get("LAUNCH_ROLES"):  # With a key, a pair would get a door unasked.
        arm = replace(arm, source=replace(arm.source, sets=(*arm.source.sets, "LAUNCH_DOOR=0")))
    sets = (*arm.source.sets, *(f"{key}={value}" for key, value in undone.items()))
    composition = compose(replace(arm.source, sets=sets), name)
    for key, value in undone.items():
        composition.findings.warn(
            asked.where(key), f"An arm is one engine alone, so it is measured with {key}={value}."
        )
    return composition


def _check_removals(spec: Spec, control: Settings) -> None:
    own = Path(spec.arms[0].source.name).stem
    used = [Path(path).stem for path in control.layers if Path(path).stem != own]
    for arm in spec.arms:
        if arm.without and arm.without not in used:
            hint = did_you_mean(arm.without, used, 3)
            raise ConfigError(f"{spec.path}: SWEEP_WITHOUT: {spec.arms[0].label} does not use {arm.without!r}.{hint}")


def _check_batch_sizes(spec: Spec, compositions: list[Composition], findings: Findings) -> None:
    """Limits that the load never reaches are all alike, and each of them costs an arm's starts."""
    clients = max(spec.concurrency)
    tokens = math.inf if spec.has_own_lengths else clients * max(spec.input_tokens)
    for flag, load in zip(compositions[0].plan.kind.batch_flags, (clients, tokens), strict=True):
        given = (composition.arguments.value(flag) for composition in compositions)
        unreached = sorted({size for value in given if value[:1].isdigit() and (size := units.size(value)) >= load})
        if len(unreached) > 1:
            sizes = f"{key_of(flag)}={', '.join(map(str, unreached))}"
            findings.warn("", f"{sizes} cannot matter at a concurrency of {clients}. Raise SWEEP_CONCURRENCY.")


def _checked_context(spec: Spec, composition: Composition) -> int | None:
    given = composition.arguments.given(composition.plan.kind.context_flag)
    if not (given and given.value[:1].isdigit()):
        return None
    needed = spec.output_tokens + (0 if spec.has_own_lengths else max(spec.input_tokens))
    if units.size(given.value) < needed and not spec.bench_cmd:
        composition.findings.error(
            given.entry.where, f"The sweep needs a context of {needed} tokens, and this allows {given.value}."
        )
    return units.size(given.value)


def identity(spec: Spec, arms: Arms) -> Json:
    facts = spec.facts()
    method = {key: facts[key] for key in _METHOD.split()}
    method |= {key: facts[key] for key in _METHOD_IF_SET.split() if facts[key]}
    if spec.least_rounds:
        method["rounds"] = spec.rounds  # The boundary depends on the number of looks.
    return {"method": storage.digest(method), "plans": arms.digests()}


def resumed(spec: Spec, arms: Arms) -> Sweep:
    """Return the newest sweep of this name, or a new one if there is none."""
    if not (earlier := store.newest_first(spec.name)):
        return Sweep(runs.new_id())
    sweep, now = earlier[0], identity(spec, arms)
    then = sweep.read()
    is_same = then["method"] == now["method"] and set(then["plans"]) == set(now["plans"])
    changed = (arm for arm, digest in now["plans"].items() if digest != then["plans"][arm])
    if not (is_same and all(_was_set_up_alike(sweep, arm, arms.requests[arm]) for arm in changed)):
        raise ConfigError(f"The sweep or its arms have changed since {sweep.id}. Run it without --resume.")
    return sweep


def _was_set_up_alike(sweep: Sweep, arm: str, request: Request) -> bool:
    """Another launcher makes another Plan of the same settings, so the arm's last run has the final word."""
    if not (ran := [Run(cell["run_id"]) for cell in sweep.cells() if cell["arm"] == arm and cell["ran"]]):
        return True
    if not (run := ran[-1]).exists or run.plan.tuning != request.plan.tuning:
        return False
    then = diff.plan_facts(run.plan, run.read_record().settings or {})
    differences = diff.compare(then, diff.plan_facts(request.plan, request.facts["settings"]))
    return not any(d.section in ("settings", "overlay files", "image") and d.name not in ALONE for d in differences)
