"""A tuning, checked and ready before anything is stopped."""

from dataclasses import dataclass, replace

from launcher import storage
from launcher.config.names import Source
from launcher.errors import ConfigError, Findings, Say
from launcher.operate import sources
from launcher.plan.compose import compose
from launcher.preflight import deep, setups
from launcher.preflight.fit import Fit
from launcher.state.status import Shape
from launcher.sweep.lineup import PRIVATE_ADDRESS, Arm, varied_keys
from launcher.sweep.run.arms import Arms, identity
from launcher.sweep.spec import Spec
from launcher.tune import knobs
from launcher.tune.goal import Goal
from launcher.tune.search import LEAST_STARTS
from launcher.tune.space import Candidate, Space

_MOST_STARTS = 200


@dataclass(frozen=True)
class Task:
    name: str
    source: Source  # This is the set-up as it serves.
    spec: Spec  # Its one arm is that set-up.
    arms: Arms
    space: Space
    starts: int
    identity: str
    is_deep: bool
    fit: Fit | None

    @classmethod
    def prepare(
        cls, name: str, source: Source, goal: Goal, starts: int, is_lossy: bool, is_deep: bool,
        traffic: Shape | None, say: Say,
    ) -> "Task":  # fmt: skip
        if not LEAST_STARTS <= starts <= _MOST_STARTS:
            raise ConfigError(f"--starts takes {LEAST_STARTS} to {_MOST_STARTS}, since a proof needs 4 of them.")
        for_the_load = [text for text in source.sets if text.startswith("SWEEP_")]
        source = replace(source, sets=tuple(text for text in source.sets if text not in for_the_load))
        served = sources.composed(source, name)
        served.findings.raise_errors()
        say(f"tune {name}: {sources.where_from(served)}")
        gpu, settings = deep.gpu_for(served.plan), goal.settings(source, for_the_load)
        spec = goal.spec(name, source, settings, traffic, bool(gpu))
        spec = replace(spec, arms=(_arm(name, source, {}),))
        _check_measurable(spec, bool(served.plan.speculation), bool(gpu))
        varied = varied_keys(settings)
        space, arms = knobs.space_of(served, gpu, spec, varied, is_lossy), Arms.prepare(spec)
        for key, values in varied.items():  # The user's own mistakes must not pass as candidates that fail.
            for value in values:
                compose(_arm(name, source, {key: value}).source).findings.raise_errors()
        fit = _examined(arms, spec, say) if is_deep else None
        digest = storage.digest([identity(spec, arms), varied, is_lossy])
        return cls(name, source, spec, arms, space, starts, digest, is_deep, fit)

    def with_arm(self, label: str, candidate: Candidate) -> tuple[Spec, Arms]:
        """Return the sweep of the present settings and a candidate. Raises ConfigError for one that cannot start."""
        arm = _arm(label, self.source, self.space.settings(candidate))
        arms = Arms.prepare(replace(self.spec, arms=(arm,)))
        if self.is_deep:
            fit = _checked_fit(arms)
            # The fit is an estimate, so it is believed only where it is right about the present settings.
            if fit and self.fit and self.fit.needed <= self.fit.allowed and fit.needed > fit.allowed:
                raise ConfigError(f"It would not fit: it {fit}.")
        return replace(self.spec, arms=(*self.spec.arms, arm)), self.arms.plus(arms)


def _arm(label: str, source: Source, settings: dict[str, str]) -> Arm:
    sets = (*source.sets, *(f"{key}={value}" for key, value in settings.items()), *PRIVATE_ADDRESS)
    return Arm(label, replace(source, sets=sets))


def _check_measurable(spec: Spec, has_drafter: bool, has_gpu: bool) -> None:
    for metric in (spec.metric, *(bound.metric for bound in spec.objective)):
        if metric == "acceptance" and not has_drafter:
            raise ConfigError("acceptance cannot be measured, since the set-up has no speculative decoding.")
        if metric == "joules_per_token" and not has_gpu:
            raise ConfigError("joules_per_token cannot be measured without a GPU.")
        if metric.endswith(("_tpot_ms", "_itl_ms", "_round")) and spec.output_tokens == 1:
            raise ConfigError(f"{metric} cannot be measured with replies of one token.")


def _checked_fit(arms: Arms) -> Fit | None:
    """Raises ConfigError for what the deep check refuses."""
    findings = Findings()
    fit = setups.examine(arms.composition, findings)
    findings.raise_errors()
    return fit


def _examined(arms: Arms, spec: Spec, say: Say) -> Fit | None:
    say("Checking the present settings")
    fit = _checked_fit(arms)
    needed = max(spec.input_tokens) + spec.output_tokens
    if fit and 0 < fit.context < needed and not spec.bench_cmd:
        raise ConfigError(f"The load needs a context of {needed} tokens, and the model allows {fit.context}.")
    return fit
