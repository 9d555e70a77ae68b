"""Whether this machine can run its share of a Plan."""

import os
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from launcher import storage, units
from launcher.config.expansion import fill
from launcher.engines import DEFAULT_ENGINE
from launcher.engines.installation import Installation
from launcher.errors import Busy, ConfigError, Findings
from launcher.host import gpus, memory
from launcher.plan import mounts
from launcher.plan.model import Plan
from launcher.plan.overlays import engine_files

_LITTLE_SHM, _LITTLE_DISK = 2**30, 2**30
_SHM_THAT_NCCL_FAILS_ON = 64 * 2**20


def demo_dir() -> Path:
    return Path(os.environ.get("LAUNCH_DEMO") or "~/.local/share/launch/demo").expanduser()


def host_memory(plan: Plan) -> memory.Memory:
    """Return what the engine may have. A container is not held to this process's limit."""
    return memory.of_machine() if plan.container else memory.of_process()


def memory_shortage(plan: Plan) -> str:
    if not (floor := plan.policy.min_free_ram) or not any(program.is_rank for program in plan.local):
        return ""
    if (available := host_memory(plan).available) >= floor:
        return ""
    return f"only {units.gib(available)} of memory is available; the floor is {units.gib(floor)}"


def free_disk(path: Path) -> int:
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def check(plan: Plan, where: Callable[[str], str] = lambda key: "") -> Findings:
    """`where` gives a key's file and line. Ports, GPUs and memory may come free, so they are left to placement."""
    findings = Findings()
    _check_commands(plan, where, findings)
    if ranks := [program for program in plan.local if program.is_rank]:
        if plan.model.startswith("/") and not plan.container and not os.path.exists(plan.model):
            findings.error(where("MODEL"), f"The model {plan.model} does not exist.")
        shm = free_disk(Path("/dev/shm"))
        if max(ranks[0].gpus.count, plan.world_size) > 1 and not plan.container and shm < _LITTLE_SHM:
            report = findings.error if shm <= _SHM_THAT_NCCL_FAILS_ON else findings.warn
            report("", f"/dev/shm has only {shm // 2**20} MiB free, and NCCL needs it between GPUs. Enlarge it.")
        if not (plan.container and plan.container.has_own_network):
            _check_interfaces(plan.tuning | ranks[0].env, where, findings)
        if plan.container:
            _check_caches(plan, findings)
        try:
            check_pins(plan)
        except ConfigError as error:
            findings.error(where("LAUNCH_OVERLAYS") or where("LAUNCH_IMAGE"), str(error))
    if (free := free_disk(storage.state_dir())) < _LITTLE_DISK:
        findings.warn("", f"{storage.state_dir()} has only {free // 2**20} MiB free. See `launch runs --prune`.")
    return findings


def check_pins(plan: Plan) -> None:
    """Check that the image, the staged overlay and the engine's files beneath it are the ones that the Plan names."""
    if plan.container:
        plan.container.identify()
    if plan.overlay:
        plan.overlay.contents()
        plan.overlay.check_bases(engine_files(plan.location, plan.overlay.base, list(plan.overlay.bases)))


def _check_caches(plan: Plan, findings: Findings) -> None:
    for folder in mounts.caches(plan, os.environ).values():
        if not mounts.can_be_made(folder):
            loss = "so the container's cache there is lost at each start"
            findings.warn("", f"{folder} cannot be made, {loss}. Make it, or name another.")


def _check_interfaces(env: dict[str, str], where: Callable[[str], str], findings: Findings) -> None:
    """A wrong name shows as ranks that wait for each other, silently. Only a warning: a link may come up late."""
    present = [name for _, name in socket.if_nameindex()]
    for key in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        value = env.get(key, "")
        names = value.removeprefix("=").split(",")
        if key.startswith("GLOO"):
            is_found = set(names) <= set(present)
        else:  # Any one will do, as a prefix unless the list starts with =.
            is_found = any(own in names if value[:1] == "=" else own.startswith(tuple(names)) for own in present)
        if value and not value.startswith("^") and not is_found:
            findings.warn(where(key), f"{key}={value} does not match this machine's interfaces: {', '.join(present)}.")


def _check_commands(plan: Plan, where: Callable[[str], str], findings: Findings) -> None:
    needed = {f"SERVICE_{program.name.upper()}_CMD": program.argv for program in plan.local if not program.is_rank}
    if plan.has_roles and plan.server:
        needed["LAUNCH_ROUTER_CMD"] = needed.pop("SERVICE_ROUTER_CMD")
    if any(program.is_rank for program in plan.local):
        needed["LAUNCH_BEFORE_START"] = plan.policy.before_start
        needed |= (
            {"LAUNCH_CONTAINER_CMD": plan.container.command} if plan.container else {"LAUNCH_ENGINE_CMD": plan.command}
        )
    if plan.policy.on_event and "://" not in plan.policy.on_event[0]:
        needed["LAUNCH_ON_EVENT"] = plan.policy.on_event
    paths = plan.programs[0].env.get("PATH"), plan.inherited.get("PATH"), os.environ.get("PATH", os.defpath)
    search = os.pathsep.join(filter(None, paths))
    for key, argv in needed.items():
        program = fill(argv[0], {"LAUNCH_PYTHON": sys.executable}) if argv else ""
        if program and not shutil.which(os.path.join(plan.folder, program) if "/" in program else program, path=search):
            findings.error(where(key), _not_found(plan, key, program))


def _not_found(plan: Plan, key: str, program: str) -> str:
    if not Path(program).is_relative_to(demo_dir()):
        return f"{program} was not found, or is not executable. Set {key} to its path."
    command = "launch demo install"
    if plan.engine != DEFAULT_ENGINE:
        command += f" --engine {plan.engine}"
    if plan.has_roles:
        command += " --pd"
    return f"The demo {'router' if key == 'LAUNCH_ROUTER_CMD' else 'engine'} is not installed. Run `{command}`."


def survey(plan: Plan, installation: Installation) -> dict[str, str]:
    import psutil

    try:
        driver = f"{gpus.driver_version() or 'none'}, {len(gpus.discover())} GPUs"
    except Busy as error:
        driver = str(error)
    whole = psutil.virtual_memory()
    # On unified memory the page cache competes with the weights, so "available" alone misleads.
    amounts = {"available": host_memory(plan).available, "free": whole.free, "page cache": whole.cached}
    return {
        "engine": f"{' '.join(plan.command)} ({installation.version or 'cannot be asked; using the bundled flags'})",
        "driver": driver,
        "model": plan.model,
        "port": f"{plan.host}:{plan.port or 'auto'}",
        "memory": ", ".join(f"{units.gib(amount)} {kind}" for kind, amount in amounts.items()),
        "/dev/shm": f"{units.gib(free_disk(Path('/dev/shm')))} free",
        "disk": f"{units.gib(free_disk(storage.state_dir()))} free for {storage.state_dir()}",
    }
