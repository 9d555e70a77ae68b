"""LAUNCH_ROLES and the ROLE_ keys: the settings of each engine of a pair."""

import re
from typing import NamedTuple

from launcher import units
from launcher.config.settings import Assignment, Settings
from launcher.engines.installation import Installation
from launcher.engines.pairing import ROLES
from launcher.plan import options, ranks
from launcher.plan.model import Plan, Program

KEY, ROUTER_KEY = "LAUNCH_ROLES", "LAUNCH_ROUTER_CMD"
_MOST = 32
_OF_THE_WHOLE = re.compile(r"(LAUNCH_(?!(GPUS|CPUS|NODES)$)|SERVICE_|SWEEP_|SSL_(CERT|KEY)FILE).*|HOST|PORT")
_NOT_WITH_ROLES = {
    "LAUNCH_REPLICAS": ("1", f"For more engines, raise the numbers in {KEY}."),
    "LAUNCH_STANDBY": ("off", "For an engine that takes over, give its role a second one."),
    "LAUNCH_ROUTER_URL": ("", "The launcher runs the router itself."),
    "LAUNCH_MASTER_ADDR": ("", "Each engine of a role runs on one node."),
}


class RoleSettings(NamedTuple):
    """What one engine of a role is composed from."""

    name: str
    role: str
    settings: Settings  # These are as for a plain engine, and leave named GPUs to be divided later.
    gpus: Assignment | None  # This names them.


class RolePlan(NamedTuple):
    """One engine of a role, composed as if it were alone."""

    given: RoleSettings
    plan: Plan
    installation: Installation

    @property
    def engine(self) -> Program:
        return self.plan.ranks[0]


def key_for(role: str, key: str) -> str:
    return f"ROLE_{role.upper()}_{key}"


def _counts(text: str) -> dict[str, int]:
    pairs = [word.partition("=") for word in re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split()]
    if sorted(role for role, _, _ in pairs) != sorted(ROLES):
        raise ValueError("expected both roles, as in 'prefill=1 decode=1'")
    counts = {role: units.positive(number) if sign else 1 for role, sign, number in pairs}
    if max(counts.values()) > _MOST:
        raise ValueError(f"expected at most {_MOST} engines for a role")
    return {role: counts[role] for role in ROLES}


def for_each_engine(settings: Settings) -> list[RoleSettings]:
    """Return prefill's, then decode's. Without roles there are none."""
    if not (counts := settings.parse(KEY, _counts, None)):
        for key, entry in settings.current.items():
            if (options.ROLE_KEY.fullmatch(key) or key == ROUTER_KEY) and entry.value and not settings.findings.failed:
                settings.findings.error(entry.where, f"{key} does nothing without {KEY}. Add the profile pd.")
        return []
    _check_keys(settings)
    found: list[RoleSettings] = []
    nodes = _nodes(settings, counts)
    for role, count in counts.items():
        for number in range(count):
            name = f"{role}-{number + 1}" if number else role
            found.append(_for_one_engine(settings, name, role, len(found), nodes[role][number] if nodes else ""))
    return found


def _check_keys(settings: Settings) -> None:
    findings = settings.findings
    for key, (plain, advice) in _NOT_WITH_ROLES.items():
        if settings.get(key, plain).lower() != plain:
            findings.error(settings.where(key), f"{key} does not go with {KEY}. {advice}")
    for key, entry in settings.current.items():
        if re.fullmatch(r"SERVICE_(ROUTER|PREFILL|DECODE)_CMD", key) and entry.value:
            findings.error(entry.where, f"With {KEY}, the launcher starts that program itself. Remove {key}.")
        if not key.startswith("ROLE_"):
            continue
        if not (match := options.ROLE_KEY.fullmatch(key)):
            findings.error(entry.where, f"{key} names no role. If it is a variable, write ENV_{key}.")
        elif _OF_THE_WHOLE.fullmatch(match[2]) or settings.is_hidden(entry):
            findings.error(entry.where, f"{match[2]} cannot differ between the roles. Set it for both.")


def _nodes(settings: Settings, counts: dict[str, int]) -> dict[str, list[str]]:
    """Each engine has one node, which may be listed again. LAUNCH_NODES has prefill's first."""
    listed = ranks.read_nodes(settings)[0]
    own = {role: settings.get(key_for(role, "LAUNCH_NODES")).replace(",", " ").split() for role in counts}
    if not (listed or any(own.values())):
        return {}
    rest = iter(listed)
    nodes = {role: own[role] or [next(rest, "") for _ in range(count)] for role, count in counts.items()}
    for role, count in counts.items():
        if len(nodes[role]) != count or not all(nodes[role]) or (role == ROLES[-1] and next(rest, "")):
            where = settings.where(key_for(role, "LAUNCH_NODES")) or settings.where("LAUNCH_NODES")
            wanted = ", ".join(f"{count} for {role}" for role, count in counts.items())
            settings.findings.error(where, f"Name one node for each engine, this machine too if it has one: {wanted}.")
            return {}
    return nodes


def _for_one_engine(settings: Settings, name: str, role: str, position: int, node: str) -> RoleSettings:
    current: dict[str, Assignment] = {}
    for key, entry in settings.current.items():
        if match := options.NODE_VARIABLE.fullmatch(key):  # Alone, each engine is rank 0.
            if int(match[1]) == position or not node:
                current[f"LAUNCH_NODE_0_ENV_{match[2]}"] = entry
        elif not key.startswith(("ROLE_", "LAUNCH_DOOR")) and key not in (KEY, ROUTER_KEY, *_NOT_WITH_ROLES):
            current[key] = entry
    for key, entry in settings.current.items():
        match = options.ROLE_KEY.fullmatch(key)
        if match and match[1] == role.upper() and not _OF_THE_WHOLE.fullmatch(match[2]):
            current[match[2]] = entry._replace(key=match[2], order=len(settings.history) + entry.order)
    listed = current.pop("LAUNCH_NODES", settings.current[KEY])
    if node:
        current["LAUNCH_NODES"] = listed._replace(key="LAUNCH_NODES", value=node, words=node)
    gpus = max((current[key] for key in ranks.GPU_KEYS if key in current), key=lambda entry: entry.order, default=None)
    if gpus and re.match(r"\s*(\d|GPU|MIG)", gpus.value):
        return RoleSettings(
            name, role, settings.with_current({k: e for k, e in current.items() if k not in ranks.GPU_KEYS}), gpus
        )
    return RoleSettings(name, role, settings.with_current(current), None)
