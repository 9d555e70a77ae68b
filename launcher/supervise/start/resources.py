"""Waiting, before each start, until the run's ports, GPUs and memory can be had."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import replace

from launcher.errors import Busy, LaunchError
from launcher.host import leases
from launcher.host.gpus import Gpu
from launcher.host.leases import Lease
from launcher.plan import machine, placement
from launcher.plan.model import ASLEEP
from launcher.state.runs import Run
from launcher.state.status import State
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.group import Group

_FIRST_POLL, _SLOWEST_POLL = 0.02, 1.0


def _predecessors(context: Context) -> list[Lease]:
    """The runs that have to be gone before this one starts, and are not yet."""
    awaited = set(context.record.replaces) - set(context.record.overlaps)
    return [lease for lease in leases.live() if lease.id in awaited] if awaited else []


def predecessor(context: Context) -> str:
    if not (leaving := _predecessors(context)):
        return ""
    phase = ""
    with suppress(OSError, LaunchError):  # A door has a lease too, and no status.
        phase = Run(leaving[0].id).read_status().phase
    return f"waiting for {leaving[0].name} to stop{f': {phase}' if phase else ''}"


def is_predecessor_stopping(context: Context) -> bool:
    for lease in _predecessors(context):
        with suppress(OSError, LaunchError):
            if Run(lease.id).read_status().state is State.STOPPING and lease.holders and lease.holders[0].alive:
                return True
    return False


def _obstacle(context: Context, group: Group, now: dict[str, Gpu]) -> str:
    plan, chosen, own = context.plan, context.placement, context.record.lease_id
    listening = placement.fixed_ports(plan) | ({chosen.port: plan.host} if group.engine else {})
    reasons = [placement.port_obstacle(host, port, []) for port, host in listening.items()]
    held = [lease for lease in leases.live() if lease.id != own and not lease.is_reservation] if now else []
    if any(standby.is_running for standby in group.standbys.values()) and plan.policy.standby == ASLEEP:
        now = {uuid: replace(gpu, pids=()) for uuid, gpu in now.items()}  # The driver may know it by other pids.
    running = (name for name, child in group.children.items() if child.is_running and child.program.role)
    in_use = {gpu.uuid for name in running for gpu in chosen.gpus.get(name, ())}
    for program in plan.local:
        cards = (now[gpu.uuid] for gpu in chosen.gpus[program.name] if gpu.uuid not in in_use)
        reasons += [placement.gpu_obstacle(plan, program, held, gpu, advises=False) for gpu in cards]
    # Two engines that load at once each count the other's memory as their own.
    reasons += [
        f"{lease.name} is loading on the same GPU" for lease in held if lease.loading and now.keys() & lease.gpus
    ]
    return next(filter(None, (*reasons, machine.memory_shortage(plan))), "")


async def _find_obstacle(context: Context, group: Group) -> str:
    try:
        now = {gpu.uuid: gpu for gpu in await context.driver.refresh()}
        return await lifetime.call_with_timeout(_obstacle, context, group, now)
    except Busy as error:
        return str(error)


async def _take_turn(context: Context, group: Group) -> str:
    """Claim the GPUs for loading, or return what is in the way.

    There is no lock, which a suspended process could keep. Of two runs that claim and then look, one sees the other.
    """
    if reason := await _find_obstacle(context, group):
        return reason
    group.keep_lease(loading=bool(context.placement.all_gpus))
    if context.policy.gpu_share and (reason := await _find_obstacle(context, group)):
        group.keep_lease(loading=False)
    return reason


async def wait_for(context: Context, group: Group, patience: float) -> None:
    """Memory can return minutes after an exit, so this polls instead of trusting a fixed pause."""
    while not context.current.ready_at and (reason := await lifetime.in_thread(predecessor, context)):
        context.update(phase=reason)
        await asyncio.sleep(_FIRST_POLL * 2)
    deadline, pause = time.monotonic() + patience, _FIRST_POLL
    while reason := await _take_turn(context, group):
        if time.monotonic() > deadline:
            raise Busy(reason)
        context.update(phase=f"waiting: {reason}", blocked=True)
        context.driver.let_go()
        await asyncio.sleep(pause * random.uniform(0.5, 1))  # Two runs that gave way to each other must not meet again.
        pause = min(_SLOWEST_POLL, pause * 1.5)
    context.update(blocked=False)
    with suppress(Busy):
        await context.driver.ask(context.driver.xids.take, list[int]())  # Earlier ones are not this start's.
