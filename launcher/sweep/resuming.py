"""Whether a stored sweep may go on under today's files."""

from launcher import storage
from launcher.errors import ConfigError
from launcher.operate.request import Request
from launcher.records import diff, runs
from launcher.records.runs import Run
from launcher.storage import Json
from launcher.sweep import store
from launcher.sweep.arms import ALONE, Arms
from launcher.sweep.spec import Spec
from launcher.sweep.store import Sweep

_METHOD = "name concurrency input_tokens output_tokens prompts metric margin bench_cmd bench_args allow_same"
_METHOD_IF_SET = "least_rounds output_lengths request_rates objective dataset"  # so that older digests stand


def identity(spec: Spec, arms: Arms) -> Json:
    facts = spec.facts()
    method = {key: facts[key] for key in _METHOD.split()}
    method |= {key: facts[key] for key in _METHOD_IF_SET.split() if facts[key]}
    if spec.least_rounds:
        method["rounds"] = spec.rounds  # the boundary depends on the number of looks
    return {"method": storage.digest(method), "plans": arms.digests()}


def resumed(spec: Spec, arms: Arms) -> Sweep:
    """The newest sweep of this name, or a new one if there is none."""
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
