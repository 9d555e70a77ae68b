"""What is chosen at the start: ports, GPUs and CPUs."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from launcher import storage, units
from launcher.engines.pairing import ROLES
from launcher.errors import Busy, ConfigError
from launcher.host import gpu_choice, gpus, ports, processes
from launcher.host.gpus import Gpu
from launcher.host.leases import Lease
from launcher.plan import side_ports
from launcher.plan.machine import memory_shortage
from launcher.plan.model import ASLEEP, ENGINE, Plan, Program

_TITLE_LENGTH = 15  # The kernel keeps no more of a name.
_LOCAL_PORT = re.compile(r"\w+://(?:127\.0\.0\.1|localhost):(\d+)")


@dataclass(frozen=True)
class Placement:
    """The ports, GPUs and CPUs that a start has chosen."""

    port: int = 0
    spare_port: int = 0
    url: str = ""
    gpus: dict[str, tuple[Gpu, ...]] = field(default_factory=dict)  # The keys are the programs' names.
    cpus: dict[str, tuple[int, ...]] = field(default_factory=dict)
    second_port: int = 0  # An engine and its sleeper take turns.
    role_ports: dict[str, int] = field(default_factory=dict)  # The keys are the names that stand for them in a Plan.

    def of_slot(self, slot: int) -> "Placement":
        if not (slot and self.second_port):
            return self
        return replace(self, port=self.second_port, url=f"{self.url.rpartition(':')[0]}:{self.second_port}")

    @property
    def all_gpus(self) -> list[Gpu]:
        return list({gpu.uuid: gpu for chosen in self.gpus.values() for gpu in chosen}.values())

    def addresses(self) -> dict[str, str]:
        numbers = {"LAUNCH_PORT": self.port, "LAUNCH_SPARE_PORT": self.spare_port} | self.role_ports
        return {"LAUNCH_URL": self.url} | {name: str(number) for name, number in numbers.items()}

    def late_values(self, program: str, run_dir: Path) -> dict[str, str]:
        device = "cuda" if self.gpus.get(program) else "cpu"
        here = {"LAUNCH_RUN_DIR": str(run_dir), "LAUNCH_PYTHON": sys.executable, "LAUNCH_DEVICE": device}
        return self.addresses() | here


def port_name(program: str, is_second: bool = False) -> str:
    """An engine of a role has a port for HTTP and a second for the KV cache. The router's second has its metrics."""
    return f"LAUNCH_PORT_{program.upper().replace('-', '_')}{'_SIDE' if is_second else ''}"


def ports_to_choose(programs: Iterable[Program]) -> list[str]:
    names = ((port_name(program.name, is_second), program) for program in programs for is_second in (False, True))
    return [name for name, program in names if f"${{{name}}}" in (*program.argv, *program.env.values())]


def fixed_ports(plan: Plan) -> dict[int, str]:
    """Return the ports that this machine's programs are known to listen on, each with its address."""
    found = {int(match[1]): "127.0.0.1" for p in plan.local if (match := _LOCAL_PORT.match(p.ready))}
    found |= {int(claim.port): "127.0.0.1" for program in plan.local for claim in side_ports.of_connectors(program)}
    found |= {
        int(port): p.flags.value("host") for p in plan.local if p.role and (port := p.flags.value("port")).isdigit()
    }
    found |= {int(match[1]): "127.0.0.1"} if (match := _LOCAL_PORT.match(plan.router_url)) and not plan.remote else {}
    return found | ({plan.port: plan.host} if plan.port and plan.server in plan.local else {})


def lease_for(plan: Plan, placement: Placement, run_id: str, group: str) -> Lease:
    chosen = (placement.port if plan.server in plan.local else 0, placement.spare_port, placement.second_port)
    own_ports = map(placement.role_ports.__getitem__, ports_to_choose(plan.local))
    return Lease(
        run_id,
        plan.name,
        group,
        gpus=tuple(gpu.uuid for gpu in placement.all_gpus),
        ports=tuple(sorted({*fixed_ports(plan), *chosen, *own_ports} - {0})),
        share=plan.memory_fraction if plan.policy.gpu_share else None,
    )


def _way_out(holder: Lease, other: str) -> str:
    if holder.is_reservation:
        return " It comes back after a sweep or a failed replacement; see `launch status`."
    return f" Use --replace, or {other}."


def port_obstacle(host: str, port: int, held: list[Lease]) -> str:
    if holder := next((lease for lease in held if port in lease.ports), None):
        return f"Port {port} is held by {holder}.{_way_out(holder, '--set PORT=auto')}"
    return "" if ports.is_free(host, port) else ports.in_use(port)


def _may_stay(pid: int, allowed: tuple[str, ...]) -> bool:
    """Only `*` matches a process that cannot be seen from here."""
    title = found.title if (found := processes.stat(pid)) else ""
    return any(fnmatchcase(title, name) or title == name[:_TITLE_LENGTH] for name in allowed)


