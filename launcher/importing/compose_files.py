"""Compose files. Each service becomes the `docker run` that it stands for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config import yaml_text
from launcher.config.expansion import split_words
from launcher.errors import ConfigError
from launcher.importing import deferred, env_files
from launcher.importing.command import Command
from launcher.importing.documents import at, listed, mapping, pairs, text_of

_MOST_EXTENSIONS = 16
_SAME_NAME = "ipc pid user shm_size cap_add cap_drop security_opt group_add tmpfs dns hostname runtime platform cpus"
_OPTIONS = {name: "--" + name.replace("_", "-") for name in _SAME_NAME.split()} | {
    "devices": "--device", "working_dir": "--workdir", "mem_limit": "--memory", "memswap_limit": "--memory-swap",
    "cpuset": "--cpuset-cpus", "network_mode": "--network", "extra_hosts": "--add-host", "userns_mode": "--userns",
    "sysctls": "--sysctl", "device_cgroup_rules": "--device-cgroup-rule", "volumes": "--volume", "ports": "--publish",
}  # fmt: skip
_SWITCHES = ("privileged", "init", "read_only")
_READ_APART = ("image", "entrypoint", "command", "environment", "env_file", "ulimits", "deploy", "gpus", "extends")
_ADVICE = {
    "build": "build the image yourself, and name it in LAUNCH_IMAGE",
    "depends_on": "start those yourself, or as SERVICE_<NAME>_CMD",
    "networks": "the container uses the host's network, so its neighbours need the host's address",
    "secrets": "put them in a file that only you can read, and LAUNCH_USE that",
    "configs": "mount those files with LAUNCH_CONTAINER_ARGS",
}


def commands(document: Any, origin: Command, given: Mapping[str, str]) -> list[Command]:
    """`given` outranks the .env beside the file."""
    variables = {"PWD": origin.folder} | env_files.plain_values(origin.read(".env") or "") | dict(given)
    services = {
        name: _extended(service, document, origin) for name, service in mapping(at(document, "services")).items()
    }
    project = re.sub(r"[^\w-]", "", text_of(at(document, "name")) or Path(origin.folder).name).lower()
    volumes = {
        name: text_of(at(volume, "name")) or (name if at(volume, "external") else f"{project}_{name}")
        for name, volume in mapping(_filled(at(document, "volumes"), variables)).items()
    }
    origin = replace(origin, assigned=variables)
    return [_run(name, _filled(service, variables), origin, variables, volumes) for name, service in services.items()]


def _extended(written: Any, document: Any, origin: Command, depth: int = 0) -> dict[str, Any]:
    service = mapping(written)
    if not (parent := service.get("extends")):
        return service
    if file := text_of(at(parent, "file")):
        document = yaml_text.load(origin.read(file) or "", file)[0]
    name = text_of(at(parent, "service") or parent)
    if depth > _MOST_EXTENSIONS or at(document, "services", name) is None:
        raise ConfigError(f"The service {name} is to be extended, but is missing or extends itself.")
    base = _extended(document["services"][name], document, origin, depth + 1)
    merged = {
        key: listed(base.get(key)) + listed(service.get(key)) for key in ("volumes", "ports", "env_file", "devices")
    }
    return base | service | merged | {"environment": pairs(base.get("environment")) | pairs(service.get("environment"))}


def _filled(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, variables) for item in value]
    return env_files.interpolate(value, variables) if isinstance(value, str) else value


def _words(value: Any) -> list[str]:
    return [text_of(word) for word in value] if isinstance(value, list) else split_words(text_of(value))


def _run(
    name: str, service: dict[str, Any], origin: Command, variables: Mapping[str, str], volumes: Mapping[str, str]
) -> Command:
    notes, environment = [], dict[str, str | None]()
    for path in (text_of(at(entry, "path") or entry) for entry in listed(service.get("env_file"))):
        if (text := origin.read(path)) is None:
            notes.append(f"the variables in {path}: there is no such file here. Import it too")
        environment |= env_files.plain_values(text or "")
    environment |= pairs(service.get("environment"))
    options = [f"--env={key}" if value is None else f"--env={key}={value}" for key, value in environment.items()]
    options += [*_options(service, volumes), *_resources(service)]
    others = [key for key in service if key not in (*_OPTIONS, *_SWITCHES, *_READ_APART) and not key.startswith("x-")]
    others += [f"deploy.{key}" for key in mapping(service.get("deploy")) if key not in ("resources", "replicas")]
    notes += [f"{key}: {_ADVICE[key]}" for key in others if key in _ADVICE]
    if ours := [key for key in others if key not in _ADVICE]:
        notes.append(f"{', '.join(ours)}: the launcher runs and watches the container. For more, LAUNCH_CONTAINER_ARGS")
    if (replicas := text_of(at(service, "deploy", "replicas"))) not in ("", "1"):
        notes.append(f"deploy.replicas: for {replicas} copies, set LAUNCH_REPLICAS")
    try:
        entrypoint, command = _words(service.get("entrypoint")), _words(service.get("command"))
    except ValueError:
        raise ConfigError(f"The command of the service {name} has a quote that is never closed.") from None
    options += [f"--entrypoint={word}" for word in entrypoint[:1]]
    image = text_of(service.get("image")) or deferred.unknown(f"the build of {name}")
    words = ("docker", "run", *options, image, *entrypoint[1:], *command)
    return replace(origin, words=words, name=name, variables=variables).noting(*notes)


def _options(service: dict[str, Any], volumes: Mapping[str, str]) -> Iterator[str]:
    yield from ("--" + key.replace("_", "-") for key in _SWITCHES if service.get(key) in (True, "true"))
    for key, value in service.items():
        if key in ("sysctls", "extra_hosts") and isinstance(value, dict):
            value = [f"{name}{'=' if key == 'sysctls' else ':'}{item}" for name, item in value.items()]
        for item in listed(value) if key in _OPTIONS else []:
            if key == "volumes" and at(item, "type") == "tmpfs":
                yield f"--tmpfs={at(item, 'target')}"
                continue
            text = _short_form(item) if isinstance(item, dict) else text_of(item)
            source, colon, rest = text.partition(":")
            yield f"{_OPTIONS[key]}={volumes.get(source, source) + colon + rest if key == 'volumes' else text}"
    for name, limit in mapping(service.get("ulimits")).items():
        yield f"--ulimit={name}=" + (
            f"{at(limit, 'soft')}:{at(limit, 'hard')}" if isinstance(limit, dict) else text_of(limit)
        )


def _short_form(item: dict[str, Any]) -> str:
    parts = [text_of(item.get(key)) for key in ("host_ip", "published", "source", "target")]
    return ":".join(filter(None, [*parts, "ro" if item.get("read_only") else ""]))


def _resources(service: dict[str, Any]) -> Iterator[str]:
    resources = at(service, "deploy", "resources")
    for device in (*listed(at(resources, "reservations", "devices")), *listed(service.get("gpus"))):
        named = ",".join(map(text_of, listed(at(device, "device_ids")))).replace("nvidia.com/gpu=", "")
        yield f"--gpus=device={named}" if named else f"--gpus={text_of(at(device, 'count')) or 'all'}"
    for key in ("memory", "cpus"):
        if limit := at(resources, "limits", key):
            yield f"--{key}={limit}"
