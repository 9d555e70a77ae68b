"""Creating a run: its placement, its lease and its record."""

import os
import socket
from collections.abc import Iterable
from dataclasses import asdict, replace

from launcher import __version__, storage
from launcher.host import gpus, leases, processes
from launcher.host.processes import Identity
from launcher.lifecycle import reservations
from launcher.lifecycle.request import Request
from launcher.plan import placement
from launcher.plan.model import OFF
from launcher.plan.placement import Placement
from launcher.standby import room
from launcher.state import intent
from launcher.state.runs import Run
from launcher.storage import Json


def create(
    request: Request,
    run: Run,
    displaced: list[Run],
    fixed: Placement | None = None,
    doors: Iterable[str] = (),
    returning: Iterable[str] = (),
) -> Run:
    """Place, lease and record a run. `fixed` has the addresses of engines on other nodes."""
    plan = request.plan
    facts: Json = {"lease_id": run.id, "group": run.id} | request.facts
    replaces = [*(old.id for old in displaced), *doors]
    promised = {
        *intent.promised_ports(),
        facts.get("door_port", 0),
        *((fixed.port, *fixed.role_ports.values()) if fixed else ()),
    }
    with leases.locked():
        leases.discard_lapsed()
        held, free = reservations.split_leases([*replaces, facts["lease_id"]], returning)
        chosen = placement.place(plan, held, free, request.environ, promised)
        if fixed:
            chosen = replace(chosen, port=fixed.port or chosen.port, url=fixed.url or chosen.url)
            chosen = replace(chosen, role_ports=chosen.role_ports | fixed.role_ports)
        room.require(plan, chosen, request.environ)
        lease = placement.lease_for(plan, chosen, facts["lease_id"], facts["group"])
        leases.write(replace(lease, holders=(Identity.own(),)))
    facts = {"replaces": [*replaces, *facts.get("overlaps", ())]} | facts
    try:
        record(replace(request, facts=facts), run, chosen, is_prewarming=bool(displaced) and plan.policy.standby != OFF)
    except OSError:
        leases.release(lease.id)
        raise
    return run


def record(request: Request, run: Run, chosen: Placement, is_prewarming: bool) -> None:
    plan, used = request.plan, chosen.all_gpus
    facts = {
        "foreground": False,
        "origin": origin(),
        "name": plan.name,
        "user": processes.user_name(),
        "uid": os.getuid(),
        "host": socket.gethostname(),
        "launcher_version": __version__,
        "plan": plan,
        "placement": chosen,
        "gpu_details": [{"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name, "memory": gpu.total} for gpu in used],
        "driver": gpus.driver_version() if used else None,
    }
    indices = [gpu.index for gpu in chosen.gpus.get("engine", used)]
    run.create(
        facts | request.facts, url=chosen.url, gpus=indices, starter=asdict(Identity.own()), is_ahead=is_prewarming
    )


def origin() -> str:
    """This tells the runs of this state folder from those of other heads on a node."""
    return f"{socket.gethostname()}:{storage.state_dir()}"