def gpu_obstacle(plan: Plan, program: Program, held: list[Lease], gpu: Gpu, advises: bool = True) -> str:
    label = f"GPU {gpu.visible_as}"
    holders = [lease for lease in held if gpu.uuid in lease.gpus]
    if gpu.unusable:
        return f"{label} is {gpu.unusable}."
    if holders and (not plan.policy.gpu_share or any(lease.share is None for lease in holders)):
        return f"{label} is held by {holders[0]}.{_way_out(holders[0], '--gpus auto') if advises else ''}"
    if (taken := sum(lease.share or 0 for lease in holders)) + plan.memory_fraction > 1 + 1e-9:
        return f"{label} is shared by {holders[0]}: {taken:g} is taken, so {plan.memory_fraction:g} does not fit."
    if not holders and (strangers := [pid for pid in gpu.pids if not _may_stay(pid, plan.policy.gpu_allow)]):
        advice = " If it may stay, as an MPS server does, name it in LAUNCH_GPU_ALLOW." if advises else ""
        return f"{label} is in use by {', '.join(map(processes.describe, strangers))}.{advice}"
    needed = (gpu.total or 0) * plan.memory_fraction
    if program.is_rank and gpu.free is not None and gpu.free < needed:
        return f"{label} has {units.gib(gpu.free)} free, and the engine needs {units.gib(needed)}."
    return ""


def place(
    plan: Plan, held: list[Lease], leaving: list[Lease], environ: Mapping[str, str], promised: Iterable[int] = ()
) -> Placement:
    """It respects the leases `held` and the ports `promised`; what `leaving` holds counts as free. Raises Busy."""
    if not leaving and (shortage := memory_shortage(plan)):
        raise Busy(f"LAUNCH_MIN_FREE_RAM: {shortage}.")
    for port, host in fixed_ports(plan).items():
        is_leaving = any(port in lease.ports for lease in leaving)
        if not is_leaving and (obstacle := port_obstacle(host, port, held)):
            raise Busy(obstacle)
    taken = {*fixed_ports(plan), *promised, *(port for lease in (*held, *leaving) for port in lease.ports)}
    port = plan.port or (ports.pick(plan.host, taken) if plan.server in plan.local else 0)
    wants_spare = "${LAUNCH_SPARE_PORT}" in storage.to_json(plan.programs)
    chosen = _choose_gpus(plan, held, leaving, environ.get("CUDA_VISIBLE_DEVICES"))
    spare_port = ports.pick("127.0.0.1", {*taken, port}) if wants_spare else 0
    role_ports: dict[str, int] = {}
    for name in ports_to_choose(plan.local):
        role_ports[name] = ports.pick("127.0.0.1", {*taken, port, spare_port, *role_ports.values()})
    return Placement(
        role_ports=role_ports,
        port=port,
        spare_port=spare_port,
        second_port=ports.pick(plan.host, {*taken, port, spare_port}) if plan.policy.standby == ASLEEP else 0,
        url=plan.url(plan.host, port) if plan.server in plan.local else "",
        gpus=chosen,
        cpus={program.name: _choose_cpus(plan, program, chosen[program.name]) for program in plan.local},
    )


def _choose_gpus(plan: Plan, held: list[Lease], leaving: list[Lease], bound: str | None) -> dict[str, tuple[Gpu, ...]]:
    present = gpus.discover() if any(program.gpus.count for program in plan.local) else []
    vacated = {uuid for lease in leaving for uuid in lease.gpus}
    present = [replace(gpu, pids=(), free=gpu.total) if gpu.uuid in vacated else gpu for gpu in present]
    chosen: dict[str, tuple[Gpu, ...]] = {}
    for program in sorted(plan.local, key=lambda program: (not program.gpus.named, not program.is_rank)):
        ours = {} if program.gpus.named else {gpu: name for name, taken in chosen.items() for gpu in taken}
        others = [replace(gpu, unusable=_given_to(ours[gpu])) if gpu in ours else gpu for gpu in present]
        obstacle = partial(gpu_obstacle, plan, program, held)
        chosen[program.name] = tuple(gpu_choice.choose(program.gpus, others, bound, obstacle, gpus.distance))
    return chosen


def _given_to(program: str) -> str:
    if program.startswith(ROLES):
        return f"given to {program}; each engine of a role needs GPUs of its own, unless you name one for both"
    owner = "the engine" if program == ENGINE else f"the service {program} (SERVICE_{program.upper()}_GPUS)"
    return f"given to {owner}; to share it, name it for both instead of auto"


def _choose_cpus(plan: Plan, program: Program, near: tuple[Gpu, ...]) -> tuple[int, ...]:
    """The result is empty where the program may use them all."""
    if program.cpus == "auto" and program.is_rank and plan.container and not plan.container.can_pin_cpus:
        return ()
    allowed = os.sched_getaffinity(0)
    if program.cpus in ("auto", "all"):
        close = allowed & {cpu for gpu in near for cpu in gpu.cpus}
        return tuple(sorted(close)) if program.cpus == "auto" and close != allowed else ()
    wanted = units.indices(program.cpus)
    if missing := sorted(set(wanted) - allowed):
        raise ConfigError(
            f"{program.name} is to run on CPU {missing[0]}, which is not available here. Check LAUNCH_CPUS."
        )
    return tuple(wanted)
