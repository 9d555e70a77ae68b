"""The knobs of one set-up: its engine's, as far as the installed version has them, and the user's own."""

from contextlib import suppress
from dataclasses import replace

from launcher import units
from launcher.engines.catalogue import key_of
from launcher.engines.knobs import Choice, Knob, Situation
from launcher.errors import ConfigError
from launcher.host.gpus import Gpu
from launcher.plan.compose import Composition
from launcher.plan.model import OFF, Plan
from launcher.plan.options import ROLE_KEY
from launcher.sweep.spec import Spec
from launcher.tune.space import Space

_USUAL_PROMPT = 1024  # A data set's lengths are not known before it is measured.


def space_of(served: Composition, gpu: Gpu | None, spec: Spec, varied: dict[str, list[str]], is_lossy: bool) -> Space:
    plan = served.plan
    situation = Situation(
        flags=served.arguments.checked_flags,
        installation=served.installation,
        gpu=gpu,
        clients=(min(spec.concurrency), max(spec.concurrency)),
        input_tokens=max(spec.input_tokens) or _USUAL_PROMPT,
        memory_fraction=plan.memory_fraction,
        may_take_memory=bool(gpu and not gpu.unified and _has_its_gpus_alone(plan)),
        is_one_machine=len(plan.ranks) == 1,
        cached_share=spec.traffic.cached_share if spec.traffic else None,
        has_real_text=spec.has_own_lengths,
        is_lossy=is_lossy,
    )
    knobs = {knob.name: knob for knob in plan.kind.knobs(situation) if _can_be_set(knob, served)}
    for key, values in varied.items():
        _check_varied(key, served, is_lossy)
        knobs[key] = _varied(key, values, served.settings.get(key), knobs.get(key))
    if not (found := tuple(knob for knob in knobs.values() if len(knob.choices) > 1)):
        raise ConfigError(f"{plan.name} has no knob for this load. Raise --concurrency, or --set SWEEP_VARY_<KEY>.")
    return Space(found, spec.minds_latency)


def _has_its_gpus_alone(plan: Plan) -> bool:
    """Whatever shares them is stopped while the tuning runs, and would miss its memory only afterwards."""
    has_gpu_service = any(program.gpus.count for program in plan.programs if not program.is_rank)
    return not (plan.policy.gpu_share or plan.policy.standby != OFF or has_gpu_service)


def _can_be_set(knob: Knob, served: Composition) -> bool:
    """A profile's key cannot override a flag in EXTRA_ARGS, or a role's own key."""
    catalogue, arguments = served.installation.known_flags(), served.arguments
    of_roles = {found[2].partition("__")[0] for found in map(ROLE_KEY.fullmatch, served.settings.current) if found}
    for key in {key.partition("__")[0] for choice in knob.choices for key in choice.settings}:
        if key not in catalogue.keys or key in of_roles:
            return False
        if arguments.given(flag := catalogue.keys[key][0].name) and flag not in arguments.keyed:
            return False
    return True


def _check_varied(key: str, served: Composition, is_lossy: bool) -> None:
    engine, flag = served.plan.kind, key.removeprefix("FLAG_")
    if flag in ("MODEL", "REVISION", key_of(engine.context_flag)):
        raise ConfigError(f"SWEEP_VARY_{key}: tuning keeps the model and its context. Compare those in a sweep.")
    if flag in map(key_of, engine.precision_flags) and not is_lossy:
        raise ConfigError(f"SWEEP_VARY_{key} changes the answers. If you mean that, add --lossy.")


def _varied(key: str, values: list[str], present: str, engines_own: Knob | None) -> Knob:
    """The user's values take the place of the engine's own. One that is the present value keeps the key as it is."""
    if engines_own and not present and engines_own.limit:
        present = engines_own.choices[engines_own.present].label
    others = (Choice(value, {key: value}, _size(value)) for value in dict.fromkeys(values) if value != present)
    knob = Knob(key, (Choice(present or "not set", size=_size(present)), *others))
    if not knob.is_ordered:
        return knob
    in_order = tuple(sorted(knob.choices, key=lambda choice: choice.size))
    return replace(knob, choices=in_order, limit=engines_own.limit if engines_own else None)


def _size(value: str) -> float:
    """Return 0 for what is no size."""
    for parse in (units.size, float):
        with suppress(ValueError):
            return max(0, parse(value))
    return 0
