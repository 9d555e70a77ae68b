"""What cannot pair."""

import ctypes
from contextlib import suppress
from dataclasses import replace

from launcher import storage
from launcher.config.settings import Settings
from launcher.engines.catalogue import key_of
from launcher.engines.dspark import variables as dspark
from launcher.engines.installation import fingerprint_path
from launcher.engines.pairing import DECODE
from launcher.errors import LaunchError
from launcher.plan import side_ports
from launcher.plan.machine import demo_dir
from launcher.plan.model import Plan, Program
from launcher.plan.pairs import roles
from launcher.plan.pairs.roles import RolePlan


def check_alike(settings: Settings, parts: list[RolePlan]) -> None:
    first, last, findings = parts[0], parts[-1], settings.findings
    pairing = first.plan.kind.pairing
    values = {"MODEL": [first.plan.model, last.plan.model]}
    values |= {
        key_of(flag): [" ".join(one.engine.flags.values(flag)) for one in (first, last)] for flag in pairing.same_flags
    }
    for key, (prefill, decode) in values.items():
        if prefill != decode:
            keys = (roles.key_for(one.given.role, name) for name in (key, "EXTRA_ARGS") for one in (first, last))
            both = f"{prefill or 'the default'} for prefill and {decode or 'the default'} for decode"
            where = next(filter(None, map(settings.where, keys)), settings.where(roles.KEY))
            findings.error(where, f"The roles cannot pair: {key} is {both}.")
    if any(pairing.role_of(part.engine.flags) for part in parts):
        findings.error(
            settings.where(roles.KEY), f"{roles.KEY} gives each engine its role. Remove the flag that sets one."
        )
    if first.plan.container and first.plan.container.has_own_network:
        findings.error(settings.where("LAUNCH_CONTAINER_ARGS"), "The roles' ports vary. Use --network host.")


def check_ports(settings: Settings, plan: Plan, engines: list[Program]) -> None:
    for claim in side_ports.contested([replace(plan, programs=(engine,)) for engine in engines]):
        if claim.port:
            advice = f"Give each role its own, as in {roles.key_for(DECODE, claim.key)}."
            where = settings.where(claim.key) or settings.where(roles.KEY)
            settings.findings.error(where, f"The engines cannot share port {claim.port}. {advice}")
    drafters = [engine.env[dspark.REMOTE] for engine in engines if engine.env.get(dspark.REMOTE)]
    if plan.speculation and len(set(drafters)) < len(drafters):
        message = "The engines cannot share a drafter, since a second connection can evict the first."
        settings.findings.error(settings.where(dspark.REMOTE), f"{message} Set it for one engine's role only.")


def check_library(settings: Settings, part: RolePlan) -> None:
    """Of an engine that could not be asked for its packages, nothing is known."""
    pairing, installation = part.plan.kind.pairing, part.installation
    with suppress(OSError, LaunchError):
        packages = storage.read_json(fingerprint_path(installation.fingerprint))["packages"]
        if pairing.uses_library(part.engine.flags) and not any(name.startswith(pairing.library) for name in packages):
            is_demo = part.plan.command[0].startswith(str(demo_dir()))
            advice = "Run `launch demo install --pd`." if is_demo else "Install it beside the engine."
            where = f" on {part.engine.node}" if part.engine.node else ""
            message = f"{part.plan.kind.title}{where} lacks {pairing.library}, which transfers the KV cache."
            settings.findings.error(settings.where(roles.KEY), f"{message} {advice}")
    is_here = not (part.engine.node or part.plan.container)
    if is_here and pairing.system_library and pairing.uses_library(part.engine.flags):
        try:
            ctypes.CDLL(pairing.system_library)
        except OSError:  # The engine may have a search path of its own, so this only warns.
            message = f"{pairing.library} needs {pairing.system_library}, which was not found. Install it."
            settings.findings.warn(settings.where(roles.KEY), message)
