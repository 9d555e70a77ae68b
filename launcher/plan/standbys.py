"""LAUNCH_STANDBY: which Plans can have which standby, and what a sleeping one adds to the engine's command."""

import re
from dataclasses import replace

from launcher import storage
from launcher.config.settings import Settings
from launcher.engines.dspark import variables as dspark
from launcher.engines.flags import Option
from launcher.engines.installation import Installation
from launcher.plan import side_ports
from launcher.plan.arguments import Arguments
from launcher.plan.model import ASLEEP, OFF, Plan

KEY = "LAUNCH_STANDBY"
_PLAIN_OPTION = re.compile(r"-[BEIOPSbqsu]+|-[WX].+")


def against_imported(plan: Plan) -> str:
    """Say why its engine cannot be parked. What is in an image or on a node shows only there."""
    is_elsewhere = bool(plan.container or plan.ranks[0].node)
    if (python := plan.location.interpreter()) == plan.command[0]:
        program = next((word for word in plan.command[1:] if not _PLAIN_OPTION.fullmatch(word)), "-")
        return "" if program == "-m" or program[0] != "-" else f"{python} is to run neither a script nor a module"
    return "" if python or is_elsewhere else f"{plan.command[0]} is not a Python program"


def against_asleep(plan: Plan, installation: Installation) -> str:
    """Say why it cannot have a second engine, on any machine."""
    rank = plan.ranks[0]
    if not (sleep := plan.kind.sleep) or (installation.catalogue and sleep.flag not in installation.catalogue["flags"]):
        return f"{plan.kind.title} {installation.version}".strip() + " has no sleep mode that the launcher can use"
    if rank.node:
        return "an engine on a node listens to the network, where anybody could put it to sleep"
    if (plan.tuning | rank.env).get(dspark.REMOTE):
        return f"a second engine would connect to the drafter ({dspark.REMOTE}), which can evict the first"
    if "${LAUNCH_SPARE_PORT}" in storage.to_json(rank):
        return "two engines cannot share ${LAUNCH_SPARE_PORT}"
    claims = side_ports.claims(replace(plan, programs=(rank,)))  # Behind the door, each engine has a port of its own.
    return next((f"two engines cannot share {claim.key}" for claim in claims if claim.port != str(plan.port)), "")


def with_standby(settings: Settings, arguments: Arguments, plan: Plan, installation: Installation) -> Plan:
    findings, where = settings.findings, settings.where(KEY)
    if plan.policy.standby != ASLEEP:
        if plan.policy.standby != OFF and (why := against_imported(plan)):
            findings.warn(where, f"There will be no standby, and every start is an ordinary one: {why}.")
        return plan
    if why := against_asleep(plan, installation):
        findings.error(where, f"{KEY}=asleep cannot work: {why}. Use {KEY}=imported.")
    if not (sleep := plan.kind.sleep):
        return plan
    rank, given = plan.ranks[0], arguments.given(sleep.flag)
    if given and not given.is_on:
        findings.error(given.entry.where, f"{KEY}=asleep needs the sleep mode that this turns off.")
    if rank.env.get(sleep.variable, "1") != "1":
        findings.error(settings.where(sleep.variable), f"{KEY}=asleep needs the endpoints that this turns off.")
    flags = rank.flags if given else rank.flags.plus(Option.of(sleep.flag))
    sleepy = replace(rank.with_flags(flags), env=rank.env | {sleep.variable: "1"})
    return replace(plan, programs=tuple(sleepy if program is rank else program for program in plan.programs))
