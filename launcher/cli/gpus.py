"""`launch gpus`."""

from launcher import units
from launcher.cli.common import AsJson
from launcher.cli.output import print_json, table


def gpus(as_json: AsJson = False) -> None:
    """List this machine's GPUs, their free memory, and who holds them.

    Example: launch gpus
    """
    from launcher.host import gpus, leases, processes

    found, held = gpus.discover(), leases.live()
    holders = {gpu: [str(lease) for lease in held if gpu.uuid in lease.gpus] for gpu in found}
    if as_json:
        return print_json([vars(gpu) | {"held_by": holders[gpu]} for gpu in found])
    rows = []
    for gpu in found:
        memory = f"{units.gib(gpu.free or 0)} of {units.gib(gpu.total)}" if gpu.total else "unknown"
        users = gpu.unusable or ", ".join(holders[gpu] or map(processes.describe, gpu.pids)) or "-"
        rows.append((gpu.index, gpu.name, memory + " (unified)" * gpu.unified, units.ranges(gpu.cpus), gpu.uuid, users))
    header = ("GPU", "NAME", "FREE", "CPUS", "UUID", "HELD BY")
    return print(table(header, rows) if found else "No NVIDIA GPU or driver on this machine.")
