"""SERVICE_<NAME>_* keys as programs, and the order in which all programs start."""

import graphlib
import re
from dataclasses import replace
from urllib.parse import urlsplit

from launcher import units
from launcher.config.settings import Settings
from launcher.errors import did_you_mean
from launcher.host.gpu_choice import GpuRequest
from launcher.plan import options
from launcher.plan.model import ENGINE, Program
from launcher.plan.options import locate_command
from launcher.plan.variables import Variables

_FIELDS = ("CMD", "READY", "AFTER", "REQUIRED", "GPUS", "CPUS", "NODE")
_KEY = re.compile(rf"SERVICE_([A-Z0-9][A-Z0-9_]*?)_(?:{'|'.join(_FIELDS)}|ENV_(.+))")
_RESERVED = re.compile(r"engine|supervisor|hook|rank\d+")


def _readiness(text: str) -> str:
    kind, _, rest = text.partition(":")
    if kind == "log" and rest:
        options.pattern(rest)
    elif kind in ("http", "https", "tcp"):
        address = urlsplit(re.sub(r"\$\{\w+\}", "1", text))
        if not address.hostname or not (address.port or kind != "tcp"):
            raise ValueError("expected a host and a port")
    elif not (kind == "file" and rest) and not text.startswith("${LAUNCH_URL}"):
        raise ValueError("expected http://…, tcp://…, log:REGEX or file:PATH")
    return text


def node_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@:%-]*", text):
        raise ValueError("expected ssh hosts, such as gpu1 or ops@gpu1")
    return text


def read_services(settings: Settings, variables: Variables) -> list[Program]:
    own_env: dict[str, dict[str, str]] = {}
    for key, entry in settings.current.items():
        if not key.startswith("SERVICE_"):
            continue
        if not (match := _KEY.fullmatch(key)):
            hint = did_you_mean(key, (f"{key.rpartition('_')[0]}_{field}" for field in _FIELDS))
            settings.findings.error(entry.where, f"{key} is not a service setting.{hint}")
        elif _RESERVED.fullmatch(match[1].lower()):
            settings.findings.error(entry.where, f"A service cannot be called {match[1].lower()}.")
        elif (command := f"SERVICE_{match[1]}_CMD") not in settings.current:
            if not any(earlier.key == command for earlier in settings.history):
                settings.findings.error(entry.where, f"{key} belongs to no service: {command} is not set.")
        elif settings.get(command).strip():
            env = own_env.setdefault(match[1], {})
            if match[2]:
                variables.add(env, match[2], entry, match[1].lower())
    return [_service(settings, name, variables.shared | env) for name, env in sorted(own_env.items())]


def _service(settings: Settings, name: str, env: dict[str, str]) -> Program:
    key = f"SERVICE_{name}_"
    node = settings.parse(key + "NODE", node_name, "")
    return Program(
        name=name.lower(),
        argv=locate_command(settings, key + "CMD", env, is_local=not node),
        env=env,
        node=node,
        gpus=settings.parse(key + "GPUS", lambda text: GpuRequest.parse(text, 1), GpuRequest()),
        cpus=settings.parse(key + "CPUS", options.cpus, "auto"),
        ready=settings.parse(key + "READY", _readiness, ""),
        after=tuple(settings.get(key + "AFTER").lower().replace(",", " ").split()),
        required=settings.parse(key + "REQUIRED", units.boolean, False),
    )


def in_start_order(settings: Settings, services: list[Program], ranks: list[Program]) -> tuple[Program, ...]:
    """Return services, then the ranks with rank 0 last, then the services that wait for the engine."""
    known = {ENGINE, *(service.name for service in services)}
    waits: dict[str, list[str]] = {ENGINE: []}
    for service in services:
        for name in service.after:
            if name not in known and f"SERVICE_{name.upper()}_CMD" not in settings.current:
                where = settings.where(f"SERVICE_{service.name.upper()}_AFTER")
                settings.findings.error(where, f"There is no service {name!r}.{did_you_mean(name, known)}")
        waits[service.name] = [name for name in service.after if name in known]
    try:
        order = list(graphlib.TopologicalSorter(waits).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        where = settings.where(f"SERVICE_{cycle[0].upper()}_AFTER")
        settings.findings.error(where, f"The services wait for each other: {' -> '.join(cycle)}.")
        return (*services, *reversed(ranks))
    late = {ENGINE}
    for name in order:
        late |= {name} if late.intersection(waits[name]) else set()
    ordered = [replace(s, after=tuple(waits[s.name])) for s in sorted(services, key=lambda s: order.index(s.name))]
    early = [service for service in ordered if service.name not in late]
    engine: list[Program] = []
    for rank in reversed(ranks):
        engine.append(replace(rank, after=tuple(program.name for program in (*early, *engine))))
    return (*early, *engine, *(service for service in ordered if service.name in late))
