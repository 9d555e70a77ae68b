"""What the user asked to import, and which of a file's engines that is."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.engines.registry import DEFAULT
from launcher.errors import ConfigError, did_you_mean
from launcher.importing import deferred, wrappers
from launcher.importing.command import Command, Server
from launcher.importing.conversion import convert
from launcher.importing.imported import Imported

KNOWN_FORMS = (
    "It reads shell scripts and commands, env files, Compose files, systemd units, Kubernetes workloads, recipes,"
    " llama-swap configs and the engine's own YAML."
)


@dataclass(frozen=True)
class Request:
    path: Path  # Standard input gets a name in the current folder.
    base: Path | None = None
    engine: str = ""
    service: str = ""
    arguments: tuple[str, ...] = ()  # Only a script takes arguments.

    @property
    def origin(self) -> Command:
        return Command(folder=str(self.path.absolute().parent))

    def servers(self, command: Command) -> list[Server]:
        return wrappers.servers(command, self.engine)


def servers_of(commands: list[Command], request: Request) -> list[Server]:
    found = [(command, request.servers(command)) for command in commands]
    idle = [command for command, servers in found if not servers]
    asked_for = [command for command in idle if command.name == request.service != ""]
    if asked_for or len(idle) == len(found):
        others = [command.name or command.program for command in asked_for or idle]
        raise ConfigError(no_engine(request, asked_for or idle, others))
    names = [command.name for command in idle if command.name]
    advice = "no engine was found there. Start that yourself, or as SERVICE_<NAME>_CMD"
    return [replace(one, command=one.command.listing(names, advice)) for _, servers in found for one in servers]


def no_engine(request: Request, commands: list[Command], others: list[str]) -> str:
    """Advise only what would lead further."""
    opening = f"Found no `vllm serve` or SGLang command in {request.path.name}"
    if missing := ", ".join(dict.fromkeys(filter(None, map(wrappers.missing_script, commands)))):
        return deferred.shown(f"{opening}. It runs {missing}, which is not on this machine. Import that script.")
    only = f", only {'; '.join(others[:8])}" if others else ""
    would_help = not request.engine and any(wrappers.servers(command, DEFAULT.name) for command in commands)
    advice = "If that is an engine or an image under another name, give --engine." if would_help else KNOWN_FORMS
    return deferred.shown(f"{opening}{only}. {advice}")


def chosen(servers: list[Server], request: Request) -> Imported:
    """Return the one that --service names, or the only one."""
    named: dict[str, Imported] = {}
    certain = [server for server in servers if server.arguments is not None or request.service]
    for server in certain or servers:
        result = convert(server)
        if all(result.keys != other.keys for other in named.values()) or server.command.name not in ("", *named):
            model = result.keys.get("SERVED_MODEL_NAME") or result.keys.get("MODEL", "engine")
            name = server.command.name or os.path.basename(model)
            named[f"{name}-{len(named) + 1}" if name in named else deferred.shown(name)] = result
    choices = ", ".join(named)
    matching = [name for name in named if request.service in (name, *name.split("/"))]
    if request.service and len(matching) != 1 and request.service not in named:
        hint = did_you_mean(request.service, named)
        raise ConfigError(f"{request.path.name} has no one engine called {request.service}.{hint} It has: {choices}.")
    if len(named) > 1 and not request.service:
        raise ConfigError(f"{request.path.name} starts several engines. Choose one with --service: {choices}.")
    result = named.pop(request.service if request.service in named else (matching or list(named))[0])
    if named:
        result.left_out.append(f"{', '.join(named)}: each engine is a config of its own. Import it with --service")
    return result
