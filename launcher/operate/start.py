"""Starting a run: what it displaces, its placement, its lease, its record and its supervisor."""

import os
import socket
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace

from launcher import __version__, storage
from launcher.errors import Busy, Findings
from launcher.host import gpus, leases, processes
from launcher.host.processes import Identity
from launcher.operate import custody, fleet, intent
from launcher.operate.displacement import in_the_way, refuse_other_source, split_leases
from launcher.operate.intent import Intent
from launcher.operate.request import Request
from launcher.plan import placement
from launcher.plan.placement import Placement
from launcher.records import runs
from launcher.records.runs import Run
from launcher.supervise import control
from launcher.supervise.spawn import spawn


@dataclass(frozen=True)
class Started:
    run: Run
    is_new: bool = True
    displaced: tuple[Run, ...] = ()
    findings: Findings = field(default_factory=Findings)  # the nodes'


def live_runs(among: Iterable[Run]) -> list[Run]:
    return [run for run in among if custody.tend(run, needs_secrets=False)]


def begin(request: Request, displace: bool = False, anywhere: bool = False, has_intent: bool = True) -> Started:
    """`anywhere` lets it displace a run of another root or site. Call it under the lock."""
    plan = request.plan
    namesakes = live_runs(run for run in runs.unfinished() if run.record["name"] == plan.name)
    for run in namesakes:
        if (control.ask(run, "status") or {}).get("state", "stopping") == "stopping":
            continue
        if is_unchanged(run, request) and request.facts["verb"] != "reload":
            return Started(run, is_new=False)
        if not displace:
            raise Busy(
                f"{plan.name} is running with other settings (launch diff {run.id} {plan.source.name}). "
                "Use --replace to put these in its place."
            )
    displaced = list(dict.fromkeys((*namesakes, *(in_the_way(plan) if displace else ()))))
    for run in displaced if displace and not anywhere else ():
        refuse_other_source(run.plan, plan)
    live_runs(displaced)
    fixed = fleet.check(plan, [run.id for run in displaced], findings := Findings())
    warnings = dict.fromkeys([*(request.facts.get("warnings") or ()), *map(str, findings)])
    request = request.with_facts(warnings=list(warnings))
    run = create(request, Run(runs.new_id()), displaced, fixed)
    try:
        for wish in intent.every() if displaced or displace else ():
            # One that has failed holds no lease, but `ensure` would bring it back to the same port.
            if wish.wanted and (wish.run in displaced or (displace and wish.run.placement.url == run.placement.url)):
                wish.withdraw()
        if has_intent:
            Intent(plan.name, run.id, root=plan.source.root).write()
        spawn(run, request.secrets, request.environ)
    except OSError:
        leases.release(run.id)
        raise
    for old in displaced:
        custody.tell(old, "stop", now=not request.facts.get("drains", True), why=f"replaced by {plan.name}")
    return Started(run, displaced=tuple(displaced), findings=findings)


def is_unchanged(run: Run, request: Request) -> bool:
    secrets = storage.digest(sorted(request.secrets.values()))
    is_same_plan = run.plan.essence() == request.plan.essence()
    return is_same_plan and bool((control.ask(run, "compare", secrets=secrets) or {}).get("same"))


def create(request: Request, run: Run, displaced: list[Run], fixed: Placement | None = None) -> Run:
    """`fixed` has the address of an engine on another node."""
    plan = request.plan
    facts = {"lease_id": run.id, "group": run.id, "origin": fleet.origin()} | request.facts
    replaces = [old.record["lease_id"] for old in displaced]
    if any(program.gpus.count for program in plan.local):
        gpus.driver_version()  # loads NVML before the lock that every launch on this host waits for
    with leases.locked():
        leases.discard_lapsed()
        chosen = placement.place(plan, *split_leases([*replaces, facts["lease_id"]]), request.environ)
        chosen = replace(chosen, port=fixed.port, url=fixed.url) if fixed else chosen
        lease = placement.lease_for(plan, chosen, facts["lease_id"], facts["group"])
        leases.write(replace(lease, holders=(Identity.own(),)))
    used = chosen.all_gpus
    record = {
        "name": plan.name,
        "user": processes.user_name(),
        "uid": os.getuid(),
        "host": socket.gethostname(),
        "launcher_version": __version__,
        "plan": plan,
        "placement": chosen,
        "gpu_details": [{"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name, "memory": gpu.total} for gpu in used],
        "driver": gpus.driver_version() if used else None,
        "replaces": [lease_id for lease_id in replaces if lease_id != facts["lease_id"]],
    }
    indices = [gpu.index for gpu in chosen.gpus.get("engine", used)]
    run.create(record | facts, url=chosen.url, gpus=indices, starter=asdict(Identity.own()))
    return run
