"""Waiting, before each start, until the run's ports, GPUs and memory can be had."""

import asyncio
import time

from launcher.errors import Busy
from launcher.host import gpus, leases
from launcher.plan import machine, placement
from launcher.supervise.context import Context
from launcher.supervise.group import Group

_FIRST_POLL, _SLOWEST_POLL = 0.02, 1.0


def predecessor(context: Context) -> str:
    """A run that this one replaces, and that has not gone yet."""
    replaced = context.run.record.get("replaces")
    leaving = [lease for lease in leases.live() if lease.id in replaced] if replaced else []
    return f"waiting for {leaving[0].name} to stop" if leaving else ""


def _obstacle(context: Context, group: Group) -> str:
    plan, chosen, own = context.plan, context.placement, context.run.record["lease_id"]
    listening = placement.fixed_ports(plan) | ({chosen.port: plan.host} if group.engine else {})
    reasons = [placement.port_obstacle(host, port, []) for port, host in listening.items()]
    with leases.locked():
        held = [lease for lease in leases.live() if lease.id != own and not lease.is_reservation]
        for program in plan.local:
            now = gpus.refresh(list(chosen.gpus[program.name]))
            reasons += [placement.gpu_obstacle(plan, program, held, gpu) for gpu in now]
        ours = {gpu.uuid for gpu in chosen.all_gpus}
        # Two engines that load at once each count the other's memory as their own.
        reasons += [
            f"{lease.name} is loading on the same GPU" for lease in held if lease.loading and ours & {*lease.gpus}
        ]
        reason = next(filter(None, (*reasons, machine.memory_shortage(plan))), "")
        group.keep_lease(loading=not reason)
    return reason.partition(" Use --replace")[0]


async def wait_for(context: Context, group: Group, patience: float) -> None:
    """Memory can return minutes after an exit, so this polls instead of trusting a fixed pause."""
    while reason := predecessor(context):
        context.publish(phase=reason)
        await asyncio.sleep(_FIRST_POLL * 2)
    deadline, pause = time.monotonic() + patience, _FIRST_POLL
    while reason := _obstacle(context, group):
        if time.monotonic() > deadline:
            raise Busy(reason)
        context.publish(phase=f"waiting: {reason}")
        await asyncio.sleep(pause)
        pause = min(_SLOWEST_POLL, pause * 1.5)
